"""`accelerate` as a wrapper: its arguments, its errors and its cache."""

import collections
import dataclasses
import gc
import traceback
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_cudnn as jc
from tests.accelerate.support import kernels_of
from tests.accelerate.test_walking import XS, R, layer
from tests.checks import assert_close

pytestmark = pytest.mark.usefixtures("as_on_a_gpu")


@dataclasses.dataclass
class Options:  # it has no hash
    scale: float


class Model:
    def __init__(self):
        self.r, self.traces = jnp.array(R), 0

    @jc.accelerate
    def __call__(self, xs):
        """Encodes."""
        self.traces += 1
        return layer(self.r, xs)


def test_what_is_no_array_passes_through():
    @jc.accelerate
    def f(xs, count, options, *, name, activation, is_last):
        for _ in range(count):
            xs = layer(R, options.scale * xs, activation)
        return {name: xs[-1] if is_last else xs, "rest": (options, count, None, np.arange(2))}

    options = Options(0.5)
    found = f(XS, 2, options, name="y", activation=jnp.sin, is_last=True)
    assert_close(found["y"], layer(R, 0.5 * layer(R, 0.5 * XS, jnp.sin), jnp.sin)[-1], 1e-4)
    assert found["rest"][0] is options and found["rest"][1:3] == (2, None)
    assert isinstance(found["rest"][3], np.ndarray)


def test_keys_and_constant_results_are_arrays():
    key, one = jc.accelerate(lambda key: (key, jnp.float32(1)))(jax.random.key(3))
    assert key == jax.random.key(3) and isinstance(one, jax.Array)


def test_a_method():
    model = Model()
    assert len(kernels_of(model, XS)) == 1
    assert (Model.__call__.__name__, Model.__call__.__doc__) == ("__call__", "Encodes.")
    assert_close(model(XS), layer(R, XS), 1e-4)
    assert model.traces == 1


def test_it_traces_and_compiles_once(caplog):
    traces = []

    def f(r, xs):
        traces.append(xs.shape)
        return jax.nn.relu(layer(r, xs) + layer(r, xs, jnp.sort)).sum()

    def calls():
        return jc.accelerate(f)(R, XS), jax.grad(jc.accelerate(f))(R, XS)

    calls(), jax.make_jaxpr(jc.accelerate(f))(R, XS)
    with jax.log_compiles():
        calls()
    assert not [each for each in caplog.messages if "Compiling" in each]
    jax.eval_shape(jc.accelerate(f), R, XS[:, :2])
    assert traces == [XS.shape, (9, 2, 8)]


def test_a_changed_argument_or_setting_is_traced_anew():
    f, x = jc.accelerate(lambda x, y: x * getattr(y, "scale", y)), jnp.ones((), int)
    assert [str(f(x, y)) for y in (1, 1.0, 0.0, -0.0)] == ["1", "1.0", "0.0", "-0.0"]
    options = Options(2)
    assert f(x, options) == 2
    options.scale = 3
    assert f(x, options) == 3
    last, queue = jc.accelerate(lambda x, queue: x * queue[-1]), collections.deque([2])
    assert last(x, queue) == 2
    queue.append(3)
    assert last(x, queue) == 3
    ours = jc.accelerate(layer)
    assert kernels_of(ours, R, XS)
    with jax.default_matmul_precision("BF16_BF16_F32"):
        assert not kernels_of(ours, R, XS)


def test_new_weights_in_an_object_are_seen():
    model = Model()
    closure = jc.accelerate(lambda: model.r.sum())
    model(XS), closure()
    model.r = -model.r
    assert_close((model(XS), closure()), (layer(-R, XS), -R.sum()), 1e-4)


def test_closed_over_tracers():
    model = Model()
    model(XS)

    def loss(r):
        model.r = r
        total, model.r = model(XS).sum(), None
        return total

    with jax.checking_leaks():
        found = [jax.jit(jax.grad(loss))(R), jax.grad(loss)(R)]
    assert_close(found, [jax.grad(lambda r: layer(r, XS).sum())(R)] * 2, 1e-4)


def test_the_cache_keeps_nothing_alive():
    model, xs = Model(), jnp.array(XS)
    model(xs)
    references = list(map(weakref.ref, (model, model.r, xs)))
    del model, xs
    gc.collect()
    assert [each() for each in references] == [None] * 3


def test_errors_keep_their_tracebacks():
    def faulty(x):
        raise KeyError("mine")

    with pytest.raises(KeyError, match="mine") as raised:
        jc.accelerate(lambda xs: layer(R, xs, faulty))(XS)
    assert {"layer", "step", "faulty"} <= {each.name for each in traceback.extract_tb(raised.tb)}
    with pytest.raises(jax.errors.TracerBoolConversionError, match=r"function <lambda> at .*test_"):
        jc.accelerate(lambda x: 1 if x else 0)(jnp.ones(()))
    with pytest.raises(TypeError, match="takes a function, got ndarray"):
        jc.accelerate(XS)


def test_without_jit_it_is_the_function():
    with jax.disable_jit():
        assert jc.accelerate(float)(jnp.ones(())) == 1
