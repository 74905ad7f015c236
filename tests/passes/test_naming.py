"""Triton carries a name through a loop or a run-time `if` that assigns it, and then wants one type for it."""

from contextlib import nullcontext

import pytest

from kdsl.ir import ops
from kdsl.ir.builder import Builder
from kdsl.ir.values import F32, Type
from tests.ir.functions import FLAG, N, X, body_of, load, store

BLOCKS = {
    "top": lambda builder: nullcontext(),
    "loop": lambda builder: builder.loop("i", N, hoists=False),
    "unrolled": lambda builder: builder.loop("i", 2, unroll=True),
    "if": lambda builder: builder.only_if(N > 0),
    "static if": lambda builder: builder.only_if(FLAG),
}


def targets(builder):
    return [line.partition(" = ")[0].strip() for line in body_of(builder) if " = " in line]


@pytest.mark.parametrize(
    ("first", "second", "is_shared"),
    [
        ("top", "top", True),
        ("top", "static if", True),
        ("top", "unrolled", True),
        ("loop", "loop", True),
        ("loop", "top", True),
        ("if", "loop", True),
        ("top", "loop", False),
        ("top", "if", False),
        ("static if", "loop", False),
        ("unrolled", "if", False),
    ],
)
def test_a_dead_locals_name_is_used_again_unless_it_would_be_carried(first, second, is_shared):
    builder = Builder()
    for at, block in enumerate((first, second)):
        with BLOCKS[block](builder):
            store(builder, builder.let("value", load(X + at)))
    assert set(targets(builder)) == ({"value"} if is_shared else {"value", "value_2"})


def test_a_local_that_an_unrolled_loop_reads_lives_through_it():
    builder = Builder()
    outer = builder.let("value", load(X))
    with builder.loop("i", 2, unroll=True) as i:
        store(builder, builder.let("value", outer + i))
    assert targets(builder) == ["value", "value_2"]


def test_parameters_and_tritons_globals_keep_their_names():
    builder = Builder()
    for name in ("x", "tl", "lambda"):
        store(builder, builder.let(name, load(X)))
    assert targets(builder) == ["x_2", "tl_2", "lambda_2"]


def test_an_unused_result_is_not_carried_either():
    builder, parts = Builder(), [(name, Type(F32)) for name in ("low", "middle", "high")]
    store(builder, ops.results(ops.call(Type(), "split", N), parts)[0])
    with builder.loop("i", N) as i:
        store(builder, ops.results(ops.call(Type(), "split", i), parts)[0])
    assert targets(builder) == ["low_2, middle, high", "low, _, _"]
