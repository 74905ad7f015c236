"""How a package describes a kernel, in format 2. Every `Formula` is evaluated by `kdsl.runtime.formula`."""

from dataclasses import InitVar, dataclass
from functools import cached_property
from typing import Any

Formula = str
Value = bool | int | float | str


@dataclass(frozen=True)
class Tensor:
    name: str
    element: str  # a type, or the type variable or option that gives it
    shape: tuple[Formula, ...]
    role: str = "input"  # input, inout, output or scratch
    folded: bool = False  # the first size stands for any number of leading dimensions
    optional: bool = False
    exists: Formula | None = None
    cleared: Formula | None = None  # when it must be zeroed before the launches
    strides: tuple[Formula, ...] | None = None  # of scratch that is not contiguous
    otherwise: str | None = None  # the tensor that launches get in place of scratch that does not exist


@dataclass(frozen=True)
class Scalar:
    name: str
    type: str
    default: Formula | None = None
    optional: bool = False


@dataclass(frozen=True)
class Option:
    name: str
    default: Value
    choices: tuple[Value, ...] | None = None
    is_type: bool = False


@dataclass(frozen=True)
class Signature:
    tensors: tuple[Tensor, ...] = ()  # parameters, then outputs
    types: tuple[tuple[str, tuple[str, ...]], ...] = ()
    sizes: tuple[str, ...] = ()
    scalars: tuple[Scalar, ...] = ()
    options: tuple[Option, ...] = ()
    requirements: tuple[tuple[Formula, str], ...] = ()  # each with what to say if it fails
    magnitudes: tuple[Formula, ...] = ()  # bounds on integers that may be larger than any address

    @property
    def outputs(self) -> tuple[Tensor, ...]:
        return tuple(each for each in self.tensors if each.role == "output")


@dataclass(frozen=True)
class Gradient:
    upstream: tuple[str, ...]
    inputs: tuple[str, ...]
    backward: str  # a function of the same package
    arguments: tuple[tuple[str, str | tuple[Value | None]], ...]  # by keyword: a name, or a literal in a tuple


@dataclass(frozen=True)
class BackwardStep:
    """A function of the same package, which takes the forward's arguments and earlier steps' results by name."""

    kernel: str
    unread: tuple[str, ...]  # the forward's tensors of which it needs only the shape and type
    flags: tuple[tuple[str, str], ...]  # outputs, each with the option that asks for it
    scatters: bool = False
    read_for: tuple[tuple[str, tuple[str, ...]], ...] = ()  # the forward's tensors that only some outputs read


@dataclass(frozen=True)
class DerivedGradient:
    forward: str  # the function that runs where a gradient is needed, which may have more outputs
    switches: tuple[str, ...]  # options that are then set, for the outputs that they add
    upstream: tuple[tuple[str, str], ...]  # outputs, each with the name of its gradient
    results: tuple[tuple[str, str], ...]  # inputs, likewise
    steps: tuple[BackwardStep, ...]


@dataclass(frozen=True)
class Knob:
    name: str
    values: tuple[Value, ...]
    default: Formula  # may use the knobs before it
    is_fragile: bool = False  # a table's value holds only for the very shape that it was measured on
    splits_batch: bool = False  # a split that leaves each row's sums whole, so batch-invariant mode keeps it
    alternatives: tuple[Formula, ...] = ()  # to the default, for the estimate to pick among
    group: str = ""  # the estimate picks among one group's alternatives at a time

    @property
    def variable(self) -> str:
        """Its name in formulas."""
        return self.name if "." in self.name else f"config.{self.name}"


@dataclass(frozen=True)
class Descriptor:
    """A view of one of a launch's tensors, in elements, for TMA. It is None unless `when` holds."""

    tensor: str
    when: Formula
    shape: tuple[Formula, ...]
    strides: tuple[Formula, ...]
    block: tuple[Formula, ...]
    offset: Formula


@dataclass(frozen=True)
class Launch:
    """The function takes the tensors' pointers, the scalars, each tensor's strides, the values, then the descriptors.

    A folded dimension that has no single stride gets a tuple: (stride, size, stride, size, stride...), outermost
    first. In a call that needs 64-bit addresses, every integer is passed in 64 bits.
    """

    function: Any  # its name in the kernel's module, until `Kernel` has looked it up
    programs: Formula
    warps: Formula
    pdl: Formula  # programmatic dependent launch: it may start early, and must then wait before it touches memory
    tensors: tuple[str, ...]
    scalars: tuple[str, ...]
    values: tuple[Formula, ...]
    descriptors: tuple[Descriptor, ...] = ()
    options: tuple[tuple[str, Formula], ...] = ()  # for Triton's compiler
    checkers: Formula = "0"  # programs that make bounds checks, at the front of the grid and on top of `programs`
    once: bool = False  # a check that depends on sizes alone
    is_rare: bool = False  # it has work only where there is a NaN, so its spills cost nothing


@dataclass(frozen=True)
class Variant:
    name: str
    digest: str  # of what it runs; tables and the store keep it with each measurement
    preferred: Formula  # an untuned call weighs the variants for which this holds
    launches: tuple[Launch, ...]
    knobs: tuple[Knob, ...] = ()
    legal: tuple[Formula, ...] = ()  # the first says that the tiles fit, and never fails because one shrinks
    sensible: tuple[Formula, ...] = ()  # a configuration that fails one can run, but is not worth timing
    scratch: tuple[Tensor, ...] = ()
    terms: tuple[tuple[str, Formula], ...] = ()  # names for formulas that the others use
    applies: Formula = "True"  # whether it can serve a call at all, whatever the knobs
    is_portable: bool = True  # or else it needs one kind of GPU, and the interpreter cannot run it
    checks: tuple[Launch, ...] = ()  # bounds checks that run ahead of the launches
    estimate: Formula = "float('inf')"  # microseconds
    slabs: Formula = "1"  # how many times the launches run, each with its own `slab.number`
    needs_table: InitVar[bool] = False  # how the first packages of this format say that it is not portable

    def __post_init__(self, needs_table: bool) -> None:
        object.__setattr__(self, "is_portable", self.is_portable and not needs_table)

    def __hash__(self) -> int:
        return hash((self.name, self.digest))

    @cached_property
    def term_formulas(self) -> dict[str, Formula]:
        return dict(self.terms)


@dataclass(frozen=True)
class Description:
    name: str
    digest: str  # of its variants' digests
    signature: Signature
    variants: tuple[Variant, ...]
    gradients: tuple[Gradient, ...] = ()
    multiplied: tuple[str, ...] = ()  # the types of a matmul's operands
    sources: tuple[tuple[str, tuple[str, ...]], ...] = ()  # the inputs that each output is differentiable in
    derived: DerivedGradient | None = None

    @property
    def gradient_kernels(self) -> list[str]:
        """The kernels that its gradients run."""
        derived = (self.derived.forward, *(each.kernel for each in self.derived.steps)) if self.derived else ()
        return [name for name in (*(each.backward for each in self.gradients), *derived) if name != self.name]


@dataclass(frozen=True)
class Export:
    """What a large package knows of a kernel before it imports its modules."""

    module: str
    function: str  # its name there
    parameters: tuple[str, ...]
    description: Description  # without the variants
