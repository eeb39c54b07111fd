"""Each pass of the loop compiler, on the form that it prints."""

import ast
import functools
import inspect
import pathlib
import re

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import jax_cudnn as jc
from jax_cudnn._scan import passes, pipeline
from jax_cudnn._scan.ir.body import NotACell
from jax_cudnn._scan.ir.region import Region
from jax_cudnn._scan.passes.canonicalize import canonicalize
from jax_cudnn._scan.passes.partition import partition
from jax_cudnn._scan.passes.unpack_carries import unpack_carries
from tests.scan.bodies import both, clip_gradient


def source_of(step, state=(3, 8), x=(3, 8), *constants):
    """`step` takes the constants, the state and the input, whose shapes these are."""

    def run(constants, h, xs):
        return lax.scan(lambda h, x: step(*constants, h, x), h, xs)

    h, xs = jnp.zeros(state), jnp.zeros((9, *x))
    return pipeline.source_of_scan(
        jax.make_jaxpr(run)(list(map(jnp.zeros, constants)), h, xs).eqns[0]
    )


def after(name, *loop):
    """The lines that the loop's first cell prints after that pass."""
    parts = partition(canonicalize(source_of(*loop)))
    form = Region(parts, next(cycle for cycle in parts.cycles if cycle.needs_kernel))
    for apply in pipeline.CELL_PASSES:
        form = apply(form)
        if apply.__name__ == name:
            return str(form).splitlines()


def lines(text):
    return inspect.cleandoc(text).splitlines()


def gru(w, r, h, x):
    xz, xr, xn = jnp.split(x @ w, 3, -1)
    hz, hr, hn = jnp.split(h @ r, 3, -1)
    n = jnp.tanh(xn + jax.nn.sigmoid(xr + hr) * hn)
    return both(n + jax.nn.sigmoid(xz + hz) * (h - n))


GRU = gru, (32, 64), (32, 16), (16, 192), (64, 192)


def elman(r, b, h, x):
    return both(lax.tanh(x + (h @ r + b)))


ELMAN = elman, (16, 16), (16, 16), (16, 16), (1, 16)


def test_no_pass_imports_another():
    for path in pathlib.Path(passes.__file__).parent.glob("*.py"):
        imports = (
            n for n in ast.walk(ast.parse(path.read_text())) if isinstance(n, ast.ImportFrom)
        )
        assert not [node.module for node in imports if "_scan.passes" in node.module], path


def test_canonicalize_inlines_calls_and_drops_dead_code():
    step = jax.checkpoint(lambda h, x: (lax.cos(h), jax.jit(lax.sin)(h + x), None)[1:])
    assert str(canonicalize(source_of(step))).splitlines() == lines("""
        carries h0:f32[3,8]
        inputs x0:f32[3,8]
          v0:f32[3,8] = add h0 x0
          v1:f32[3,8] = sin v0
        carries v1""")


def test_canonicalize_writes_a_matmul_with_a_vector_as_a_sum():
    body = canonicalize(
        source_of(lambda v, h, x: (x * (h @ v)[:, None], None), (3, 8), (3, 8), (8,))
    )
    assert "reduce_sum" in str(body) and "dot_general" not in str(body)


@pytest.mark.parametrize(("batch", "is_exact"), [(3, True), (16, False)])
def test_canonicalize_marks_a_narrow_matmul(batch, is_exact):
    body = canonicalize(source_of(elman, (batch, 16), (batch, 16), (16, 16), (1, 16)))
    assert ("dot_general h0 c0  # exact" in str(body)) == is_exact


def test_unpack_carries_gives_each_layer_its_own():
    def stack(h, x):
        first = lax.tanh(h[0] + x)
        return jnp.stack([first, lax.sin(h[1] + first)]), None

    body = canonicalize(unpack_carries(source_of(stack, (2, 3, 8))))
    assert str(body).splitlines()[0] == "carries h0:f32[3,8] h1:f32[3,8]"
    with pytest.raises(NotACell):
        unpack_carries(source_of(*ELMAN))


def test_partition_hoists_all_that_is_on_no_cycle():
    def step(a, h, x):
        h = lax.tanh(h * lax.exp(a) + lax.sin(x))
        return h, lax.cond(x[0, 0] > 0, lax.cos, lax.neg, h)

    printed = str(partition(canonicalize(source_of(step, (3, 8), (3, 8), (3, 8))))).splitlines()
    titles = [line for line in printed if not line.startswith(" ")]
    assert titles == ["once", "all steps at once", "step by step", "cycle h0 -> v4, giving v4"]
    firsts = [printed[printed.index(title) + 1].split()[2] for title in titles]
    assert firsts == ["exp", "sin", "cond", "mul"]


def test_fuse_producers_takes_pointwise_work_into_a_cell_with_no_matmul():
    assert after("fuse_producers", lambda h, x: both(h * lax.exp(x))) == lines("""
        cycle h0 -> v1, giving v1
          v0:f32[3,8] = exp x0
          v1:f32[3,8] = mul h0 v0""")
    beside_a_matmul = lambda r, h, x: both(h @ r * lax.exp(x))  # noqa: E731
    assert "exp" not in str(after("fuse_producers", beside_a_matmul, (3, 8), (3, 8), (8, 8)))


def test_check_operations_blames_the_line():
    with pytest.raises(NotACell, match=r"the operation cumsum.*test_passes.py:\d+"):
        after("check_operations", lambda h, x: both(lax.cumsum(h, 1) + x))


def test_batch_axes_follows_a_transpose_and_tells_members_apart():
    def step(r, h, x):
        return both(jnp.einsum("pgh,bph->pgb", r, h).transpose(2, 0, 1) + x)

    printed = after("batch_axes", step, (3, 5, 8), (3, 5, 8), (5, 8, 8))
    assert printed[-2:] == ["batch axis h0.0 v0.2 v1.0 v2.0", "member axis h0.1 v0.0 v1.1 v2.1"]


def test_external_inputs_looks_through_a_split_to_the_matmul():
    assert after("external_inputs", *GRU)[-6:] == lines("""
        external
          k0 = x0
          k1 = matmul k0[0:16] c0
        v2 is k1[64:128]
        v3 is k1[128:192]
        v1 is k1[0:64]""")


def test_custom_derivatives_makes_one_operation_of_a_call():
    softly = jax.custom_jvp(lambda v: lax.sin(lax.exp(v)))
    softly.defjvps(lambda dv, *_: dv)
    printed = after("custom_derivatives", lambda h, x: both(softly(clip_gradient(h + x))))
    assert printed[-2:] == ["v1 is custom_vjp()", "v2 is custom_jvp(exp sin)"]


def test_element_graph_has_no_moves():
    def swapped(h, x):
        a, b = jnp.split(h, 2, -1)
        return jnp.concatenate([lax.sin(b), a], -1), None

    assert after("element_graph", swapped) == lines("""
        e[0:8] = carry 0
        e[8:12] = sin e[4:8]
        e[12:20] = update e[0:8] e[8 of 0:12]""")


def test_find_units_sorts_the_elements_into_heads_and_columns():
    def normalised(h, x):
        heads = h.reshape(3, 2, 4)
        return (heads / heads.sum(-1, keepdims=True)).reshape(3, 8), None

    assert after("find_units", normalised) == lines("""
        u0[2,4] = carry 0
        u1[2,4] = into reduce_sum u0
        u2[2,1] = from reduce_sum
        u3[2,4] = div u0 u2
        u4[2,4] = update u0 u3""")


def test_scalarize_writes_one_unit_s_work():
    assert after("scalarize", *ELMAN) == lines("""
        t0 = old[0]
        t1 = matmul c0[0:16] t0
        t2 = k0[0:16]
        t3 = add t1 t2
        t4 = k1[0:16]
        t5 = add t4 t3
        t6 = tanh t5
        states t6
        outputs t6""")


def test_fold_sums_joins_the_input_and_the_bias_to_the_matmul():
    assert after("fold_sums", *ELMAN) == lines("""
        t0 = old[0]
        t1 = matmul c0[0:16] t0
        t2 = sum k1[0:16] bias k0[0:16] t1
        t3 = tanh t2
        states t3
        outputs t3""")


def test_fold_sums_masks_idle_units():
    assert "constant unit number" in str(
        after("fold_sums", lambda h, x: both(h / x), (3, 5), (3, 5))
    )
    assert "unit number" not in str(after("fold_sums", lambda h, x: both(h / x)))


def test_build_cell_makes_one_stage_of_a_gru_s_three_gates():
    printed = after("build_cell", *GRU)
    assert printed[:5] == lines("""
        cell of 1 x 64 units, float32, quick
        sums[0] = sum k1[0:64]
        sums[1] = sum k1[64:128]
        sums[2] = sum k1[128:192]
        sums[3] = sum""")
    assert printed[5].endswith("into sums 0 1 3") and printed.count("exchange t0") == 1


def test_index_maps_keeps_the_gates_of_one_matmul_in_one_array():
    assert after("index_maps", *GRU)[5:7] == ["reads 3 x float32", "writes float32"]


def test_index_maps_takes_arrays_apart_and_in_their_own_dtype():
    def step(h, x):
        h = lax.sin(x[0]).astype(jnp.bfloat16).astype(h.dtype) * h + lax.sort(x[1])
        return h, h.astype(jnp.float16)

    printed = after("index_maps", step, (3, 8), (2, 3, 8))
    assert printed[3:6] == ["reads 1 x bfloat16", "reads 1 x float32", "writes float16"]
    assert sum("stands for" in line for line in printed) == 2


def explained(step, xs):
    return jc.explain(lambda xs: lax.scan(step, xs[0], xs), xs)


def test_the_dump_has_each_form_the_source_and_the_decision(tmp_path, monkeypatch):
    monkeypatch.setenv("JAX_CUDNN_DUMP_DIR", str(tmp_path / "new"))
    explained(lambda h, x: both(lax.tanh(h + x)), jnp.ones((9, 3, 8)))
    (folder,) = (tmp_path / "new").iterdir()
    files = {path.name[3:]: path.read_text() for path in sorted(folder.iterdir())}
    of_cell = (f"{apply.__name__}.txt" for apply in pipeline.CELL_PASSES)
    of_loop = "jaxpr.txt", "canonicalize.txt", "partition.txt"
    assert list(files) == [*of_loop, *of_cell, "cell.cu", "inference-9-steps.txt"]
    assert folder.name.startswith("test_passes.py-")
    assert "Tanh" in files["cell.cu"] and "fused" in files["inference-9-steps.txt"]


def test_the_dump_of_a_declined_loop_ends_with_the_reason(tmp_path, monkeypatch):
    monkeypatch.setenv("JAX_CUDNN_DUMP_DIR", str(tmp_path))
    (entry,) = explained(lambda h, x: both(jnp.fft.irfft(jnp.fft.rfft(h + x))), jnp.ones((9, 3, 8)))
    assert max(tmp_path.glob("*/*")).read_text() == f"{entry.reason}\n"


def test_a_dump_that_can_t_be_written_changes_nothing_else(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("JAX_CUDNN_DUMP_DIR", str(tmp_path / "file"))
    with pytest.warns(RuntimeWarning, match="can't write to JAX_CUDNN_DUMP_DIR"):
        (entry,) = explained(lambda h, x: both(lax.tanh(h + x)), jnp.ones((9, 3, 8)))
    assert entry.implementation == "fused"


def test_the_design_document_quotes_the_real_forms(tmp_path, monkeypatch):
    monkeypatch.setenv("JAX_CUDNN_DUMP_DIR", str(tmp_path))
    operands = map(jnp.ones, [(16, 192), (64, 192), (32, 64), (100, 32, 16)])
    jc.explain(lambda w, r, h, xs: lax.scan(functools.partial(gru, w, r), h, xs), *operands)
    printed = {line for path in tmp_path.glob("*/*") for line in path.read_text().splitlines()}
    design = (pathlib.Path(__file__).parents[2] / "docs" / "design.md").read_text("utf-8")
    quoted = "".join(re.findall(r"```text\n(.*?)```", design, re.DOTALL)).splitlines()
    assert len(quoted) > 30 and {line.strip() for line in set(quoted) - printed} == {"..."}
