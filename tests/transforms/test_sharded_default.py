"""The sharding tests again, for a choice that is still pending."""

import pytest
from jax.sharding import AxisType

from tests.transforms import test_sharding as shared
from tests.transforms.operations import OPERATIONS

pytestmark = [
    pytest.mark.parametrize("implementation", ["default"], indirect=True),
    # On these, None takes the loop, our three passes of a convolution on XLA, and "xla".
    pytest.mark.parametrize("name", ["lstm", "conv", "lrn-ctc"]),
]
each_axis_type = pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])


@pytest.fixture(autouse=True)
def _prefer_the_loop(monkeypatch):
    monkeypatch.setattr("jax_cudnn._select.rnns.fastest_first", lambda *_: ["loop"])


@each_axis_type
def test_vmap_over_a_sharded_axis(implementation, name, axis_type):
    shared.test_vmap_over_a_sharded_axis(implementation, OPERATIONS[name], axis_type)


@each_axis_type
def test_per_example_gradients(implementation, name, axis_type):
    shared.test_per_example_gradients_of_a_sharded_batch(
        implementation, OPERATIONS[name], axis_type
    )


def test_shard_map(implementation, name):
    shared.test_shard_map(implementation, OPERATIONS[name], check_vma=True)


def test_second_order_under_explicit_sharding(implementation, name):
    shared.test_second_order_under_explicit_sharding(implementation, OPERATIONS[name])
