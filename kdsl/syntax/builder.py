"""lark's parse tree to `kdsl.syntax.tree`."""

import inspect
import re
from dataclasses import dataclass, replace
from typing import Any

import lark

from kdsl.diagnostics import Source, Span, error
from kdsl.syntax import tree

LONGEST_NAME = 128  # a kernel's name goes into the names of files
_INFIX_LEVELS = (("|",), ("^",), ("&",), ("<<", ">>"), ("+", "-"), ("*", "/", "//", "%"))
_PRECEDENCE = {operator: level for level, operators in enumerate(_INFIX_LEVELS) for operator in operators}


class _Filtered(tree.Node):
    item: tree.Node
    predicate: tree.Node


def _unquote(literal: str) -> str:
    quotes = 3 if literal.startswith(('"""', "'''")) else 1
    return re.sub(r"""\\(["'\\])""", r"\1", literal[quotes:-quotes])


class TreeBuilder(lark.visitors.Transformer_NonRecursive[lark.Token, tree.File]):
    def __init__(self, source: Source) -> None:
        super().__init__(visit_tokens=False)
        self._rules = _Rules(source)

    def __default__(self, data: str, children: list[Any], meta: lark.tree.Meta) -> Any:
        if (rule := getattr(self._rules, data, None)) is None:
            return tuple(children)
        span = None if meta.empty else Span(self._rules.source, meta.line, meta.column, meta.start_pos, meta.end_pos)
        return rule(span, *children)


@dataclass(frozen=True)
class _Rules:
    """One method for each rule of the grammar that is more than a list."""

    source: Source

    # These rules' children are their nodes' fields, in order.
    grad, option, output, with_line, order = tree.Grad, tree.Option, tree.Output, tree.With, tree.Order
    require, ranged, filtered = tree.Require, tree.Binder, _Filtered
    conditional, attribute, subscript = tree.Conditional, tree.Attribute, tree.Subscript
    function, type_variable, tune, derive = tree.Function, tree.TypeVariable, tree.Tune, tree.Derive

    def start(self, _span: Span, *items: tree.Node) -> tree.File:
        for item in items[1:]:
            if isinstance(item, tree.Number):
                raise error("the language version must come first", item.span, "move this line to the top")
        return tree.File(self.source, tuple(item for item in items if not isinstance(item, tree.Number)))

    def use(self, span: Span, path: lark.Token) -> tree.Use:
        start = path.start_pos or 0
        return tree.Use(span, _unquote(path), slice(start, start + len(path)))

    def kernel(self, span: Span, name: tree.Name, types: Any, parameters: Any, outputs: Any, body: Any) -> tree.Kernel:
        doc = body[0] and inspect.cleandoc(_unquote(body[0]))
        return tree.Kernel(span, name, types or (), parameters or (), outputs or (), doc, body[1:])

    def argument(self, span: Span, inout: str | None, *parts: Any) -> tree.Argument:
        name, element, shape, optional, promises, default = parts
        return tree.Argument(span, name, element, shape, bool(inout), bool(optional), promises, default)

    def dimension(self, span: Span, star: str | None, size: tree.Node) -> tree.Dimension:
        return tree.Dimension(span, bool(star), size)

    def promise(self, span: Span, kind: str, *parts: Any) -> tree.Promise:
        return tree.Promise(span, str(kind), parts[::2])  # without the ".."

    def equation(self, span: Span, target: tree.Name, subscripts: Any, sign: str, value: tree.Node) -> tree.Equation:
        return tree.Equation(span, target, subscripts or (), sign == "+=", value)

    def let(self, span: Span, name: tree.Name, subscripts: Any, value: tree.Node) -> tree.Let:
        for subscript in subscripts or ():
            if not isinstance(subscript, tree.Name):
                hint = f"put the arithmetic where it is read: {name.text}[{subscript.span.text}]"
                if isinstance(subscript, tree.Operation) and subscript.operator in ("<", "<="):
                    hint = "a let has no range; bound the index where it is read, in a for or a reducer"
                raise error("a let's subscripts are plain index names", subscript.span, hint)
        return tree.Let(span, name, subscripts or (), value)

    def state(self, span: Span, name: tree.Name, subscripts: Any, value: tree.Node, start: Any) -> tree.State:
        if not subscripts:
            raise error("a state needs an index to step along", name.span, f"write state {name.text}[t] = ...")
        for subscript in (each for each in subscripts if not isinstance(each, tree.Name)):
            hint = f"write {name.text}[t] on the left and {name.text}[t - 1] on the right; a for gives t its range"
            raise error("a state's subscripts are plain index names", subscript.span, hint)
        return tree.State(span, name, subscripts, value, start)

    def for_block(self, span: Span, items: Any, body: Any) -> tree.For:
        return tree.For(span, _domain(items), body)

    def knob(self, span: Span, name: tree.Name, member: tree.Name | None, values: Any) -> tree.Setting:
        return self.setting(span, tree.Name(name.span, f"{name.text}.{member.text}") if member else name, values)

    def workload(self, span: Span, kernel: tree.Name, label: tuple[str], *lines: Any) -> tree.Workload:
        return tree.Workload(span, kernel, str(label[0]), lines)

    def setting(self, span: Span, name: tree.Name, values: Any) -> tree.Setting:
        return tree.Setting(span, name, values if isinstance(values, tuple) else (values,))

    def binary(self, span: Span, left: tree.Node, operator: str, right: tree.Node) -> tree.Operation:
        return tree.Operation(span, str(operator), (left, right))

    def bracketed(self, span: Span, inner: tree.Node) -> tree.Node:
        return replace(inner, span=span) if isinstance(inner, tree.Operation | tree.Conditional) else inner

    def arithmetic(self, _span: Span, first: tree.Node, *rest: Any) -> tree.Node:
        operands: list[tree.Node] = [first]
        waiting: list[str] = []

        def apply_down_to(level: int) -> None:
            while waiting and _PRECEDENCE[waiting[-1]] >= level:
                right, left = operands.pop(), operands.pop()
                operands.append(tree.Operation(replace(left.span, end=right.span.end), waiting.pop(), (left, right)))

        for operator, operand in zip(rest[::2], rest[1::2], strict=True):
            apply_down_to(_PRECEDENCE[operator])
            waiting.append(str(operator))
            operands.append(operand)
        apply_down_to(0)
        return operands[0]

    def unary(self, span: Span, operator: str, operand: tree.Node) -> tree.Operation:
        return tree.Operation(span, str(operator), (operand,))

    def comparison(self, span: Span, *parts: Any) -> tree.Operation:
        chain = tree.Operation(span, str(parts[1]), (parts[0], parts[2]))
        for at in range(3, len(parts), 2):
            link = tree.Operation(span, str(parts[at]), (parts[at - 1], parts[at + 1]))
            chain = tree.Operation(span, "and", (chain, link))
        return chain

    def number(self, span: Span, text: str) -> tree.Number:
        based = text[:2].lower() in ("0x", "0b")
        if not based and any(mark in text for mark in ".eE"):
            return tree.Number(span, float(text))
        if len(text) > 100 or (value := int(text, 0 if based else 10)) >= 2**63:
            raise error("this integer does not fit in 64 bits", span, "write it as a float, with a decimal point")
        return tree.Number(span, value)

    def name(self, span: Span, text: str) -> tree.Name:
        if len(text) > LONGEST_NAME:
            raise error(f"this name has more than {LONGEST_NAME} characters", span, "shorten it")
        return tree.Name(span, str(text))

    def call(self, span: Span, function: tree.Name, items: Any) -> tree.Call:
        for item in items or ():
            if isinstance(item, _Filtered):
                raise error("this 'if' has no 'else'", item.span, "write a if c else b, or end a domain with ':'")
            if isinstance(item, tree.Binder):
                raise error("this domain has no body", item.span, f"write {function.text}({item.span.text}: ...)")
        return tree.Call(span, function, items or ())

    def reduction(self, span: Span, reducer: tree.Name, items: Any, args: Any) -> tree.Reduction:
        return tree.Reduction(span, reducer, _domain(items), args)


def _domain(items: tuple[tree.Node, ...]) -> tree.Domain:
    *earlier, last = items
    final, predicate = (last.item, last.predicate) if isinstance(last, _Filtered) else (last, None)
    return tree.Domain(items[0].span, tuple(map(_binder, (*earlier, final))), predicate)


def _binder(item: tree.Node) -> tree.Binder:
    match item:
        case tree.Binder():
            return item
        case tree.Name():
            return tree.Binder(item.span, item, None, None)
        case tree.Operation(operator="<", operands=(tree.Name() as index, hi)):
            return tree.Binder(item.span, index, None, hi)
        case tree.Operation(span, "<=", (tree.Name() as index, last)):
            return tree.Binder(span, index, None, tree.Operation(last.span, "+", (last, tree.Number(last.span, 1))))
        case tree.Operation(span, "??", (tree.Operation(_, "<", (tree.Name() as index, hi)), fallback)):
            return tree.Binder(span, index, None, tree.Operation(hi.span, "??", (hi, fallback)))
        case tree.Conditional():
            hint = "bracket a bound that has one: i < (a if c else b)"
            raise error("a domain's 'if' takes no 'else'", item.span, hint)
        case _Filtered():
            raise error("a domain has one 'if', after its last index", item.span, "join the conditions with 'and'")
        case tree.Operation(operator="and" | "or" | "not" | "<" | "<=" | ">" | ">=" | "==" | "!="):
            hint = f"name the index before a condition, as in j if {item.span.one_line}; or give a range: j in lo..hi"
            raise error("expected an index here", item.span, hint)
    raise error("expected an index here", item.span, "a domain lists i, i < hi or i in lo..hi, then an optional if")
