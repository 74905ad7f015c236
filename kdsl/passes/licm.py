"""Loop-invariant code motion. Triton hoists arithmetic itself, but no load."""

from dataclasses import dataclass, field, replace

from kdsl.ir import statements as ir
from kdsl.ir.values import Value, conjuncts


@dataclass
class _Level:
    """A block that is being rebuilt, and the statement that it belongs to."""

    owner: ir.Statement | None
    body: ir.Block = field(default_factory=list)
    defined: set[Value] = field(default_factory=set)  # locals and definitions

    def holds(self, value: Value) -> bool:
        """Whether the value cannot leave this block."""
        if isinstance(self.owner, ir.While) or (isinstance(self.owner, ir.For) and not self.owner.hoists):
            return True
        is_guard = isinstance(self.owner, ir.If) and not value.guards.isdisjoint(conjuncts(self.owner.condition))
        return is_guard or not value.definitions.isdisjoint(self.defined)


def hoist_loop_invariants(function: ir.Function) -> ir.Function:
    levels: list[_Level] = []

    def visit(block: ir.Block, owner: ir.Statement | None) -> ir.Block:
        levels.append(level := _Level(owner))
        level.defined.update(each.inner for each in getattr(owner, "carries", ()))
        level.defined.update([owner.index] if isinstance(owner, ir.For) else [])
        for statement in block:
            if not isinstance(statement, ir.Let):
                level.body.append(statement.map_blocks(lambda inner: visit(inner, statement)))  # noqa: B023
                level.defined.update(getattr(statement, "targets", ()), getattr(statement, "results", ()))
                level.defined.update(each.result for each in getattr(statement, "carries", ()))
            elif not any(statement.value in each.defined for each in levels):
                home = levels[_home(statement.value, levels)]
                home.body.append(statement)
                home.defined.add(statement.value)
        return levels.pop().body

    return replace(function, body=visit(function.body, None))


def _home(value: Value, levels: list[_Level]) -> int:
    """The block around the outermost loop that the value can leave. Leaving an unrolled one saves nothing."""
    home = len(levels) - 1
    for depth in range(home, 0, -1):
        if levels[depth].holds(value):
            break
        if isinstance(owner := levels[depth].owner, ir.For) and not owner.index.is_constexpr:
            home = depth - 1
    return home
