"""A counting sort, for keys that have few values: one launch counts each tile's keys, and another places them."""

import functools

from kdsl.cost.model import fitted
from kdsl.schedules.select.steps import Steps, Table, Tiles, costing_as, in_caches, rows_of
from kdsl.semantics import build
from kdsl.semantics.dtypes import DTYPES, INT_ELEMENT
from kdsl.semantics.expr import ONE, TRUE, ZERO, Cast, Const, Expr, Load, Op, Reduce, Select, Selection
from kdsl.semantics.formula import Formula, equal, maximum, minimum

Range = tuple[Formula, Formula]  # the least value and the greatest

_TILE, _PIECE = 512, 16
_MOST_BUCKETS = 2048  # each is a pass over the keys


def counting_sort(steps: Steps, node: Selection, likely: Range) -> Table:
    """The points' offsets in order. Keys outside the likely range are ranked against the whole row."""
    rows, (least, greatest) = rows_of(node), likely
    buckets = maximum(greatest - least + 1, 0)
    steps.applies.append((buckets <= _MOST_BUCKETS) & (least > -(2**30)) & (greatest < 2**30))
    order, tiles = steps.table("order", INT_ELEMENT, rows, steps.length(node)), steps.tiles(node, "tile", _TILE)
    ahead = _place_likely_keys(steps, node, tiles, greatest, buckets, order)

    inside, key = steps.at(node, tiles.offset, node.body)
    is_stray = inside & ((key < least) | (key > greatest))
    strays = ahead(ZERO, tiles.tile) + ahead(buckets + 1, tiles.tile) - ahead(buckets, tiles.tile)
    other = steps.index(f"{node.index.name}_other", build.select(strays > 0, steps.length(node), ZERO))
    is_rival, rival = steps.at(node, other, node.body)
    is_ahead = (rival > key) | (build.op("==", rival, key) & (other < tiles.offset))
    place, points = Reduce("sum", (other,), is_rival & is_ahead, ONE), (*rows, tiles.tile, tiles.lane)
    placing = steps.store(order(place), tiles.offset, points, is_stray)
    no_strays = costing_as(steps.store(order(tiles.tile), strays, points))
    steps.launch(placing, held=[tiles.lane], purpose="merge", then=no_strays)
    return order


def _place_likely_keys(
    steps: Steps, node: Selection, tiles: Tiles, greatest: Formula, buckets: Formula, order: Table
) -> Table:
    """Those that have one of the `buckets` values down from `greatest`.

    Returns the table of how many of a tile's keys come before each bucket. Its last entry counts them all.
    """
    rows, (inside, key) = order.rows, steps.at(node, tiles.offset, node.body)
    ahead = steps.table("ahead", INT_ELEMENT, rows, buckets + 2, tiles.tile.hi)
    edge = steps.index("edge", buckets + 2)
    count = Reduce("sum", (tiles.lane,), inside & ((key > greatest - edge) | (edge > buckets)), ONE)
    steps.launch(steps.store(ahead(edge, tiles.tile), count, (*rows, tiles.tile, edge)), held=[tiles.lane])

    bucket, other = steps.index("bucket", buckets), steps.index(f"{tiles.tile.name}s", tiles.tile.hi)
    starts = steps.table("bucket_starts", INT_ELEMENT, rows, buckets, tiles.tile.hi)
    # Of an earlier tile, the keys in the same bucket come first too.
    start = Reduce(
        "sum", (other,), TRUE, build.select(other < tiles.tile, ahead(bucket + 1, other), ahead(bucket, other))
    )
    steps.launch(steps.store(starts(bucket, tiles.tile), start, (*rows, bucket, tiles.tile)))

    # Comparing a tile's keys in pairs takes less than a running sum for each bucket would.
    piece, lane = steps.index("piece", _TILE // _PIECE), steps.index("in_piece", _PIECE)
    own = piece * _PIECE + lane
    is_placed, placed = steps.at(node, offset := tiles.tile * _TILE + own, node.body)
    equals = Reduce("sum", (tiles.lane,), inside & (tiles.lane < own) & equal(key, placed), ONE)
    is_placed &= (placed <= greatest) & (placed > greatest - buckets)
    rank = starts(greatest - placed, tiles.tile) + equals
    placing = steps.store(order(rank), offset, (*rows, tiles.tile, piece, lane), is_placed)
    estimate = in_caches(rows, fitted.select_pair_cycles, tiles.tile.hi * _TILE * fitted.select_pair_key)
    steps.by_program(placing, held=(lane, tiles.lane), estimate=estimate)
    return ahead


@functools.lru_cache(256)
def likely_range(key: Expr) -> Range | None:
    """From `in lo..hi`, and from types and operators that give few values. It is only a guess."""
    match key:
        case _ if not key.is_integer:
            return None
        case _ if key.is_static:
            return key, key
        case Load(tensor) if tensor.drawn_from is not None:
            return tensor.drawn_from[0], tensor.drawn_from[1] - 1
        case Load(tensor) if tensor.element.choices in (("i8",), ("u8",)):
            limits = DTYPES[tensor.element.choices[0]]
            return Const(int(limits.min)), Const(int(limits.max))
        case Op("int"):
            return ZERO, ONE
        case Op("%", (_, divisor)) if divisor.is_static:
            return ZERO, divisor - 1
        case Op("&", (_, mask)) if mask.is_static:
            return ZERO, mask
        case Cast(_, value) | Op("wide", (value,)):
            return likely_range(value)
        case Op("neg" | "~" as op, (value,)) if found := likely_range(value):
            return build.op(op, found[1]), build.op(op, found[0])
        case Op("//" | ">>" as op, (value, by)) if isinstance(by, Const) and (found := likely_range(value)):
            return (build.op(op, found[0], by), build.op(op, found[1], by)) if int(by.value) > 0 else None
        case Op("+" | "-" | "minimum" | "maximum" as op, (a, b)) if (x := likely_range(a)) and (y := likely_range(b)):
            y = (y[1], y[0]) if op == "-" else y
            return build.op(op, x[0], y[0]), build.op(op, x[1], y[1])
        case Select(_, a, b) if (x := likely_range(a)) and (y := likely_range(b)):
            return minimum(x[0], y[0]), maximum(x[1], y[1])
    return None
