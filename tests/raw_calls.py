"""Records the FFI calls that a function makes, and makes them directly."""

from unittest import mock

import jax

from jax_cudnn import _extension


def raw_calls(loss, *operands):
    """The handler, result types, operand types and attributes of each distinct call.

    It covers inference, and the gradients of the first two operands.
    """
    calls, real_call = {}, _extension.call

    def record(handler, results, *arrays, **attributes):
        types = [
            [jax.ShapeDtypeStruct(a.shape, a.dtype) for a in each] for each in (results, arrays)
        ]
        calls.setdefault(
            (handler, str(types[0])), (handler, *types, attributes | {"aliases": None})
        )
        return real_call(handler, results, *arrays, **attributes)

    jax.clear_caches()
    with mock.patch.object(_extension, "call", record):
        for function in (loss, jax.grad(loss, (0, 1))):
            jax.jit(function).lower(*operands)
    return list(calls.values())


def run_raw(handler, results, operands, attributes):
    call = jax.jit(lambda *arrays: _extension.call(handler, results, *arrays, **attributes))
    with jax.enable_x64():
        return jax.block_until_ready(call(*operands))
