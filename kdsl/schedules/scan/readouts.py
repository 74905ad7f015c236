"""Rewrites that keep a state which is larger than its inputs from being stored at every step.

Each brings a sum over the state to a form that its sweep can work out, and whose result is small.
"""

from dataclasses import replace

from kdsl.analysis.subscripts import as_division, linear_in
from kdsl.semantics import build
from kdsl.semantics.dtypes import Element
from kdsl.semantics.expr import F32, TRUE, ZERO, Const, Expr, Index, Load, Reduce, loads_in, reducers_in, rewrite
from kdsl.semantics.kernel import expressions_of
from kdsl.semantics.polynomial import Polynomial, polynomial
from kdsl.semantics.states import Recurrence, State, recurrences_in, state_of
from kdsl.transforms.rewriter import Equations, Rewriter


def is_large(recurrence: Recurrence) -> bool:
    """Whether its steps have more elements than any tensor that they read."""
    indices = {index for state in recurrence.states for index in state.indices}
    inputs = (each for each in loads_in(*expressions_of(recurrence.steps)) if not isinstance(each.tensor, State))
    return not any(each.reach >= indices for each in inputs)


def nested(node: Expr, recurrence: Recurrence) -> Expr:
    """A sum as two, with the time or else the state's own elements inside."""
    is_over_time = isinstance(node, Reduce) and recurrence.time in node.indices
    own = {index for state in recurrence.states for index in state.indices}
    return split(node, recurrence, {recurrence.time} if is_over_time else own)


def split(node: Expr, recurrence: Recurrence, inside: set[Index]) -> Expr:
    """A sum over the state as two, with these indices inside."""
    if not isinstance(node, Reduce) or node.kind != "sum" or not recurrence.reads_in(node):
        return node
    inner = tuple(each for each in node.indices if each in inside)
    outer = tuple(each for each in node.indices if each not in inner)
    if not inner or not outer or any(not each.reach.isdisjoint(inner) for each in outer):
        return node
    return Reduce("sum", outer, TRUE, replace(node, indices=inner))


def as_running_sum(total: Reduce, recurrence: Recurrence, rewriter: Rewriter) -> Recurrence:
    """A sum over the time, as a state that steps beside these."""
    like, name = recurrence.states[0], rewriter.reserve(rewriter.let_name(total) or "total")
    state = replace(like, name=name, element=Element.fixed("f32"))
    step = build.select(total.predicate, state.previous + total.body, state.previous)
    start, step_equation = state.equations(Const(0.0), step, recurrence.steps[0].span)
    return Recurrence((start,), (step_equation,))


def is_sum_over_time(node: Expr, recurrence: Recurrence) -> bool:
    """Whether its term has a value for each element of the state."""
    is_sum = (
        isinstance(node, Reduce) and node.kind == "sum" and node.types == F32 and node.indices == (recurrence.time,)
    )
    return is_sum and {*node.reach, recurrence.time} == set(recurrence.states[0].indices)


def at_own_indices(node: Expr, recurrence: Recurrence, rewriter: Rewriter) -> tuple[Expr, dict[Index, Expr]]:
    """With a state's own index where it is read at `g * R + r` or `2 * i + 1`, and what then takes its place again."""
    back: dict[Index, Expr] = {}
    bound = {index for each in reducers_in(node) for index in each.indices}
    for read in recurrence.reads_in(node):
        for own, at in zip(state_of(read).indices, read.subscripts, strict=True):
            is_outer = own in recurrence.independent or own is recurrence.time
            if not is_outer or own in node.reach | bound or not at.axes <= node.axes - bound:
                continue
            if (inverse := _inverse(at, own)) is not None:
                direct = rewrite(node, {at: own}.get)
                node, back[own] = rewriter.moved(node, rewriter.substitute(direct, inverse)), at
    return node, back


def _inverse(subscript: Expr, own: Index) -> dict[Index, Expr] | None:
    """The subscript's indices, in terms of its value."""
    if (pair := _group_and_member(subscript, own)) is not None:
        return {pair[0]: own // pair[1].hi, pair[1]: own % pair[1].hi}
    for index in subscript.axes if len(subscript.axes) == 1 and own.is_rectangular else ():
        stride, offset = linear_in(subscript, index) or (polynomial(ZERO),) * 2
        is_inside = index.lo is own.lo is ZERO and polynomial(own.hi) == stride * polynomial(index.hi)
        if is_inside and not stride.atoms and not offset.atoms and 0 <= offset.offset < stride.offset > 1:
            return {index: own // int(stride.offset)}
    return None


def _group_and_member(subscript: Expr, own: Index) -> tuple[Index, Index] | None:
    """`g` and `r`, if the subscript is `g * R + r` and so runs over just the index's range."""
    for member in subscript.axes if len(subscript.axes) == 2 else ():
        (group,) = subscript.axes - {member}
        is_whole = {own.lo, group.lo, member.lo} == {ZERO} and polynomial(own.hi) == polynomial(group.hi * member.hi)
        if is_whole and linear_in(subscript, member) == (Polynomial.constant(1), polynomial(group * member.hi)):
            return group, member
    return None


def with_state_for_each_reader(equations: Equations, rewriter: Rewriter) -> Equations:
    """Where several heads read one state, at `h // R`, each gets a copy, so that it is read in its own program."""
    for recurrence in filter(is_large, recurrences_in(equations)):
        equations = _with_copies(equations, recurrence, rewriter)
    return equations


def _with_copies(equations: Equations, recurrence: Recurrence, rewriter: Rewriter) -> Equations:
    readers = tuple(each for each in equations if each.target not in recurrence.states)
    for read in recurrence.reads_in(*reducers_in(*expressions_of(readers))):
        for own, at in zip(state_of(read).indices, read.subscripts, strict=True):
            match as_division(at):
                case ("//", Index() as head, size) if (
                    own in recurrence.independent and own not in recurrence.time.reach
                ):
                    is_whole = own.lo is head.lo is ZERO and polynomial(head.hi) == polynomial(own.hi * size)
                    is_new = head not in {each for step in recurrence.steps for each in _all_indices(step.value)}
                    if is_whole and is_new and len(recurrence.states) == 1 and head not in state_of(read).indices:
                        return _for_each_head(equations, state_of(read), own, at, size, rewriter)
    return equations


def _all_indices(root: Expr) -> set[Index]:
    return set(root.reach).union(*(each.indices for each in reducers_in(root)))


def _for_each_head(
    equations: Equations, state: State, own: Index, quotient: Expr, size: Expr, rewriter: Rewriter
) -> Equations:
    (head,), place = quotient.axes, state.indices.index(own)
    indices = tuple(head if each is own else each for each in state.indices)
    copies = State.over(state.name, state.element, indices, state.axis, state.direction)

    def moved(node: Expr) -> Expr:
        if not isinstance(node, Load) or node.tensor != state:
            return node
        subscripts = list(node.subscripts)
        subscripts[place] = head if subscripts[place] is quotient else subscripts[place] * size
        return Load(copies, tuple(subscripts))

    start, step = (rewriter.substitute(each.value, {own: quotient}) for each in equations if each.target == state)
    span = next(each.span for each in equations if each.target == state)
    others = (each for each in equations if each.target != state)
    return rewriter.apply((*copies.equations(start, step, span), *others), moved)
