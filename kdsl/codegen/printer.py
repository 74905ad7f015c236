"""Prints a function of the tile IR, once passes have placed and named its locals."""

from collections.abc import Iterator, Sequence
from itertools import groupby

from kdsl.codegen.templates import template
from kdsl.codegen.wrapping import WIDTH
from kdsl.ir import statements as ir
from kdsl.ir.ops import is_local
from kdsl.ir.printing import Texts, key_of
from kdsl.ir.values import F32, TRUE, Call, Choice, Constant, Named, Operator, Parameter, Results, Value

_INDENT = "    "


def print_functions(function: ir.Function, is_kernel: bool = True) -> Iterator[str]:
    """It and those that it calls, with each statement on one line however long."""
    printer = _Printer(function)
    printer.block(function.body, _INDENT)
    # Triton would compile anew when one of these is 1 or a multiple of 16.
    counts = [each for each in function.parameters if each.role in ("count", "scalar") and each.type.dtype is not F32]
    counts += [each for each in function.parameters if each in function.plain_strides]
    yield template("function.jinja").render(
        function=function,
        unspecialized=[function.names[each] for each in counts if is_kernel],
        parameters=_parameters(function, is_kernel),
        lines=printer.lines,
    )
    for callee in function.callees:
        yield from print_functions(callee, is_kernel=False)


def _parameters(function: ir.Function, is_kernel: bool) -> list[list[str]]:
    """In groups that each start a line: by role, and the strides of a kernel's larger tensors by tensor."""

    def group(each: Parameter) -> tuple[str, object]:
        is_large = each.role == "stride" and is_kernel and len(each.source.shape) > 2
        return each.role.replace("count", "size"), each.source if is_large else None

    def declared(each: Value) -> str:
        name, dtype = function.names[key_of(each)], each.type.dtype
        if is_kernel and isinstance(each, Parameter) and each.role == "scalar" and isinstance(dtype, Constant):
            return f"{name}: {dtype.text}"
        return f"{name}: tl.constexpr" if each.is_constexpr else name

    groups = [function.arguments, *(tuple(members) for _, members in groupby(function.parameters, group))]
    return [list(map(declared, each)) for each in groups if each]


def _comments(block: ir.Block) -> dict[int, str]:
    """By position. A comment goes above the locals that only shorten its line, and is not repeated."""
    found, last = dict[int, str](), ""
    for at, statement in enumerate(block):
        if statement.comment and statement.comment != last:
            while at and _is_step(block[at - 1]) and at - 1 not in found:
                at -= 1
            found[at] = last = statement.comment
    return found


def _is_step(statement: ir.Statement) -> bool:
    return isinstance(statement, ir.Let) and not isinstance(statement.value, Results) and not is_local(statement.value)


class _Printer:
    """Lists a function's lines for its template: each one's indent and kind, and the texts that fill it in."""

    def __init__(self, function: ir.Function) -> None:
        self.lines: list[tuple[str, str, object, object]] = []
        self._names, self._texts = function.names, Texts(function.values, function.names)

    def _add(self, indent: str, kind: str, value: object = "", other: object = "") -> None:
        self.lines.append((indent, kind, value, other))

    def _target(self, values: Sequence[Value]) -> str:
        return ", ".join([self._names[key_of(each)] for each in values])

    def block(self, block: ir.Block, indent: str) -> None:
        comments = _comments(block)
        for at, statement in enumerate(block):
            if at in comments:
                self._add(indent, "paragraph" if at else "comment", comments[at])
            if isinstance(statement, (ir.Let, ir.Assign)):
                self._assignment(statement, indent)
            else:
                self._statement(statement, indent)
        if not block:
            self._add(indent, "expression", "pass")

    def _statement(self, statement: ir.Statement, indent: str, branch: str = "if") -> None:
        texts, inner = self._texts, indent + _INDENT
        match statement:
            case ir.If(condition, then, otherwise):
                self._add(indent, branch, texts[condition])
                self.block(then, inner)
                if len(otherwise) == 1 and isinstance(otherwise[0], ir.If) and not otherwise[0].comment:
                    self._statement(otherwise[0], indent, "elif")
                elif otherwise:
                    self._add(indent, "else")
                    self.block(otherwise, inner)
            case ir.Evaluate(value):
                self._add(indent, "expression", texts[value])
            case ir.Store(pointers, value, mask, is_atomic_add, eviction):
                access = texts.join([pointers, value] if mask is TRUE else [pointers, value, mask])
                self._add(indent, "atomic_add" if is_atomic_add else "store", access, eviction and texts[eviction])
            case ir.For(head, _, body, index):
                self._add(indent, "for", texts[head], self._target([index]))
                self.block(body, inner)
            case ir.While(head, _, body):
                self._add(indent, "while", texts[head])
                self.block(body, inner)
            case ir.Return(values):
                self._add(indent, "return", texts.join(values))
            case ir.Multiples(parameters, of):
                names = texts.join(parameters)
                self._add(indent, "multiples", names, texts[of])
            case ir.Pipeline(_, roles, _, registers, running):
                calls = (each for role in roles for each in role.operands if isinstance(each, Call))
                partitions = [(each.function, texts.join(each.args)) for each in calls]
                self._add(indent, "pipeline", partitions, (texts[registers], running and texts[running]))

    def _assignment(self, statement: ir.Let | ir.Assign, indent: str) -> None:
        """One line, or a line for each side of a compile-time choice that reads better as an `if`."""
        value, texts = statement.value, self._texts
        if isinstance(statement, ir.Assign):
            target = self._target(statement.targets)
        else:
            target = self._target(value.items) if isinstance(value, Results) else texts[value]
            target += ": tl.constexpr" * value.is_constexpr
            value = value.args[0] if isinstance(value, (Named, Results)) else value
        is_own = isinstance(statement, ir.Let) and value is statement.value
        text = texts.spell(value)[0] if is_own else texts[value]
        is_choice = isinstance(value, Choice) and not value.is_constexpr and not text.isidentifier()
        if not is_choice or (len(f"{indent}{target} = {text}") <= WIDTH and texts[value.args[2]] != target):
            self._assign(indent, target, value, text)
            return
        branch = "if"
        while isinstance(value, Choice) and (branch == "if" or value not in self._names):
            condition, then, value = value.args
            self._add(indent, branch, texts[condition])
            self._assign(indent + _INDENT, target, then, texts[then])
            branch = "elif"
        if texts[value] != target:
            self._add(indent, "else")
            self._assign(indent + _INDENT, target, value, texts[value])

    def _assign(self, indent: str, target: str, value: Value, text: str) -> None:
        op = value.op if isinstance(value, Operator) and not text.isidentifier() else ""
        if op in ("+", "*", "|", "&") and self._texts[value.args[0]] == target:
            self._add(indent, f"{op}=", self._texts[value.args[1]], target)
        else:
            self._add(indent, "=", text, target)
