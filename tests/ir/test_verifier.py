"""The verifier rejects each kind of planted fault, and passes what the compiler makes."""

from dataclasses import replace

import pytest

from kdsl.ir import ops
from kdsl.ir import statements as ir
from kdsl.ir.builder import Builder
from kdsl.ir.values import F32, TRUE, Type, symbol
from kdsl.ir.verifier import InvalidIR, verify
from kdsl.package import render_package
from kdsl.semantics import load_text
from tests.building import stock
from tests.ir import functions
from tests.ir.functions import FLAG, N, X, Y, compiled, function_of, lanes, load, store, verifying
from tests.random_programs.strategies import SCHEDULES, numbered

TILE = lanes(16, 0, 2) + lanes(32, 1, 2)


def laid_out(name):
    return ops.full(lanes(16).shape, 0, F32, symbol(name))


def out_of_scope(builder):
    with builder.loop("i", N) as i:
        store(builder, i)
    store(builder, i)


def not_carried(builder):
    total = builder.variable("total", N)
    with builder.loop("i", N) as i:
        builder.assign(total, i)


def resized(builder):
    total = builder.variable("total", lanes(16))
    with builder.loop("i", N, carries=[total]):
        builder.assign(total, lanes(32))


def wrong_side_of_a_guard(builder):
    builder.when(FLAG, lambda: store(builder, 1), lambda: store(builder, load(ops.guarded(X, FLAG))))


def ring_without_a_consumer(builder):
    ring = builder.variable("ring", ops.effect("make_ring"))
    builder.pipeline([ring], ("", lambda: builder.call("fill", ring)), ("", lambda _: store(builder, 1)), 1, N)


def overwritten(builder):
    total = builder.variable("total", N)
    before = total + 1
    builder.assign(total, total * 2)
    store(builder, before + total)


def overwritten_by_a_branch(builder):
    total = builder.variable("total", N)
    before = total + 1
    with builder.only_if(N > 3):
        builder.assign(total, total * 2)
    store(builder, before + total)


def overwritten_by_the_last_iteration(builder):
    total = builder.variable("total", N)
    before = total + 1
    with builder.loop("i", N, carries=[total]):
        builder.assign(total, total + before)
    store(builder, total)


@pytest.mark.parametrize(
    ("plant", "message"),
    [
        (lambda b: store(b, lanes(16) + lanes(32)), "different extents"),
        (lambda b: store(b, ops.where(lanes(16) < N, lanes(32), 0)), "different extents"),
        (lambda b: store(b, laid_out("A") + laid_out("B")), "different layouts"),
        (lambda b: store(b, load(N)), "a load has no pointers"),
        (lambda b: store(b, ops.choose(lanes(16) < 4, 1, 2)), "choice has a tile"),
        (lambda b: store(b, ops.dot(TILE, TILE, None, F32)), "do not fit"),
        (lambda b: store(b, 1, pointers=N), "a store has no pointers"),
        (lambda b: b.add(ir.Store(Y, N, N)), "or no mask"),
        (lambda b: store(b, lanes(16), Y + lanes(32)), "store's tiles differ"),
        (lambda b: b.add(ir.If(lanes(16) < N, [ir.Store(Y, N, TRUE)])), "is a tile, and no condition"),
        (lambda b: b.let("ticket", ops.effect("take", type=Type(F32)) + 1), "has effects"),
        (lambda b: store(b, load(ops.guarded(X, FLAG))), "FLAG may not hold"),
        (wrong_side_of_a_guard, "FLAG may not hold"),
        (out_of_scope, "i is used out of scope"),
        (not_carried, "does not carry it"),
        (resized, "changes the extents of total"),
        (ring_without_a_consumer, "never touches"),
        (overwritten, "total has been overwritten"),
        (overwritten_by_a_branch, "total has been overwritten"),
        (overwritten_by_the_last_iteration, "total has been overwritten"),
    ],
)
def test_it_rejects(plant, message):
    plant(builder := Builder())
    with pytest.raises(InvalidIR, match=message):
        compiled(builder)


def two_locals():
    builder = Builder()
    first = builder.let("first", load(X))
    with builder.loop("i", N) as i:
        store(builder, first)
        store(builder, second := builder.let("second", load(X + i)))
    return compiled(builder), second


def test_it_rejects_a_name_that_the_next_iteration_still_needs():
    function, second = two_locals()
    with pytest.raises(InvalidIR, match="first has been overwritten"):
        verify(replace(function, names={**function.names, second: "first"}))


@pytest.mark.parametrize(("copies", "message"), [(0, "not yet computed"), (2, "computed twice")])
def test_it_rejects_a_local_that_is_not_computed_once(copies, message):
    function, _ = two_locals()
    let, loop = function.body
    with pytest.raises(InvalidIR, match=message):
        verify(replace(function, body=[*[let] * copies, loop]))


def test_it_looks_into_callees():
    store(builder := Builder(), load(N))
    with pytest.raises(InvalidIR):
        verify(ir.Function("outer", "", [], callees=(function_of(builder),)))


@pytest.mark.parametrize("kernel", stock().program.kernels, ids=lambda kernel: kernel.name)
@pytest.mark.sampled(19)
def test_the_stock_kernels_pass_after_every_stage(monkeypatch, kernel):
    verified = []
    monkeypatch.setattr(functions, "verify", lambda function: verified.append(verify(function)))
    with verifying():
        render_package(stock().program, (kernel,))
    assert verified


@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.sampled(2)
def test_random_programs_pass_after_every_stage(schedule):
    with verifying():
        assert all(render_package(load_text(numbered(21, number, schedule).text)).digests for number in range(3))


def test_a_choice_may_have_a_local_though_one_side_is_guarded():
    choice = ops.choose(FLAG, load(ops.guarded(X, FLAG) + lanes(16)), load(Y + lanes(16)))
    store(builder := Builder(), choice * choice, Y + lanes(16))
    function = compiled(builder)
    assert choice in function.names
    verify(function)
