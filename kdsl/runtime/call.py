"""A call that is ready to launch. What is left for each time is to allocate, and to pass addresses."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch

from kdsl.runtime import overlap, scratch
from kdsl.runtime.binding import Binding
from kdsl.runtime.description import Signature
from kdsl.runtime.internals import gpu
from kdsl.runtime.internals.compiler import Launcher
from kdsl.runtime.internals.descriptors import as_passed
from kdsl.runtime.launches import Program, Step
from kdsl.runtime.layout import Layout

_INTEGER_LIMITS = {"i32": 2**31, "i64": 2**63}

# All of a call that follows from its sizes: its allocations, the scratch within another's, its scalars' defaults, the
# pairs of tensors that must be apart, and each launch's programs with the arguments that never change. They are plain
# tuples, for a trace to build.
Geometry = tuple[Sequence[Any], Sequence[Any], dict[str, Any], Sequence[Any], Sequence[Any]]


class _Shared:
    """What the calls that run the same binaries have in common."""

    def __init__(self, name: str, signature: Signature, binding: Binding, program: Program) -> None:
        self.name, self.tensors = name, [tensor.name for tensor in program.tensors]
        slots = {name: at for at, name in enumerate([*self.tensors, *(each.name for each in signature.scalars)])}
        self.values = binding.values
        self.index = binding.device.index if binding.device.type == "cuda" else None
        self.scratch_slots = [None] * (len(program.tensors) - len(signature.tensors))
        self.cleared = [slots[name] for name in program.cleared]
        self.defaults = [(slots[name], name) for name in binding.defaults]
        self.supplied = [slots[name] for name in binding.supplied]
        present = (s for s in signature.scalars if s.default is not None or s.name not in binding.defaults)
        self.integers = [(slots[s.name], s.name, _INTEGER_LIMITS[s.type]) for s in present if s.type in _INTEGER_LIMITS]
        self.written = _written(signature, binding)
        launchers = _launchers(program.steps, binding.device)
        self.launches = [(each, _picker(step, slots)) for each, step in zip(launchers, program.steps, strict=True)]
        self.once = [at for at, step in enumerate(program.steps) if step.launch.once]
        results = [slots[t.name] for t in signature.outputs if t.name in program.layouts]
        self.result: Callable[[list[Any]], Any] = operator.itemgetter(*results) if results else lambda _: None


class Call:
    __slots__ = ("_fresh", "_has_first_checks", "_known_apart", "_launches", "_pairs", "_parts", "_shared", "defaults")

    def __init__(self, shared: _Shared, geometry: Geometry) -> None:
        self._shared = shared
        self._fresh, self._parts, self.defaults, self._pairs, grids = geometry
        self._launches = list(zip(shared.launches, grids))  # noqa: B905 (a keyword makes it slower)
        self._has_first_checks = bool(shared.once)
        self._known_apart: set[tuple[int, int, int]] = set()

    @staticmethod
    def load(name: str, signature: Signature, binding: Binding, program: Program) -> "Call":
        """Compiles what it needs."""
        geometry = geometry_of(name, signature, binding, program)
        return Call(_Shared(name, signature, binding, program), geometry)

    @property
    def values(self) -> dict[str, Any]:
        """Of a call with the same options and outputs, though perhaps not the same sizes."""
        return self._shared.values

    def resized(self, geometry: Geometry) -> "Call":
        """For other sizes, which must need the same launches of the same binaries."""
        return Call(self._shared, geometry)

    def __call__(self, passed: Sequence[Any], scalars: Sequence[Any]) -> Any:
        shared = self._shared
        index = shared.index
        if index is not None and index != gpu.current_index():
            with torch.cuda.device(index):
                return self(passed, scalars)
        tensors: list[Any] = [*passed, *shared.scratch_slots]
        args: list[Any] = [*tensors, *scalars]
        for at in shared.supplied:
            args[at] = args[at].data_ptr()
        for at, allocate in self._fresh:
            tensors[at] = tensor = allocate()
            args[at] = tensor.data_ptr()
        for at, whole, offset in self._parts:
            args[at] = args[whole] + offset
        for at, name in shared.defaults:
            args[at] = self.defaults[name]
        for at, name, limit in shared.integers:
            if not -limit <= args[at] < limit:
                raise ValueError(f"{shared.name}: '{name}' must fit in {limit.bit_length()} bits, got {args[at]}")
        if shared.written:
            for a, b, before, after, (period, low, high) in self._pairs:
                if before < (distance := args[b] - args[a]) < after and not low <= distance % period <= high:
                    self._check_apart(tensors, a, b, distance)
            torch.autograd.graph.increment_version([tensors[at] for at in shared.written])
        if index is None:
            self._interpret(tensors, args)
            return shared.result(tensors)
        for at in shared.cleared:
            tensors[at].detach().zero_()
        stream = gpu.current_stream(index)
        for (launch, pick), (programs, fixed) in self._launches:
            launch(programs, stream, pick(args) + fixed)
        if self._has_first_checks and not torch.cuda.is_current_stream_capturing():
            self._has_first_checks = False
            self._launches = self._repeated()
        return shared.result(tensors)

    def _repeated(self) -> list[Any]:
        once = [self._shared.launches[at] for at in self._shared.once]
        return [each for each in self._launches if each[0] not in once]

    def _interpret(self, tensors: list[Any], args: list[Any]) -> None:
        """A bounds check may fail after some programs have run, and the caller's tensors are then put back."""
        before = [(tensors[at].detach(), tensors[at].detach().clone()) for at in self._shared.written]
        try:
            for at in self._shared.cleared:
                tensors[at].detach().zero_()
            for (launch, pick), (programs, fixed) in self._launches:
                launch(programs, 0, pick(args) + fixed)
        except ValueError:
            for tensor, contents in before:
                tensor.copy_(contents)
            raise

    def _check_apart(self, tensors: list[Any], a: int, b: int, distance: int) -> None:
        if (a, b, distance) not in self._known_apart:
            if overlap.overlap(Layout.of(tensors[a]), Layout.of(tensors[b]), distance):
                name, first, second = self._shared.name, self._shared.tensors[a], self._shared.tensors[b]
                raise ValueError(f"{name}: '{first}' is written, but shares memory with '{second}'; pass a copy of one")
            self._known_apart.add((a, b, distance))


def geometry_of(name: str, signature: Signature, binding: Binding, program: Program) -> Geometry:
    present = {at: each.name for at, each in enumerate(program.tensors) if each.name in program.layouts}
    supplied = {at: program.layouts[own] for at, own in present.items() if own in binding.supplied}
    fresh = {at: program.layouts[own] for at, own in present.items() if at not in supplied}
    uncleared = (at for at in fresh if program.tensors[at].role == "scratch" and present[at] not in program.cleared)
    slots = {present[at]: at for at in uncleared}
    parts = _share_one_allocation(fresh, slots, program) if binding.device.type == "cuda" and len(slots) > 1 else ()
    written = _written(signature, binding)
    for at in written:
        if overlap.overlaps_itself(supplied[at]):
            raise ValueError(
                f"{name}: '{present[at]}' is written, but its elements overlap; pass {present[at]}.clone()"
            )
    grids = [(step.programs, as_passed(step.request.args[len(_passed(step)) :])) for step in program.steps]
    allocations = tuple((at, gpu.allocator(layout, binding.device)) for at, layout in fresh.items())
    return allocations, parts, binding.defaults, _pairs_to_keep_apart(written, supplied), tuple(grids)


def _share_one_allocation(
    fresh: dict[int, Layout], slots: dict[str, int], program: Program
) -> tuple[tuple[int, int, int], ...]:
    """Since each costs the host time. It takes the first one's place, and the others get offsets from it."""
    offsets, total = scratch.placed(program, slots)
    first, *others = offsets
    for name in others:
        del fresh[slots[name]]
    fresh[slots[first]] = Layout(torch.uint8, (total,), (1,))
    return tuple((slots[name], slots[first], offsets[name]) for name in others)


def _written(signature: Signature, binding: Binding) -> list[int]:
    return [at for at, each in enumerate(signature.tensors) if each.role != "input" and each.name in binding.supplied]


def _pairs_to_keep_apart(written: list[int], layouts: dict[int, Layout]) -> tuple[Any, ...]:
    """Each written tensor and another, with the distances between their addresses at which their spans meet."""
    size = {at: layout.span * layout.dtype.itemsize for at, layout in layouts.items() if all(layout.shape)}
    pairs = ((a, b) for a in written if a in size for b in size if b not in written or b > a)
    return tuple((a, b, -size[b], size[a], overlap.room_beside(layouts[a], layouts[b])) for a, b in pairs)


def _launchers(steps: Sequence[Step], device: torch.device) -> list[Launcher]:
    if device.type == "cuda":
        return gpu.launchers([step.request for step in steps], device)
    from kdsl.runtime.internals import interpreter  # only a CPU call needs it

    return [interpreter.launcher(step.request) for step in steps]


def _passed(step: Step) -> tuple[str, ...]:
    return step.launch.tensors + step.launch.scalars


def _picker(step: Step, slots: dict[str, int]) -> Callable[[list[Any]], tuple[Any, ...]]:
    """What takes a launch's addresses and scalars from the call's."""
    wanted = [slots[name] for name in _passed(step)]
    return operator.itemgetter(*wanted) if len(wanted) > 1 else lambda args: tuple(args[at] for at in wanted)
