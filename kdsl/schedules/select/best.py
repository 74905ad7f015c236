"""The best keys of a long row, packed and in order. Both methods narrow it to candidates that one program can sort."""

from dataclasses import replace

from kdsl.schedules.select.counting import place_by_key
from kdsl.schedules.select.radix import radix_select
from kdsl.schedules.select.steps import I64, LONGEST_SORTED, Steps, Table, rows_of
from kdsl.semantics import build
from kdsl.semantics.expr import TRUE, Const, Expr, Index, Reduce, Selection
from kdsl.semantics.formula import Formula, maximum
from kdsl.transforms.selection import NO_KEY, Nth, Packed, order_key

_FAN_BITS = 4
_FAN = 2**_FAN_BITS  # the keys of a group, and the groups of a block
_TWO = Const(2)


def best_by_groups(steps: Steps, node: Selection, count: Formula) -> Table:
    """They all lie in as many of the row's groups, which are those with the greatest maxima. Likewise for blocks.

    One launch stores both maxima. The next picks blocks, then groups, then keys, so that it never sorts many.
    """
    rows, packed, blocks = rows_of(node), Packed(node), steps.tiles(node, "block", _FAN**2).tile
    steps.applies.append(maximum(blocks.hi, count * _FAN) <= LONGEST_SORTED)
    of_blocks = steps.table("block_maxima", I64, rows, blocks.hi)
    of_groups = steps.table("group_maxima", I64, rows, blocks.hi * _FAN)
    part, lane = (steps.index(name, _FAN) for name in ("group", "in_group"))
    group = blocks * _FAN + part
    greatest = Reduce("max", (lane,), *steps.at(node, group * _FAN + lane, packed.key))
    steps.launch(
        steps.store(of_blocks(blocks), Reduce("max", (part,), TRUE, greatest), (*rows, blocks)),
        steps.store(of_groups(group), greatest, (*rows, blocks, part)),
        held=(part, lane),
    )

    def among_the_best(candidates: Nth, index: Index, bits: int) -> tuple[Expr, Expr]:
        """For each part of the best candidates, whether there is one, and its number in the row."""
        leader = replace(candidates, rank=index // _FAN, count=count, has_distinct_keys=True)
        return leader > NO_KEY, build.op(">>", packed.offset(leader), Const(bits)) * _FAN + index % _FAN

    groups, keys = (steps.index(name, count * _FAN) for name in ("candidate_group", "candidate"))
    exists, group = among_the_best(Nth("best", (blocks,), TRUE, of_blocks(blocks)), groups, 2 * _FAN_BITS)
    exists, offset = among_the_best(Nth("best", (groups,), exists, of_groups(group)), keys, _FAN_BITS)
    inside, key = steps.at(node, offset, packed.key)
    return _sorted(steps, Nth("best", (keys,), exists & inside, key), rows, count, blocks, groups)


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
    steps.merge(steps.store(best(rank), value, (*rows, rank)), held=(candidates.index, rank, *held))
    return best
