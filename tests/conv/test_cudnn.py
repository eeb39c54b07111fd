"""What only cuDNN has: plans and their limits, determinism, and very large tensors."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_cudnn as jc
from tests.checks import assert_close, check_against_reference, normal, run_python
from tests.conv.cases import check, drop_in

pytestmark = pytest.mark.gpu


def plans_after(batch, *more_shapes, **tuning):
    """The latest plan of each pass, for a problem that its batch size tells apart."""
    shapes = (batch, 16, 16, 32), (3, 3, 32, 32), *more_shapes
    check(jc.conv, shapes, "cudnn", "bfloat16", tuning=jc.Tuning(**tuning))
    own = [plan for plan in jc.plans() if f"x=[{batch},32,16,16]" in plan.problem]
    return {plan.algorithm.partition(":")[0]: plan for plan in own}


def test_the_search_takes_the_fastest():
    plans = plans_after(5)
    assert set(plans) == {"forward", "backward_data", "backward_weights"}
    for plan in plans.values():
        assert plan.algorithm == min(plan.candidates, key=plan.candidates.get)


def test_heuristics_time_nothing():
    assert [plan.candidates for plan in plans_after(6, search="heuristic").values()] == [{}] * 3


def test_workspace_limit():
    assert [plan.workspace_bytes for plan in plans_after(7, workspace_limit=0).values()] == [0] * 3


def test_fused_and_separate_epilogues_can_each_be_named():
    candidates = plans_after(9, (32,))["forward"].candidates
    for is_fused in (True, False):
        name = next(name for name in candidates if name.endswith("_fused") == is_fused)
        assert plans_after(9, (32,), algorithm=name)["forward"].algorithm == name


def test_every_engine_gives_the_weight_gradient_under_uneven_padding():
    def run(**tuning):
        shapes, padding = ((11, 6, 10, 16), (4, 4, 16, 16)), ((2, 1), (3, 0))
        check(jc.conv, shapes, "cudnn", padding=padding, tuning=jc.Tuning(**tuning))

    run()
    *_, plan = (each for each in jc.plans() if each.algorithm.startswith("backward_weights"))
    one_of_each = {name.partition("_k")[0]: name for name in plan.candidates}
    assert one_of_each
    for name in one_of_each.values():
        run(algorithm=name, search="heuristic")


def test_an_engine_that_gives_wrong_numbers_never_runs():
    # On an H100, cuDNN 9.19's fastest weight gradient for this problem is wrong.
    operands = normal(0, (1, 40, 9, 13, 15), "bfloat16"), normal(1, (80, 8, 1, 3, 4), "bfloat16")

    def run(**tuning):
        conv = drop_in(
            "conv_general_dilated",
            window_strides=(1, 1, 2),
            padding=((0, 0), (0, 0), (3, 3)),
            rhs_dilation=(1, 2, 1),
            feature_group_count=5,
            precision="highest",
            tuning=jc.Tuning(**tuning),
        )
        check_against_reference(conv, operands, "cudnn", "bfloat16")

    run()
    run(search="heuristic")
    run(deterministic=True)
    try:
        run(algorithm="backward_weights:eng70")
    except jax.errors.JaxRuntimeError as error:
        assert re.search("gives wrong numbers|offers no algorithm named", str(error))


def test_an_unknown_algorithm_is_an_error():
    with pytest.raises(jax.errors.JaxRuntimeError, match="no algorithm named forward:nothing"):
        plans_after(10, algorithm="forward:nothing")


def test_deterministic_gradients_repeat_across_processes():
    program = """
import jax, jax_cudnn as jc
x = jax.random.normal(jax.random.key(0), (1, 2048, 2048, 1))
conv = lambda w: jc.conv(x, w, implementation="cudnn", tuning=jc.Tuning(deterministic=True))
dw = jax.jit(lambda: jax.vjp(conv, x[0, :3, :3, None])[1](x[:, ::-1])[0])()
print(jax.device_get(dw).tobytes().hex())
"""
    assert run_python("-c", program) == run_python("-c", program)


def test_more_than_2_to_the_31_elements():
    # x and dy are zero but for a corner past the 2^31st element, which keeps the reference small.
    rng = np.random.default_rng(0)
    shapes = (1, 8, 8, 514), (3, 3, 514, 2), (1, 8, 8, 2)
    x, w, dy = (rng.integers(-2, 3, shape).astype(np.float16) for shape in shapes)
    x[:, :2] = x[:, :, :2] = dy[:, :2] = dy[:, :, :2] = 0

    def corners(x, w, dy, margin, implementation):
        x, dy = (jnp.pad(each, ((0, 0), (margin, 0), (margin, 0), (0, 0))) for each in (x, dy))
        tuning = jc.Tuning(search="heuristic")
        y, pullback = jax.vjp(
            lambda *a: jc.conv(*a, implementation=implementation, tuning=tuning), x, w
        )
        dx, dw = pullback(dy)
        counts = [(each != 0).sum() for each in (y, dx)]
        return y[:, -8:, -8:], dx[:, -8:, -8:], dw, counts

    actual = jax.jit(corners, static_argnums=(3, 4))(x, w, dy, 2040, "cudnn")
    with jax.default_device(jax.devices("cpu")[0]):
        assert_close(actual, corners(x, w, dy, 0, "xla"), "float16")
