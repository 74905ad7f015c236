"""Gives a state's readers its own index names, so that a read of the element in hand is plain to see."""

from dataclasses import replace
from typing import TypeVar

from kdsl.semantics.expr import Const, Expr, Index, Load, Op, Reduce, Select, axes_in_order, reducers_in, walk
from kdsl.semantics.kernel import Equation
from kdsl.semantics.polynomial import polynomial
from kdsl.semantics.states import Recurrence, state_of
from kdsl.transforms.rewriter import Equations, Rewriter

B = TypeVar("B", Equation, Reduce)


def aligned(equations: Equations, recurrence: Recurrence, rewriter: Rewriter) -> Equations:
    def align_reducer(node: Expr) -> Expr:
        return rewriter.moved(node, _renamed(node, recurrence, rewriter)) if isinstance(node, Reduce) else node

    def align(equation: Equation) -> Equation:
        return _to_own_steps(_renamed(equation, recurrence, rewriter), recurrence, rewriter)

    outer = (each if each.target.role == "state" else align(each) for each in equations)
    return rewriter.apply(tuple(outer), align_reducer)


def _to_own_steps(equation: Equation, recurrence: Recurrence, rewriter: Rewriter) -> Equation:
    """`y[t] = ... if t < length else 0` need only run over the state's steps, since an output starts as 0."""
    time, is_plain = recurrence.time, equation.target.role == "output" and not equation.accumulates
    match equation.value:
        case Select(Op("<", (Index() as index, end)), then, Const(0)) if is_plain and end is time.hi:
            sizes = zip(equation.subscripts, equation.target.shape, strict=True)  # a store past those is masked
            is_own = index.lo is time.lo and (index, index.hi) in sizes and time not in then.reach
            if is_own and any(state_of(each).lag(each, index) is not None for each in recurrence.reads_in(then)):
                moved = rewriter.rebind(replace(equation, value=then), {index: time})
                return replace(moved, indices=axes_in_order(*moved.indices))
    return equation


def _renamed(binder: B, recurrence: Recurrence, rewriter: Rewriter) -> B:
    """One index at a time, since a ragged range is the state's own only once its batch index is."""
    for place in range(len(binder.indices)):
        index, parts = binder.indices[place], binder.children if isinstance(binder, Reduce) else binder.expressions
        own = next(filter(None, (_stands_for(index, read) for read in recurrence.reads_in(*parts))), index)
        is_free = own not in binder.indices and not any(own in each.reach for each in parts)
        is_captured = any(own in each.indices and index in each.reach for each in reducers_in(*parts))
        if is_free and not is_captured:
            binder = rewriter.rebind(binder, {index: own})
    return binder


def _stands_for(index: Index, read: Load) -> Index | None:
    state = state_of(read)
    for own, at in zip(state.indices, read.subscripts, strict=True):
        is_there = state.lag(read, index) is not None if own is state.time else at is index
        if is_there and list(map(polynomial, own.children)) == list(map(polynomial, index.children)):
            return own
    return None


def apart_from(outer: tuple[Index, ...], equations: Equations, rewriter: Rewriter) -> Equations:
    """Renames the reducers' indices that are also a program's own, since a reducer needs all of its range."""

    def rename(node: Expr) -> Expr:
        for place in range(len(node.indices)) if isinstance(node, Reduce) else ():
            assert isinstance(node, Reduce)
            if (index := node.indices[place]) in outer:
                whole = replace(index, name=f"{index.name}_all")
                while whole in walk(node):
                    whole = replace(whole, tag=whole.tag + 1)
                node = rewriter.rebind(node, {index: whole})
        return node

    return rewriter.apply(equations, rename)
