"""Orders a fusion's work into loops.

A reducer is computed in the outermost loop that has all its axes. Work over one index shares a loop, unless
some of it needs the result of the rest.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass

from kdsl.analysis.subscripts import inside_range
from kdsl.schedules.nest.selection import is_search
from kdsl.schedules.nest.tiling import scalar_indices
from kdsl.schedules.plan import Fusion
from kdsl.semantics.expr import Expr, Index, Reduce, conjuncts, walk
from kdsl.semantics.graph import descend
from kdsl.semantics.guards import either
from kdsl.semantics.kernel import Equation, expressions_of
from kdsl.transforms.segments import may_be_junk


@dataclass(frozen=True)
class Block:
    loops: tuple[Loop, ...]
    updates: tuple[Reduce, ...]  # reducers that take in one tile here
    stores: tuple[Equation, ...]


@dataclass(frozen=True)
class Loop:
    index: Index
    reducers: tuple[Reduce, ...]  # those that start before this loop and are complete after it
    conditions: tuple[Expr, ...]  # where one fails, no work in the loop needs the index's bounds
    body: Block

    @property
    def stores(self) -> bool:
        return bool(self.body.stores) or any(loop.stores for loop in self.body.loops)


@dataclass(frozen=True)
class _Task:
    work: Equation | Reduce
    remaining: tuple[Index, ...]  # the loops still to be opened around it

    @property
    def expressions(self) -> tuple[Expr, ...]:
        bounds = tuple(bound for index in self.remaining for bound in (index.lo, index.hi))
        return bounds + (self.work.children if isinstance(self.work, Reduce) else self.work.expressions)


def build_nest(fusion: Fusion) -> Block:
    return _block(fusion, [_Task(equation, fusion.looped(equation)) for equation in fusion.equations], frozenset())


def rereads(fusion: Fusion) -> bool:
    """Whether one loop goes over an index that an earlier one has."""
    indices = [loop.index for loop in build_nest(fusion).loops]
    return len(set(indices)) < len(indices)


def computed_in(block: Block, fusion: Fusion) -> list[Expr]:
    """The nodes of the block's own updates and stores, down to the results of loops."""

    def below(node: Expr) -> tuple[Expr, ...]:
        return () if isinstance(node, Index) or (isinstance(node, Reduce) and fusion.looped(node)) else node.children

    return descend((*(part for each in block.updates for part in each.children), *expressions_of(block.stores)), below)


def _block(fusion: Fusion, tasks: list[_Task], ready: frozenset[Reduce]) -> Block:
    rounds: dict[_Task, int] = {}

    def schedule(task: _Task) -> int:
        if task not in rounds:
            needed = [_Task(each, fusion.looped(each)) for each in _reducers_needed(fusion, task, ready)]
            rounds[task] = 1 + max(map(schedule, needed), default=0)
        return rounds[task]

    for task in tasks:
        schedule(task)
    in_place = any(equation.target.role == "inout" for equation in fusion.equations)
    last_round = max(rounds.values()) + in_place
    groups: dict[tuple[int, Index, _Task | None], list[_Task]] = {}
    for task, earliest in rounds.items():
        if task.remaining:
            # Work that was asked for goes last, so that as much of it as possible shares a loop.
            is_last = task in tasks or (not in_place and _only_stored(task, tasks))
            alone = task if is_search(task.work) else None  # it repeats its loop
            groups.setdefault((last_round if is_last else earliest, task.remaining[0], alone), []).append(task)
    loops = []
    for (_, index, _), members in sorted(groups.items(), key=lambda group: group[0][0]):
        started = tuple(task.work for task in members if task not in tasks and isinstance(task.work, Reduce))
        inside = [_Task(task.work, task.remaining[1:]) for task in members]
        body = _block(fusion, inside, frozenset(each for each in ready if index not in each.reach))
        if may_be_junk(index):
            conditions = either(_when_needed(fusion, index, task) for task in members)
        else:
            conditions = either(map(_known_ahead, members), longest=0)
        loops.append(Loop(index, started, conditions, body))
        ready = ready.union(started)
    here = [task.work for task in tasks if not task.remaining]
    updates = tuple(work for work in here if isinstance(work, Reduce))
    return Block(tuple(loops), updates, tuple(work for work in here if isinstance(work, Equation)))


def _only_stored(task: _Task, tasks: list[_Task]) -> bool:
    """Whether the reducer is just the value of an equation here, which no other loop waits for."""
    stores = [t for t in tasks if isinstance(t.work, Equation) and t.work.value is task.work and not t.remaining]
    others = (part for other in tasks if other not in stores for part in other.expressions)
    return bool(stores) and not any(node is task.work for node in walk(*others))


def _reducers_needed(fusion: Fusion, task: _Task, ready: frozenset[Reduce]) -> list[Reduce]:
    """The looped reducers in a task that do not depend on any loop that is still to be opened."""
    found: list[Reduce] = []

    @functools.cache
    def visit(node: Expr, unopened: frozenset[Index]) -> None:
        parts = () if isinstance(node, Index) or node.is_static else node.children
        if isinstance(node, Reduce) and (looped := fusion.looped(node)):
            if not unopened:
                found.extend({node} - ready)
                return
            parts, unopened = _Task(node, looped).expressions, unopened.union(looped)
        for part in parts:
            visit(part, unopened & part.reach)

    for expression in task.expressions:
        visit(expression, expression.reach.intersection(task.remaining))
    return found


def _known_ahead(task: _Task) -> tuple[Expr, ...]:
    return tuple(each for each in conjuncts(task.work.predicate) if each.reach.isdisjoint(task.remaining))


def _when_needed(fusion: Fusion, index: Index, task: _Task) -> tuple[Expr, ...]:
    """The lanes that have work in the loop. A range that is held, or differs among lanes, may have no points."""
    work, known, scalars = task.work, _known_ahead(task), scalar_indices(fusion)
    exists = conjuncts(work.target.condition) if isinstance(work, Equation) else ()
    around = set(work.indices).union(() if isinstance(work, Equation) else work.reach) - set(task.remaining)
    tiled = index.reach - scalars  # the bound has a lane for each of their values
    doubtful = (each for each in around if each in fusion.held or not tiled.isdisjoint(each.reach))
    masked = frozenset().union(*(each.reach for each in (*doubtful, *known))) - index.reach - scalars
    inside = (test for each in fusion.indices if each in masked for test in inside_range(each, each))
    return (*exists, *known, *inside)
