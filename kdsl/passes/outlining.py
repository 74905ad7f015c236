"""Outlining: makes a function of each region, and gives every function the parameters that it uses."""

from dataclasses import replace
from typing import get_args

from kdsl.ir import ops
from kdsl.ir import statements as ir
from kdsl.ir.values import Definition, Operand, Parameter, Role, Value


def outline(function: ir.Function, is_kernel: bool = True) -> ir.Function:
    callees: list[ir.Function] = []

    def callee(region: ir.Region) -> ir.Function:
        body = region.body + ([ir.Return(region.results)] if region.results else [])
        count = sum(each.summary == region.summary for each in callees)
        name = f"{function.name}_{region.name}" + f"_{count + 1}" * bool(count)
        captured = sorted(_captured(body), key=lambda each: each is not region.index)
        made = replace(function, name=name, summary=region.summary, body=body, arguments=tuple(captured))
        callees.append(outline(made, is_kernel=False))
        return callees[-1]

    def call(called: ir.Function, replacing: Value | None = None, by: Operand = None) -> Value:
        arguments = (by if each is replacing else each for each in called.arguments)
        return ops.effect(called.name, *arguments, *called.parameters)

    def visit(block: ir.Block) -> ir.Block:
        return list(map(replaced, block))

    def replaced(statement: ir.Statement) -> ir.Statement:
        match statement:
            case ir.Region(results=()):
                return ir.Evaluate(call(callee(statement)))
            case ir.Region():
                return ir.Assign(call(callee(statement)), statement.results)
            case ir.Pipeline(roles=[ir.Region() as producer, ir.Region() as consumer]):
                calls, shared = [call(callee(producer))], callee(consumer)
                calls += [call(shared, consumer.index, number) for number in range(statement.consumers)]
                return replace(statement, roles=list(map(ir.Evaluate, calls)))
        return statement.map_blocks(visit)

    body = visit(function.body)
    return replace(function, body=body, parameters=_parameters(function, body, is_kernel), callees=tuple(callees))


def _parameters(function: ir.Function, body: ir.Block, is_kernel: bool) -> tuple[Parameter, ...]:
    """By role, and tensors in the spec's order. The runtime passes a tensor to a kernel with all its strides."""
    used = dict.fromkeys(each for each in ir.values_in(body) if isinstance(each, Parameter))
    tensors = dict.fromkeys(each.source for each in used if each.role in ("pointer", "stride"))
    tensors |= dict.fromkeys(each.source[0].tensor for each in used if each.role == "descriptor")
    ordered = (each for each in (*function.tensors, *tensors) if each in tensors)
    passed = [each for tensor in ordered for each in ops.tensor_parameters(tensor) if is_kernel or each in used]
    return tuple(sorted(dict.fromkeys((*passed, *used)), key=lambda each: get_args(Role).index(each.role)))


def _captured(body: ir.Block) -> list[Definition]:
    own: set[Definition | None] = set()
    read = [each for each in ir.values_in(body) if isinstance(each, Definition)]
    for statement in ir.statements(body):
        own.update(getattr(statement, "targets", ()), getattr(statement, "results", ()))
        own.add(getattr(statement, "index", None))
        for carry in getattr(statement, "carries", ()):
            own.update((carry.inner, carry.result))
            read.append(carry.initial)
    return [each for each in dict.fromkeys(read) if each not in own]
