"""A function of one small code, such as a 4-bit float's value, as a table that fits in registers."""

import itertools
import math
import struct
from functools import cached_property

from kdsl.analysis.intervals import is_within, limits
from kdsl.semantics.dtypes import TYPE_CLASSES
from kdsl.semantics.expr import CHOICE, F32, TRUE, Const, Expr, Load, Op, Select, Variable, rewrite, walk
from kdsl.semantics.ops import OPS
from kdsl.semantics.static import evaluate

_MOST_ENTRIES = 16
_MOST_NODES = 256  # the search for a code takes their square


class LookupTable(Expr):
    """`entries[code]`. The entries are constants, or the first elements of a tensor."""

    code: Expr
    entries: tuple[Expr, ...]
    types = F32

    @cached_property
    def constants(self) -> tuple[float, ...]:
        return tuple(float(each.value) for each in self.entries if isinstance(each, Const))

    @property
    def is_mirrored(self) -> bool:
        """Whether the highest of four bits is a sign."""
        half = _MOST_ENTRIES // 2
        return self.entries[half:] == tuple(Const(-each) for each in self.constants[:half]) != ()


def as_table(node: Expr) -> LookupTable | None:
    """The node as a lookup table, if it is a float that depends on one code alone and is no mere conversion of it."""
    if node.types != F32 or isinstance(node, LookupTable):
        return None
    if isinstance(node, Load):
        return _stored_table(node)
    if (code := _code_of(node)) is None:
        return None
    match node:
        case Op("float", (Op("-", (value, Const())),)) | Op("float", (value,)) if value is code:
            return None
    function = rewrite(node, lambda _, new: new, {code: Variable("code")})
    values = (evaluate(function, {"code": at}, rounded=_as_in_a_kernel) for at in range(_entry_count(code)))
    try:
        table = LookupTable(code, tuple(map(Const, values)))
    except (ArithmeticError, ValueError):  # a step is not a finite number
        return None
    # Triton has no literal for a negative zero.
    is_writable = table.is_mirrored or Const(-0.0) not in table.entries
    return table if is_writable and table.entries[0] is not Const(-0.0) else None


def _entry_count(code: Expr) -> int:
    return 1 << max(int(limits(code)[1]), 1).bit_length()


def _stored_table(load: Load) -> LookupTable | None:
    tensor = load.tensor
    is_plain = tensor.role == "input" and tensor.condition is TRUE and not tensor.optional and not tensor.folded
    match load.subscripts, tensor.shape:
        case (code,), (Const(int(size)),) if is_plain and set(tensor.element.choices) <= set(TYPE_CLASSES["half"]):
            if code.axes and is_within(code, 0, _MOST_ENTRIES - 1) and _entry_count(code) <= size:
                return LookupTable(code, tuple(Load(tensor, (Const(at),)) for at in range(_entry_count(code))))
    return None


def _code_of(node: Expr) -> Expr | None:
    """The innermost small integer that the node is a function of, with constants as its only other inputs."""
    nodes = list(itertools.islice(walk(node), _MOST_NODES))
    for code in nodes if nodes[-1] is node else ():
        may_be_one = code.is_integer and code.axes == node.axes and code.axes and is_within(code, 0, _MOST_ENTRIES - 1)
        if may_be_one and all(map(_is_arithmetic, walk(node, skipping=[code]))):
            return code
    return None


def _is_arithmetic(node: Expr) -> bool:
    if isinstance(node, Op):
        return node.op != "tf32" and OPS[node.op].evaluate is not None
    return isinstance(node, Const | Select)


def _as_in_a_kernel(node: Expr, value: float) -> float:
    if node.types == CHOICE:
        raise ValueError
    if node.types == F32:
        (value,) = struct.unpack("f", struct.pack("f", value))
    if not math.isfinite(value) or (node.is_integer and abs(value) >= 2**31):
        raise OverflowError
    return value
