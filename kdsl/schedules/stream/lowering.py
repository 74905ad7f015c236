"""Rewrites a stream in terms of the indices that its tiles have."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from kdsl.analysis.contraction import UNSCALED
from kdsl.analysis.mask_solver import prefix_when, sizes_that_divide, solve_domain, varies_when
from kdsl.schedules.plan import Missed
from kdsl.schedules.stream.body import Dot, FeatureTile, Pass, Stream, Sum, Weights
from kdsl.schedules.stream.factors import by_reciprocal, split_scale, split_value, with_fast_tanh, with_float_distances
from kdsl.schedules.stream.roles import Roles, flatten, value_of, weight_of
from kdsl.schedules.stream.spans import Local, RowTile, row_mask, tile_spans, with_blocks
from kdsl.schedules.stream.split_kv import split_keys
from kdsl.semantics import build, reducers
from kdsl.semantics.dtypes import ValueType
from kdsl.semantics.expr import ONE, ZERO, Const, Expr, Index, Op, Reduce, loads_in, reducers_in, rewrite, walk
from kdsl.semantics.formula import Formula, maximum
from kdsl.semantics.kernel import Equation, Origin
from kdsl.semantics.primitives import ONLINE
from kdsl.semantics.prover import Prover
from kdsl.transforms import online
from kdsl.transforms.rewriter import Rewriter, map_equation
from kdsl.transforms.segments import segments_of

_UNKNOWN_COLUMNS = Const(1024)
# Tags of the copies of an index that lie along different dimensions of a tile, or cover different parts of its range.
_COLUMN, _KEY, _PREPASS, _EACH_ROW, _MAIN, _REST, _HELD, _SAMPLED = range(-2, -18, -2)


def lower(roles: Roles, rewriter: Rewriter) -> Stream:
    return _Lowering(roles, rewriter).stream()


class _Lowering:
    def __init__(self, roles: Roles, rewriter: Rewriter) -> None:
        self._roles, self._rewriter = roles, rewriter
        self._held: dict[Index, int] = {}
        name = roles.rows[0].name if len(roles.rows) == 1 else "row"
        self._row, self._flattening = flatten(roles.rows, name, rewriter)
        self._column = self._column_for_tiles(roles.column)
        self._key = replace(self._column, name=f"{self._column.name}_key", tag=_KEY)
        self._near = Local(f"{self._column.name}_near", anchor=self._column)
        self._far = Local(f"{self._column.name}_far", ValueType.F32, self._column)
        self._regrouped: dict[Expr, Expr] = {}
        maxima = (reducers.maximum_of(each) for each in roles.loops if each.kind == "sum_of_exp")
        dots = (rewriter.substitute(each, {roles.column: self._column}) for each in roles.dots)
        self._own = {self._tiled(each) for each in (*roles.loops, *maxima, *dots)}
        named = {**self._flattening, **{group.index: self._tiled(group.index) for group in roles.groups}}
        for index, value in named.items():
            if not isinstance(value, Index):
                rewriter.origins[value] = Origin(roles.equations[0].span, index.name)

    def stream(self) -> Stream:
        roles, prover = self._roles, self._rewriter.prover
        segments = segments_of(roles.rows[0]) if roles.rows else None
        split = split_keys(roles, segments, self._rewriter)
        column, visible = self._ungrouped(roles.column), self._ungrouped(roles.mask)
        assert isinstance(column, Index)
        positive = sizes_that_divide(visible, column, prover)
        knowing = prover.assuming(each > 0 for each in positive)
        domain = solve_domain(column, visible, roles.rows, knowing)
        tile = self._row_tile(knowing)
        end = Local("end", anchor=column)
        mask = row_mask(domain, column, roles.rows, end)
        self._rewriter.moved(roles.mask, mask)
        by_column = build.all_of(each for each in domain.left_over if each.axes.isdisjoint(roles.rows))
        per_step = build.product(reducers.points_in(index, prover) for index in roles.rows[1:])
        spans = tile_spans(domain, column, replace(self._column, name=f"{column.name}_scan", tag=_PREPASS), tile)
        sampled = replace(self._column, name=f"{column.name}_sample", tag=_SAMPLED)
        tiled = {column: self._column, **self._flattening}
        by_first_row_index = (visible.axes | column.reach).isdisjoint(roles.rows[1:])
        varies = varies_when((visible, column.lo, column.hi), roles.rows)
        if by_first_row_index and roles.rows and roles.rows[0].is_rectangular:  # so that decoding compiles less
            varies = varies & (build.length(roles.rows[0]) > 1)
        return Stream(
            tuple(map(self._equation, self._rewriter.apply(roles.equations, by_reciprocal))),
            split and replace(split, stores=tuple(map(self._equation, split.stores))),
            roles.batch,
            tile,
            self._row,
            per_step,
            segments,
            (segments.total if segments else self._longest()) * per_step,
            self._column,
            self._key,
            self._rewriter.substitute(mask, tiled),
            self._rewriter.substitute(row_mask(replace(domain, left_over=()), column, roles.rows, end), tiled),
            replace(end, anchor=self._column),
            self._near,
            self._far,
            self._rewriter.substitute(by_column, {column: self._key}),
            domain.has_holes,
            varies,
            prefix_when(domain, roles.rows),
            any(not each.axes.isdisjoint(roles.rows) for each in domain.left_over),
            per_step if by_first_row_index else ONE,
            with_blocks(spans, domain, column, sampled, tile),
            tuple(self._passes()),
            roles.features,
            self._held,
            self._likely_columns(),
            (*positive, *(each for each in (per_step, *roles.scaled_depths) if not prover.less(ZERO, each))),
        )

    def _column_for_tiles(self, column: Index) -> Index:
        """The index of a tile's columns. They cannot depend on the row, so a bound that does is left to the mask."""
        varying = {*self._roles.rows, *(group.index for group in self._roles.groups)}
        lo, hi = column.lo, column.hi
        if not lo.axes.isdisjoint(varying):
            lo = ZERO if self._rewriter.prover.nonnegative(lo) else Local("least")
        return Index(column.name, lo, hi if hi.axes.isdisjoint(varying) else Local("most"), _COLUMN)

    def _ungrouped(self, node: Expr) -> Expr:
        """The node with a GQA group `h // R` as a batch index, and `h` in terms of that and a row index."""
        changes: dict[Expr, Expr] = {group.shared: group.batch for group in self._roles.groups}
        changes |= {group.index: group.value for group in self._roles.groups}
        return rewrite(node, lambda old, new: changes.get(old) or self._rewriter.moved(old, new), self._regrouped)

    def _tiled(self, node: Expr) -> Expr:
        return self._rewriter.substitute(self._ungrouped(node), self._flattening)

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

        skipped = {node: node for node in walk(root) if node in self._own or isinstance(node, Index)}
        return rewrite(root, hold, skipped)

    def _dimension(self, index: Index) -> int | None:
        if index in (self._row, self._key):
            return 0
        is_across = index is self._column or index in self._roles.features or index.tag in (_MAIN, _REST)
        return 1 if is_across else self._held.get(index)

    def _equation(self, equation: Equation) -> Equation:
        roles = self._roles
        outer = set(roles.equations[0].indices) - set(roles.features)
        indices = (*roles.batch, self._row, *(index for index in equation.indices if index not in outer))
        uneven = (group.index < group.index.hi for group in roles.groups if group.is_uneven)
        predicate = build.all_of((*uneven, equation.predicate))
        bare = replace(equation, indices=(), predicate=predicate)
        return replace(map_equation(bare, lambda part: self._with_held_reducers(self._tiled(part))), indices=indices)

    def _row_tile(self, prover: Prover) -> RowTile:
        rows, each = self._roles.rows, replace(self._row, name="tile_row", tag=_EACH_ROW)

        def at_each(node: Expr) -> Expr:
            return self._rewriter.substitute(self._rewriter.substitute(node, self._flattening), {self._row: each})

        name = rows[0].name if rows else "row"
        return RowTile(rows, Local(f"{name}_first"), Local(f"{name}_last"), each, at_each, prover)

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
        raise Missed(
            self._roles.loops[0],
            f"nothing bounds the range of '{index.name}'; loop over `cu[b]..cu[b + 1]`, where `cu` has `splits`",
        )

    def _passes(self) -> Iterator[Pass]:
        """The passes over the keys. A reducer that needs the result of another waits for a later one."""
        waiting = list(self._roles.loops)
        while waiting:
            ready = [each for each in waiting if not any(node in waiting for node in walk(*each.children))]
            waiting = [each for each in waiting if each not in ready]
            used = set(walk(*(part for each in ready for part in each.children)))
            yield Pass(tuple(self._dot(each) for each in self._roles.dots if each in used), tuple(self._weights(ready)))

    def _dot(self, node: Reduce) -> Dot:
        (index,), (query, key) = node.indices, node.body.children
        pieces = []
        for feature in (replace(index, tag=_MAIN), replace(index, name=f"{index.name}_rest", tag=_REST)):
            sides = (
                self._inside(self._rewriter.substitute(side, {index: feature}), self._key) for side in (query, key)
            )
            pieces.append(FeatureTile(feature, *sides))
        return Dot(_reducer(self._inside(node, self._column)), *pieces)

    def _weights(self, loops: list[Reduce]) -> Iterator[Weights]:
        scores = dict.fromkeys(each.body for each in loops if each.kind == "sum_of_exp")
        for score in scores:
            members = [each for each in loops if each.kind == "sum_of_exp" and each.body is score]
            lowered, may_round = self._score(score), score not in self._roles.exact
            lowered = with_fast_tanh(lowered, self._rewriter) if may_round else lowered
            scale, rest = split_scale(lowered, frozenset((self._row, self._column, *self._held)), self._rewriter)
            row_max = _reducer(self._tiled(reducers.maximum_of(members[0])))
            yield Weights(rest, scale, tuple(map(self._sum, members)), row_max, may_round)
        others = [
            each for each in loops if each.kind != "sum_of_exp" and not (each.kind == "max" and each.body in scores)
        ]
        for kind, weight in dict.fromkeys((each.kind, weight_of(each)) for each in others):
            members = [each for each in others if (each.kind, weight_of(each)) == (kind, weight)]
            yield Weights(self._score(weight), UNSCALED, tuple(map(self._sum, members)))

    def _score(self, node: Expr) -> Expr:
        score = self._inside(node, self._column)
        return with_float_distances(score, self._column, self._near, self._far, self._rewriter)

    def _sum(self, loop: Reduce) -> Sum:
        node, value = _reducer(self._tiled(loop)), value_of(loop)
        if value is not None:
            feature = next(index for index in self._roles.features if index in value.axes)
            stored, scale = (value, None) if loop.kind == "sum" else split_value(value, feature)
            return Sum(node, self._inside(stored, self._key), feature, scale and self._inside(scale, self._column))
        if not loop.axes.isdisjoint(self._roles.features):
            raise Missed(loop, "only a sum of weights times values can have a feature")
        is_weighted = loop.value is not None and loop.value is not reducers.UNWEIGHTED
        return Sum(node, self._inside(loop.value, self._column) if loop.value and is_weighted else None)

    def _likely_columns(self) -> Formula:
        """An estimate of the keys for each row. For a loaded range, it is what the tensors have room for."""
        column = self._roles.column
        if column.is_rectangular:
            return maximum(build.length(column), 1)
        segments = segments_of(self._roles.rows[0]) if self._roles.rows else None
        owner = next((each for each in self._roles.batch if each in column.lo.axes), None)
        count = ONE if owner is None else segments.count if segments else owner.hi
        for load in loads_in(*self._roles.loops):
            for subscript, size in zip(load.subscripts, load.tensor.shape, strict=True):
                match subscript:
                    case _ if subscript is column:
                        return maximum(size // maximum(count, 1), 1)
                    case Op("//", (position, divisor)) if position is column and divisor.is_static:
                        return maximum(size * divisor, 1)
        return _UNKNOWN_COLUMNS


def _reducer(node: Expr) -> Reduce:
    assert isinstance(node, Reduce)
    return node
