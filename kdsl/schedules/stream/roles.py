"""Finds the stream in a kernel, and what part each index plays in it."""

import functools
from dataclasses import dataclass, replace
from typing import TypeGuard

from kdsl.analysis.contraction import flatten_summand, query_and_key, streams_in, summand_of
from kdsl.analysis.subscripts import exact_quotient
from kdsl.schedules.plan import Missed
from kdsl.schedules.stream.concatenation import with_split_dot
from kdsl.schedules.stream.factors import (
    ValueFactors,
    as_dot,
    masks_as_predicate,
    split_value,
    with_codes_as_bytes,
    with_scale_outside,
)
from kdsl.semantics import build, expr, reducers
from kdsl.semantics.expr import F32, TRUE, ZERO, Expr, Index, Op, Reduce, reducers_in, reduces, walk
from kdsl.semantics.guards import Conditions, either, when_used
from kdsl.semantics.kernel import Equation, expressions_of
from kdsl.semantics.polynomial import polynomial
from kdsl.transforms import online
from kdsl.transforms.rewriter import Equations, Rewriter


@dataclass(frozen=True)
class Group:
    """A GQA group: an index that keys and values have only as `shared`. Its `members` become rows of one tile."""

    index: Index
    shared: Op  # `index // size` or `index % count`
    batch: Index
    members: Index
    value: Expr  # the index in terms of those two

    @property
    def is_uneven(self) -> bool:
        return polynomial(self.batch.hi) * polynomial(self.members.hi) != polynomial(self.index.hi)


@dataclass(frozen=True)
class Roles:
    equations: Equations
    column: Index  # the index that is streamed
    mask: Expr  # which columns count for a row
    loops: tuple[Reduce, ...]  # the reducers over it, each after those that it needs
    dots: tuple[Reduce, ...]
    exact: frozenset[Expr]  # scores whose weights the spec does not allow to be rounded
    outer: tuple[Index, ...]  # the equations' indices but for the features, which the next three divide up
    batch: tuple[Index, ...]
    rows: tuple[Index, ...]  # outermost first
    groups: tuple[Group, ...]
    features: tuple[Index, ...]  # of the values, and of the outputs
    scaled_depths: tuple[Expr, ...]  # of dots that a scale was taken out of, which may be NaN if they are empty


def find_roles(equations: Equations, rewriter: Rewriter) -> Roles | None:
    if (first := next(iter(streams_in(equations)), None)) is None:
        return None
    equations = rewriter.apply(equations, functools.partial(with_split_dot, keys=first.indices, rewriter=rewriter))
    first = next(iter(streams_in(equations)), first)
    attended = {node for node in _reducers(equations) if node.kind == "sum_of_exp"}  # their weights may be rounded
    equations = rewriter.apply(equations, lambda node: online.to_online_softmax(node, rewriter.prover))
    is_exact = any(each.kind == "sum_of_exp" and each not in attended for each in _reducers(equations))
    over_keys = [node for node in _reducers(equations) if node.indices == first.indices]
    if len({masks_as_predicate(node).predicate for node in over_keys}) == 1:  # they must keep one domain
        equations = rewriter.apply_to(over_keys, equations, masks_as_predicate)
    equations, first = _with_masked_indices_first(equations, first, rewriter)
    (column,) = _flattened(first, rewriter).indices
    scaled = (each for each in _reducers(equations) if query_and_key(each, first.indices) and summand_of(each).scales)
    scaled_depths = tuple(build.length(index) for each in scaled for index in each.indices if index.is_rectangular)
    equations = rewriter.apply(equations, lambda node: _normalised(node, first.indices, column, rewriter))

    loops = tuple(node for node in _reducers(equations) if node.indices == (column,))
    dots = tuple(dict.fromkeys(node for each in loops for node in walk(each.body) if _is_dot(node, column)))
    if not dots:
        return None
    _check_loops(loops, dots)
    _check_writes(equations, loops)
    features = _features(equations, loops)
    outer = tuple(index for index in equations[0].indices if index not in features)
    for equation in equations:
        if set(equation.indices) - set(features) != set(outer) or len(set(equation.indices) & set(features)) > 1:
            raise Missed(first, f"'{equation.target.name}' does not have a row for each row of the scores")

    streamed = [factors_of(each).operand for each in loops if value_of(each)]
    streamed += [dot.body.children[1] for dot in dots]
    bounding = frozenset().union(*(bound.reach for index in outer for bound in index.children))
    # Two values of the `b` in `j in cu[b]..cu[b + 1]` share no keys, so no tile gains by holding both.
    starts = (each for each in expr.loads_in(column.lo) if each.tensor.splits is not None)
    bounding |= {part for each in starts for part in each.subscripts if isinstance(part, Index)}
    used = [index for index in outer if index in bounding or any(index in each.axes for each in streamed)]
    groups = tuple(filter(None, (_group(index, streamed) for index in used if index not in bounding)))
    shared = {group.index: group.batch for group in groups}
    batch = tuple(shared.get(index, index) for index in used)
    mask = _mask(equations, loops, outer, groups)
    free = [index for index in outer if index not in used]
    free.sort(key=lambda index: (index.is_rectangular, index not in mask.reach | column.reach))
    rows = (*free, *(group.members for group in groups))
    if any(map(reduces, outer)):
        raise Missed(first, "the range of its rows depends on a reducer")
    if not all(index.is_rectangular for index in (*batch, *rows[1:], *features)):
        raise Missed(first, "only the rows and the keys may have ranges that are not rectangular")
    exact = frozenset(each.body for each in loops if is_exact)
    return Roles(equations, column, mask, loops, dots, exact, outer, batch, rows, groups, features, scaled_depths)


def _with_masked_indices_first(equations: Equations, first: Reduce, rewriter: Rewriter) -> tuple[Equations, Reduce]:
    """A mask bounds only the slowest index of the columns. For a key's gradient that is the query, not its head."""
    loops = [node for node in _reducers(equations) if node.indices == first.indices]
    masked = frozenset().union(*(each.predicate.axes for each in loops))
    order = tuple(sorted(first.indices, key=lambda index: index not in masked))
    if order == first.indices or not all(index.is_rectangular for index in order):
        return equations, first
    return rewriter.apply_to(loops, equations, lambda node: replace(node, indices=order)), replace(first, indices=order)


def value_of(loop: Reduce) -> Expr | None:
    """What the reducer's weights multiply, if that has a feature that they lack."""
    if loop.kind == "sum_of_exp":
        return loop.value if loop.value is not None and loop.value.axes - loop.body.reach else None
    match loop:
        case Reduce("sum", (column, *_), _, Op("*", (weight, value))) if value.axes - weight.reach:
            return value if _contains_dot(weight, column) and not _contains_dot(value, column) else None
    return None


def factors_of(loop: Reduce) -> ValueFactors:
    """Of a reducer that has a value. A sum's weights have taken all the factors that they can."""
    value = value_of(loop)
    assert value is not None
    return ValueFactors(value) if loop.kind == "sum" else split_value(value, value.axes - loop.body.reach)


def weight_of(loop: Reduce) -> Expr:
    return loop.body.children[0] if loop.kind == "sum" and value_of(loop) is not None else loop.body


def _reducers(equations: Equations) -> list[Reduce]:
    return reducers_in(*expressions_of(equations))


def _is_dot(node: Expr, column: Index) -> TypeGuard[Reduce]:
    match node:
        case Reduce("sum", indices, _, Op("*", (query, key))) if column in key.axes and column not in query.axes:
            return column not in indices and bool(query_and_key(node, (column,)))
    return False


def _contains_dot(node: Expr, column: Index) -> bool:
    return any(_is_dot(each, column) for each in walk(node))


def _normalised(node: Expr, columns: tuple[Index, ...], column: Index, rewriter: Rewriter) -> Expr:
    """Gives the stream one index, and each of its dots a left and a right operand."""
    if not isinstance(node, Reduce):
        return node
    if node.indices == columns:
        flat = _flattened(node, rewriter)
        if flat.kind == "sum_of_exp" and value_of(flat) is not None:
            return with_scale_outside(replace(flat, value=flat.value and with_codes_as_bytes(flat.value)))
        weights = [each for each in summand_of(flat).factors if _contains_dot(each, column)]
        scored = frozenset().union(*(each.reach for each in weights))
        return as_dot(flat, lambda each: bool(each.axes - scored), True) if flat.kind == "sum" and weights else flat
    if query_and_key(node, columns):
        dot = _flattened(replace(node, body=with_codes_as_bytes(node.body)), rewriter)
        return as_dot(dot, lambda each: not each.axes.isdisjoint(columns), False)
    return node


def _flattened(node: Reduce, rewriter: Rewriter) -> Reduce:
    if len(node.indices) == 1:
        return node
    if not all(index.is_rectangular for index in node.indices[1:]):
        raise Missed(node, "of the indices that it reduces over, only the first may have a range that varies")
    flat, changes = flatten(node.indices, "_".join(index.name for index in node.indices), rewriter)
    parts = (rewriter.substitute(part, changes) for part in node.children[len(node.indices) :])
    return Reduce(node.kind, (flat,), *parts)


def flatten(indices: tuple[Index, ...], name: str, rewriter: Rewriter) -> tuple[Index, dict[Index, Expr]]:
    """One index from 0 for all their points, the last running fastest, and each of them in terms of it."""
    lengths = [reducers.points_in(index, rewriter.prover) for index in indices]
    flat = Index(name, ZERO, build.product(lengths), tag=-1)
    changes = {}
    for place, index in enumerate(indices):
        position = flat // build.product(lengths[place + 1 :])
        changes[index] = index.lo + (position % lengths[place] if place else position)
    return flat, changes


def _check_loops(loops: tuple[Reduce, ...], dots: tuple[Reduce, ...]) -> None:
    for loop in loops:
        if loop.predicate is not loops[0].predicate:
            raise Missed(loop, "reducers over the keys must all have the same domain")
        if loop.kind == "first_at_max":
            raise Missed(loop, "the stream schedule has no argmax")
        if reducers_in(loop.predicate, *loop.indices):
            raise Missed(loop, "its domain depends on a reducer")
        if (value := value_of(loop)) is not None:
            _check_value(loop, value, dots)
    for dot in dots:
        if dot.predicate is not TRUE or not dot.indices[0].is_rectangular:
            raise Missed(dot, "the product inside a score must run over a plain range")
        if any(node in dots or node in loops for node in walk(dot.body)):
            raise Missed(dot, "an operand of the score's product is itself a product over the keys")


def _check_value(loop: Reduce, value: Expr, dots: tuple[Reduce, ...]) -> None:
    if loop.types != F32:
        raise Missed(loop, "its weights are integers; cast them to the values' type")
    keys = frozenset().union(*(dot.body.children[1].axes for dot in dots))
    rows = frozenset().union(*(dot.axes for dot in dots)) - keys
    factors = flatten_summand(factors_of(loop).operand, value.axes).factors
    if any(not each.axes.isdisjoint(rows) and each.axes <= rows | keys for each in factors):
        raise Missed(loop, "a factor of its value depends on the row; write a sum, with that factor in the weights")
    if _contains_dot(value, loop.indices[0]):
        raise Missed(loop, "its value is itself a product; compute that in a kernel of its own")


def _check_writes(equations: Equations, loops: tuple[Reduce, ...]) -> None:
    """A program may read only the elements that it is about to store, once its loop is over."""
    written = {equation.target for equation in equations}
    for equation in equations:
        in_loops = set(walk(*loops, *reducers_in(equation.value)))
        for load in expr.loads_in(*equation.expressions):
            if load.tensor in written and (load is not equation.destination or load in in_loops):
                reason = f"it both reads and writes '{load.tensor.name}'; write it in a kernel of its own"
                raise Missed(loops[0], reason)


def _features(equations: Equations, loops: tuple[Reduce, ...]) -> tuple[Index, ...]:
    """The features: each output's last index that the weights do not have. Any others are left to the batch."""
    parts = (part for each in loops for part in (weight_of(each), each.predicate, each.indices[0]))
    scored = frozenset().union(*(part.reach for part in parts))
    found = [index for each in equations for index in in_memory_order(each) if index not in scored]
    features = []
    for loop in loops:
        if (value := value_of(loop)) is not None:
            own = [index for index in found if index in value.axes] or sorted(value.axes - scored, key=lambda i: i.name)
            if not own:
                raise Missed(loop, "the features of its value also change another score")
            features.append(own[-1])
    for equation in equations:
        own = [index for index in in_memory_order(equation) if index not in scored]
        features += own[-1:] if not set(own) & set(features) else []
    return tuple(dict.fromkeys(features))


def in_memory_order(equation: Equation) -> list[Index]:
    mentioned = [node for node in walk(*equation.subscripts) if isinstance(node, Index) and node in equation.indices]
    return [*(index for index in equation.indices if index not in mentioned), *mentioned]


def _group(index: Index, streamed: list[Expr]) -> Group | None:
    parents = {node for node in walk(*streamed) if index in node.children and not isinstance(node, Index)}
    match list(parents):
        case [Op("//" | "%" as op, (_, divisor)) as shared] if divisor.is_static and index.lo is ZERO:
            other = exact_quotient(index.hi, divisor) or build.op("cdiv", index.hi, divisor)
            sizes = (other, divisor) if op == "//" else (divisor, other)
            batch = Index(f"{index.name}_group", ZERO, sizes[0], index.tag)
            members = Index(f"{index.name}_member", ZERO, sizes[1], index.tag)
            major, minor = (batch, members) if op == "//" else (members, batch)
            return Group(index, shared, batch, members, major * divisor + minor)
    return None


def _mask(equations: Equations, loops: tuple[Reduce, ...], outer: tuple[Index, ...], groups: tuple[Group, ...]) -> Expr:
    """Which keys a row sees. One whose result is not used sees none, since what it would read may be anything."""

    def on_rows(conditions: Conditions, _: object) -> Conditions:
        return tuple(each for each in conditions if each.reach.issubset(outer) and not reduces(each))

    used = when_used(equations, loops.__contains__, on_rows)
    wanted = either(used[each] for each in loops)
    if weighted := [each for each in loops if value_of(each) is not None]:
        for_values = either(used[each] for each in weighted)
        if any(each.axes and each not in wanted for each in for_values):
            raise Missed(weighted[0], "its rows must be all those that the other reducers over the keys have")
    mask = build.all_of((*expr.conjuncts(loops[0].predicate), *wanted))
    # A group that its size does not divide has members that do not exist.
    short = (g.index for g in groups if g.is_uneven and g.index in mask.reach | loops[0].indices[0].reach)
    return build.all_of((mask, *(index < index.hi for index in short)))
