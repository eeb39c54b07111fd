"""Stock Flax models, in linen and nnx."""

import concurrent.futures
import functools
import importlib

import flax
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_cudnn as jc
from tests.accelerate.support import (
    BATCH,
    DONE,
    INPUTS,
    LENGTHS,
    UNITS,
    XS,
    X,
    check,
    drawn_like,
    kernels_of,
)
from tests.checks import assert_close, assert_identical, normal

nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)

CELLS = ["LSTMCell", "OptimizedLSTMCell", "GRUCell", "SimpleCell", "MGUCell"]
OPTIONS = [
    {"seq_lengths": LENGTHS, "return_carry": True},
    {"reverse": True, "keep_order": True, "seq_lengths": LENGTHS},
    {"time_major": True, "return_carry": True},
    {"reverse": True},
    {},
]


def linen_function(model, x, **options):
    params = drawn_like(
        jax.eval_shape(functools.partial(model.init, **options), jax.random.key(0), x)
    )
    return functools.partial(model.apply, **options), params, x


def nnx_function(make, x, **options):
    """`f(params, x)`, which calls the module through a given transformation."""
    graph, params, rest = nnx.split(make(nnx.Rngs(0)), nnx.Param, ...)

    def f(params, x, transform=lambda f: f):
        model = nnx.merge(graph, params, rest, copy=True)
        return transform(lambda model, x: model(x, **options))(model, x)

    return f, drawn_like(params), x


def through_nnx(f):
    return functools.partial(f, transform=jc.accelerate)


def nnx_rnn(name, rngs, **options):
    return nnx.RNN(getattr(nnx, name)(INPUTS, UNITS, rngs=rngs, **options))


@pytest.mark.parametrize(("name", "options"), list(zip(CELLS, OPTIONS, strict=True)))
def test_linen_rnn(name, options, tolerance):
    x = XS if options.get("time_major") else X
    check(*linen_function(nn.RNN(getattr(nn, name)(UNITS)), x, **options), tolerance=tolerance)


@pytest.mark.parametrize(("name", "options"), list(zip(CELLS[3::-1], OPTIONS, strict=False)))
def test_nnx_rnn(name, options, tolerance):
    x = XS if options.get("time_major") else X
    case = nnx_function(functools.partial(nnx_rnn, name), x, **options)
    check(*case, tolerance=tolerance, accelerate=through_nnx)


@pytest.mark.parametrize(("name", "options"), list(zip(CELLS[1:4], OPTIONS[::2], strict=True)))
def test_both_directions_share_a_launch(name, options, tolerance):
    x = XS if options.get("time_major") else X
    model = nn.Bidirectional(*(nn.RNN(getattr(nn, name)(UNITS)) for _ in range(2)))
    check(*linen_function(model, x, **options), tolerance=tolerance)


def test_nnx_bidirectional(tolerance):
    def make(rngs):
        return nnx.Bidirectional(nnx_rnn("GRUCell", rngs), nnx_rnn("GRUCell", rngs))

    case = nnx_function(make, X, seq_lengths=LENGTHS)
    check(*case, tolerance=tolerance, accelerate=through_nnx)


@pytest.mark.parametrize("name", CELLS)
def test_every_cell_is_fused_with_every_option(name, as_on_a_gpu):
    options = {"seq_lengths": LENGTHS, "return_carry": True, "time_major": True}
    dtype = None if name == "SimpleCell" else jnp.bfloat16  # whose carry Flax gives another type
    rnns = [nn.RNN(getattr(nn, name)(UNITS, dtype=dtype)) for _ in range(2)]
    f, *args = linen_function(nn.Bidirectional(*rnns), XS, **options)
    assert len(kernels_of(jc.accelerate(f), *args)) == 1


@pytest.mark.parametrize("name", ["OptimizedLSTMCell", "GRUCell"])
def test_mixed_precision(name, tolerance):
    model = nn.RNN(getattr(nn, name)(UNITS, dtype=jnp.bfloat16))
    check(*linen_function(model, X), tolerance=6e-2)


def test_unused_outputs_are_not_written(as_on_a_gpu):
    model = nn.Bidirectional(*(nn.RNN(nn.LSTMCell(UNITS)) for _ in range(2)))
    f, *args = linen_function(model, X, seq_lengths=LENGTHS)
    (launch,) = kernels_of(jc.accelerate(f), *args)
    assert launch.params["kernel"].problem.cell.output_count == 1


@pytest.mark.parametrize("is_bidirectional", [False, True])
def test_final_states_need_no_outputs(is_bidirectional, tolerance):
    rnns = [nn.RNN(nn.OptimizedLSTMCell(UNITS)) for _ in range(2)]
    model = nn.Bidirectional(*rnns) if is_bidirectional else rnns[0]
    x, lengths = normal(0, (5, 9, INPUTS)), np.array([9, 4, 1, 0, 12])
    apply, *args = linen_function(model, x, seq_lengths=lengths, return_carry=True)

    def f(*args):
        return apply(*args)[0]

    check(f, *args, tolerance=tolerance)
    (launch,) = kernels_of(jc.accelerate(f), *args)
    assert launch.params["kernel"].problem.cell.output_count == 0


class Resetting(nn.Module):
    @functools.partial(nn.scan, variable_broadcast="params", split_rngs={"params": False})
    @nn.compact
    def __call__(self, h, given):
        x, done = given
        h = jnp.where(
            done[:, None],
            nn.GRUCell(UNITS, parent=None).initialize_carry(jax.random.key(0), x.shape),
            h,
        )
        return nn.GRUCell(UNITS)(h, x)


@pytest.mark.parametrize("transform", [lambda module: module, nn.remat], ids=["plain", "remat"])
def test_linen_scan_with_resets(transform, tolerance):
    model, h = transform(Resetting)(), normal(1, (BATCH, UNITS))
    params = drawn_like(jax.eval_shape(model.init, jax.random.key(0), h, (XS, DONE)))
    check(lambda p, h, xs: model.apply(p, h, (xs, DONE)), params, h, XS, tolerance=tolerance)


def test_a_cell_under_remat(tolerance):
    check(*linen_function(nn.RNN(nn.remat(nn.LSTMCell)(UNITS)), X), tolerance=tolerance)


class NnxResetting(nnx.Module):
    def __init__(self, rngs):
        self.cell = nnx.GRUCell(INPUTS, UNITS, rngs=rngs)

    @nnx.remat
    def __call__(self, xs):
        @nnx.scan(in_axes=(None, nnx.Carry, 0, 0), out_axes=(nnx.Carry, 0))
        def steps(cell, h, x, done):
            return cell(jnp.where(done[:, None], 0, h), x)

        return steps(self.cell, jnp.ones((BATCH, UNITS)), xs, DONE)


def test_nnx_scan_with_resets(tolerance):
    check(*nnx_function(NnxResetting, XS), tolerance=tolerance, accelerate=through_nnx)


class Stateful(nnx.Module):
    def __init__(self, rngs):
        self.rnn = nnx_rnn("GRUCell", rngs)
        self.norm, self.dropout = nnx.BatchNorm(UNITS, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)

    def __call__(self, x, name="y"):
        y = self.dropout(self.norm(self.rnn(x)))
        setattr(self, name, nnx.Intermediate(y.mean()))
        return y


def state_of(model):
    return nnx.to_pure_dict(nnx.state(model, nnx.Not(nnx.RngKey)))


def _under_jax_jit(step):
    @jax.jit
    def pure(graph, state, x):
        model = nnx.merge(graph, state)
        return step(model, x), nnx.split(model)

    def call(model, x):
        result, (graph, state) = pure(*nnx.split(model), x)
        vars(model).update(vars(nnx.merge(graph, state)))
        return result

    return call


NNX_STEPS = {
    "nnx.jit": lambda loss: nnx.jit(nnx.value_and_grad(loss)),
    "jax.jit": _under_jax_jit,
    "eager": lambda loss: loss,
    "eager grad": nnx.value_and_grad,
}


@pytest.mark.parametrize("step", NNX_STEPS.values(), ids=NNX_STEPS)
def test_nnx_keeps_updates_to_state_and_random_streams(step, tolerance):
    def loss(model, x):
        return (model(x) ** 2).mean()

    def history(loss):
        model, call = Stateful(nnx.Rngs(0)), step(loss)
        return [jax.tree.leaves(call(model, X))[0] for _ in range(2)], state_of(model)

    assert_close(history(jc.accelerate(loss)), history(loss), 10 * tolerance)


NNX_PARTS = {
    "module": lambda model: model,
    "method": lambda model: model.__call__,
    "closure": lambda model: lambda *args, **kwargs: model(*args, **kwargs),
    "jitted": lambda model: functools.partial(
        nnx.jit(Stateful.__call__, static_argnames="name"), model
    ),
}


@pytest.mark.parametrize("part", NNX_PARTS.values(), ids=NNX_PARTS)
@pytest.mark.parametrize("around", [lambda f: f, nnx.jit], ids=["eager", "jit"])
def test_nnx_modules_methods_and_closures(part, around, as_on_a_gpu):
    def history(wrap):
        def run(model):
            f = wrap(part(model))
            first = f(X, name="z")
            model.eval()
            return first, f(X)

        model = Stateful(nnx.Rngs(0))
        return around(run)(model), state_of(model)

    assert_close(history(jc.accelerate), history(lambda f: f), 1e-4)


@pytest.mark.parametrize("around", [lambda f, x: f(x), jax.eval_shape], ids=["eager", "jit"])
def test_nnx_keeps_changes_to_attributes(around, as_on_a_gpu):
    @jc.accelerate
    def f(model, frozen, x):
        y = model(x) + frozen(x)
        model.eval()
        model.head = nnx.Linear(UNITS, 1, rngs=nnx.Rngs(0))
        return y.sum(), model.norm, nnx.pop(model, nnx.Intermediate)

    def loss(x):
        model = Stateful(nnx.Rngs(0))
        model.old, norm = nnx.Intermediate(x), model.norm
        total, returned, popped = f(model, frozen, x)
        assert returned is norm is model.norm and set(popped) == {"old", "y"}
        assert model.dropout.deterministic and not hasattr(model, "old")
        model.head.bias[...] += 1
        return total + model.head(norm.mean[...]).sum()

    frozen = nnx.Linear(INPUTS, UNITS, rngs=nnx.Rngs(0))
    with jax.checking_leaks():
        around(jax.grad(loss), X)
    frozen.bias[...] += 1


def test_nnx_still_refuses_a_change_from_another_trace(as_on_a_gpu):
    model = Stateful(nnx.Rngs(0))
    before = state_of(model)
    with pytest.raises(flax.errors.TraceContextError):
        jax.jit(jc.accelerate(lambda x: model(x)))(X)
    assert_identical(state_of(model), before)


def test_an_nnx_module_that_is_out_of_sight_runs_as_it_is(as_on_a_gpu):
    def history(wrap):
        class Registry:
            model = Stateful(nnx.Rngs(0))

        first, f = nnx.Dropout(0.5, rngs=nnx.Rngs(1)), wrap(lambda x: Registry.model(first(x)))
        return [f(X), f(X)], state_of(Registry.model)

    with pytest.warns(RuntimeWarning, match="TraceContextError") as warned:
        found = jax.jit(lambda: history(jc.accelerate))()
    assert len(warned) == 1
    assert_close([found, history(jc.accelerate)], [history(lambda f: f)] * 2, 1e-4)


@pytest.mark.parametrize("part", NNX_PARTS.values(), ids=NNX_PARTS)
def test_nnx_modules_are_explained_and_accelerated_twice(part, as_on_a_gpu):
    plain, model = Stateful(nnx.Rngs(0)), Stateful(nnx.Rngs(0))
    once = jc.accelerate(part(model))
    for f in (part(model), once):
        assert [entry.implementation for entry in jc.explain(f, X)] == ["fused"]
    twice = importlib.import_module("jax_cudnn.nnx").accelerate(once)
    assert_close([twice(X), twice(X)], [plain(X), plain(X)], 1e-4)


def test_an_accelerated_nnx_module_in_a_model_has_gradients(as_on_a_gpu):
    def gradients(wrap):
        model = nnx.Dict(rnn=nnx.data(wrap(nnx_rnn("GRUCell", nnx.Rngs(0)))))
        return jax.tree.leaves(nnx.jit(nnx.grad(lambda model: model.rnn(X).sum()))(model))

    assert_close(gradients(jc.accelerate), gradients(lambda model: model), 1e-4)


def test_an_eager_call_leaves_nnx_modules_to_their_trace(as_on_a_gpu):
    """Another thread may use one meanwhile, and one that the call makes outlives it."""
    given, made = nnx.BatchNorm(INPUTS, rngs=nnx.Rngs(0)), []

    def f(x):
        made.append(nnx.BatchNorm(INPUTS, rngs=nnx.Rngs(0)))
        with concurrent.futures.ThreadPoolExecutor() as pool:
            return pool.submit(given, x).result()

    assert_close(jc.accelerate(f)(X), made[0](X), 1e-6)
    assert_identical(given.mean[...], made[0].mean[...])
