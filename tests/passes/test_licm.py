import pytest

from kdsl.ir import ops
from kdsl.ir.builder import Builder
from tests.ir.functions import FLAG, N, X, body_of, load, store

SCALE = ops.named("scale", load(X))


def loads(builder):
    """Each one's depth and target."""
    return [((len(line) - len(line.lstrip())) // 4, line.split()[0]) for line in body_of(builder) if "tl.load" in line]


def test_a_load_leaves_just_the_loops_that_it_does_not_depend_on():
    builder = Builder()
    with builder.loop("i", N) as i, builder.loop("j", N) as j:
        store(builder, SCALE * ops.named("row", load(X + i)) * ops.named("element", load(X + j)))
    assert loads(builder) == [(0, "scale"), (1, "row"), (2, "element")]


@pytest.mark.parametrize("options", [{"hoists": False}, {"unroll": True}])
def test_some_loops_keep_it(options):
    builder = Builder()
    with builder.loop("i", 4, **options):
        store(builder, SCALE)
    assert loads(builder) == [(1, "scale")]


def test_it_stays_under_its_guard():
    builder = Builder()
    with builder.only_if(FLAG), builder.loop("i", N):
        store(builder, ops.named("outer", load(ops.guarded(X, FLAG))))
    with builder.loop("i", N), builder.only_if(FLAG):
        store(builder, ops.named("inner", load(ops.guarded(X, FLAG))))
    assert loads(builder) == [(1, "outer"), (2, "inner")]


def test_it_stays_after_the_assignment_that_it_reads():
    builder = Builder()
    at = builder.variable("at", N)
    with builder.loop("i", N, carries=[at]):
        store(builder, ops.named("before", load(X + at)))
        builder.assign(at, N * 2)
        store(builder, ops.named("after", load(X + at)))
    assert loads(builder) == [(1, "before"), (1, "after")]


def test_a_copy_that_could_not_move_gives_way_to_one_that_did():
    builder = Builder()
    with builder.loop("i", N):
        with builder.loop("j", N, hoists=False):
            store(builder, SCALE)
        store(builder, SCALE)
    assert loads(builder) == [(0, "scale")]
