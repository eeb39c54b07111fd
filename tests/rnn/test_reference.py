"""The reference against independent oracles: finite differences, and PyTorch."""

import jax
import jax.test_util
import numpy as np
import pytest

import jax_cudnn as jc
from tests.checks import assert_close, on_cpu_in_float64, with_gradients
from tests.rnn.cases import BOTH, MODES, Case

MASK = np.array([[1, 1, 0, 1], [0, 1, 1, 1]], bool)
SMALL = {"steps": 4, "batch": (2,), "inputs": 2, "hidden": 3, "dtype": "float64"}


@pytest.mark.parametrize(
    "case",
    [
        *(Case(mode, layers=2, directions=BOTH, **SMALL) for mode in MODES),
        Case(proj_size=2, options={"cell_clip": (-0.3, 0.4), "mask": MASK}, **SMALL),
        Case("gru", directions=BOTH, options={"resets": MASK[::-1], "mask": MASK}, **SMALL),
    ],
)
def test_finite_differences(case):
    with on_cpu_in_float64():
        function = jax.jit(lambda *operands: case.run("xla", *operands))
        jax.test_util.check_grads(function, case.operands(), order=1, eps=1e-6)


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize(
    "case",
    [
        *(Case(mode, layers=2, directions=BOTH) for mode in MODES),
        Case(steps=11, batch=(7,), inputs=5, hidden=3, proj_size=2),
        Case(hidden=10, proj_size=5, layers=2, directions=BOTH),
    ],
)
def test_pytorch(implementation, case):
    torch = pytest.importorskip("torch")
    weights, x, state = case.operands()
    kind, extra = {
        "lstm": (torch.nn.LSTM, {"proj_size": case.proj_size or 0}),
        "gru": (torch.nn.GRU, {}),
    }.get(case.mode, (torch.nn.RNN, {"nonlinearity": case.mode}))
    sizes = {"num_layers": case.layers, "bidirectional": case.directions == BOTH}
    module = kind(case.inputs, case.hidden, batch_first=True, **sizes, **extra)
    module.load_state_dict(jax.tree.map(torch.tensor, jc.interop.to_torch(weights)))
    tensors = jax.tree.map(lambda array: torch.tensor(array, requires_grad=True), (x, state))
    results = module(*tensors)
    sum(each.sin().sum() for each in jax.tree.leaves(results)).backward()
    dweights = jc.interop.from_torch({name: p.grad for name, p in module.named_parameters()})
    expected = (
        jax.tree.map(lambda tensor: tensor.detach().numpy(), results),
        (dweights, *jax.tree.map(lambda tensor: tensor.grad.numpy(), tensors)),
    )

    def loss(*operands):
        results = case.run(implementation, *operands)
        return sum(jax.numpy.sin(each).sum() for each in jax.tree.leaves(results)), results

    gradients, actual = jax.jit(jax.grad(loss, (0, 1, 2), has_aux=True))(weights, x, state)
    assert_close((actual, gradients), expected)


def test_clipping_by_hand():
    case = Case(steps=1, batch=(), options={"cell_clip": (-0.25, 0.125)})
    weights, x, (h, c) = case.operands()
    p = weights["layer_0"]["forward"]
    i, f, g, o = np.split(p["w_ih"] @ x[0] + p["w_hh"] @ h[0] + p["b_ih"] + p["b_hh"], 4)
    new_c = c[0].clip(-0.25, 0.125) / (1 + np.exp(-f)) + np.tanh(g) / (1 + np.exp(-i))
    new_c = new_c.clip(-0.25, 0.125)
    (y, (_, final_c)), _ = with_gradients(lambda *a: case.run("xla", *a))(weights, x, (h, c))
    assert_close((y[0], final_c[0]), (np.tanh(new_c) / (1 + np.exp(-o)), new_c))
