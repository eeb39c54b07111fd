from tests.interop.support import exact_products

__all__ = ["exact_products"]
