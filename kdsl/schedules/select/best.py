"""The best keys of a long row, packed and in order. Both methods narrow it to a few candidates, and sort those."""

from dataclasses import replace

from kdsl.cost.model import fitted
from kdsl.schedules.select.compaction import Candidates, Sieve
from kdsl.schedules.select.merging import Sorted
from kdsl.schedules.select.steps import I64, LONGEST_SORTED, Steps, Table, in_caches, rows_of
from kdsl.semantics import build
from kdsl.semantics.expr import ONE, TRUE, ZERO, Const, Expr, Index, Reduce, Selection
from kdsl.semantics.formula import Formula, cdiv, equal, fit, largest, maximum
from kdsl.transforms.selection import NO_KEY, Nth, Packed

_FAN_BITS = 4
_FAN = 2**_FAN_BITS  # the keys of a group, and the groups of a block
_COLUMNS, _FOLDS_IN_A_STEP = 256, 4
_RUN, _PLACED, _RUNS_IN_A_STEP = 256, 64, 4
_SETS = {32: 2, 256: 16}  # up to so many sets of columns, if each column then has so many keys


def best_by_groups(steps: Steps, node: Selection, count: Formula) -> Sorted:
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
    best, rank = steps.table("best", I64, rows, count), steps.index("rank", count)
    value = Nth("best", (keys,), exists & inside, key, None, rank, count, has_distinct_keys=True)
    steps.merge(steps.store(best(rank), value, (*rows, rank)), held=(keys, rank, blocks, groups))
    return best


def best_by_threshold(steps: Steps, node: Selection, count: Formula) -> Sorted:
    """Lists the keys that are no less than a bound, which at least `count` of them reach.

    The row is folded into columns, so that a run of great keys is spread over many. Each set of columns gives the
    least of its share of the greatest maxima, and the bound is the least of those.
    """
    steps.applies.append(count <= LONGEST_SORTED)
    sets, sieve, packed = steps.size("sets", _sets(steps.length(node))), Sieve.of(steps, node), Packed(node)
    rows, candidates = sieve.rows, Candidates(sieve, likely=3 * count // 2 + 6 * sets)
    part, column = steps.index("columns", sets), steps.index("column", _COLUMNS)
    fold, share = steps.tiles(node, "fold", sets * _COLUMNS).tile, cdiv(count, sets)
    greatest = Reduce("max", (fold,), *steps.at(node, (fold * sets + part) * _COLUMNS + column, packed.key))
    least = Nth("best", (column,), TRUE, greatest, None, share - 1, share, has_distinct_keys=True)
    bounds = steps.table("bounds", I64, rows, sets)(part)
    steps.by_program(
        steps.store(bounds, least, (*rows, part)),
        steps.store(candidates.count, ZERO, (*rows, part), equal(part, 0)),
        held=[column],
        step=_FOLDS_IN_A_STEP,
        warps=2,
    )

    inside, key = sieve.at(packed.key)
    other = steps.index("set", sets)
    bound = Reduce("min", (other,), TRUE, replace(bounds, subscripts=(*bounds.subscripts[:-1], other)))
    (keys,) = candidates.gather(inside & (key >= bound), {"keys": packed.key}, held=[other])
    return _merged_runs(steps, candidates, keys, count)


def _sets(length: Formula) -> Formula:
    return largest(fit(most, length // (keys * _COLUMNS)) for most, keys in _SETS.items())


def _merged_runs(steps: Steps, candidates: Candidates, keys: Table, count: Formula) -> Sorted:
    """Programs sort runs of the list, and then each key counts the greater ones in every run by a binary search."""
    rows, length, likely = keys.rows, candidates.count, maximum(candidates.likely, 1)
    runs, best = steps.table("runs", I64, rows, candidates.room), steps.table("best", I64, rows, count)

    def in_turn(size: int) -> tuple[tuple[Index, ...], Expr]:
        """Indices by which programs share out the list's pieces of this size, and where each piece starts."""
        part = steps.index("piece", cdiv(likely, size))
        turn = steps.index("turn", cdiv(maximum(cdiv(length, size) - part, 0), part.hi))
        return (*rows, part, turn), (turn * part.hi + part) * size

    (pieces, start), lane, rank = in_turn(_RUN), steps.index("in_run", _RUN), steps.index("rank_in_run", _RUN)
    in_order = Nth(
        "best", (lane,), start + lane < length, keys(start + lane), None, rank, rank.hi, has_distinct_keys=True
    )
    storing = steps.store(runs(start + rank), in_order, (*pieces, rank))
    steps.by_program(storing, held=(lane, rank), warps=_RUN // 32, likely={"turn": ONE})

    (pieces, start), lane, run = in_turn(_PLACED), steps.index("placed", _PLACED), steps.index("run", _RUNS_IN_A_STEP)
    batch, key = steps.index("runs_from", cdiv(length, _RUN * run.hi)), runs(start + lane)
    first = (batch * run.hi + run) * _RUN
    place = Reduce("sum", (batch, run), first < length, _greater_in_run(runs, first, key))
    placing = steps.store(best(place), key, (*pieces, lane), (start + lane < length) & (place < count))
    steps_taken = cdiv(likely, _RUN * run.hi)
    latency, cycles = steps_taken * fitted.select_place_cycles, steps_taken * run.hi * likely * fitted.select_place_key
    steps.by_program(placing, held=(lane, run), estimate=in_caches(rows, latency, cycles))
    return lambda wanted: build.select(wanted < length, best(wanted), NO_KEY)


def _greater_in_run(runs: Table, first: Expr, key: Expr) -> Expr:
    """A binary search, written out. Its last step tells a whole run from all but one key of it."""
    greater: Expr = ZERO
    for step in (*(_RUN >> bit for bit in range(1, _RUN.bit_length())), 1):
        greater += build.as_number(runs(first + greater + step - 1) > key) * step
    return greater
