"""Outlining: makes a function of each region, and gives every function the parameters that it uses."""

from dataclasses import replace
from typing import get_args

from kdsl.ir import ops
from kdsl.ir import statements as ir
from kdsl.ir.names import Namer
from kdsl.ir.values import Definition, Operand, Parameter, Role, Value

_ROLES = get_args(Role)


def outline(function: ir.Function, is_kernel: bool = True) -> ir.Function:
    callees, namer = list[ir.Function](), Namer()

    def callee(region: ir.Region) -> ir.Function:
        body = region.body + ([ir.Return(region.results)] if region.results else [])
        name = namer.claim(f"{function.name}_{region.name}")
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
        if not statement.BLOCKS:
            return statement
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
    values = ir.values_in(body)
    parameters = _parameters(function, values, is_kernel)
    return replace(function, body=body, parameters=parameters, callees=tuple(callees), values=values)


def _parameters(function: ir.Function, values: list[Value], is_kernel: bool) -> tuple[Parameter, ...]:
    """By role, and tensors in the spec's order. The runtime passes a tensor to a kernel with all its strides."""
    used = dict.fromkeys(each for each in values if isinstance(each, Parameter))
    tensors = dict.fromkeys(each.source for each in used if each.role in ("pointer", "stride"))
    tensors |= dict.fromkeys(each.source[0].tensor for each in used if each.role == "descriptor")
    ordered = (each for each in (*function.tensors, *tensors) if each in tensors)
    passed = [each for tensor in ordered for each in ops.tensor_parameters(tensor) if is_kernel or each in used]
    return tuple(sorted(dict.fromkeys((*passed, *used)), key=lambda each: _ROLES.index(each.role)))


def _captured(body: ir.Block) -> list[Definition]:
    statements = ir.statements(body)
    own = {each for statement in statements for each in (*statement.binds, *statement.defines)}
    read = [each for each in ir.values_in(body) if isinstance(each, Definition)]
    read += [each.initial for loop in statements if isinstance(loop, ir.Loop) for each in loop.carries]
    return [each for each in dict.fromkeys(read) if each not in own]
