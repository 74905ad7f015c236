"""Loop-invariant code motion. Triton hoists arithmetic itself, but no load."""

from dataclasses import replace
from typing import NamedTuple

from kdsl.ir import statements as ir
from kdsl.ir.values import Value, conjuncts


class _Level(NamedTuple):
    """A block that is being rebuilt, and the statement that it belongs to."""

    owner: ir.Statement
    body: ir.Block
    defined: set[Value]  # locals and definitions

    def holds(self, value: Value) -> bool:
        """Whether the value cannot leave this block."""
        if isinstance(self.owner, ir.While) or (isinstance(self.owner, ir.For) and not self.owner.hoists):
            return True
        is_guard = isinstance(self.owner, ir.If) and not value.guards.isdisjoint(conjuncts(self.owner.condition))
        return is_guard or not value.definitions.isdisjoint(self.defined)


def hoist_loop_invariants(function: ir.Function) -> ir.Function:
    levels: list[_Level] = []
    hoisted, stayed = set[Value](), set[Value]()

    def visit(block: ir.Block, owner: ir.Statement) -> ir.Block:
        levels.append(level := _Level(owner, [], set(owner.binds)))
        for statement in block:
            if not isinstance(statement, ir.Let):
                level.body.append(statement.map_blocks(visit, statement))
                level.defined.update(statement.defines)
            elif (value := statement.value) not in hoisted or not any(value in each.defined for each in levels):
                home = _home(value, levels)
                home.body.append(statement)
                home.defined.add(value)
                (stayed if home is level or value in hoisted else hoisted).add(value)
        return levels.pop().body

    body = visit(function.body, ir.Statement())
    if hoisted & stayed:  # one copy may have moved ahead of another that could not, which would assign it again
        body = visit(body, ir.Statement())
    return replace(function, body=body)


def _home(value: Value, levels: list[_Level]) -> _Level:
    """The block around the outermost loop that the value can leave. Leaving an unrolled one saves nothing."""
    home = levels[-1]
    for depth in range(len(levels) - 1, 0, -1):
        if levels[depth].holds(value):
            break
        if isinstance(owner := levels[depth].owner, ir.For) and not owner.index.is_constexpr:
            home = levels[depth - 1]
    return home
