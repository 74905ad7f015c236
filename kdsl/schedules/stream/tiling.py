"""Rewrites a stream in terms of the indices that its tiles have."""

import functools
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import cast

from kdsl.analysis.contraction import UNSCALED
from kdsl.analysis.mask_solver import Bound, Domain, prefix_when, sizes_that_divide, solve_domain, varies_when
from kdsl.schedules.plan import Missed, part_of
from kdsl.schedules.stream.body import Dot, FeatureTile, Pass, SplitKV, Stream, Sum, Weights
from kdsl.schedules.stream.factors import by_reciprocal, in_base_two, split_scale, with_fast_tanh, with_float_distances
from kdsl.schedules.stream.roles import Roles, factors_of, flatten, value_of, weight_of
from kdsl.schedules.stream.spans import Local, RowTile, row_mask, tile_spans
from kdsl.semantics import build, reducers
from kdsl.semantics.dtypes import ValueType
from kdsl.semantics.expr import (
    F32,
    FALSE,
    ONE,
    ZERO,
    Const,
    Expr,
    Given,
    Index,
    Load,
    Op,
    Reduce,
    loads_in,
    reducers_in,
    rewrite,
    walk,
)
from kdsl.semantics.formula import Formula, maximum
from kdsl.semantics.kernel import Equation, Origin, map_equation
from kdsl.semantics.primitives import ONLINE
from kdsl.transforms import online
from kdsl.transforms.rewriter import Rewriter
from kdsl.transforms.scratch import Materialiser, has_layout
from kdsl.transforms.segments import over_all_rows, segments_of
from kdsl.transforms.split_reduction import split_reducer

_UNKNOWN_COLUMNS = Const(1024)
# Tags of the copies of an index that lie along different dimensions of a tile, or cover different parts of its range.
_COLUMN, _KEY, _PREPASS, _EACH_ROW, _MAIN, _REST, _HELD, _SAMPLED = range(-2, -18, -2)


class Tiler:
    def __init__(self, roles: Roles, rewriter: Rewriter) -> None:
        self._roles, self._rewriter, self._held = roles, rewriter, dict[Index, int]()
        self._segments = segments_of(roles.rows[0]) if roles.rows else None
        name = roles.rows[0].name if len(roles.rows) == 1 else "row"
        self._row, self._flattening = flatten(roles.rows, name, rewriter)
        # A tile's columns cannot depend on the row, so a bound that does is left to the mask.
        varying, lo, hi = {*roles.rows, *(group.index for group in roles.groups)}, roles.column.lo, roles.column.hi
        if not lo.axes.isdisjoint(varying):
            lo = ZERO if rewriter.prover.nonnegative(lo) else Local("least")
        self._column = Index(roles.column.name, lo, hi if hi.axes.isdisjoint(varying) else Local("most"), _COLUMN)
        self._key = replace(self._column, name=f"{self._column.name}_key", tag=_KEY)
        self._base = Local(f"{self._column.name}_base", anchor=self._column)
        self._offset = Local(f"{self._column.name}_offset", ValueType.F32, self._column)
        self._regrouped: dict[Expr, Expr] = {}
        self._tiled = functools.cache(lambda node: rewriter.substitute(self._ungrouped(node), self._flattening))
        maxima = (reducers.maximum_of(each) for each in roles.loops if each.kind == "sum_of_exp")
        dots = (rewriter.substitute(each, {roles.column: self._column}) for each in roles.dots)
        self._own = {self._tiled(each) for each in (*roles.loops, *maxima, *dots)}
        named = {**self._flattening, **{group.index: self._tiled(group.index) for group in roles.groups}}
        for index, value in named.items():
            if not isinstance(value, Index):
                rewriter.origins[value] = Origin(roles.equations[0].span, index.name)

    def stream(self) -> Stream:
        roles, rewriter, rows, split = self._roles, self._rewriter, self._roles.rows, self._split_keys()
        column, visible = cast(Index, self._ungrouped(roles.column)), self._ungrouped(roles.mask)
        positive = sizes_that_divide(visible, column, rewriter.prover)
        knowing = rewriter.prover.assuming(each > 0 for each in positive)
        domain = solve_domain(column, visible, rows, knowing)
        name, tile_row = rows[0].name if rows else "row", replace(self._row, name="tile_row", tag=_EACH_ROW)

        def at_tile_row(node: Expr) -> Expr:
            return rewriter.substitute(rewriter.substitute(node, self._flattening), {self._row: tile_row})

        tile = RowTile(rows, Local(f"{name}_first"), Local(f"{name}_last"), tile_row, at_tile_row, knowing)
        end = Local("end", anchor=column)
        mask = rewriter.moved(roles.mask, row_mask(domain, column, rows, end))
        by_column = build.all_of(each for each in domain.left_over if each.axes.isdisjoint(rows))
        per_step = build.product(reducers.points_in(index, rewriter.prover) for index in rows[1:])
        positive += tuple(each for each in (per_step, *roles.scaled_depths) if not rewriter.prover.less(ZERO, each))
        ahead = replace(self._column, name=f"{column.name}_scan", tag=_PREPASS)
        sampled = replace(self._column, name=f"{column.name}_sample", tag=_SAMPLED)
        tiled = {column: self._column, **self._flattening}
        by_first_row_index = (visible.axes | column.reach).isdisjoint(rows[1:])
        varies = varies_when((visible, column.lo, column.hi), rows)
        if by_first_row_index and rows and rows[0].is_rectangular:  # so that decoding compiles less
            varies = varies & (build.length(rows[0]) > 1)
        skips_values = any(factors_of(each).read is not None for each in roles.loops if value_of(each))
        return Stream(
            spans=tile_spans(domain, column, ahead, sampled, tile),
            equations=(equations := tuple(map(self._equation, rewriter.apply(roles.equations, by_reciprocal)))),
            split_kv=split and replace(split, stores=tuple(map(self._equation, split.stores))),
            batch=roles.batch,
            rows=tile,
            row=self._row,
            rows_per_step=per_step,
            segments=self._segments,
            most_rows=(self._segments.total if self._segments else self._longest()) * per_step,
            column=self._column,
            key=self._key,
            mask=rewriter.substitute(mask, tiled),
            within_bounds=rewriter.substitute(row_mask(replace(domain, left_over=()), column, rows, end), tiled),
            end=replace(end, anchor=self._column),
            base=self._base,
            offset=self._offset,
            live=rewriter.substitute(by_column, {column: self._key}),
            has_holes=domain.has_holes or skips_values,
            mask_varies=varies,
            is_prefix=FALSE if skips_values else prefix_when(domain, rows),
            first_rows_see_most=_is_suffix(domain, rows),
            leaves_row_tests=domain.tests_rows,
            rows_alike=per_step if by_first_row_index else ONE,
            passes=tuple(self._passes()),
            features=roles.features,
            held=self._held,
            likely_columns=self._likely_columns(),
            assumptions=build.all_of(each > 0 for each in positive),
            can_store_twice=not any(each.accumulates or each.destination in walk(each.value) for each in equations),
        )

    def _split_keys(self) -> SplitKV | None:
        """None where the partial results have no rectangular buffer, or a reducer needs the whole of another."""
        roles, rewriter = self._roles, self._rewriter
        nested = any(node in roles.loops for each in roles.loops for node in walk(*each.children))
        if nested or not has_layout(roles.outer) or any(each.types != F32 for each in roles.loops):
            return None
        part, scratch, span = part_of(roles.column), Materialiser(rewriter), roles.equations[0].span

        def partial(reducer: Reduce) -> tuple[Expr, tuple[Index, ...]]:
            """The launch's own loop keeps a program to its part of the keys."""
            return reducer, (*roles.outer, *(index for index in roles.features if index in reducer.axes))

        merge = functools.partial(split_reducer, parts=(part,), partial=partial, scratch=scratch, span=span)
        merges = rewriter.apply_to(roles.loops, roles.equations, merge)
        if self._segments is not None:
            merges = tuple(over_all_rows(each, self._segments, rewriter) for each in merges)
        return SplitKV(part, tuple(scratch.stores.values()), merges)

    def _ungrouped(self, node: Expr) -> Expr:
        """The node with a GQA group `h // R` as a batch index, and `h` in terms of that and a row index."""
        changes: dict[Expr, Expr] = {group.shared: group.batch for group in self._roles.groups}
        changes |= {group.index: group.value for group in self._roles.groups}
        return rewrite(node, lambda old, new: changes.get(old) or self._rewriter.moved(old, new), self._regrouped)

    def _inside(self, node: Expr, column: Index) -> Expr:
        """Part of a reducer over the stream's index, with `column` for that index."""
        return self._with_held_reducers(self._tiled(self._rewriter.substitute(node, {self._roles.column: column})))

    def _with_held_reducers(self, root: Expr) -> Expr:
        """Any other reducer, such as a norm of each query, is held along the dimension that its result lacks."""
        moved = self._rewriter.moved

        def hold(old: Expr, new: Expr) -> Expr:
            if not isinstance(old, Reduce) or not isinstance(new, Reduce) or old in self._own:
                return old if isinstance(old, Reduce) else moved(old, new)
            if new.kind in ONLINE:
                return moved(old, self._with_held_reducers(online.to_two_passes(old)))
            index = new.indices[0]
            taken = {self._dimension(each) for each in new.axes} - {None}
            if len(new.indices) > 1 or not index.is_rectangular or len(taken) > 1:
                reason = "beside the scores, a reducer must run over one plain range, for each row or each key"
                raise Missed(old, reason)
            if any(each not in self._own and index in each.axes for each in reducers_in(new.body)):
                raise Missed(old, "beside the scores, one reducer cannot run inside another")
            if index in self._roles.features and taken == {0}:
                return moved(old, new)
            if any(each in self._own and index in each.axes for each in walk(old.body)):
                raise Missed(old, "only the features of an attention's result can be reduced in the same kernel")
            held = replace(index, tag=_HELD - (taken == {1}))
            self._held[held] = 0 if taken == {1} else 1
            return moved(old, self._rewriter.rebind(new, {index: held}))

        if self._own.issuperset(reducers_in(root)):
            return root
        skipped = {node: node for node in walk(root) if node in self._own or isinstance(node, Index)}
        return rewrite(root, hold, skipped)

    def _dimension(self, index: Index) -> int | None:
        if index in (self._row, self._key):
            return 0
        is_across = index is self._column or index in self._roles.features or index.tag in (_MAIN, _REST)
        return 1 if is_across else self._held.get(index)

    def _equation(self, equation: Equation) -> Equation:
        roles = self._roles
        indices = (*roles.batch, self._row, *(index for index in equation.indices if index not in roles.outer))
        uneven = (group.index < group.index.hi for group in roles.groups if group.is_uneven)
        bare = replace(equation, indices=(), predicate=build.all_of((*uneven, equation.predicate)))
        return replace(map_equation(bare, lambda part: self._with_held_reducers(self._tiled(part))), indices=indices)

    def _longest(self) -> Expr:
        """The most values that the first row index can take."""
        if not self._roles.rows:
            return ONE
        index = self._roles.rows[0]
        if index.is_rectangular:
            return reducers.points_in(index, self._rewriter.prover)
        for equation in self._roles.equations:
            if index in equation.subscripts and not equation.predicate.axes:
                return equation.target.shape[equation.subscripts.index(index)]
        reason = f"nothing bounds the range of '{index.name}'; loop over `cu[b]..cu[b + 1]`, where `cu` has `splits`"
        raise Missed(self._roles.loops[0], reason)

    def _passes(self) -> Iterator[Pass]:
        """The passes over the keys. A reducer that needs the result of another waits for a later one."""
        waiting = list(self._roles.loops)
        while waiting:
            ready = [each for each in waiting if not any(node in waiting for node in walk(*each.children))]
            waiting = [each for each in waiting if each not in ready]
            used = set(walk(*(part for each in ready for part in each.children)))
            yield Pass(tuple(self._dot(each) for each in self._roles.dots if each in used), tuple(self._weights(ready)))

    def _dot(self, node: Reduce) -> Dot:
        (index,), pieces = node.indices, []
        for feature in (replace(index, tag=_MAIN), replace(index, name=f"{index.name}_rest", tag=_REST)):
            sides = (self._rewriter.substitute(side, {index: feature}) for side in node.body.children)
            pieces.append(FeatureTile(feature, *(self._inside(side, self._key) for side in sides)))
        return Dot(cast(Reduce, self._inside(node, self._column)), *pieces)

    def _weights(self, loops: list[Reduce]) -> Iterator[Weights]:
        softmaxes: dict[Expr, list[Reduce]] = {}  # by score
        for loop in (each for each in loops if each.kind == "sum_of_exp"):
            softmaxes.setdefault(loop.body, []).append(loop)
        for score, members in softmaxes.items():
            lowered, may_round = self._score(score), score not in self._roles.exact
            lowered = with_fast_tanh(lowered, self._rewriter) if may_round else lowered
            scale, rest = split_scale(lowered, self._varying, self._rewriter)
            row_max = cast(Reduce, self._tiled(reducers.maximum_of(members[0])))
            yield Weights(rest, scale, tuple(map(self._sum, members)), row_max, may_round)
        others: dict[tuple[str, Expr], list[Reduce]] = {}
        for loop in loops:
            if loop.kind != "sum_of_exp" and not (loop.kind == "max" and loop.body in softmaxes):
                others.setdefault((loop.kind, weight_of(loop)), []).append(loop)
        for (_, weight), members in others.items():
            yield Weights(
                in_base_two(self._score(weight), self._varying, self._rewriter),
                UNSCALED,
                tuple(map(self._sum, members)),
            )

    @property
    def _varying(self) -> frozenset[Index]:
        """The indices that vary within a tile of scores."""
        return frozenset((self._row, self._column, *self._held))

    def _score(self, node: Expr) -> Expr:
        score = self._inside(node, self._column)
        return with_float_distances(score, self._column, self._base, self._offset, self._rewriter)

    def _sum(self, loop: Reduce) -> Sum:
        node, value = cast(Reduce, self._tiled(loop)), value_of(loop)
        if value is not None:
            feature = next(index for index in self._roles.features if index in value.axes)
            operand, *on_weights = factors_of(loop)
            scale, kept, read = (each and self._inside(each, self._column) for each in on_weights)
            return Sum(node, self._inside(operand, self._key), feature, scale, kept, read)
        if not loop.axes.isdisjoint(self._roles.features):
            raise Missed(loop, "only a sum of weights times values can have a feature")
        is_weighted = loop.value is not None and loop.value is not reducers.UNWEIGHTED
        return Sum(node, self._inside(loop.value, self._column) if loop.value and is_weighted else None)

    def _likely_columns(self) -> Formula:
        """An estimate of the keys for each row. For a loaded range, it is what the tensors have room for."""
        column = self._roles.column
        if column.is_rectangular:
            return maximum(build.length(column), 1)
        owner = next((each for each in self._roles.batch if each in column.lo.axes), None)
        count = ONE if owner is None else self._segments.count if self._segments else owner.hi
        for load in loads_in(*self._roles.loops):
            for subscript, size in zip(load.subscripts, load.tensor.shape, strict=True):
                match subscript:
                    case _ if subscript is column:
                        return maximum(size // maximum(count, 1), 1)
                    case Op("//", (position, divisor)) if position is column and divisor.is_static:
                        return maximum(size * divisor, 1)
                    case Op("+", (Load(offsets), Op("//", (position, members)))) if position is column:
                        if offsets.splits is not None and members.is_static:  # a segment's queries, head by head
                            return maximum(size // maximum(offsets.shape[0] - 1, 1) * members, 1)
        return _UNKNOWN_COLUMNS


def _is_suffix(domain: Domain, rows: tuple[Index, ...]) -> bool:
    """Whether rows differ only in where their columns start, in a call that has no optional arguments."""

    def moves(bounds: Iterable[Bound]) -> bool:
        usual = (each for each in bounds if not any(isinstance(node, Given) for node in walk(each.when)))
        return any(not each.value.axes.isdisjoint(rows) for each in usual)

    return all(moves(each.lows) and not moves(each.highs) for each in domain.intervals)
