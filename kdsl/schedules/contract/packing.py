"""Values that a run of lanes shares, such as a packed word or a group's scale. Each is loaded once for its run."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from kdsl.analysis.intervals import Limits, limits
from kdsl.analysis.lookup_tables import LookupTable, as_table
from kdsl.analysis.operands import DualLoad
from kdsl.analysis.subscripts import as_division, expression_of, linear_in
from kdsl.semantics import build
from kdsl.semantics.dtypes import DTYPES
from kdsl.semantics.expr import ONE, ZERO, Const, Expr, Index, Load, Op, Reduce, Select, Types, loads_in, rewrite, walk
from kdsl.semantics.polynomial import Polynomial, polynomial
from kdsl.semantics.prover import Prover

_UNBOUNDED = Const(2**31 - 1)
_FIELD_COUNTS = (2, 4, 8, 16, 32)
_WIDEST_FIELD = 16
_LONGEST_RUN = 256  # a tile holds whole runs


@dataclass(frozen=True)
class LaneGroup:
    """`coarse` is `position // run`, where `position` is `fine` plus a `base` that is the same for a whole tile.

    Where `inner` neighbouring words take turns, `coarse` is `position // run * inner + position % inner`.
    """

    coarse: Index
    fine: Index
    base: Expr
    run: Expr
    inner: int
    whole: bool  # every tile must hold whole runs
    narrowest: int  # bytes in an element that is loaded at it

    @property
    def steps(self) -> list[Expr]:
        """Numbers such that whatever divides them all divides the base."""
        terms = (expression_of(term) or ONE for term in polynomial(self.base).summands())
        return [build.refolded(term, dict.fromkeys(term.axes, ONE)) for term in terms]


class Repeat(Expr):
    """A value for each run, repeated along it."""

    value: Expr
    coarse: Index
    fine: Index

    @cached_property
    def types(self) -> Types:
        return self.value.types

    @cached_property
    def axes(self) -> frozenset[Index]:
        return self.value.axes - {self.coarse} | {self.fine}

    @property
    def limits(self) -> Limits:
        return limits(self.value)


class BitFields(Repeat):
    """A word for each run, whose lanes take `bits` bits of it from each of `shifts` in turn."""

    shifts: tuple[int, ...]
    bits: int
    inner: int  # as in its `LaneGroup`

    @property
    def limits(self) -> Limits:
        return 0, 2**self.bits - 1

    @property
    def pair_step(self) -> int | None:
        """How many bits each two neighbours' fields lie above those of the two before, if that is always the same."""
        steps = {later - earlier for earlier, later in zip(self.shifts, self.shifts[2:], strict=False)} or {0}
        return min(steps) if len(steps) == self.inner == 1 and min(steps) >= 0 else None

    @property
    def paired_shifts(self) -> tuple[int, ...] | None:
        """Those of the eight 4-bit fields in 32 bits, if each of the first four lies 16 bits below the fourth after."""
        shifts = [4 * first + each for first in range(0, 8, len(self.shifts)) for each in self.shifts]
        is_paired = self.bits == 4 and self.inner == 1 and sorted(shifts) == [*range(0, 32, 4)]
        pairs = list(zip(shifts[:4], shifts[4:], strict=False))
        return sum(pairs, ()) if is_paired and all(high == low + 16 for low, high in pairs) else None


def has_bit_fields(root: Expr) -> bool:
    return any(isinstance(node, BitFields) for node in walk(root))


def is_look_up(load: Load) -> bool:
    """Whether the load reads a table that has an entry for every value of a bit field."""
    match load.subscripts, load.tensor.shape:
        case (BitFields() as code,), (Const(int(size)),):
            return size >= 2**code.bits and not load.tensor.optional and not load.tensor.folded
    return False


class Packing:
    """Rewrites values along one tiled index, and collects the lane groups that they then need."""

    def __init__(
        self, index: Index, counters: frozenset[Index], prover: Prover, tags: Iterator[int], fields_only: bool
    ) -> None:
        self._index, self._prover, self._tags, self._fields_only = index, prover, tags, fields_only
        self._counters = counters  # the indices that have one value for a whole tile
        self.lane_groups: list[LaneGroup] = []
        self._done: dict[Expr, Expr] = {}

    def spread(self, node: Expr) -> Expr:
        if self._index not in node.axes or isinstance(node, Index | Reduce) or not loads_in(node):
            return node
        if node not in self._done:
            found = self._fields(node) or self._shared(node) or self._table(node)
            self._done[node] = found or node.map_children(self.spread)
        return self._done[node]

    def _table(self, node: Expr) -> Expr | None:
        if (table := as_table(node)) is None or not isinstance(code := self._fields(table.code), BitFields):
            return None
        return LookupTable(code, table.entries) if len(table.entries) == 2**code.bits else None

    def _shared(self, node: Expr) -> Expr | None:
        if self._fields_only or any(isinstance(part, Select) and part.condition.is_static for part in walk(node)):
            return None
        if (found := self._coarsened(node, whole=False)) is None:
            return None
        value, group = found
        self.lane_groups.append(group)
        return Repeat(value, group.coarse, self._index)

    def _fields(self, node: Expr) -> Expr | None:
        loads = [load for load in loads_in(node) if self._index in load.axes]
        choices = [part for part in walk(node) if isinstance(part, DualLoad)]
        word = next(iter(choices or loads), None)
        if word is None or not node.is_integer or not word.is_integer or node is word:
            return None
        coarse, group = self._coarsened(word, whole=True) or (None, None)
        if coarse is None or group is None or not isinstance(group.run, Const):
            return None
        run, stand_in = int(group.run.value), Load(loads[0].tensor, ())
        if run > _LONGEST_RUN or any(isinstance(step, Const) and int(step.value) % run for step in group.steps):
            return None
        shape = rewrite(node, {word: stand_in}.get)
        cycles = [each for each in walk(shape) if self._repeats_within(each, group)]
        if run // group.inner not in _FIELD_COUNTS or build.refolded(shape, dict.fromkeys(cycles, ZERO)).axes:
            return None
        fixed: dict[Expr, Expr] = dict.fromkeys(group.base.axes, ZERO)
        taken = [_field(build.refolded(shape, fixed | {self._index: Const(at)}), stand_in) for at in range(run)]
        fields = [each for each in taken[:: group.inner] if each is not None]
        if taken != [each for each in fields for _ in range(group.inner)] or len({bits for _, bits in fields}) > 1:
            return None
        self.lane_groups.append(group)
        shifts, bits = zip(*fields, strict=True)
        return BitFields(coarse, group.coarse, self._index, shifts, bits[0], group.inner)

    def _repeats_within(self, node: Expr, group: LaneGroup) -> bool:
        """Whether the node is `position % a` or `position // b % a` at any phase, whose period divides the run."""
        operator, dividend, period = as_division(node) or ("", node, ONE)
        if (inner := as_division(dividend)) is not None and inner[0] == "//":
            dividend, period = inner[1], period * inner[2]
        if operator != "%" or not isinstance(period, Const) or int(period.value) < 1:
            return False
        is_position = not (polynomial(dividend) - polynomial(group.base) - Polynomial.atom(group.fine)).atoms
        return is_position and polynomial(group.run).is_multiple_of(polynomial(period))

    def _coarsened(self, node: Expr, whole: bool) -> tuple[Expr, LaneGroup] | None:
        """The node in terms of a coarse index, if it then needs the fine one no more."""
        divisions = {each: found for each in walk(node) if (found := as_division(each)) and self._base(found[1])}
        runs, turns = ([each[1:] for each in set(divisions.values()) if each[0] == op] for op in ("//", "%"))
        if len(runs) != 1 or len(turns) > whole:
            return None
        position, run = runs[0]
        base, inner = self._base(position) or ZERO, turns[0][1] if turns else ONE
        if not isinstance(inner, Const):
            return None
        splits_run = isinstance(run, Const) and int(inner.value) in _FIELD_COUNTS and run % inner is ZERO
        if turns and (turns[0][0] is not position or not splits_run):
            return None
        count = build.op("cdiv", self._index.hi, run)
        limit = count * inner if base is ZERO and not isinstance(run, Select) else _UNBOUNDED
        for load in loads_in(node):
            for subscript, size in zip(load.subscripts, load.tensor.shape, strict=True):
                limit = size if subscript in divisions and not turns and self._prover.less(subscript, size) else limit
        narrowest = min(DTYPES[choice].size for load in loads_in(node) for choice in load.tensor.element.choices)
        coarse = Index(f"{self._index.name}_{'word' if whole else 'run'}", ZERO, limit, next(self._tags))
        changes = {each: build.op(operator, coarse, inner) for each, (operator, *_) in divisions.items()}
        value = rewrite(node, lambda old, new: changes.get(old) or (_rejoined(new, coarse, inner) if turns else new))
        group = LaneGroup(coarse, self._index, base, run, int(inner.value), whole, narrowest)
        return None if self._index in value.axes else (value, group)

    def _base(self, position: Expr) -> Expr | None:
        """What the position adds to the index, if that is a sum of loop counters and sizes."""
        slope, rest = linear_in(position, self._index) or (None, Polynomial({}))
        if slope != Polynomial.constant(1) or not self._prover.nonnegative(rest):
            return None
        return expression_of(rest) if all(atom.is_static or atom in self._counters for atom in rest.atoms) else None


def _rejoined(node: Expr, coarse: Index, inner: Expr) -> Expr:
    """`coarse // inner * inner + coarse % inner` as `coarse`."""
    quotient, remainder = Op("//", (coarse, inner)), Op("%", (coarse, inner))
    if not node.is_integer or not {quotient, remainder} <= polynomial(node).atoms:
        return node
    whole = polynomial(inner) * Polynomial.atom(quotient) + Polynomial.atom(remainder)
    joined = expression_of(polynomial(node) - whole + Polynomial.atom(coarse))
    return joined if joined is not None and quotient not in polynomial(joined).atoms else node


def _field(node: Expr, word: Load) -> tuple[int, int] | None:
    """The shift and the width of the bits that the node takes from the word."""
    shift, bits = 0, 8 if word.tensor.element.choices == ("u8",) else None
    steps = []
    while node is not word:
        operator, node, divisor = as_division(node) or ("", node, ZERO)
        if not isinstance(divisor, Const) or int(divisor.value).bit_count() != 1 or int(divisor.value) < 0:
            return None
        steps.append((operator, int(divisor.value).bit_length() - 1))
    for operator, count in reversed(steps):
        if operator == "%":
            bits = count if bits is None else min(bits, count)
        else:
            shift, bits = shift + count, None if bits is None else bits - count
    return (shift, bits) if bits is not None and 0 < bits <= _WIDEST_FIELD and shift + bits <= 64 else None
