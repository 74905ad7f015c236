"""Turns a formula's syntax tree into Python source. Only the nodes that are listed here get through."""

import ast
import inspect
import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any


def _divide(a: Any, b: Any, may_round: bool) -> Any:
    if not isinstance(a, int) or not isinstance(b, int):
        return a / b
    if a % b and not may_round:
        raise ArithmeticError(f"{a} is not a multiple of {b}")
    return -(-a // b)


def _next_power_of_2(count: int) -> int:
    return 1 << (count - 1).bit_length() if count > 1 else 1


def _fit(length: int, limit: int) -> int:
    """The power of two that covers a length, or the largest within a limit if that is smaller."""
    if length <= 1 or limit <= 1:
        return 1
    covering = 1 << (length - 1).bit_length()
    return covering if covering <= limit else 1 << (limit.bit_length() - 1)


def _main_tile(length: int, least: int) -> int:
    """The larger of two powers of two that cover a length, such as 64 for 80, or the one that wastes little."""
    whole = _next_power_of_2(length)
    return max(whole // 2 if length <= whole * 3 // 4 and whole >= 4 * least else whole, least)


def _rest_tile(length: int, least: int) -> int:
    rest = length - _main_tile(length, least)
    return max(_next_power_of_2(rest), least) if rest > 0 else 0


def _triton_type(name: str) -> Any:
    from kdsl.runtime.dtypes import TRITON_TYPES  # `kdsl build` evaluates estimates, and must not wait for Triton

    return TRITON_TYPES[name]


FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: each for name, each in vars(math).items() if inspect.isbuiltin(each)},  # so a new built-in needs no entry
    **{each.__name__: each for each in (min, max, abs, int, float)},
    "floor": lambda x: float(math.floor(x)),
    "ceil": lambda x: float(math.ceil(x)),
    "round": lambda x: float(round(x)),
    "rsqrt": lambda x: 1 / math.sqrt(x),
    "sigmoid": lambda x: (1 + math.tanh(x / 2)) / 2,
    "next_power_of_2": _next_power_of_2,
    "main_tile": _main_tile,
    "rest_tile": _rest_tile,
    "dtype": _triton_type,
    "bytes_of": lambda name: {"16": 2, "32": 4, "64": 8}.get(name[-2:], 1),
    # Whether TMA can step along an outer dimension.
    "describable": lambda length, stride, size: (
        length == 1 or (1 < length < 2**31 and stride > 0 == stride * size % 16)
    ),
    "fit": _fit,
}
_GLOBALS = FUNCTIONS | {
    "divide": _divide,
    "power": lambda a, b: a**b if isinstance(a, int) and isinstance(b, int) and b <= 64 else math.pow(a, b),
    "shift": lambda a, b: a << min(b, 128),
}
# Functions that are written out, since a call takes longer than their work. A capital is an operand's first use.
_INLINE = {
    ("min", 2): "{a} if {A} <= {B} else {b}",
    ("max", 2): "{a} if {A} >= {B} else {b}",
    ("cdiv", 2): "-(-{A} // {B})",
    # How many tiles cover a range, and whether they do so with no lane to spare.
    ("tiles", 2): "-(-({a} if {A} > 0 else 0) // {B})",
    ("divides", 2): "{B} > 0 and {b} % {A} == 0",
}
_OPERATORS: dict[type[ast.AST], str] = {
    ast.Add: "+", ast.Sub: "-", ast.Mult: "*", ast.FloorDiv: "//", ast.Mod: "%", ast.RShift: ">>",
    ast.BitAnd: "&", ast.BitOr: "|", ast.BitXor: "^", ast.USub: "-", ast.Invert: "~", ast.Not: "not ",
    ast.Lt: "<", ast.LtE: "<=", ast.Gt: ">", ast.GtE: ">=", ast.Eq: "==", ast.NotEq: "!=",
}  # fmt: skip
_FLOAT_FUNCTIONS = ("float", "overlapped", "sqrt", "log2", "exp", "floor", "ceil")
_UNKNOWN = object()


@dataclass(frozen=True, slots=True)
class Code:
    """A Python expression that needs no brackets around it."""

    text: str
    kind: type | None = None  # float or bool, if it is sure to be one
    depth: int = 0  # of the innermost loop that it changes in
    value: Any = _UNKNOWN

    @property
    def is_constant(self) -> bool:
        return self.value is not _UNKNOWN


class Transcriber:
    """Writes the expressions of one Python function. It works out at once whatever has only constants in it."""

    def __init__(self) -> None:
        self.globals: dict[str, Any] = dict(_GLOBALS)
        self._numbers = itertools.count()

    def variable(self, name: str) -> Code:
        raise NotImplementedError

    def may_round(self) -> Code:
        """Whether a division of integers may be inexact."""
        raise NotImplementedError

    def operand(self, code: Code, depth: int) -> Code:
        """As part of an expression that changes in the loop at this depth."""
        return code

    def new_name(self) -> str:
        return f"t{next(self._numbers)}"

    def constant(self, value: Any) -> Code:
        kind = type(value) if type(value) in (float, bool) else None
        if value is None or type(value) in (bool, int, str) or (kind is float and math.isfinite(value)):
            return Code(f"({value!r})" if repr(value).startswith("-") else repr(value), kind, value=value)
        self.globals[name := self.new_name()] = value
        return Code(name, kind, value=value)

    def define(self, parameters: str, lines: Sequence[str]) -> Callable[..., Any]:
        exec("\n    ".join([f"def function({parameters}):", *lines]), self.globals)
        function: Callable[..., Any] = self.globals.pop("function")
        return function

    def transcribe(self, node: ast.expr) -> Code:
        match node:
            case ast.Constant(value):
                return self.constant(value)
            case ast.Name() | ast.Attribute():
                return self.variable(dotted_name(node))
            case ast.BinOp(left, op, right):
                return self._arithmetic(self.transcribe(left), op, self.transcribe(right), left)
            case ast.Compare(left, [op], [right]):
                return self._join(f"{{}} {_OPERATORS[type(op)]} {{}}", list(map(self.transcribe, (left, right))), bool)
            case ast.UnaryOp(op, operand):
                code = self.transcribe(operand)
                kind = bool if isinstance(op, ast.Not) else _float_if_any([code])
                return self._join(f"{_OPERATORS[type(op)]}{{}}", [code], kind)
            case ast.BoolOp(op, operands):
                return self._logic(isinstance(op, ast.And), operands)
            case ast.IfExp(test, body, orelse):
                if (condition := self.transcribe(test)).is_constant:
                    return self.transcribe(body if condition.value else orelse)
                then, otherwise = self.transcribe(body), self.transcribe(orelse)
                return self._join("{} if {} else {}", [then, condition, otherwise], _common_kind([then, otherwise]))
            case ast.Call(ast.Name(name), args, []):
                return self._call(name, list(map(self.transcribe, args)))
        raise ValueError(f"not a formula: {ast.unparse(node)}")

    def _arithmetic(self, a: Code, op: ast.operator, b: Code, left: ast.expr) -> Code:
        kind = _float_if_any([a, b])
        if isinstance(op, ast.Div):
            return (
                self._join("{} / {}", [a, b], kind)
                if kind
                else self._join("divide({}, {}, {})", [a, b, self.may_round()])
            )
        if isinstance(op, ast.Pow | ast.LShift):
            return self._join("power({}, {})" if isinstance(op, ast.Pow) else "shift({}, {})", [a, b], kind)
        if isinstance(left, ast.BinOp) and type(left.op) is type(op) and a.depth >= b.depth and not a.is_constant:
            a = Code(a.text.removeprefix("(").removesuffix(")"), a.kind, a.depth)  # Python nests 200 brackets at most
        return self._join(f"{{}} {_OPERATORS[type(op)]} {{}}", [a, b], kind)

    def _logic(self, is_and: bool, operands: list[ast.expr]) -> Code:
        parts: list[Code] = []
        for code in map(self.transcribe, operands):
            if not code.is_constant:
                parts.append(code)
            elif bool(code.value) != is_and:
                parts.append(self.constant(not is_and))
                break
        if not parts:
            return self.constant(is_and)
        pattern = (" and " if is_and else " or ").join(["{}"] * len(parts))
        return self._join(pattern if _common_kind(parts) is bool else f"not not ({pattern})", parts, bool)

    def _call(self, name: str, args: list[Code]) -> Code:
        kind = float if name in _FLOAT_FUNCTIONS else _common_kind(args) if name in ("min", "max") else None
        if name == "float" and args and args[0].kind is float:
            return args[0]
        if name == "overlapped":
            return self._join(f"({' + '.join(['{} ** 4'] * len(args))}) ** 0.25", args, kind)
        if name in ("min", "max") and 2 < len(args) <= 4:
            return self._call(name, [self._call(name, args[:-1]), args[-1]])
        if (template := _INLINE.get((name, len(args)))) is None:
            if name not in FUNCTIONS:
                raise ValueError(f"formulas have no function '{name}'")
            return self._join(f"{name}({', '.join(['{}'] * len(args))})", args, kind)
        places = {}
        for at, (letter, code) in enumerate(zip("ab", args, strict=True)):
            is_shared = f"{{{letter}}}" in template and not code.is_constant and not code.text.isidentifier()
            places[letter] = self.new_name() if is_shared else f"{{{at}}}"
            places[letter.upper()] = f"({places[letter]} := {{{at}}})" if is_shared else places[letter]
        return self._join(template.format(**places), args, bool if name == "divides" else kind)

    def _join(self, pattern: str, operands: list[Code], kind: type | None = None) -> Code:
        depth = max((each.depth for each in operands), default=0)
        text = f"({pattern.format(*(self.operand(each, depth).text for each in operands))})"
        if all(each.is_constant for each in operands):
            try:
                return self.constant(eval(text, self.globals))
            except (ArithmeticError, ValueError, TypeError):  # it may be in a branch that is not taken
                pass
        return Code(text, kind, depth)


def tuple_text(items: Iterable[str]) -> str:
    return f"({''.join(f'{each}, ' for each in items)})"


def dotted_name(node: ast.expr) -> str:
    match node:
        case ast.Name(name):
            return name
        case ast.Attribute(owner, name):
            return f"{dotted_name(owner)}.{name}"
    raise ValueError(f"not a formula: {ast.unparse(node)}")


def _float_if_any(operands: list[Code]) -> type | None:
    return float if any(each.kind is float for each in operands) else None


def _common_kind(operands: list[Code]) -> type | None:
    kinds = {each.kind for each in operands}
    return kinds.pop() if len(kinds) == 1 else None
