"""Element types, which tensors hold, and value types, which arithmetic works in."""

from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple


class ValueType(IntEnum):
    """Mixed arithmetic takes the greater of two."""

    BOOL = 0
    INT = 1  # at least 32 bits
    I64 = 2
    F32 = 3
    CHOICE = 4  # the name of a function or type, which can only be compared


class DType(NamedTuple):
    value_type: ValueType
    size: int
    min: int | float
    max: int | float


def _floating(size: int, largest: float) -> DType:
    return DType(ValueType.F32, size, -largest, largest)


DTYPES = {
    "f32": _floating(4, (2 - 2**-23) * 2.0**127),
    "f16": _floating(2, 65504.0),
    "bf16": _floating(2, (2 - 2**-7) * 2.0**127),
    "e4m3": _floating(1, 448.0),
    "e5m2": _floating(1, 57344.0),
    "e4m3fnuz": _floating(1, 240.0),
    "e5m2fnuz": _floating(1, 57344.0),
    "i8": DType(ValueType.INT, 1, -128, 127),
    "u8": DType(ValueType.INT, 1, 0, 255),
    "i16": DType(ValueType.INT, 2, -(2**15), 2**15 - 1),
    "u16": DType(ValueType.INT, 2, 0, 2**16 - 1),
    "i32": DType(ValueType.INT, 4, -(2**31), 2**31 - 1),
    "u32": DType(ValueType.I64, 4, 0, 2**32 - 1),
    "i64": DType(ValueType.I64, 8, -(2**63), 2**63 - 1),
    "bool": DType(ValueType.BOOL, 1, 0, 1),
}
TYPE_CLASSES = {
    "half": ("f16", "bf16"),
    "float": ("f32", "f16", "bf16"),
    "fp8": ("e4m3", "e5m2"),
    "int": ("i32", "i64"),
}


@dataclass(frozen=True)
class Element:
    """An element type: a fixed one, or a type variable or option that stands for one of `choices`."""

    name: str
    choices: tuple[str, ...]

    @staticmethod
    def fixed(name: str) -> "Element":
        return Element(name, (name,))

    @property
    def is_fixed(self) -> bool:
        return self.choices == (self.name,)

    @property
    def value_types(self) -> frozenset[ValueType]:
        """What a load widens to. A bool that shares a variable with numbers loads as an integer."""
        types = frozenset(DTYPES[choice].value_type for choice in self.choices)
        return types if len(types) == 1 else frozenset(max(each, ValueType.INT) for each in types)


# The call's integer type, as an element of scratch: i32, or i64 when its addresses need that.
INT_ELEMENT = Element("call.int", ("i32",))
