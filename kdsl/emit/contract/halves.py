"""Dequantising in 16-bit arithmetic, where that gives the same bits as f32 and a cast."""

from kdsl.emit.contract.context import Context
from kdsl.schedules.contract.factors import element_in_dot, unwidened
from kdsl.schedules.contract.packing import Fields, Spread
from kdsl.schedules.contract.stacking import EitherLoad
from kdsl.semantics import printing
from kdsl.semantics.dtypes import DTYPES, TYPE_CLASSES, Element
from kdsl.semantics.expr import Cast, Const, Expr, Load, Op, Select
from kdsl.semantics.printing import Text, call

_MANTISSA_BITS = 7  # of bf16, which so holds every integer up to 256
_LARGEST_EXACT = 2 << _MANTISSA_BITS


def in_half_arithmetic(node: Cast, context: Context) -> Text | None:
    """None unless it rounds a value, or a product of two, that its type holds exactly."""
    element, value = node.element, unwidened(node.value)
    if element.choices == ("f32",) or not set(element.choices) <= set(TYPE_CLASSES["float"]):
        return None
    factors = value.args if isinstance(value, Op) and value.op == "*" else (value,)
    if not all(_is_exact(unwidened(each), element) for each in factors):
        return None
    writer = _Writer(element, context)
    texts = [
        context.assign(context.values.name_for(each, "codes" if each.is_integer else "scales"), writer.text(each))
        for each in map(unwidened, factors)
    ]
    return call("kp.times", *texts, writer.native) if len(texts) == 2 else texts[0]


def _is_exact(node: Expr, element: Element) -> bool:
    if node.is_integer:
        return bool(node.axes) and max(map(abs, _limits(node))) <= _LARGEST_EXACT
    if isinstance(node, Spread):
        return _is_exact(unwidened(node.value), element)
    own = element_in_dot(node)
    return isinstance(node, Load | EitherLoad) and (own == element or set(own.choices) <= set(TYPE_CLASSES["fp8"]))


def _limits(node: Expr) -> tuple[float, float]:
    match node:
        case Fields():
            return 0, 2**node.bits - 1
        case Spread(value):
            return _limits(value)
        case Const(int(value)):
            return value, value
        case Load(tensor):
            types = [DTYPES[choice] for choice in tensor.element.choices]
            return min(each.min for each in types), max(each.max for each in types)
        case Select(_, then, otherwise):
            (a, b), (c, d) = _limits(then), _limits(otherwise)
            return min(a, c), max(b, d)
        case Op("+" | "-" as op, (left, right)):
            (a, b), (c, d) = _limits(left), _limits(right)
            return (a + c, b + d) if op == "+" else (a - d, b - c)
    return -float("inf"), float("inf")


class _Writer:
    def __init__(self, element: Element, context: Context) -> None:
        self._element, self._values = element, context.values
        self._dtype = context.parameters.element(element)
        self.native = context.values.native

    def text(self, node: Expr) -> Text:
        values = self._values
        match node := unwidened(node):
            case Fields() if node.bits <= _MANTISSA_BITS:
                return self._unpacked(node, 0)
            case Op("-", (Fields() as codes, Const(int(zero)))) if codes.bits <= _MANTISSA_BITS and 0 <= zero <= 128:
                return self._unpacked(codes, zero)
            case Op("-", (codes, Select(condition, then, otherwise))) if values.is_compile_time(condition):
                sides = (self.text(Op("-", (codes, each))) for each in (then, otherwise))
                return printing.conditional(values.text(condition), *sides)
            case Op("-", (Fields() as codes, zero)) if _is_exact(zero, self._element):
                return call("kp.subtract", self.text(codes), self.text(zero), self.native)
            case Spread(value) if not isinstance(node, Fields):
                return values.repeated(node, self.text(value))
            case Load() | EitherLoad() if not node.optionals:
                tile = values.as_loaded(node)
                return tile if element_in_dot(node) == self._element else call("kl.convert", tile, self._dtype)
        return call("kl.convert", values.tensor(node), self._dtype)

    def _unpacked(self, codes: Fields, zero: int) -> Text:
        return self._values.unpacked(codes, "kp.unpack_as", str(zero), self._dtype, self.native)
