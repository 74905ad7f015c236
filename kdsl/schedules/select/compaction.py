"""Stream compaction: the few keys of a long row that may be wanted go into a list, which later launches work on."""

from collections.abc import Iterable
from dataclasses import dataclass

from kdsl.cost.model import fitted
from kdsl.schedules.select.steps import Steps, Table, in_caches, rows_of
from kdsl.semantics import build
from kdsl.semantics.dtypes import INT_ELEMENT
from kdsl.semantics.expr import ONE, TRUE, Const, Expr, Index, Op, Reduce, Selection
from kdsl.semantics.formula import Formula, fit, gpu, maximum, minimum
from kdsl.semantics.kernel import Equation
from kdsl.transforms.scratch import scratch_element

_COLUMNS = 128  # a vector for each thread of one warp, so that nothing waits at a barrier
_FEWEST_LINES, _MOST_LINES = 4, 16
_TILES_FOR_AN_SM = 8


@dataclass(frozen=True)
class Sieve:
    """Tiles of a row in which few points are wanted. Each thread marks those of its columns, and visits only them."""

    steps: Steps
    node: Selection
    rows: tuple[Index, ...]
    tile: Index
    line: Index
    column: Index

    @staticmethod
    def of(steps: Steps, node: Selection) -> "Sieve":
        rows = rows_of(node, with_ranks=not node.has_own_ranks)
        points = build.product((steps.length(node), *map(build.length, rows)))
        share = points // (_COLUMNS * _TILES_FOR_AN_SM * gpu.sms)
        lines = steps.size("lines", maximum(fit(_MOST_LINES, share), _FEWEST_LINES))
        tile = steps.tiles(node, "tile", lines * _COLUMNS).tile
        return Sieve(steps, node, rows, tile, steps.index("line", lines), steps.index("column", _COLUMNS))

    def at(self, *parts: Expr, line: Expr | None = None) -> list[Expr]:
        """As `Steps.at`, for each point of a tile, or for one line of each column."""
        offset = (self.tile * self.line.hi + (line or self.line)) * _COLUMNS + self.column
        return self.steps.at(self.node, offset, *parts)

    def total(self, is_counted: Expr, value: Expr) -> Expr:
        return Reduce("sum", (self.column,), TRUE, Reduce("sum", (self.line,), is_counted, value))

    def launch(self, *equations: Equation, held: Iterable[Index] = ()) -> None:
        self.steps.by_program(*equations, held=(self.line, self.column, *held), warps=1)

    def mark(self, is_wanted: Expr, *beside: Equation, held: Iterable[Index] = ()) -> tuple[Index, Expr]:
        """A launch that stores a bit for each point. Gives an index over a column's wanted points, and their lines."""
        marks = self.steps.table("marks", INT_ELEMENT, self.rows, self.tile.hi, self.column.hi)(self.tile, self.column)
        # One sum gives both the bits and, above those, their number.
        bits = Reduce("sum", (self.line,), is_wanted, build.op("<<", ONE, self.line) + 2**_MOST_LINES)
        self.launch(self.steps.store(marks, bits, (*self.rows, self.tile, self.column)), *beside, held=held)
        visit = self.steps.index("visit", build.op(">>", marks, Const(_MOST_LINES)))
        return visit, Op("nth_set_bit", (marks, visit))


class Candidates:
    """A list for each row, in no order. An earlier launch sets its `count` to 0."""

    def __init__(self, sieve: Sieve, likely: Formula) -> None:
        self._sieve, self._steps = sieve, sieve.steps
        self.likely = minimum(likely, sieve.steps.length(sieve.node))  # count
        self.count = sieve.steps.table("candidates", INT_ELEMENT, sieve.rows)()
        self.room = sieve.tile.hi * sieve.line.hi * sieve.column.hi  # for the whole row

    def gather(
        self, is_wanted: Expr, parts: dict[str, Expr], *beside: Equation, held: Iterable[Index] = ()
    ) -> list[Table]:
        """Lists these parts of the selection at the wanted points."""
        sieve = self._sieve
        visit, line = sieve.mark(is_wanted, *beside, held=held)
        slot = Op("claim_slots", (self.count, visit.hi)) + visit
        lists = [self._list(*each) for each in parts.items()]
        _, *values = sieve.at(*parts.values(), line=line)
        points = (*sieve.rows, sieve.tile, sieve.column, visit)
        stores = (self._steps.store(each(slot), value, points) for each, value in zip(lists, values, strict=True))
        cycles = sieve.tile.hi * _COLUMNS * fitted.select_visit_word + self.likely * fitted.select_visit_key
        estimate = in_caches(sieve.rows, fitted.select_visit_cycles, cycles)
        self._steps.by_program(*stores, held=[sieve.column], estimate=estimate)
        return lists

    def _list(self, name: str, value: Expr) -> Table:
        element = scratch_element(value)
        assert element is not None
        return self._steps.table(f"candidate_{name}", element, self._sieve.rows, self.room)
