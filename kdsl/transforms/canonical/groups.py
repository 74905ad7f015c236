"""An index that is taken in groups: `n` with `n // Z`, against `g` and `i < Z` with `g * Z + i`.

It is two indices where a reducer has one value for each group, and otherwise one.
"""

import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import replace

from kdsl.analysis.contraction import is_matmul, streams_in
from kdsl.analysis.subscripts import as_division, count_blocks, linear_in
from kdsl.semantics import build
from kdsl.semantics.expr import (
    F32,
    ONE,
    TRUE,
    ZERO,
    Const,
    Expr,
    Index,
    Load,
    Reduce,
    loads_in,
    reducers_in,
    reduces,
    rewrite,
    walk,
)
from kdsl.semantics.kernel import Equation, expressions_of, map_equation
from kdsl.semantics.polynomial import polynomial
from kdsl.semantics.prover import Prover
from kdsl.transforms.canonical.binders import substituted
from kdsl.transforms.flattening import indices_along
from kdsl.transforms.rewriter import Equations, Rewriter

_WHEN_EMPTY = {"sum": 0.0, "mean": 0.0, "max": -math.inf, "min": math.inf, "logsumexp": -math.inf}
_FEWEST_MEMBERS = 4  # with fewer, repeating a reducer costs less than a tile with so short a side


def with_positive_groups(node: Expr, prover: Prover) -> Expr:
    """`sum(i < Z: x[n // Z * Z + i])` is empty unless the option `Z` is positive, so inside it may be taken to be."""
    if not isinstance(node, Reduce) or node.kind not in _WHEN_EMPTY or not node.types == node.body.types == F32:
        return node
    divisors = {found[2] for found in map(as_division, walk(node.body)) if found}.difference(walk(*node.reach))
    for run in (each.hi for each in node.indices if each.lo is ZERO and each.hi in divisors):
        if not prover.nonnegative(run):
            positive = rewrite(node, {run: build.op("maximum", run, ONE)}.get)
            return build.select(run > 0, positive, Const(_WHEN_EMPTY[node.kind]))
    return node


def canonical_groups(equations: Equations, rewriter: Rewriter) -> Equations:
    equations = rewriter.apply(equations, lambda node: with_positive_groups(node, rewriter.prover))
    for equation in equations:
        for subscript in equation.subscripts:
            for group, member in itertools.permutations(sorted(subscript.axes, key=equation.indices.index), 2):
                if (joined := _joined(equations, group, member, subscript, rewriter)) is not None:
                    return canonical_groups(joined, rewriter)
    equations = split_where_divided(equations, reducers_in(*expressions_of(equations)), rewriter)
    for index, group, member in _summed_by_groups(equations):
        equations = tuple(_split(each, index, group, member, True, rewriter) for each in equations)
    return equations


def split_where_divided(equations: Equations, reducers: Iterable[Reduce], rewriter: Rewriter) -> Equations:
    """Splits each index that one of these reducers has a single value for each group of."""
    for index, run in _divided_by(reducers, equations):
        if rewriter.prover.nonnegative(run) and not (isinstance(run, Const) and int(run.value) < _FEWEST_MEMBERS):
            equations = tuple(split_into_blocks(each, index, run, rewriter) for each in equations)
    return equations


def _summed_by_groups(equations: Equations) -> list[tuple[Index, Index, Index]]:
    """Each index that a sum elsewhere takes in groups, with that group and member. The two can then share a pass."""
    roots = list(expressions_of(equations))
    if any(map(is_matmul, reducers := reducers_in(*roots))):
        return []
    divisions = set(map(as_division, walk(*roots)))
    rows = {(each.tensor, at): row for each in loads_in(*roots) for at, row in _whole_rows(each)}
    found: dict[Index, tuple[Index, Index, Index]] = {}
    for reducer in reducers:
        for load in loads_in(reducer.body):
            for at in range(len(load.subscripts) - 1):
                match indices_along(load, at), rows.get((load.tensor, at)):
                    case (group, member), Index() as row if member in reducer.indices and group in reducer.axes:
                        if ("//", row, member.hi) in divisions:
                            found.setdefault(row, (row, group, member))
    return list(found.values())


def _whole_rows(load: Load) -> Iterator[tuple[int, Index]]:
    return ((at, run[0]) for at in range(len(load.subscripts)) if len(run := indices_along(load, at)) == 1)


def _divided_by(reducers: Iterable[Reduce], equations: Equations) -> list[tuple[Index, Expr]]:
    """The indices that some reducer has only in one quotient, with the divisors. A dot's schedule groups its own."""
    dots = [*streams_in(equations), *filter(is_matmul, reducers_in(*expressions_of(equations)))]
    found: dict[Index, Expr] = {}
    for reducer in reducers:
        for index in sorted(reducer.axes, key=lambda each: each.name):
            uses = {as_division(node) for node in walk(reducer) if index in node.children}
            is_tiled = any(index in each.axes and reducer not in dots for each in dots)
            match list(uses):
                case [("//", _, run)] if index.is_rectangular and index.lo is ZERO and not is_tiled:
                    found.setdefault(index, run)
    return list(found.items())


def split_into_blocks(equation: Equation, index: Index, run: Expr, rewriter: Rewriter) -> Equation:
    count, is_whole = count_blocks(index.hi, run, loads_in(*equation.expressions), rewriter.prover)
    block, member = Index(f"{index.name}_block", ZERO, count), Index(index.name, ZERO, run, index.tag + 1)
    return _split(equation, index, block, member, is_whole, rewriter)


def _split(
    equation: Equation, index: Index, block: Index, member: Index, is_whole: bool, rewriter: Rewriter
) -> Equation:
    nodes = list(walk(*equation.expressions))
    is_reduced = any(isinstance(node, Reduce) and index in node.indices for node in nodes)
    if index not in equation.indices or is_reduced or not {block, member}.isdisjoint((*equation.indices, *nodes)):
        return equation
    parts = {("//", index, member.hi): block, ("%", index, member.hi): member}
    changes: dict[Expr, Expr] = {node: parts[found] for node in nodes if (found := as_division(node)) in parts}
    folded = map_equation(equation, lambda part: build.refolded(part, changes))
    return in_blocks(folded, index, block, member, is_whole, rewriter)


def in_blocks(
    equation: Equation, index: Index, block: Index, member: Index, is_whole: bool, rewriter: Rewriter
) -> Equation:
    """With blocks and their members in place of the index. Unless `is_whole`, the last block is cut short."""
    indices = tuple(new for old in equation.indices for new in ((block, member) if old is index else (old,)))
    predicate = (TRUE if is_whole else index < index.hi) & equation.predicate
    parted = replace(equation, indices=indices, predicate=predicate)
    return map_equation(parted, lambda part: rewriter.substitute(part, {index: member.hi * block + member}))


def _is_resampled(equations: Equations, group: Index, member: Index, subscript: Expr) -> bool:
    """Whether a lone map fills runs too short for a tile's side, from floats that lie apart."""
    equation, *others = equations
    is_short = isinstance(member.hi, Const) and int(member.hi.value) <= _FEWEST_MEMBERS
    *outer, last = equation.subscripts or (ZERO,)
    is_elsewhere = subscript is not last or any(each.axes & {group, member} for each in outer)
    if others or reduces(equation.value) or not is_short or is_elsewhere:
        return False
    places = (each for load in loads_in(equation.value) if load.types == F32 for each in load.subscripts)
    return any(member in each.axes and group not in each.axes for each in places)


def _joined(equations: Equations, group: Index, member: Index, subscript: Expr, rewriter: Rewriter) -> Equations | None:
    """The equations with one index for the two, if the member is used only in their position, or a map resamples."""
    run, nodes = member.hi, list(walk(*expressions_of(equations)))
    slopes = [linear_in(subscript, each) for each in (group, member)]
    if [each and each[0] for each in slopes] != [polynomial(run), polynomial(Const(1))]:
        return None
    if not all(each.is_rectangular and each.lo is ZERO for each in (group, member)):
        return None
    binders = [*equations, *(node for node in nodes if isinstance(node, Reduce))]
    if any(isinstance(each, Reduce) and {group, member} & set(each.indices) for each in binders):
        return None
    spans = [set(each.indices) for each in equations] + [each.reach for each in binders if isinstance(each, Reduce)]
    if any((group in each) != (member in each) for each in spans) or not rewriter.prover.nonnegative(run):
        return None
    sizes = (size for load in loads_in(*nodes, *(e.destination for e in equations)) for size in load.tensor.shape)
    length = next((each for each in sizes if polynomial(each) == polynomial(group.hi * run)), group.hi * run)
    whole = Index(member.name, ZERO, length, member.tag)
    if whole in nodes:
        return None

    def join(equation: Equation, position: Expr) -> Equation:
        indices = tuple(whole if each is member else each for each in equation.indices if each is not group)
        return substituted(replace(equation, indices=indices), {member: position}, rewriter)

    joined = tuple(join(each, whole - run * group) for each in equations)
    sums = (polynomial(node).atoms for node in walk(*expressions_of(joined), *(e.destination for e in joined)))
    if any({whole, group} <= atoms for atoms in sums):
        if not _is_resampled(equations, group, member, subscript):
            return None
        joined = tuple(
            replace(join(old, whole % run), subscripts=new.subscripts)
            for old, new in zip(equations, joined, strict=True)
        )
    return tuple(substituted(each, {group: whole // run}, rewriter) for each in joined)
