from kdsl.ir import ops
from kdsl.ir.builder import Builder
from kdsl.ir.values import I32, Type
from tests.ir.functions import N, X, body_of, load, store


def test_what_no_effect_needs_goes_with_the_blocks_that_it_leaves_empty():
    builder = Builder()
    builder.let("unused", load(X))
    count = builder.variable("count", N)
    with builder.loop("i", N, carries=[count]) as i, builder.only_if(i > 3):
        builder.assign(count, count + 1)
    store(builder, N)
    assert body_of(builder) == ["tl.store(y, n)"]


def test_a_chain_of_carries_that_are_assigned_after_their_uses_stays():
    builder = Builder()
    a, b, dead = (builder.variable(name, N) for name in ("a", "b", "dead"))
    with builder.loop("i", N, carries=[a, b, dead]) as i:
        store(builder, a)
        builder.assign(a, b)
        builder.assign(b, i)
        builder.assign(dead, dead + a)
    assert body_of(builder) == ["a = n", "b = n", "for i in range(n):", "    tl.store(y, a)", "    a = b", "    b = i"]


def test_an_effect_stays_though_its_result_is_unused():
    builder = Builder()
    builder.variable("ticket", ops.effect("take", X, type=Type(I32)))
    assert body_of(builder) == ["take(x)"]
