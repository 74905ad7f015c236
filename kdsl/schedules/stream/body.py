"""What the stream schedule hands to the lowering.

A tile of scores has rows down and columns across. Keys and values have the same columns down, as `key`, and their
features across.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property

from kdsl.analysis.operands import is_always_given
from kdsl.analysis.subscripts import steps_by_one
from kdsl.schedules.stream.spans import Local, RowTile, Spans
from kdsl.schedules.tma import View
from kdsl.semantics.expr import (
    FALSE,
    ONE,
    TRUE,
    ZERO,
    Expr,
    Index,
    Load,
    Op,
    Reduce,
    Tensor,
    loads_in,
    reducers_in,
    walk,
)
from kdsl.semantics.formula import Formula
from kdsl.semantics.printing import show, show_domain
from kdsl.transforms.rewriter import Equations
from kdsl.transforms.segments import Segments


@dataclass(frozen=True)
class FeatureTile:
    """A power of two of a dot's features."""

    feature: Index
    query: Expr
    key: Expr


@dataclass(frozen=True)
class Dot:
    node: Reduce
    main: FeatureTile
    rest: FeatureTile  # for a head size such as 80 or 576


@dataclass(frozen=True)
class Sum:
    """One reducer's accumulator. With a `feature`, it adds up `value` on the tensor cores."""

    node: Reduce
    value: Expr | None = None
    feature: Index | None = None
    scale: Expr | None = None  # of each key's value, along the columns
    kept: Expr | None = None  # which weights count, as in dropout
    read: Expr | None = None  # a part of that, without which a NaN in the value has no effect either


@dataclass(frozen=True)
class Weights:
    """A tile of scores or weights, and the reducers that take it in. It is `scale * rest`."""

    rest: Expr
    scale: Expr
    sums: tuple[Sum, ...]
    row_max: Reduce | None = None  # of the online softmax, if the weights are exponentials
    may_round: bool = False


@dataclass(frozen=True)
class Pass:
    dots: tuple[Dot, ...]
    weights: tuple[Weights, ...]

    @property
    def products(self) -> list[Sum]:
        return [each for weights in self.weights for each in weights.sums if each.feature is not None]


@dataclass(frozen=True)
class TmaLoad:
    """How TMA loads a tile of keys or values."""

    view: View
    legal: Formula
    subscripts: dict[int, Expr]  # those that are the same for every tile, by dimension
    is_inside: Expr  # whether they are in range
    dimension: int  # that the columns run along
    shift: Expr  # from a column to its subscript


@dataclass(frozen=True)
class RowView:
    """How TMA moves a tile of queries or results, as positions by the heads of a GQA group."""

    place: Load
    view: View
    legal: Formula
    stride: Formula  # from one position to the next
    first_feature: Expr  # the part of the last subscript that changes from tile to tile


@dataclass(frozen=True)
class SplitKV:
    """Several programs share a row's keys, and a later launch merges their results in order."""

    index: Index
    stores: Equations  # each part's results, into scratch
    merges: Equations


@dataclass(frozen=True)
class Stream:
    equations: Equations
    split_kv: SplitKV | None
    batch: tuple[Index, ...]
    rows: RowTile
    row: Index  # all the row indices in one
    rows_per_step: Expr  # of the first row index
    segments: Segments | None
    most_rows: Expr  # in one batch element, or in all the segments together
    column: Index
    key: Index
    mask: Expr
    within_bounds: Expr  # the same, without the conditions that are left over
    end: Local  # of the columns that a step may take
    # A column is `base + offset`: an integer that a thread's elements of a tile share, and a small float.
    base: Local
    offset: Local
    live: Expr  # the keys that may be loaded
    has_holes: bool
    mask_varies: Expr  # the options under which the rows of a tile may see different keys
    is_prefix: Expr  # the options under which each row sees one interval, and all start at one column
    first_rows_see_most: bool  # as the keys of causal attention do in its backward
    leaves_row_tests: bool  # a condition on the row is left over from the intervals
    rows_alike: Expr  # how many rows in turn surely see the same keys
    spans: Spans
    passes: tuple[Pass, ...]
    features: tuple[Index, ...]
    held: dict[Index, int]  # the indices of any other reducers, each with its dimension
    likely_columns: Formula
    assumptions: Formula  # that some sizes and options are above 0
    can_store_twice: bool  # no equation accumulates or reads its own destination

    @cached_property
    def dots(self) -> list[Dot]:
        return list(dict.fromkeys(dot for each in self.passes for dot in each.dots))

    @cached_property
    def weights(self) -> list[Weights]:
        return [weights for each in self.passes for weights in each.weights]

    @cached_property
    def products(self) -> list[Sum]:
        return [product for each in self.passes for product in each.products]

    @property
    def extra_dots(self) -> int:
        """How many tiles of dots a step holds beside the first, as the gradient of a softmax's scores does."""
        return len(self.dots) - 1 if all(each.row_max is None for each in self.weights) else 0

    @property
    def scores(self) -> list[Expr]:
        return [weights.rest for weights in self.weights]

    @property
    def value_scales(self) -> list[Expr]:
        return [product.scale for product in self.products if product.scale]

    @property
    def kept(self) -> list[Expr]:
        return [product.kept for product in self.products if product.kept]

    @cached_property
    def starts_in_fours(self) -> bool:
        """Whether a prepass moves the loop's start only by fours, so that neighbouring columns share a Philox call."""
        draws = (each for each in walk(*self.scores, *self.kept) if isinstance(each, Op) and each.op == "uniform")
        return len(self.spans.looped) == 1 and any(self.column in each.args[-1].axes for each in draws)

    @property
    def column_origins(self) -> tuple[Expr, ...]:
        """Each tile of columns starts a multiple of 4 past one of these."""
        return (replace(self.spans, prepass=None) if self.starts_in_fours else self.spans).origins

    @property
    def may_skip(self) -> bool:
        """Whether only a tile's whole mask tells that no row sees it."""
        return self.has_holes and self.spans.blocks is None

    @property
    def may_leak(self) -> Expr:
        """The options under which a dot may meet a value that a row does not see, which leaves 0 * NaN in its sum."""
        return FALSE if not self.products else TRUE if self.has_holes else self.mask_varies

    @property
    def splits_rows(self) -> Expr:
        """When a tile with such a NaN is redone a run of rows at a time, by the same loop and so with the same bits."""
        return self.may_leak & self.is_prefix if self.can_store_twice else FALSE

    @property
    def needs_exact_loop(self) -> Expr:
        """When such a tile is redone by a loop that keeps NaN and infinity out of the dots."""
        return self.may_leak & ~self.is_prefix if self.can_store_twice else self.may_leak

    def feature_tiles(self, with_rest: bool) -> list[FeatureTile]:
        return [piece for dot in self.dots for piece in (dot.main, dot.rest)[: 1 + with_rest]]

    def keys_and_values(self, with_rest: bool) -> dict[Expr, Index]:
        """Each with its feature."""
        values = {each.value: each.feature for each in self.products if each.value and each.feature}
        return {piece.key: piece.feature for piece in self.feature_tiles(with_rest)} | values

    @cached_property
    def along_features(self) -> dict[Load, Index]:
        """The loads and stores whose last subscript runs along a feature, in tensors that every call has."""
        operands = (part for piece in self.feature_tiles(False) for part in (piece.query, piece.key))
        loads = loads_in(*operands, *self.keys_and_values(False), *(each.value for each in self.equations))
        stores = (each.destination for each in self.equations if each.target.role != "scratch")
        features = (*(dot.main.feature for dot in self.dots), *self.features)
        places = (each for each in (*loads, *stores) if is_always_given(each) and each.subscripts)
        return {place: each for place in places for each in features if steps_by_one(place.subscripts[-1], each)}

    def loads_beside(self, *roots: Expr) -> list[Load]:
        """The loads that neither feed a reducer nor wait for one."""
        reducers = set(reducers_in(*roots))
        inside = set(walk(*reducers))
        return [load for load in loads_in(*roots) if load not in inside and reducers.isdisjoint(walk(load))]

    def whole_tiles(self, *roots: Expr) -> list[Load]:
        return [load for load in self.loads_beside(*roots) if load.axes >= {self.row, self.column}]

    def describe(self) -> Iterator[str]:
        yield f"batch: {show_domain(self.batch) or 'none'}"
        packed = ", packed in one tile" if len(self.rows.indices) > 1 else ""
        yield f"rows: {show_domain(self.rows.indices) or 'one'}{packed}"
        yield f"features: {show_domain((*(dot.main.feature for dot in self.dots), *self.features))}"
        if self.rows.indices and self.rows_per_step is not ONE:
            yield f"a tile's rows run from {self.rows.first.name} to {self.rows.last.name}"
        for span in self.spans.looped:
            yield f"loop over {self.column.name} in {show(span.lo, 24)}..{show(span.hi, 24)}"
        if self.spans.prepass is not None:
            yield f"  from the first to the last column where {show(self.spans.prepass.some_row_may_see)}"
        if (certain := self.spans.certain) is not None:
            yield f"  no mask in {show(certain.lo, 24)}..{show(certain.hi, 24)}"
        if self.spans.has_left_overs and self.spans.prepass is None:
            yield f"  every {'other ' * (certain is not None)}tile is masked"
        else:
            proviso = ", if the rest of the predicate holds throughout" * self.spans.has_left_overs
            yield from (f"  no mask in {show(s.lo, 24)}..{show(s.hi, 24)}{proviso}" for s in self.spans.unmasked)
        if (blocks := self.spans.blocks) is not None:
            yield f"  only the tiles in which some row has {show(blocks.condition)}, and a mask unless all do"
        elif self.has_holes:
            yield "  a tile that no row sees can be skipped"


@dataclass(frozen=True)
class PortableStream:
    stream: Stream
    tma_loads: dict[Expr, TmaLoad]  # by operand; empty unless all of them can be loaded so
    is_deep: bool = False  # each product is a loop of its own, and the results always go through a merge
    redo_flags: Tensor | None = None  # for each program, whether a later launch should go through its tile again
    may_decode: bool = False  # some calls give each token a tile
    is_redo: bool = False  # this is the launch that redoes the flagged tiles
    by_pairs: dict[Sum, Formula] = field(default_factory=dict)  # when values of 8 bits are loaded two to an element

    def describe(self) -> Iterable[str]:
        redo = "launch to redo the tiles whose sums have a NaN, if the grid is large"
        return [redo] if self.is_redo else self.stream.describe()


@dataclass(frozen=True)
class Piece:
    """A power of two of an operand's features, or none if `width` is 0."""

    operand: Expr
    feature: Index
    width: Formula
    start: Formula = ZERO

    @property
    def is_rest(self) -> bool:
        return self.start is not ZERO


Pieces = tuple[Piece, ...]  # the last is the rest of the one before it


@dataclass(frozen=True)
class GluonStream:
    stream: Stream

    def describe(self) -> Iterator[str]:
        yield "the same roles and bounds"


@dataclass(frozen=True)
class LatentStream(GluonStream):
    score: Expr
    queries: Pieces
    keys: Pieces  # the first two are the halves of the values
    tma_loads: dict[Expr, TmaLoad]


@dataclass(frozen=True)
class HopperStream(GluonStream):
    score: Expr  # the dot, or the sum of the dots
    queries: Pieces
    keys: Pieces
    values: Pieces
    tma_loads: dict[Expr, TmaLoad]
    tile_counter: Tensor  # counts the tiles that programs have taken, under the dynamic schedule
    redo_flags: Tensor  # for each tile of rows whose sums have a NaN, the program that will go through it again
    query_tiles: dict[Expr, RowView]  # by operand; empty unless all have one
    result_tile: RowView | None
    speculates: Formula  # its softmax looks for a row's maximum only when the weights have come out too large

    def describe(self) -> Iterator[str]:
        yield "the same roles and bounds, on a grid that may be persistent"
