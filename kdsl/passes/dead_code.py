"""Dead code elimination: drops the locals and variables that no effect depends on, and the blocks left empty."""

from dataclasses import replace

from kdsl.ir import statements as ir
from kdsl.ir.values import Value, Variable


def remove_dead_code(function: ir.Function) -> ir.Function:
    live: set[Variable] = set()
    dropped: set[Variable] = set()

    def sweep(block: ir.Block, used: set[Value]) -> ir.Block:
        """Backwards, so that uses are met before definitions. A region has locals of its own."""
        kept = []
        for statement in reversed(block):
            statement = statement.map_blocks(sweep, set() if isinstance(statement, ir.Region) else used)
            if is_needed := _is_needed(statement, used, live):
                _mark(list(statement.operands), used, live)
            if dead := {each.variable for each in statement.defines} - live:
                dropped.update(dead)
                statement = _without(statement, dead)
            if is_needed:
                kept.append(statement)
        return kept[::-1]

    body = sweep(function.body, set())
    while dropped & live:  # a carry may be assigned after its last use
        dropped.clear()
        body = sweep(function.body, set())
    return replace(function, body=body)


def _is_needed(statement: ir.Statement, used: set[Value], live: set[Variable]) -> bool:
    if isinstance(statement, ir.Let):
        return statement.value in used
    if isinstance(statement, ir.Assign):
        return statement.value.has_effects or any(each.variable in live for each in statement.targets)
    return not statement.BLOCKS or any(statement.blocks) or any(each.has_effects for each in statement.operands)


def _mark(pending: list[Value], used: set[Value], live: set[Variable]) -> None:
    live.update([each.variable for value in pending for each in value.definitions])
    for value in pending:
        if value not in used:
            used.add(value)
            pending += value.args


def _without(statement: ir.Statement, dead: set[Variable]) -> ir.Statement:
    if isinstance(statement, ir.Assign) and len(dead) == len(statement.targets):
        return ir.Evaluate(statement.value)
    if isinstance(statement, ir.Loop):
        return replace(statement, carries=tuple(each for each in statement.carries if each.inner.variable not in dead))
    if isinstance(statement, ir.Region | ir.If):
        return replace(statement, results=tuple(each for each in statement.results if each.variable not in dead))
    return statement
