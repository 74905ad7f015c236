"""What a block should start on first, so that it waits for memory and for barriers as few times as it can."""

from kdsl.schedules.nest.alignment import row_accesses
from kdsl.schedules.nest.loops import Block, computed_in
from kdsl.schedules.plan import Fusion, Launch, is_part
from kdsl.semantics.expr import F32, Expr, Index, Load, Reduce, cached_on_node, reducers_in, walk


def early_loads(block: Block, fusion: Fusion) -> list[Load]:
    """Loads are issued in order, so one that waits for a reduction or for another load holds up those after it."""
    loads = [node for node in computed_in(block, fusion) if isinstance(node, Load) and not _contains(node, Reduce)]
    return sorted(loads, key=lambda load: sum(isinstance(part, Load) for part in walk(*load.subscripts)))


def direct_loads(block: Block, fusion: Fusion) -> list[Load]:
    """The loads of arguments whose addresses are known before anything is read."""
    return [load for load in early_loads(block, fusion) if load.tensor.role != "scratch" and not _contains(load, Load)]


def worth_prefetching(loads: list[Load], launch: Launch) -> list[Load]:
    """Not a gather or a strided load of a whole tile, which would take an instruction for each element."""
    rows, tiling = row_accesses(launch), launch.tiling
    wide = tiling.contiguous or {index for index, at in tiling.dimensions.items() if at == tiling.rank - 1}
    return [load for load in loads if load in rows or wide.isdisjoint(load.reach)]


def rows_that_share(load: Load, launch: Launch) -> list[Index]:
    """The grid's indices along which rows read the same elements.

    Only the first along each should prefetch them, since L2 serves the requests for one line in turn.
    """
    rows = {index for index in launch.fusion.grid if index not in launch.tiling.contiguous and not is_part(index)}
    is_shared = not rows or not load.reach.issuperset(rows)
    return [index for index in launch.fusion.grid if is_shared and index not in load.reach]


def paired_sums(block: Block, fusion: Fusion) -> list[tuple[Reduce, Reduce]]:
    """Sums of held rows that can cross the warps together, each after the pairs that it needs."""
    alike: dict[object, list[Reduce]] = {}
    for node in sorted((each for each in computed_in(block, fusion) if isinstance(each, Reduce)), key=_depth):
        if (
            (node.kind, node.types, len(node.indices)) == ("sum", F32, 1)
            and not any(map(fusion.looped, reducers_in(node)))
            # Triton would force the layout of paired parts on the larger tile that uses their sums.
            and (fusion.is_merge or not is_part(node.indices[0]))
        ):
            alike.setdefault((node.indices, node.reach, _depth(node)), []).append(node)
    return [pair for sums in alike.values() for pair in zip(sums[::2], sums[1::2], strict=False)]


@cached_on_node
def _depth(reducer: Expr) -> int:
    """How many reducers must finish, one after another, before it can start."""
    return max((1 + _depth(each) for each in reducers_in(*reducer.children)), default=0)


def _contains(node: Expr, kind: type[Expr]) -> bool:
    return any(isinstance(part, kind) for part in walk(*node.children))
