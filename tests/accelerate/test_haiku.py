"""Stock Haiku models."""

import jax
import jax.numpy as jnp
import pytest

import jax_cudnn as jc
from tests.accelerate.support import BATCH, DONE, UNITS, XS, check, drawn_like

hk = pytest.importorskip("haiku")

# Each core, and its launches.
CORES = {
    "LSTM": (lambda: hk.LSTM(UNITS), 1),
    "GRU": (lambda: hk.GRU(UNITS), 1),
    "VanillaRNN": (lambda: hk.VanillaRNN(UNITS), 1),
    "ResetCore": (lambda: hk.ResetCore(hk.LSTM(UNITS)), 1),
    "DeepRNN": (lambda: hk.DeepRNN([hk.LSTM(UNITS), jnp.tanh, hk.GRU(UNITS), hk.Linear(2)]), 2),
}


@pytest.mark.parametrize("name", CORES)
def test_dynamic_unroll(name, tolerance):
    make, launches = CORES[name]

    @hk.without_apply_rng
    @hk.transform
    def model(xs):
        core, inputs = make(), (xs, DONE) if name == "ResetCore" else xs
        return hk.dynamic_unroll(core, inputs, core.initial_state(BATCH), reverse=name == "GRU")

    params = drawn_like(jax.eval_shape(model.init, jax.random.key(0), XS))
    check(model.apply, params, XS, tolerance=tolerance, launches=launches)


@pytest.mark.parametrize("implementation", ["default", "xla"], indirect=True)
def test_inside_transform_is_an_error(implementation):
    model = hk.transform(jc.accelerate(lambda xs: hk.Linear(UNITS)(xs)))
    with pytest.raises(jc.UnsupportedError, match=r"inside hk.transform.*model.apply"):
        model.init(jax.random.key(0), XS)
