"""Where `implementation=None` takes cuDNN, it gives the numbers of a scan."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_cudnn as jc
from jax_cudnn import _dispatch
from tests.checks import assert_close, reference, with_gradients
from tests.conv.cases import assert_close_with_nans, on_default
from tests.conv.test_fused import needs_extension
from tests.rnn.cases import BOTH, Case
from tests.transforms.test_sharding import make_mesh

# With this, None takes cuDNN at any size.
DETERMINISTIC = {"tuning": jc.Tuning(deterministic=True)}


@pytest.fixture
def with_a_gpu(monkeypatch):
    monkeypatch.setattr(_dispatch, "_can_use_gpu", lambda: True)


def calls_of_cudnn(case, implementation=None):
    step = with_gradients(functools.partial(case.run, implementation))
    text = step.trace(*case.operands()).lower(lowering_platforms=("cuda",)).as_text()
    return re.findall(r"@jax_cudnn_rnn_.*", text)


@needs_extension
@pytest.mark.parametrize(
    ("case", "is_taken"),
    [
        (Case("tanh"), True),
        (Case("relu"), False),
        (Case(dtype="float64").but(cell_clip=(-0.5, np.inf)), True),
        (Case(dtype="float64").but(cell_clip=(-0.5, 0.1)), False),
        (Case().but(cell_clip=(-0.5, 0.1)), True),
    ],
)
def test_what_only_a_name_gives_to_cudnn(with_a_gpu, x64, case, is_taken):
    case = case.but(**DETERMINISTIC)
    assert bool(calls_of_cudnn(case)) == is_taken
    assert calls_of_cudnn(case, "cudnn")
    assert calls_of_cudnn(case.but(tuning=jc.Tuning(algorithm="standard")))


@needs_extension
def test_only_a_name_allows_a_persistent_algorithm(with_a_gpu, monkeypatch):
    monkeypatch.setattr("jax_cudnn._select.rnns.fastest_first", lambda *_: ["cudnn"])
    case = Case().but(precision=None)
    assert {'algorithm = "standard"' in call for call in calls_of_cudnn(case)} == {True}
    assert {'algorithm = ""' in call for call in calls_of_cudnn(case, "cudnn")} == {True}


@needs_extension
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_16_bit_state_is_carried_in_float32(with_a_gpu, dtype):
    calls = calls_of_cudnn(Case(dtype=dtype).but(**DETERMINISTIC))
    assert calls and not any("f16>" in call for call in calls)


@pytest.mark.gpu
def test_a_tiny_signal_keeps_its_digits():
    case = Case(steps=20, hidden=32, biases=(), has_state=False)
    case = case.but(precision=None, **DETERMINISTIC)
    weights, x, _ = case.operands()
    x *= np.float32(2**-24)
    expected = reference(functools.partial(case.run, "xla"), weights, x)
    assert_close(with_gradients(functools.partial(case.run, None))(weights, x), expected, "tf32")


@on_default
@pytest.mark.parametrize("spoiler", [np.nan, -np.inf])
@pytest.mark.parametrize("mode", ["lstm", "gru"])
def test_a_spoiled_step_stays_out_of_the_other_direction(implementation, mode, spoiler):
    case = Case(mode, directions=BOTH).but(lengths=np.array([6, 3, 4]), **DETERMINISTIC)
    weights, x, state = case.operands()
    x[1, 1, 2] = spoiler
    results = [
        jax.jit(functools.partial(case.run, name))(weights, x, state)
        for name in (implementation, "xla")
    ]
    assert_close_with_nans(*results, "float32")


def pullback_of(case, implementation, *operands):
    def loss(*operands):
        return (case.run(implementation, *operands)[0] ** 2).sum()

    return jax.jit(lambda *operands: jax.vjp(loss, *operands)[1])(*operands)


def gradients(pullback):
    return jax.jit(lambda pullback: pullback(jnp.float32(1)))(pullback)


@pytest.mark.parametrize("implementation", ["default"], indirect=True)
@pytest.mark.parametrize(("written", "read"), [(P("data"), P()), (P(), P("data"))])
def test_resharded_residuals_give_the_right_gradients(implementation, written, read):
    case, mesh = Case(batch=(12,), hidden=7).but(**DETERMINISTIC), make_mesh(AxisType.Auto)

    def place(spec, array):
        axes = [None] * array.shape.index(12) + list(spec) if 12 in array.shape else []
        return jax.device_put(array, NamedSharding(mesh, P(*axes)))

    operands = jax.tree.map(functools.partial(place, written), case.operands())
    pullback = pullback_of(case, implementation, *operands)
    assert any(leaf.dtype == np.uint32 for leaf in jax.tree.leaves(pullback))
    actual = gradients(jax.tree.map(functools.partial(place, read), pullback))
    assert_close(actual, gradients(pullback_of(case, "xla", *case.operands())), 1e-4)


@on_default
@pytest.mark.parametrize("mode", ["lstm", "gru"])
def test_a_reserve_that_can_t_be_read_is_made_again(implementation, mode, monkeypatch):
    monkeypatch.setattr(jax, "device_count", lambda: 2)
    case = Case(mode, inputs=11, layers=2).but(**DETERMINISTIC)
    pullback = pullback_of(case, implementation, *case.operands())
    lost = jax.tree.map(lambda a: jnp.zeros_like(a) if a.dtype == np.uint32 else a, pullback)
    expected = gradients(pullback_of(case, "xla", *case.operands()))
    assert_close([gradients(pullback), gradients(lost)], [expected] * 2, 1e-4)


@needs_extension
def test_speed_alone_gives_no_padded_steps_to_cudnn(with_a_gpu, monkeypatch):
    monkeypatch.setattr("jax_cudnn._select.rnns.fastest_first", lambda *_: ["cudnn", "xla"])
    assert calls_of_cudnn(Case())
    assert not calls_of_cudnn(Case().but(lengths=np.array([6, 3, 4])))
