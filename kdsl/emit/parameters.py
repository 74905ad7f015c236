"""A Triton function's parameters, declared as its body comes to need them."""

from dataclasses import dataclass

from kdsl.emit.formula_text import formula, parsed
from kdsl.emit.names import Namer
from kdsl.schedules.plan import Fusion
from kdsl.schedules.tma import View
from kdsl.semantics.dtypes import INT_ELEMENT, Element, ValueType
from kdsl.semantics.expr import TRUE, Expr, Given, Knob, Op, Option, Scalar, Size, Tensor, Term, Variable, walk
from kdsl.semantics.formula import Formula, dtype
from kdsl.semantics.kernel import Kernel

TRITON_TYPES = {
    "f32": "tl.float32",
    "f16": "tl.float16",
    "bf16": "tl.bfloat16",
    "e4m3": "tl.float8e4nv",
    "e5m2": "tl.float8e5",
    "e4m3fnuz": "tl.float8e4b8",
    "e5m2fnuz": "tl.float8e5b16",
    "i8": "tl.int8",
    "u8": "tl.uint8",
    "i16": "tl.int16",
    "u16": "tl.uint16",
    "u32": "tl.uint32",
    "i32": "tl.int32",
    "i64": "tl.int64",
    "bool": "tl.int1",
}
_SCALAR_TYPES = {ValueType.F32: "tl.float32", ValueType.I64: "tl.int64"}


@dataclass(frozen=True)
class Pointer:
    name: str
    strides: tuple[str, ...]


class Parameters:
    def __init__(self, kernel: Kernel, fusion: Fusion, namer: Namer) -> None:
        self._kernel = kernel
        self._namer = namer
        declared = [each.name for each in kernel.parameters if not isinstance(each, Tensor)]
        declared += [each.name for each in kernel.type_variables]
        self._spec_names = {name: namer.claim(name) for name in (*kernel.sizes, *declared)}
        self._types = {each.name for each in kernel.type_variables} | {o.name for o in kernel.options if o.is_type}
        self._divisors = _divisors(fusion)
        self.pointers: dict[Tensor, Pointer] = {}
        self.scalars: dict[Scalar, str] = {}
        self.runtime: dict[str, Formula] = {}
        self.constants: dict[str, Formula] = {}
        self.descriptors: dict[tuple[View, Formula], str] = {}
        self._named: dict[tuple[str, Formula], str] = {}
        self._counts: list[str] = []
        self.int_type = self.constant("INT", "dtype(call.int)")

    def pointer(self, tensor: Tensor) -> Pointer:
        if tensor not in self.pointers:
            strides = tuple(self._namer.claim(f"{tensor.name}_stride_{at}") for at in range(len(tensor.shape)))
            self.pointers[tensor] = Pointer(self._namer.claim(f"{tensor.name}_ptr"), strides)
        return self.pointers[tensor]

    def descriptor(self, view: View, when: Formula | str) -> str:
        """The function gets None unless `when` holds."""
        when = parsed(when)
        if (view, when) not in self.descriptors:
            self.pointer(view.tensor)
            self.descriptors[view, when] = self._namer.claim(f"{view.tensor.name}_desc")
        return self.descriptors[view, when]

    def variable(self, node: Variable) -> str:
        if isinstance(node, Knob | Term):
            return self.value(node.name.replace(".", "_"), node)
        name = self._spec_names[node.name]
        if isinstance(node, Scalar):
            self.scalars[node] = name
        elif node.name in self._types:
            self.constants[name] = dtype(node)
        else:
            (self.constants if isinstance(node, Option) or node in self._divisors else self.runtime)[name] = node
        return name

    def element(self, element: Element) -> str:
        if element == INT_ELEMENT:
            return self.int_type
        return TRITON_TYPES[element.name] if element.is_fixed else self.variable(Option(element.name, ValueType.CHOICE))

    def is_type(self, node: Expr) -> bool:
        return isinstance(node, Option) and node.name in self._types

    def presence(self, name: str, condition: Expr) -> str:
        return self.constant(f"HAS_{name.upper()}", condition)

    def presence_of(self, tensor: Tensor) -> str | None:
        """The flag that says whether the tensor exists, if it may not."""
        condition = Given(tensor.name) if tensor.optional else tensor.condition
        return None if condition is TRUE else self.presence(tensor.name, condition)

    def constant(self, wanted: str, value: Formula | str) -> str:
        return self._declare(wanted, value, self.constants)

    def value(self, wanted: str, value: Formula | str) -> str:
        return self._declare(wanted, value, self.runtime)

    def count(self, wanted: str, value: Formula | str) -> str:
        """A value that is not worth a compile of its own when it is 1 or a multiple of 16."""
        self._counts.append(name := self.value(wanted, value))
        return name

    def _declare(self, wanted: str, value: Formula | str, group: dict[str, Formula]) -> str:
        value = parsed(value)
        if (wanted, value) not in self._named:
            name = self._named[wanted, value] = self._namer.claim(wanted)
            group[name] = value
        return self._named[wanted, value]

    @property
    def tensors(self) -> list[Tensor]:
        """In the order of the signature, scratch last."""
        order = {tensor: position for position, tensor in enumerate(self._kernel.tensors)}
        return sorted(self.pointers, key=lambda tensor: order.get(tensor, len(order)))

    def groups(self) -> list[list[str]]:
        return [
            [self.pointers[tensor].name for tensor in self.tensors],
            [f"{name}: {_SCALAR_TYPES.get(scalar.type, 'tl.int32')}" for scalar, name in self.scalars.items()],
            [stride for tensor in self.tensors for stride in self.pointers[tensor].strides],
            list(self.runtime),
            [f"{name}: tl.constexpr" for name in self.constants],
            list(self.descriptors.values()),
        ]

    def names(self) -> list[str]:
        return [each.partition(":")[0] for group in self.groups() for each in group]

    def unspecialized(self) -> list[str]:
        """Triton compiles anew for 1 and for multiples of 16. That helps only where a size bounds a row in memory."""
        matrices = [tensor for tensor in self._kernel.tensors if len(tensor.shape) > 1]
        outer = {node for tensor in matrices for node in walk(*tensor.shape[:-1])}
        outer -= {node for tensor in matrices for node in walk(tensor.shape[-1])}
        counts = [self._spec_names[node.name] for node in outer if isinstance(node, Size)]
        counts += [
            name
            for name, value in self.runtime.items()
            if formula(value).startswith("split.") and name.startswith("split_")
        ]
        counts += self._counts
        integers = [name for scalar, name in self.scalars.items() if scalar.type != ValueType.F32]
        return integers + [name for name in self.runtime if name in counts]


def _divisors(fusion: Fusion) -> set[Expr]:
    divisions = (n for n in walk(*fusion.expressions) if isinstance(n, Op) and n.op in ("//", "%", "cdiv", "exact_div"))
    divisors = (node.args[1] for node in divisions if node.is_integer and node.args[1].is_static)
    return {node for node in walk(*divisors) if isinstance(node, Size)}
