"""A counting sort, for keys that have few values: one launch counts each tile's keys, and another places them."""

import functools
from typing import NamedTuple

from kdsl.analysis.range_tests import range_tests
from kdsl.schedules.select.steps import Steps, Table, Tiles, costing_as, rows_of
from kdsl.semantics import build
from kdsl.semantics.dtypes import DTYPES, INT_ELEMENT
from kdsl.semantics.expr import ONE, TRUE, ZERO, Cast, Const, Expr, Load, Op, Reduce, Select, Selection, conjuncts
from kdsl.semantics.formula import Formula, maximum, minimum
from kdsl.semantics.prover import Prover
from kdsl.semantics.reducers import over
from kdsl.transforms.selection import Nth

Range = tuple[Formula, Formula]  # the least value and the greatest

_TILE, _SORTING_WARPS = 512, 8
_LONGEST = 8192 * _TILE  # a program holds a count for each tile
_LONGEST_HINTED = 2**16  # keys that belie a hint take time in the square of the length
_MOST_BUCKETS = 2048  # each is a pass over the keys


class Counted(NamedTuple):
    node: Selection
    greatest: Formula
    order: Table  # the points' offsets
    greater: Table  # how many keys are above each value down from the greatest

    def known(self, total: Expr, prover: Prover) -> Expr | None:
        """A count of the values below a bound, such as where an expert's rows start, from their rising sort."""
        node, table = self.node, self.greater.tensor
        if not isinstance(total, Reduce) or total is not over(node, "sum", total.body) or table.condition is not TRUE:
            return None
        match total.body:
            case Op("int", (Op("<" | "<=" as op, (value, bound)),)) if node.body in (-value, -Op("wide", (value,))):
                edge = self.greatest + bound + int(op == "<=")
                if edge.is_integer and node.index not in edge.reach and not range_tests(edge, table.shape[-1], prover):
                    return self.greater(edge)
        return None


def counting_sort(steps: Steps, node: Selection, likely: Range) -> Counted:
    """Keys outside the likely range are ranked against the whole row."""
    rows, (least, greatest) = rows_of(node), likely
    buckets = maximum(greatest - least + 1, 0)
    steps.applies.append((buckets <= _MOST_BUCKETS) & (least > -(2**30)) & (greatest < 2**30))
    order, tiles = steps.table("order", INT_ELEMENT, rows, steps.length(node)), steps.tiles(node, "tile", _TILE)
    is_hinted = likely_range(node.body, takes_hints=False) is None
    steps.applies.append(steps.length(node) <= (_LONGEST_HINTED if is_hinted else _LONGEST))
    counted = Counted(node, greatest, order, steps.table("greater", INT_ELEMENT, rows, buckets + 1))
    ahead = _place_likely_keys(steps, counted, tiles, buckets)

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
    return counted


def _place_likely_keys(steps: Steps, counted: Counted, tiles: Tiles, buckets: Formula) -> Table:
    """Those that have one of the `buckets` values down from the greatest.

    Returns the table of how many of a tile's keys come before each bucket. Its last entry counts them all.
    """
    node, greatest, order, totals = counted
    rows, (inside, key) = order.rows, steps.at(node, tiles.offset, node.body)
    ahead = steps.table("ahead", INT_ELEMENT, rows, buckets + 2, tiles.tile.hi)
    edge = steps.index("edge", buckets + 2)
    count = Reduce("sum", (tiles.lane,), inside & ((key > greatest - edge) | (edge > buckets)), ONE)
    steps.launch(steps.store(ahead(edge, tiles.tile), count, (*rows, tiles.tile, edge)), held=[tiles.lane])

    # Of a tile's keys in order, those of one bucket go after the greater keys of all tiles, and their equals so far.
    bucket, tile = steps.index("bucket", buckets + 1), steps.index(f"{tiles.tile.name}s", tiles.tile.hi)
    greater, own = ahead(bucket, tile), ahead(bucket + 1, tile) - ahead(bucket, tile)
    total = Reduce("sum", (tile,), TRUE, greater)
    start = total + Op("sum_before", (own, tile))
    shifts = steps.table("bucket_shifts", INT_ELEMENT, rows, bucket.hi, tile.hi)
    shifting = steps.store(shifts(bucket, tile), start - (greater - ahead(ZERO, tile)), (*rows, bucket, tile))
    steps.by_program(shifting, steps.store(totals(bucket), total, (*rows, bucket)), held=[tile], warps=8)

    rank, from_last = steps.index("rank_in_tile", _TILE), Cast(INT_ELEMENT, key - greatest + buckets - 1)
    is_likely = inside & (key <= greatest) & (key > greatest - buckets)
    labelled = from_last * _TILE + (_TILE - 1 - tiles.lane)
    best = Nth("best", (tiles.lane,), is_likely, labelled, None, rank, rank.hi, has_distinct_keys=True)
    place = shifts(buckets - 1 - best // _TILE, tiles.tile) + rank
    offset = tiles.tile * _TILE + (_TILE - 1 - best % _TILE)
    placing = steps.store(order(place), offset, (*rows, tiles.tile, rank), best >= 0)
    steps.by_program(placing, held=(rank, tiles.lane), warps=_SORTING_WARPS)
    return ahead


@functools.lru_cache(256)
def likely_range(key: Expr, takes_hints: bool = True) -> Range | None:
    """From the hint `in lo..hi`, and from types, tests and operators that give few values. It is only a guess."""
    of = functools.partial(likely_range, takes_hints=takes_hints)
    match key:
        case _ if not key.is_integer:
            return None
        case _ if key.is_static:
            return key, key
        case Load(tensor) if takes_hints and tensor.drawn_from is not None:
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
            return of(value)
        case Op("neg" | "~" as op, (value,)) if found := of(value):
            return build.op(op, found[1]), build.op(op, found[0])
        case Op("//" | ">>" as op, (value, by)) if isinstance(by, Const) and (found := of(value)):
            return (build.op(op, found[0], by), build.op(op, found[1], by)) if int(by.value) > 0 else None
        case Op("+" | "-" | "minimum" | "maximum" as op, (a, b)) if (x := of(a)) and (y := of(b)):
            y = (y[1], y[0]) if op == "-" else y
            return build.op(op, x[0], y[0]), build.op(op, x[1], y[1])
        case Select(test, a, b) if (x := _tested_range(test, a) or of(a)) and (y := of(b)):
            return minimum(x[0], y[0]), maximum(x[1], y[1])
    return None


def _tested_range(test: Expr, value: Expr) -> Range | None:
    """As `0 <= value < E` gives."""
    least, greatest = list[Formula](), list[Formula]()
    for each in conjuncts(test):
        match each:
            case Op("<" | "<=" as op, (bound, other)) if other is value and bound.is_static and bound.is_integer:
                least.append(bound + int(op == "<"))
            case Op("<" | "<=" as op, (other, bound)) if other is value and bound.is_static and bound.is_integer:
                greatest.append(bound - int(op == "<"))
    return (least[0], greatest[0]) if least and greatest else None
