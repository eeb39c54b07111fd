"""Checks seeded random problems of every operation against float64, on poisoned memory."""

import functools
import traceback
from collections.abc import Callable

# The tests' settings, before JAX starts.
import tests.conftest  # noqa: F401

# isort: split
from stress import problems, rnn_problems
from stress.dice import Dice
from stress.jobs import Outcome, run_jobs
from stress.judge import Problem, judge, poison_memory
from tests import test_ctc
from tests.conv import depthwise_cases

Check = Callable[[int, str | None], Outcome]  # of a seed and an implementation
# So many of the default problems may have a miss that rounding explains. More is a loss of digits.
MOST_EXCUSED_PROBLEMS = 2


def judged(draw: Callable[[int, str | None], Problem]) -> Check:
    return lambda seed, implementation: judge(draw(seed, implementation), implementation)


def asserted(check: Callable[[int, str | None], None]) -> Check:
    def outcome(seed: int, implementation: str | None) -> Outcome:
        poison_memory()
        check(seed, implementation)
        return "passed", ""

    return outcome


CHECKS = {
    "small rnn": judged(rnn_problems.small),
    "tuned rnn": judged(rnn_problems.tuned),
    "wide rnn": judged(rnn_problems.wide),
    "rnn": judged(rnn_problems.by_default),
    "general conv": judged(problems.general_conv),
    "conv": judged(problems.conv),
    "depthwise": judged(functools.partial(problems.conv, is_depthwise=True)),
    "tiled depthwise": asserted(depthwise_cases.check_random_problem),
    "ctc": judged(problems.ctc),
    "ctc against optax": asserted(test_ctc.check_random_batch),
    "lrn": judged(problems.lrn),
}
# Problems take these in turn, with one of the implementations. A seed also picks the dtype and the
# like by its remainder, so their number shares no factor with 2, 3 or 7.
TURNS = [
    ("small rnn", ["cudnn"]),
    ("general conv", ["cudnn"]),
    ("small rnn", ["fused"]),
    ("conv", ["cudnn"]),
    ("tuned rnn", ["cudnn"]),
    ("depthwise", ["fused"]),
    ("tuned rnn", ["fused"]),
    ("ctc", ["cudnn"]),
    ("wide rnn", ["fused"]),
    ("lrn", ["cudnn"]),
    ("rnn", [None]),
    ("tiled depthwise", ["fused"]),
    ("conv", [None]),
    ("small rnn", ["cudnn", "fused"]),
    ("general conv", ["cudnn", "cudnn", "cudnn", None, "xla"]),
    ("tuned rnn", ["fused"]),
    ("conv", ["cudnn", "cudnn", "xla"]),
    ("wide rnn", [None, None, "cudnn"]),
    ("depthwise", [None, None, "cudnn", "xla"]),
    ("ctc", [None, None, "xla"]),
    ("tiled depthwise", ["fused"]),
    ("rnn", ["xla", "xla", None]),
    ("lrn", ["cudnn", None, "xla"]),
    ("depthwise", ["fused"]),
    ("ctc against optax", ["cudnn", "cudnn", None]),
]


def turn_of(number: int) -> tuple[str, str | None]:
    kind, implementations = TURNS[number % len(TURNS)]
    return kind, Dice(number, 4).pick(*implementations)


def kind_of(number: int) -> str:
    return "{} on {}".format(*turn_of(number))


def check(number: int) -> Outcome:
    kind, implementation = turn_of(number)
    try:
        verdict, report = CHECKS[kind](number, implementation)
    except Exception:
        verdict, report = "failed", traceback.format_exc()
    return verdict, report and f"problem {number} ({kind_of(number)}): {report}"


if __name__ == "__main__":
    run_jobs(
        "sweep", __doc__, check, count=1500, kind_of=kind_of, most_excused=MOST_EXCUSED_PROBLEMS
    )
