"""Dead code elimination: drops the locals and variables that no effect depends on, and the blocks left empty."""

from dataclasses import replace

from kdsl.ir import statements as ir
from kdsl.ir.values import Definition, Value, Variable
from kdsl.semantics.graph import walk


def remove_dead_code(function: ir.Function) -> ir.Function:
    live: set[Variable] = set()

    def sweep(block: ir.Block, used: set[Value]) -> ir.Block:
        """Backwards, so that uses are met before definitions. A region has locals of its own."""
        kept = []
        for statement in reversed(block):
            inner = set[Value]() if isinstance(statement, ir.Region) else used
            statement = statement.map_blocks(lambda each: sweep(each, inner))  # noqa: B023
            if _is_needed(statement, used, live):
                found = list(walk(*statement.operands, skipping=used))
                used.update(found)
                live.update(each.variable for each in found if isinstance(each, Definition))
                kept.append(_without_dead_results(statement, live))
        return kept[::-1]

    while True:  # a carry may be assigned after its last use
        count, body = len(live), sweep(function.body, set())
        if len(live) == count:
            return replace(function, body=body)


def _is_needed(statement: ir.Statement, used: set[Value], live: set[Variable]) -> bool:
    match statement:
        case ir.Let(value):
            return value in used
        case ir.Assign(value, targets):
            return value.has_effects or any(each.variable in live for each in targets)
    has_effects = any(each.has_effects for each in statement.operands)
    return has_effects or not statement.BLOCKS or any(statement.blocks)


def _without_dead_results(statement: ir.Statement, live: set[Variable]) -> ir.Statement:
    if isinstance(statement, ir.Loop):
        return replace(statement, carries=tuple(each for each in statement.carries if each.inner.variable in live))
    if isinstance(statement, ir.Region | ir.If):
        return replace(statement, results=tuple(each for each in statement.results if each.variable in live))
    return statement
