"""Dequantising in 16-bit arithmetic, where that gives the same bits as f32 and a cast."""

from kdsl.analysis.lookup_tables import LookupTable
from kdsl.analysis.operands import DualLoad, element_in_dot, unwidened
from kdsl.emit.contract.context import Context
from kdsl.schedules.contract.exactness import RoundingError, half_factors, is_exact
from kdsl.schedules.contract.packing import BitFields, Repeat
from kdsl.semantics import printing
from kdsl.semantics.dtypes import Element
from kdsl.semantics.expr import Cast, Const, Expr, Load, Op, Select
from kdsl.semantics.printing import Text, call

_MANTISSA_BITS = 7  # of bf16, which so holds every integer up to 256


def in_half_arithmetic(node: Cast, context: Context) -> Text | None:
    """None unless it rounds a value, or a product of two, that its type holds exactly."""
    if (factors := half_factors(node)) is None:
        return None
    writer, texts = _Writer(node.element, context), []
    for each in factors:
        name = "entries" if isinstance(each, LookupTable) else "codes" if each.is_integer else "scales"
        texts.append(context.assign(context.values.name_for(each, name), writer.text(each)))
    if isinstance(node, RoundingError):
        return call("kp.residue", *texts, writer.native)
    return call("kp.times", *texts, writer.native) if len(texts) == 2 else texts[0]


def _is_field(node: Expr) -> bool:
    """Whether it is a field that fits a mantissa, or repeats one."""
    if isinstance(node, BitFields):
        return node.bits <= _MANTISSA_BITS
    return isinstance(node, Repeat) and _is_field(node.value)


class _Writer:
    def __init__(self, element: Element, context: Context) -> None:
        self._element, self._values = element, context.values
        self._dtype = context.parameters.element(element)
        self.native = context.values.native

    def text(self, node: Expr) -> Text:
        values = self._values
        match node := unwidened(node):
            case LookupTable():
                return values.decoded(node, self._element)
            case BitFields() if node.bits <= _MANTISSA_BITS:
                return self._unpacked(node, 0)
            case Op("-", (BitFields() as codes, Const(int(zero)))) if codes.bits <= _MANTISSA_BITS and 0 <= zero <= 128:
                return self._unpacked(codes, zero)
            case Op("-", (codes, Select(condition, then, otherwise))) if values.is_compile_time(condition):
                sides = (self.text(Op("-", (codes, each))) for each in (then, otherwise))
                return printing.conditional(values.text(condition), *sides)
            case Op("-", (codes, zero)) if _is_field(codes) and _is_field(zero):
                return call("kp.subtract", self._raised(codes), self._raised(zero), self.native)
            case Op("-", (BitFields() as codes, zero)) if zero.axes and self._are_exact(codes, zero):
                return call("kp.subtract", self.text(codes), self.text(zero), self.native)
            case Repeat(value) if not isinstance(node, BitFields):
                return values.repeated(node, self.text(value))
            case Load() | DualLoad() if not node.optionals:
                tile = values.as_loaded(node)
                return tile if element_in_dot(node) == self._element else call("kl.convert", tile, self._dtype)
        return call("kl.convert", values.tensor(node), self._dtype)

    def _raised(self, node: Expr) -> Text:
        assert isinstance(node, Repeat)
        if isinstance(node, BitFields):
            return self._values.unpacked(node, "kp.unpack_raised", self._dtype, self.native)
        return self._values.repeated(node, self._raised(node.value))

    def _are_exact(self, *nodes: Expr) -> bool:
        return all(is_exact(each, self._element) for each in nodes)

    def _unpacked(self, codes: BitFields, zero: int) -> Text:
        return self._values.unpacked(codes, "kp.unpack_as", str(zero), self._dtype, self.native)
