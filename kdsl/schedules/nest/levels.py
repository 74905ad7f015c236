"""A loop nest's work, by the loops that it is repeated in."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from kdsl.schedules.nest.loops import Block, build_nest, computed_in
from kdsl.schedules.nest.selection import passes_of
from kdsl.schedules.plan import BoundsCheck, Fusion
from kdsl.semantics.expr import Expr, Index, Load, Reduce


@dataclass(frozen=True)
class Level:
    """The work that is done once in each step of these loops."""

    loops: tuple[Index, ...]
    stores: list[Load]
    carried: list[Reduce]  # the reducers that take in a tile here
    results: list[Reduce]  # those that are reduced across lanes here
    passes: int  # how many times searches repeat the loops
    nodes: list[Expr] = field(default_factory=list)

    @property
    def loads(self) -> list[Load]:
        return [node for node in self.nodes if isinstance(node, Load)]

    @property
    def accesses(self) -> list[Load]:
        return [*self.loads, *self.stores]


def levels_of(fusion: Fusion) -> list[Level]:
    """Inner ones first. A node is hoisted out of the loops that it does not vary in."""

    def visit(block: Block, loops: tuple[Index, ...], around: tuple[Level, ...], passes: int) -> Iterator[Level]:
        stores = [each.destination for each in block.stores if not isinstance(each, BoundsCheck)]
        results = [each for loop in block.loops for each in loop.reducers]
        own = Level(loops, stores, list(block.updates), results, passes)
        for node in computed_in(block, fusion):
            level = next(each for each in (own, *around) if not each.loops or each.loops[-1] in node.reach)
            if node not in level.nodes and not (isinstance(node, Reduce) and fusion.looped(node)):
                level.nodes.append(node)
                level.results.extend([node] if isinstance(node, Reduce) else [])
        for loop in block.loops:
            yield from visit(loop.body, (*loops, loop.index), (own, *around), passes * passes_of(loop.reducers))
        yield own

    return list(visit(build_nest(fusion), (), (), 1))
