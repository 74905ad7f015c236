"""A kernel's parameters, each with what the host passes for it. Those that end up unused are dropped."""

from dataclasses import replace

from kdsl.ir import ops
from kdsl.ir.values import BOOL, F32, I32, I64, NONE, TRUE, Parameter, Role, Type, Value, lift, operator, symbol
from kdsl.lowering.specialisation import Specialisation
from kdsl.schedules.plan import Fusion
from kdsl.schedules.tma import View
from kdsl.semantics import expr, formula
from kdsl.semantics.dtypes import INT_ELEMENT, Element, ValueType
from kdsl.semantics.expr import Given, Knob, Op, Option, Scalar, Tensor, Variable, walk
from kdsl.semantics.formula import Formula, Terms
from kdsl.semantics.kernel import Kernel
from kdsl.semantics.ops import DIVISIONS

_TRITON_NAMES = {
    "f32": "float32", "f16": "float16", "bf16": "bfloat16", "bool": "int1",
    "e4m3": "float8e4nv", "e5m2": "float8e5", "e4m3fnuz": "float8e4b8", "e5m2fnuz": "float8e5b16",
    "i8": "int8", "u8": "uint8", "i16": "int16", "u16": "uint16", "i32": "int32", "u32": "uint32", "i64": "int64",
}  # fmt: skip
DTYPES: dict[str, Value] = {name: symbol(f"tl.{spelling}") for name, spelling in _TRITON_NAMES.items()}
_SCALAR_TYPES = {ValueType.F32: F32, ValueType.I64: I64}


def _parameter(name: str, role: Role, source: object, dtype: Value | None = I32) -> Parameter:
    return Parameter(Type(dtype), (), name, role, source, ())


def constant(name: str, value: Formula) -> Value:
    """A `tl.constexpr`."""
    return _parameter(name, "constexpr", value, BOOL if value.types == expr.BOOL else None)


def flag(name: str, condition: Formula) -> Value:
    """A constant, unless the condition always or never holds."""
    return lift(condition is expr.TRUE) if condition in (expr.TRUE, expr.FALSE) else constant(name, condition)


def size(name: str, value: Formula) -> Value:
    return _parameter(name, "size", value)


def count(name: str, value: Formula) -> Value:
    """A size that is not worth a compile of its own when it is 1 or a multiple of 16."""
    return _parameter(name, "count", value)


def presence(tensor: Tensor) -> Value:
    return flag(f"HAS_{tensor.name.upper()}", Given(tensor.name) if tensor.optional else tensor.condition)


def pointer(tensor: Tensor, exists: bool = False) -> Value:
    """It is None if the tensor is absent, unless the caller knows that it `exists`."""
    found = ops.tensor_parameters(tensor)[0]
    return found if exists else ops.guarded(found, presence(tensor))


def stride(tensor: Tensor, dimension: int) -> Value:
    return ops.tensor_parameters(tensor)[1 + dimension]


def descriptor(view: View, when: Formula, suffix: str = "", guard: Value | None = None) -> tuple[Value, Value]:
    """A TMA descriptor, which is None unless `when` holds, and the test of that, unless `guard` is one."""
    found = _parameter(f"{view.tensor.name}{suffix}_desc", "descriptor", (view, when), None)
    exists = guard or (TRUE if when is expr.TRUE else operator("is not", found, NONE))
    return ops.guarded(found, exists), exists


def part_descriptor(
    view: View, block: tuple[Formula, ...], size: Formula, when: Formula, suffix: str, guard: Value = TRUE
) -> Value:
    """For one part of a tile that is no power of two. It is None if the part has no `size`."""
    return descriptor(replace(view, block=block), when & (size > 0), suffix, guard)[0]


INT = constant("INT", formula.dtype(Terms("call").int))  # the index width: tl.int64 if an address may near 2**31


def element_type(element: Element) -> Value:
    if element == INT_ELEMENT or element.is_fixed:
        return INT if element == INT_ELEMENT else DTYPES[element.name]
    return _type_variable(element.name, element.choices)


def _type_variable(name: str, choices: tuple[str, ...]) -> Value:
    return Parameter(Type(), (), name, "constexpr", formula.dtype(Option(name, ValueType.CHOICE)), choices)


class Variables:
    """The parameters for a spec's sizes, options and scalars, and for knobs."""

    def __init__(self, kernel: Kernel, fusion: Fusion) -> None:
        self.types = {each.name: each.choices for each in kernel.type_variables}
        self.types |= {each.name: tuple(map(str, each.choices or ())) for each in kernel.options if each.is_type}
        divisions = (n for n in fusion.nodes if isinstance(n, Op) and n.op in (*DIVISIONS, "exact_div"))
        # A division by a constant is a multiplication.
        self._divisors = set(walk(*(n.args[1] for n in divisions if n.is_integer and n.args[1].is_static)))
        self.specialisation = Specialisation(kernel, fusion)

    def __call__(self, node: Variable) -> Value:
        if isinstance(node, Scalar):
            return _parameter(node.name, "scalar", node, _SCALAR_TYPES.get(node.type, I32))
        if isinstance(node, Knob):
            return (count if node.name.startswith("split.") else size)(node.name.replace(".", "_"), node)
        if node.name in self.types:
            return _type_variable(node.name, self.types[node.name])
        if isinstance(node, Option) or node in self._divisors:
            return constant(node.name, node)
        return (count if node in self.specialisation.counts else size)(node.name, node)
