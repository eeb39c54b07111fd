"""Fresh weights and states, and the errors that bad arguments get."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_cudnn as jc
from tests.rnn.cases import Case

WEIGHTS, X, (H, C) = Case(layers=2).operands()


def edited(**changes):
    parameters = WEIGHTS["layer_0"]["forward"] | changes
    return WEIGHTS | {"layer_0": {"forward": parameters}}


@pytest.mark.parametrize("implementation", [None, "xla", "cudnn"])
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"lengths": [1, 2]}, r"lengths must have shape \(3,\)"),
        ({"lengths": [1.0, 2.0, 3.0]}, "lengths must be integers"),
        ({"lengths": [1, 2, 7]}, r"lengths must lie in \[0, 6\]"),
        ({"lengths": [-1, 2, 3]}, r"lengths must lie in \[0, 6\]"),
        ({"lengths": [1, 2, 3], "mask": X[..., 0] > 0}, "lengths and mask"),
        ({"mask": X[..., 0] * 1j}, "mask must be real"),
        ({"resets": np.zeros((6, 3), bool)}, r"resets must have shape \(3, 6\)"),
        ({"time_major": "False"}, "time_major must be a static True or False"),
        ({"clip_nan": "no", "cell_clip": (0, 1)}, "clip_nan must be a static True or False"),
        ({"state": (H[:, :2], C)}, r"state h must have shape \(2, 3, 8\)"),
        ({"state": H}, r"state must be a pair \(h, c\)"),
        ({"state": (H, C.astype(int))}, "state c must have a floating dtype"),
        ({"x": X[..., :4]}, r"x must be \[\*batch, time, 5\]"),
        ({"x": X[0, 0]}, r"x must be \[\*batch, time, 5\]"),
        ({"x": X * 1j}, "x must be real"),
        ({"x": "text"}, "x must be an array"),
        ({"weights": Case("gru").operands()[0]}, "weights are for cell 'gru'"),
        ({"weights": Case(proj_size=9).operands()[0]}, "w_hr must project to at most"),
        ({"weights": [1]}, "weights must be a dict"),
        ({"weights": {}}, "weights lacks 'layer_0'"),
        ({"weights": {"layer_0": WEIGHTS["layer_0"], "layer_2": {}}}, "lacks 'layer_1'"),
        ({"weights": edited(bias=H)}, "has 'bias'"),
        ({"weights": edited(b_ih=np.zeros(8))}, r"\['b_ih'\] must have shape \(32,\)"),
        ({"weights": edited(w_hh=np.zeros((16, 8)))}, "w_hh must have 4"),
        ({"cell_clip": (1, -1)}, "cell_clip must be .* lo <= hi"),
        ({"cell_clip": 3}, "cell_clip must be static numbers"),
        ({"clip_nan": True}, "needs cell_clip"),
        ({"dropout": 0.5}, "needs a key"),
        ({"dropout": 0.5, "key": 3}, "key must be a single"),
        ({"dropout": 1.0}, r"dropout must lie in \[0, 1\)"),
        ({"dtype": jnp.int32}, "dtype must be float32"),
        ({"precision": "best"}, "precision must be"),
        ({"tuning": "time"}, "tuning must be"),
        ({"tuning": jc.Tuning(algorithm="quick")}, "tuning.algorithm must be one of"),
        ({"implementation": "cuda"}, "implementation must be one of"),
    ],
)
def test_bad_argument(implementation, arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        jc.lstm(**{"weights": WEIGHTS, "x": X, "implementation": implementation} | arguments)


def test_bad_activation():
    with pytest.raises(ValueError, match="activation must be one of"):
        jc.rnn(*Case("tanh").operands(), activation="gelu")


@pytest.mark.parametrize(
    "fields",
    [{"search": "guess"}, {"algorithm": 3}, {"workspace_limit": -1}, {"deterministic": "yes"}],
)
def test_bad_tuning(fields):
    with pytest.raises((ValueError, TypeError), match=next(iter(fields))):
        jc.Tuning(**fields)


def test_dropout_with_one_layer_warns():
    with pytest.warns(UserWarning, match="does nothing"):
        jc.lstm(*Case().operands(), dropout=0.5, key=jax.random.key(0))


@pytest.mark.parametrize(
    ("case", "message"),
    [
        (Case(dtype="float64").but(tuning=jc.Tuning(algorithm="persist_static")), "float64"),
        (Case(proj_size=4).but(tuning=jc.Tuning(algorithm="persist_small_h")), "projection"),
        (Case(proj_size=8), "narrower"),
        (Case().but(precision="BF16_BF16_F32_X3"), "precision"),
    ],
)
def test_cudnn_refuses_with_the_reason(x64, case, message):
    with pytest.raises(jc.UnsupportedError, match=message):
        case.run("cudnn", *case.operands())


def test_a_named_algorithm_is_not_dropped_for_another_implementation():
    case = Case(proj_size=4).but(tuning=jc.Tuning(algorithm="persist_static"))
    with pytest.raises(jc.UnsupportedError, match="can't run a projection"):
        case.run(None, *case.operands())


def test_cudnn_refuses_the_cpu():
    with jax.default_device(jax.devices("cpu")[0]), pytest.raises(jc.UnsupportedError, match="GPU"):
        jc.lstm(*Case(hidden=13).operands(), implementation="cudnn")


def test_tuning_passes_through_jit():
    run = jax.jit(lambda tuning: jc.lstm(WEIGHTS, X, tuning=tuning)[0])
    assert run(jc.Tuning(deterministic=True)).shape == (3, 6, 8)


def test_default_weights():
    weights = jc.init_weights(
        jax.random.key(0), "lstm", 5, 16, num_layers=2, bidirectional=True, proj_size=4
    )
    shapes = {"w_ih": (64, 8), "w_hh": (64, 4), "w_hr": (4, 16), "b_ih": (64,), "b_hh": (64,)}
    assert jax.tree.map(jnp.shape, weights["layer_1"]) == {"forward": shapes, "reverse": shapes}
    leaves = jax.tree.leaves(weights)
    assert all(0.2 < abs(each).max() <= 0.25 for each in leaves)
    assert len({float(each.ravel()[0]) for each in leaves}) == len(leaves)
    h, c = jc.init_state(weights, (7,), jnp.bfloat16)
    assert (h.shape, c.shape, c.dtype) == ((4, 7, 4), (4, 7, 16), jnp.bfloat16)


def test_initializers_apply_per_gate():
    parameters = jc.init_weights(
        jax.random.key(0),
        "lstm",
        3,
        8,
        forget_bias=1.5,
        input_init=lambda key, shape, dtype: jnp.full(shape, shape[0], dtype),
        recurrent_init=jax.nn.initializers.orthogonal(),
        bias_init=jax.nn.initializers.ones,
    )["layer_0"]["forward"]
    assert (parameters["w_ih"] == 3).all()
    for gate in np.split(np.asarray(parameters["w_hh"]), 4):
        np.testing.assert_allclose(gate @ gate.T, np.eye(8), atol=1e-5)
    total = parameters["b_ih"] + parameters["b_hh"]
    np.testing.assert_array_equal(total, np.repeat([2, 1.5, 2, 2], 8))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"cell": "mgu"}, "cell must be one of"),
        ({"hidden_size": 0}, "hidden_size must be at least 1"),
        ({"num_layers": 1.5}, "num_layers must be a static integer"),
        ({"proj_size": 9}, "proj_size must project to at most"),
        ({"cell": "gru", "proj_size": 2}, "proj_size is only for an LSTM"),
        ({"bias": False, "forget_bias": 1.0}, "forget_bias needs"),
    ],
)
def test_bad_sizes(arguments, message):
    defaults = {"cell": "lstm", "input_size": 3, "hidden_size": 8}
    with pytest.raises((ValueError, TypeError), match=message):
        jc.init_weights(jax.random.key(0), **defaults | arguments)
