"""The best keys of a long row, packed and in order. Both methods narrow it to candidates that one program can sort."""

from dataclasses import replace

from kdsl.schedules.select.counting import place_by_key
from kdsl.schedules.select.radix import radix_select
from kdsl.schedules.select.steps import I64, LONGEST_SORTED, Steps, Table, rows_of
from kdsl.semantics import build
from kdsl.semantics.expr import TRUE, Const, Index, Reduce, Selection
from kdsl.semantics.formula import Formula, maximum
from kdsl.transforms.selection import NO_KEY, Nth, Packed, order_key

_GROUP = 64
_MOST_CANDIDATES = 2 * LONGEST_SORTED  # of which only the best are kept
_TWO = Const(2)


def best_by_groups(steps: Steps, node: Selection, count: Formula) -> Table:
    """They all lie in as many of the row's groups, which are those with the greatest maxima."""
    rows, packed, groups = rows_of(node), Packed(node), steps.tiles(node, "group", _GROUP)
    steps.applies.append(maximum(groups.tile.hi, count * _GROUP) <= _MOST_CANDIDATES)
    maxima = steps.table("maxima", I64, rows, groups.tile.hi)(groups.tile)
    greatest = Reduce("max", (groups.lane,), *steps.at(node, groups.offset, packed.key))
    steps.launch(steps.store(maxima, greatest, (*rows, groups.tile)), held=[groups.lane])

    candidate = steps.index("candidate", count * _GROUP)
    leader = Nth("best", (groups.tile,), TRUE, maxima, None, candidate // _GROUP, count, True)
    offset = packed.offset(leader) // _GROUP * _GROUP + candidate % _GROUP
    inside, key = steps.at(node, offset, packed.key)
    return _sorted(steps, Nth("best", (candidate,), (leader > NO_KEY) & inside, key), rows, count, groups.tile)


def best_by_threshold(steps: Steps, node: Selection, count: Formula) -> Table:
    """Finds the last of them by radix selection, and gathers the keys above that and then its first equals."""
    rows, key = rows_of(node), order_key(node.body)
    steps.applies.append(count <= LONGEST_SORTED)
    last = radix_select(steps, Nth("nth", node.indices, node.predicate, key, None, count - 1))
    chosen = steps.table("chosen", I64, rows, count)
    side = replace(node, body=build.as_number(key > last) + build.as_number(key >= last))
    tiles, ahead = place_by_key(steps, side, _TWO, _TWO, Packed(node).key, chosen)
    slot = steps.index("slot", count)
    is_filled = slot < Reduce("sum", (tiles.tile,), TRUE, ahead(_TWO, tiles.tile))
    return _sorted(steps, Nth("best", (slot,), is_filled, chosen(slot)), rows, count)


def _sorted(steps: Steps, candidates: Nth, rows: tuple[Index, ...], count: Formula, *held: Index) -> Table:
    best, rank = steps.table("best", I64, rows, count), steps.index("rank", count)
    value = replace(candidates, rank=rank, count=count, has_distinct_keys=True)
    steps.launch(steps.store(best(rank), value, (*rows, rank)), held=(candidates.index, rank, *held), purpose="merge")
    return best
