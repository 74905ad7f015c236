"""What a GEMM has to do, as formulas: its tiles, their steps, the instructions beside their dots, and its traffic."""

from collections import Counter
from collections.abc import Callable, Iterable
from itertools import starmap

from kdsl.cost.instructions import instructions
from kdsl.schedules.contract import footprint
from kdsl.schedules.contract.coalescing import TileAccess, epilogue_accesses, operand_loads
from kdsl.schedules.contract.model import Axis, BlockLoop, Contraction, KLoop, points, spans
from kdsl.schedules.nest.traffic import distinct_bytes, if_present
from kdsl.schedules.plan import Fusion
from kdsl.semantics import build
from kdsl.semantics.expr import ONE, Expr, Load, Operand, Tensor, conjuncts, loads_in, walk
from kdsl.semantics.formula import Formula, cdiv, maximum, where
from kdsl.semantics.guards import guards_in, static_part
from kdsl.transforms.segments import segments_of


class Work:
    """Whatever the call's options leave out counts as 0."""

    def __init__(self, body: Contraction, fusion: Fusion) -> None:
        self._body, self._fusion, self._guards = body, fusion, guards_in(body.equations)
        self._segments = segments_of(body.rows.members[0])

    def tiles(self, padding: Operand = 0.5) -> Formula:
        """`padding` is the mean share of a segment's last tile that is spent on no rows. An empty segment has none."""
        body, s = self._body, self._body.settings
        if self._segments is None:
            return build.as_float(footprint.tile_count(body, s.rows, s.columns))
        used = self._used_share() * self._segments.count
        across = build.product(map(points, body.outer)) * cdiv(body.columns.length, s.columns)
        return maximum(used, self._segments.total / s.rows + used * padding) * across

    def traffic(self) -> Formula:
        """The bytes that cross to or from memory, if L2 serves every second use."""
        found: dict[Tensor, list[Load]] = {}
        for place in (each for each in self._fusion.accesses if len(each.axes) > 1):
            found.setdefault(place.tensor, []).append(place)

        def moved(tensor: Tensor, places: list[Load]) -> Formula:
            is_of_segment = self._body.owner in places[0].axes and self._body.rows.members[0] not in places[0].axes
            share = self._used_share() if is_of_segment else ONE
            return if_present(tensor, share * distinct_bytes(tensor, places, self._fusion))

        return build.total(starmap(moved, found.items()))

    def blocks(self, loop: BlockLoop) -> Formula:
        return cdiv(footprint.likely_length(loop.index, self._body), self._body.settings.split)

    def loops(self) -> Formula:
        return build.total(where(static_part(conjuncts(each.needed)), 1, 0) for each in self._body.loops)

    def over_steps(self, amount: Callable[[KLoop], Formula]) -> Formula:
        """The total for one tile, given that for one step."""
        body, parts = self._body, []
        for loop in body.loops:
            for k_loop in loop.k_loops if isinstance(loop, BlockLoop) else (loop,):
                steps = cdiv(footprint.likely_points(k_loop.axis, body), k_loop.tile)
                steps = self.blocks(loop) * steps if isinstance(loop, BlockLoop) else cdiv(steps, body.settings.split)
                parts.append(where(static_part(conjuncts(loop.needed)), steps * amount(k_loop), 0))
        return build.total(parts)

    def over_loads(self, loop: KLoop, amount: Callable[[TileAccess], Formula]) -> Formula:
        """The total for one step, given that for an element of an operand."""
        return build.total(
            self._if_used(access.place, elements * amount(access))
            for factor, (dot, elements) in footprint.factor_tiles(self._body, loop).items()
            for access in operand_loads(self._body, loop, dot, factor)
        )

    def over_results(self, amount: Callable[[TileAccess], Formula]) -> Formula:
        """The total for one lane of the epilogue, given that for an element that it loads or stores."""
        accesses = epilogue_accesses(self._body)
        return build.total(self._if_used(e.place, if_present(e.place.tensor, amount(e))) for e in accesses)

    def instructions(self, roots: Iterable[Expr], first: Axis, second: Axis, known: Iterable[Expr] = ()) -> Formula:
        """For one lane of a tile, apart from addresses, matmuls and what is `known`."""
        roots, counts = list(roots), Counter[Formula]()
        subscripts = (each for load in loads_in(*roots, skipping=known) for each in load.subscripts)
        skipped = {*subscripts, *(each for dot in self._body.dots for each in dot.matmuls), *known}
        for node in walk(*roots, skipping=skipped):
            if node not in skipped and spans(node, first, second):
                counts[static_part(self._guards.get(node, ()))] += instructions(node)
        return build.total(where(when, count, 0) for when, count in counts.items() if count)

    def _if_used(self, place: Load, amount: Formula) -> Formula:
        return where(static_part(self._guards.get(place, ())), amount, 0)

    def _used_share(self) -> Formula:
        """The segments that have a row, if rows fall among them at random."""
        if self._segments is None:
            return ONE
        return 1 - build.op("exp", -self._segments.total / maximum(self._segments.count, 1))
