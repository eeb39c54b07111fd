"""`jax.export`, with concrete and symbolic sizes."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_cudnn as jc
from jax_cudnn import _extension
from tests.checks import assert_close, normal, run_python
from tests.raw_calls import raw_calls, run_raw
from tests.rnn.cases import BOTH, Case
from tests.transforms.operations import OPERATIONS, Operation, each_operation

_W = normal(1, (4, 3, 3), scale=0.3)
_X = normal(0, (8, 5, 3))


def _convolutions(implementation, w, x):
    options = {"precision": "highest", "implementation": implementation}
    y = jc.conv(x, w, stride=2, **options)
    y = jc.conv(y, w[:, :1], w[0, 0], groups=3, padding="CAUSAL", dilation=2, **options)
    y = jc.lax.conv_transpose(y, w, (3,), "SAME", None, ("NHC", "HIO", "NHC"), **options)
    return jc.conv(y, w, padding=[(4, -1)], **options)


def _stack(implementation, weights, x):
    state = jc.init_state(weights, x.shape[0])
    options = {"mask": x[..., 0] > -1, "dropout": 0.0, "precision": "highest"}
    return jc.lstm(weights, x, state, implementation=implementation, **options)[0]


_STACK = Case(inputs=3, layers=2, directions=BOTH, proj_size=4).operands()[0]
ALL = OPERATIONS | {
    "geometry": Operation(_convolutions, _W, _X),
    "stack": Operation(_stack, _STACK, _X),
}


def training(operation, implementation):
    return jax.jit(jax.value_and_grad(operation.loss(implementation), (0, 1)))


def exported(function, operation, shape=None, **options):
    x = operation.x
    if shape:
        x = jax.ShapeDtypeStruct(jax.export.symbolic_shape(shape, like=x.shape), x.dtype)
    return jax.export.export(function, **options)(operation.weights, x)


def other_sizes(x):
    return np.concatenate([x[:3], x[3:6, ::-1] / 2], axis=1)


def expected(operation, x):
    with jax.default_device(jax.devices("cpu")[0]):
        return training(operation, "xla")(operation.weights, x)


@pytest.mark.parametrize("implementation", ["xla", "stand-in"], indirect=True)
@pytest.mark.parametrize("operation", ALL.values(), ids=ALL)
def test_symbolic_batch_and_time(implementation, operation):
    function, x = training(operation, implementation), other_sizes(operation.x)
    program = exported(function, operation, "batch, 2 + time, _", platforms=["cpu"])
    assert "jax_cudnn" not in "".join(re.findall(r"custom_call @\w+", program.mlir_module()))
    assert_close(program.call(operation.weights, x), expected(operation, x), operation.tolerance)


@pytest.mark.parametrize("implementation", ["default"], indirect=True)
@pytest.mark.parametrize("steps", [4, 5])
def test_the_default_leaves_cudnn_when_a_symbolic_length_is_too_long(
    implementation, monkeypatch, steps
):
    def spoiled(*arguments, **attributes):
        return [2 * each for each in real_call(*arguments, **attributes)]

    real_call, operation = _extension.call, OPERATIONS["lstm"]
    monkeypatch.setattr("jax_cudnn._rnn.cudnn.MAX_STEPS", 4)
    monkeypatch.setattr("jax_cudnn._select.rnns.fastest_first", lambda *_: ["cudnn", "xla"])
    monkeypatch.setattr(_extension, "call", spoiled)
    function, x = jax.jit(operation.loss(None)), other_sizes(operation.x)[:, :steps]
    loss = exported(function, operation, "b, t, _", platforms=["cpu"]).call(operation.weights, x)
    assert np.allclose(loss, expected(operation, x)[0], rtol=1e-4) == (steps > 4)


@pytest.mark.skipif(_extension.why_unavailable() is not None, reason="needs the extension")
@each_operation
@pytest.mark.parametrize("shape", [None, "batch, 2 + time, _"])
def test_our_calls_need_their_checks_disabled(monkeypatch, operation, shape):
    monkeypatch.setattr("jax_cudnn._dispatch._can_use_gpu", lambda: True)
    function = jax.jit(operation.loss(None if shape else "cudnn"))
    options = {"platforms": ["cuda"], "disabled_checks": jc.export_checks()}
    assert "@jax_cudnn_" in exported(function, operation, shape, **options).mlir_module()
    with pytest.raises(ValueError, match="no compatibility guarantees"):
        exported(function, operation, shape, platforms=["cuda"])


def test_load_says_why_it_fails(monkeypatch):
    monkeypatch.setattr(_extension, "_outcome", lambda: "cuDNN is missing")
    with pytest.raises(jc.UnsupportedError, match="cuDNN is missing"):
        jc.load()
    assert len(jc.export_checks()) == len(_extension.TARGETS)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["gru-lengths", "fused", "lrn-ctc", "geometry"])
@pytest.mark.parametrize(
    ("chosen", "shape"),
    [("cudnn", None), (None, "batch, 2 + time, _")],
    ids=["concrete", "symbolic"],
)
def test_a_new_process_runs_it(tmp_path, name, chosen, shape):
    operation = ALL[name]
    x = other_sizes(operation.x) if shape else operation.x
    functions = jax.jit(operation.loss(chosen)), training(operation, chosen)
    for n, function in enumerate(functions):
        program = exported(function, operation, shape, disabled_checks=jc.export_checks())
        assert "@jax_cudnn_" in program.mlir_module()
        (tmp_path / f"program{n}").write_bytes(serialised(program))
    np.savez(tmp_path / "operands", *jax.tree.leaves((operation.weights, x)))
    run_python("-c", _CALLER, str(tmp_path))
    loss, gradients = expected(operation, x)
    actual = list(np.load(tmp_path / "results.npz").values())
    assert_close(actual, jax.tree.leaves((loss, loss, gradients)), operation.tolerance)


def serialised(program):
    pytest.importorskip("flatbuffers")
    return program.serialize()


_CALLER = """
import os, sys, jax, numpy as np, jax_cudnn as jc
os.chdir(sys.argv[1])
jc.load()
results = []
for name in ("program0", "program1"):
    program = jax.export.deserialize(open(name, "rb").read())
    operands, _ = program.in_tree.unflatten(np.load("operands.npz").values())
    results.append(program.call(*operands))
np.savez("results", *jax.tree.leaves(results))
"""


@pytest.mark.gpu
def test_an_input_shorter_than_its_window():
    def gradients(w, x):
        return jax.grad(lambda *a: jc.conv(*a, padding="VALID").sum(), (0, 1))(x, w)

    operation = Operation(None, _W, _X)
    program = exported(jax.jit(gradients), operation, "b, t, _", disabled_checks=jc.export_checks())
    assert_close(program.call(_W, _X[:, :3]), (jnp.zeros_like(_X[:, :3]), jnp.zeros_like(_W)))


@pytest.mark.gpu
def test_another_version_s_call_is_refused():
    operation = OPERATIONS["conv"]
    handler, results, types, attributes = raw_calls(
        operation.loss("cudnn"), operation.weights, operation.x
    )[0]
    zeros = [np.zeros(each.shape, each.dtype) for each in types]
    with pytest.raises(jax.errors.JaxRuntimeError, match="another version of jax_cudnn"):
        run_raw(handler, results, zeros, attributes | {"format": np.int64(1)})
