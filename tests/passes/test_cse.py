import functools

from kdsl.ir import ops
from kdsl.ir.builder import Builder
from kdsl.ir.values import F32, Value
from tests.ir.functions import FLAG, N, X, Y, body_of, lanes, load, store

LONG = ops.elementwise("tl.exp", ops.elementwise("tl.sqrt", N * 1000003 + 17))


def test_a_long_shared_value_gets_a_local_and_a_short_one_does_not():
    builder = Builder()
    store(builder, LONG * (N + 1))
    store(builder, LONG - (N + 1))
    assert body_of(builder) == [
        "n_exp = tl.exp(tl.sqrt(n * 1000003 + 17))",
        "tl.store(y, n_exp * (n + 1))",
        "tl.store(y, n_exp - (n + 1))",
    ]


def test_a_local_of_a_branch_is_computed_again_after_it():
    builder, value = Builder(), ops.named("value", load(X))
    with builder.only_if(N > 0):
        store(builder, value)
    store(builder, value)
    assert [line for line in body_of(builder) if "tl.load" in line] == ["    value = tl.load(x)", "value = tl.load(x)"]


def test_a_pinned_load_stays_ahead_of_a_store():
    builder = Builder()
    old = builder.let("old", load(Y))
    store(builder, 0)
    store(builder, old, X)
    assert body_of(builder) == ["old = tl.load(y)", "tl.store(y, 0)", "tl.store(x, old)"]


def test_a_guarded_part_stays_inside_its_choice():
    builder = Builder()
    store(builder, ops.choose(FLAG, ops.named("bias", load(ops.guarded(X, FLAG))), 0.0))
    assert body_of(builder) == ["tl.store(y, tl.load(x) if FLAG else 0.0)"]


def test_what_changes_in_a_loops_condition_stays_there():
    builder = Builder()
    at = builder.variable("at", N)
    with builder.loop_while(lambda: ops.named("next", load(X + at)) > 0, [at]):
        builder.assign(at, at + 1)
    store(builder, at)
    assert body_of(builder)[1] == "while tl.load(x + at) > 0:"


def test_a_static_value_gets_no_local():
    builder, static = Builder(), ops.full(lanes(1024).shape, 123456789, F32)
    store(builder, static)
    store(builder, static)
    assert len(body_of(builder)) == 2


def test_a_long_expression_is_split_into_lines_that_fit():
    builder = Builder()
    store(builder, functools.reduce(Value.__mul__, (ops.elementwise("tl.exp", N + each) for each in range(1, 40))))
    assert max(map(len, body_of(builder))) < 120
