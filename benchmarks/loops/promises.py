"""What `jc.accelerate` may cost, beside the same program in stock JAX."""

from collections.abc import Mapping

Costs = Mapping[str, float]

MIB = 1 << 20
MOST_GROWTH_BYTES = 16 * MIB  # A segment of time may be rounded differently at another length.


def most_ms(stock: float) -> float:
    return max(1.15 * stock, stock + 0.02)


def most_scratch_bytes(stock: float) -> float:
    return 1.5 * stock + 256 * MIB


def most_compile_seconds(stock: float) -> float:
    return 1.5 * stock + 5


def kept(stock: Costs, ours: Costs) -> dict[str, bool]:
    """Whether each promise holds. With figures for a longer loop, also whether memory is level."""
    scratches = [key for key in ("scratch_bytes", "longer_scratch_bytes") if key in stock]
    verdicts = {
        "time": ours["ms"] <= most_ms(stock["ms"]),
        "memory": all(ours[key] <= most_scratch_bytes(stock[key]) for key in scratches),
        "compiling": ours["compile_s"] <= most_compile_seconds(stock["compile_s"]),
    }
    if "longer_scratch_bytes" in stock:
        verdicts["level"] = _growth(ours) <= 1.5 * _growth(stock) + MOST_GROWTH_BYTES
    return verdicts


def _growth(costs: Costs) -> float:
    return max(costs["longer_scratch_bytes"] - costs["scratch_bytes"], 0)
