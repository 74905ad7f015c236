"""Programs as Hypothesis draws them. A seed and a number always give the same one."""

import contextlib
import random

from hypothesis import HealthCheck, Phase, Verbosity, given, settings
from hypothesis import strategies as st
from hypothesis.database import InMemoryExampleDatabase

from tests.random_programs.attention import Attention
from tests.random_programs.expressions import Expressions
from tests.random_programs.idioms import Idiom
from tests.random_programs.layers import Layer
from tests.random_programs.products import Product
from tests.random_programs.recurrences import Recurrences
from tests.random_programs.selections import Selections

SCHEDULES = ("map", "reduce", "contract", "stream")
FAMILIES = (*SCHEDULES, "select")
_ENTROPY_BYTES = 8192


@st.composite
def programs(draw, schedule, large=False):
    """Large sizes fill a GPU's tiles, and would be slow to interpret."""
    if schedule == "select":
        return Selections(draw, large).program(schedule)
    if schedule == "scan":
        return Recurrences(draw, large).program(schedule)
    if draw(st.sampled_from((False, False, True))):
        return Layer(draw, large, schedule).program(schedule)
    if schedule in ("map", "reduce"):
        writer = draw(st.sampled_from((Expressions, Idiom)))
        return writer(draw, large, reduces=schedule == "reduce").program(schedule)
    return (Attention if schedule == "stream" else Product)(draw, large).program(schedule)


def numbered(seed, number, schedule, large=False):
    drawn = []
    _property(programs(schedule, large), drawn.append).hypothesis.fuzz_one_input(_entropy(seed, number))
    return drawn[0]


def shrunk(seed, number, schedule, fails, large=False):
    """The simplest program that Hypothesis reaches from that one for which `fails` still holds."""
    failing = []

    def check(program):
        if fails(program):
            failing.append(program)
            raise _Failed

    # Hypothesis takes a stored example that replays exactly to be shrunk already, so the replay draws once more.
    longer = st.tuples(
        programs(schedule, large), st.just(None).flatmap(lambda _: st.booleans() if failing else st.none())
    )
    test = _property(longer.map(lambda pair: pair[0]), check)
    with contextlib.suppress(_Failed):
        test.hypothesis.fuzz_one_input(_entropy(seed, number))
    with contextlib.suppress(_Failed):
        test() if failing else None
    return failing[-1] if failing else None


class _Failed(Exception):
    pass


def _entropy(seed, number):
    """Hypothesis's own search favours near copies of its last example, and changes with the code that is imported."""
    return random.Random(f"{seed} {number}").randbytes(_ENTROPY_BYTES)


def _property(strategy, check):
    @settings(
        database=InMemoryExampleDatabase(),
        derandomize=False,
        deadline=None,
        phases=(Phase.reuse, Phase.shrink),
        suppress_health_check=list(HealthCheck),
        verbosity=Verbosity.quiet,
    )
    @given(strategy)
    def test(program):
        check(program)

    return test
