"""The sweep's problems and verdicts, on the stand-in."""

import numpy as np
import pytest

from stress import sweep
from tests.checks import assert_close

pytestmark = pytest.mark.parametrize("implementation", ["stand-in"], indirect=True)


@pytest.mark.parametrize("job", range(5, 12))
def test_a_problem_of_each_kind_with_options(implementation, job):
    assert sweep.check(job) == ("passed", "")


@pytest.mark.parametrize(
    ("ours", "plain", "verdict"),
    [
        (0.01, 0, "failed"),
        (0.01, 0.008, "beyond the dtype"),
        (0.1, 0.008, "failed"),
        (np.nan, 0.008, "failed"),
        (np.nan, np.nan, "failed"),
    ],
)
def test_a_miss_is_excused_only_near_that_of_plain_jax(
    implementation, monkeypatch, ours, plain, verdict
):
    def run(seed, name):
        assert_close(1.0 + (plain if name == "xla" else ours), 1.0)

    monkeypatch.setattr(sweep, "CHECKS", [("made up", implementation, run)])
    assert sweep.check(0)[0] == verdict
