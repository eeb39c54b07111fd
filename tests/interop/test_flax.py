import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_cudnn as jc
from tests.interop.support import HIDDEN, INPUT, X, assert_close, assert_same, randomized

nn = pytest.importorskip("flax.linen")
nnx = pytest.importorskip("flax.nnx")

CELLS = {"LSTMCell": jc.lstm, "OptimizedLSTMCell": jc.lstm, "GRUCell": jc.gru, "SimpleCell": jc.rnn}


def linen_variables(module):
    return randomized(jax.eval_shape(module.init, jax.random.key(0), X))


def nnx_cell(name, size=INPUT, seed=0, **options):
    zeros = {"kernel_init": nnx.initializers.zeros, "recurrent_kernel_init": nnx.initializers.zeros}
    cell = getattr(nnx, name)(size, HIDDEN, rngs=nnx.Rngs(0), **zeros, **options)
    nnx.update(cell, jax.tree.map(jnp.asarray, randomized(nnx.state(cell, nnx.Param), seed)))
    return cell


@pytest.mark.parametrize("name", CELLS)
def test_a_bidirectional_stack_in_linen(name):
    def layer():
        return nn.Bidirectional(*(nn.RNN(getattr(nn, name)(HIDDEN)) for _ in range(2)))

    module = nn.Sequential([layer(), layer()])
    variables = linen_variables(module)
    weights = jc.interop.from_flax(module.bind(variables))
    assert_close(CELLS[name](weights, X)[0], module.apply(variables, X))
    assert_same(jc.interop.from_flax(list(variables["params"].values())), weights)


@pytest.mark.parametrize("name", CELLS)
def test_a_bidirectional_stack_in_nnx(name):
    def layer(size):
        return nnx.Bidirectional(*(nnx.RNN(nnx_cell(name, size, size + n)) for n in range(2)))

    module = nnx.Sequential(layer(INPUT), layer(2 * HIDDEN))
    weights = jc.interop.from_flax(module)
    assert_close(CELLS[name](weights, X)[0], module(X))
    for source in (
        module.layers,
        nnx.state(module),
        nnx.to_pure_dict(nnx.state(module, nnx.Param)),
    ):
        assert_same(jc.interop.from_flax(source), weights)


def test_cells_that_a_compact_module_owns():
    class Model(nn.Module):
        @nn.compact
        def __call__(self, x):
            return nn.Bidirectional(nn.RNN(nn.GRUCell(HIDDEN)), nn.RNN(nn.GRUCell(HIDDEN)))(x)

    variables = linen_variables(Model())
    with pytest.raises(ValueError, match=r"'GRUCell_0', 'GRUCell_1'.*Pick the cells out"):
        jc.interop.from_flax(variables)
    sides = dict(zip(("forward", "reverse"), variables["params"].values(), strict=True))
    assert_close(jc.gru(jc.interop.from_flax(sides), X)[0], Model().apply(variables, X))


def test_partitioned_parameters():
    init = nn.with_partitioning(nn.initializers.normal(), (None, None))
    variables = linen_variables(nn.RNN(nn.GRUCell(HIDDEN, kernel_init=init)))
    assert_same(jc.interop.from_flax(variables), jc.interop.from_flax(nn.unbox(variables)))


def test_a_reversed_relu_rnn():
    cell = nnx_cell("SimpleCell", activation_fn=nnx.relu)
    module = nnx.RNN(cell, reverse=True, keep_order=True)
    with pytest.raises(ValueError, match="pass activation='relu' both here and to"):
        jc.interop.from_flax(module)
    weights = jc.interop.from_flax(module, activation="relu")
    assert_close(jc.rnn(weights, X, activation="relu")[0], module(X))


def test_a_bidirectional_overrides_its_rnns_directions():
    module = nnx.Bidirectional(*(nnx.RNN(nnx_cell("GRUCell"), reverse=r) for r in (True, False)))
    assert_close(jc.gru(jc.interop.from_flax(module), X)[0], module(X))


def test_other_functions_are_refused():
    rnn = nnx.RNN(nnx_cell("GRUCell"))
    from_ones = nn.RNN(nn.GRUCell(HIDDEN, carry_init=nn.initializers.ones))
    for source, message in [
        (nnx_cell("GRUCell", gate_fn=nnx.hard_sigmoid), "gate_fn is hard_sigmoid"),
        (nnx_cell("OptimizedLSTMCell", activation_fn=nnx.relu), "activation_fn is relu"),
        (nnx_cell("SimpleCell", activation_fn=nnx.gelu), "activation_fn is gelu"),
        (nnx_cell("SimpleCell", residual=True), "residual=True"),
        (nnx.RNN(rnn.cell, reverse=True), "without keep_order=True"),
        ({"forward": nnx.RNN(rnn.cell, reverse=True, keep_order=True)}, "no forward direction"),
        (nnx.Bidirectional(rnn, rnn, merge_fn=jnp.add), "merge_fn is add"),
        (nnx.Sequential(rnn, nnx.RNN(rnn.cell, time_major=True)), "run along different axes"),
        (from_ones.bind(linen_variables(from_ones)), "carry_init doesn't give zeros"),
        (linen_variables(nn.RNN(nn.MGUCell(HIDDEN))), "which no LSTM, GRU or plain RNN has"),
    ]:
        with pytest.raises(ValueError, match=message):
            jc.interop.from_flax(source)


def test_modules_that_hide_their_function_are_refused():
    class GRUCell(nnx.GRUCell):
        pass

    with pytest.raises(TypeError, match=r"Flax's own .* got .*test_flax\.GRUCell"):
        jc.interop.from_flax(GRUCell(INPUT, HIDDEN, rngs=nnx.Rngs(0)))
    with pytest.raises(TypeError, match=r"module\.bind\(variables\)"):
        jc.interop.from_flax(nn.GRUCell(HIDDEN))


def test_a_missing_or_misshapen_tensor_is_named():
    cell = linen_variables(nn.RNN(nn.LSTMCell(HIDDEN)))["params"]["cell"]
    for source, message in [
        ({name: cell[name] for name in cell if name != "ig"}, "source lacks 'ig'"),
        (cell | {"hf": {"kernel": cell["hf"]["kernel"]}}, r"source\['hf'\] lacks 'bias'"),
        (cell | {"io": {"kernel": np.zeros((2, 2))}}, r"\['io'\]\['kernel'\] has shape \(2, 2\)"),
        (cell | {"ii": cell["ii"] | {"bias": np.ones(HIDDEN)}}, r"\['ii'\] has a bias"),
    ]:
        with pytest.raises(ValueError, match=message):
            jc.interop.from_flax(source)


def test_a_dense_layer_with_more_than_kernel_and_bias_is_refused():
    cell = nnx_cell("GRUCell")
    cell.dense_i = nnx.LoRALinear(INPUT, 3 * HIDDEN, lora_rank=2, rngs=nnx.Rngs(0))
    with pytest.raises(TypeError, match=r"dense_i must be Flax's own Linear, got .*LoRALinear"):
        jc.interop.from_flax(cell)
    with pytest.raises(ValueError, match=r"\['dense_i'\] has 'lora'"):
        jc.interop.from_flax(nnx.state(cell))


def test_converting_inside_the_loss_trains_a_gru_as_flax_does():
    module = nn.RNN(nn.GRUCell(HIDDEN))
    variables = linen_variables(module)
    ours = jax.jit(jax.grad(lambda v: jc.gru(jc.interop.from_flax(v), X)[0].sum()))(variables)
    assert_close(ours, jax.jit(jax.grad(lambda v: module.apply(v, X).sum()))(variables))
