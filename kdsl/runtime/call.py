"""A call that is ready to launch. What is left for each time is to allocate, and to pass addresses."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from kdsl.runtime import overlap
from kdsl.runtime.binding import Binding
from kdsl.runtime.description import Signature
from kdsl.runtime.geometry import Geometry, geometry_of, passed_to, written_slots
from kdsl.runtime.internals import gpu
from kdsl.runtime.internals.compiler import Launcher
from kdsl.runtime.launches import Program, Step
from kdsl.runtime.layout import Layout
from kdsl.runtime.transcription import Transcriber, tuple_text

_INTEGER_BITS = {"i32": 32, "i64": 64}


@dataclass(slots=True)
class _Shared:
    """What the calls that run the same binaries have in common."""

    name: str
    values: dict[str, Any]
    index: int | None  # of the GPU
    run: Callable[["Call", int, Sequence[Any], Sequence[Any]], Any]  # with a stream, the tensors and the scalars


class Call:
    __slots__ = ("_fresh", "_has_run", "_known_apart", "_pairs", "_parts", "_shared", "_sized", "defaults")

    def __init__(self, shared: _Shared, geometry: Geometry) -> None:
        self._shared, self._has_run = shared, False
        self._fresh, self._parts, self.defaults, self._pairs, self._sized = geometry
        self._known_apart: set[tuple[str, str, int]] | None = None

    @staticmethod
    def load(name: str, signature: Signature, binding: Binding, program: Program) -> "Call":
        """Compiles what it needs."""
        geometry = geometry_of(name, signature, binding, program)
        index = binding.device.index if binding.device.type == "cuda" else None
        run = _Writer(signature, binding, program).write(geometry, _launchers(program.steps, binding.device))
        return Call(_Shared(name, binding.values, index, run), geometry)

    @property
    def values(self) -> dict[str, Any]:
        """Of a call with the same options and outputs, though perhaps not the same sizes."""
        return self._shared.values

    def resized(self, geometry: Geometry) -> "Call":
        """For other sizes, which must need the same allocations, and the same launches of the same binaries."""
        return Call(self._shared, geometry)

    def __call__(self, tensors: Sequence[Any], scalars: Sequence[Any]) -> Any:
        shared = self._shared
        if (index := shared.index) is None:
            return shared.run(self, 0, tensors, scalars)
        if index == gpu.current_index():
            return shared.run(self, gpu.current_stream(index), tensors, scalars)
        with torch.cuda.device(index):
            return self(tensors, scalars)

    def _refuse_integer(self, name: str, bits: int, value: int) -> None:
        raise ValueError(f"{self._shared.name}: '{name}' must fit in {bits} bits, got {value}")

    def _check_apart(self, first: str, second: str, a: torch.Tensor, b: torch.Tensor, distance: int) -> None:
        known = self._known_apart = self._known_apart or set()
        if (first, second, distance) not in known:
            if overlap.overlap(Layout.of(a), Layout.of(b), distance):
                fault = f"'{first}' is written, but shares memory with '{second}'"
                raise ValueError(f"{self._shared.name}: {fault}; pass a copy of one")
            known.add((first, second, distance))


class _Writer(Transcriber):
    """Writes a call's steps as straight-line Python, since loops over its arguments would take longer than the steps.

    Each tensor and scalar has a slot. `tensorN` is the tensor in one, and `argN` is what a launch is passed for it.
    """

    def __init__(self, signature: Signature, binding: Binding, program: Program) -> None:
        super().__init__()
        self._signature, self._binding, self._program = signature, binding, program
        names = (each.name for each in program.tensors + signature.scalars)
        self._slots = {name: at for at, name in enumerate(names)}
        self._written = written_slots(signature, binding)
        self.globals |= {
            "increment_version": torch.autograd.graph.increment_version,
            "is_capturing": torch.cuda.is_current_stream_capturing,
            "restored_on_error": _restored_on_error,
        }

    def write(self, geometry: Geometry, launchers: Sequence[Launcher]) -> Callable[..., Any]:
        fresh, parts, _, pairs, _ = geometry
        lines = [*self._addresses(fresh, parts), *self._scalars(), *self._writes(pairs)]
        launches = list(self._launches(launchers))
        if self._binding.device.type == "cpu":
            lines += [f"with restored_on_error({_tensors(self._written)}):", *(f"    {line}" for line in launches)]
        else:
            lines += launches
            if any(step.launch.once for step in self._program.steps):
                lines.append("call._has_run = call._has_run or not is_capturing()")
        outputs = [self._slots[each.name] for each in self._signature.outputs if each.name in self._program.layouts]
        result = ", ".join(f"tensor{at}" for at in outputs)
        return self.define("call, stream, tensors, scalars", [*lines, f"return {result}"])

    def _addresses(self, fresh: Sequence[Any], parts: Sequence[Any]) -> Iterator[str]:
        yield f"{_tensors(range(len(self._signature.tensors)))} = tensors"
        for place, (at, _) in enumerate(fresh):
            yield f"tensor{at} = call._fresh[{place}][1]()"
        held = {self._slots[name] for name in self._binding.supplied} | {at for at, _ in fresh}
        yield from (f"arg{at} = tensor{at}.data_ptr()" for at in sorted(held))
        for place, (at, whole, _) in enumerate(parts):
            yield f"arg{at} = arg{whole} + call._parts[{place}][2]"

    def _scalars(self) -> Iterator[str]:
        args = {each: f"arg{self._slots[each.name]}" for each in self._signature.scalars}
        yield f"{tuple_text(args.values())} = scalars"
        for scalar, arg in args.items():
            if scalar.name in self._binding.defaults:
                yield f"{arg} = call.defaults[{scalar.name!r}]"
            if bits := _INTEGER_BITS.get(scalar.type):
                limit = 2 ** (bits - 1)
                yield f"if not -{limit} <= {arg} < {limit}: call._refuse_integer({scalar.name!r}, {bits}, {arg})"

    def _writes(self, pairs: Sequence[Any]) -> Iterator[str]:
        for place, (a, b, *_) in enumerate(pairs):
            first, second = self._program.tensors[a].name, self._program.tensors[b].name
            yield f"_, _, before, after, (period, low, high) = call._pairs[{place}]"
            yield f"if before < (distance := arg{b} - arg{a}) < after and not low <= distance % period <= high:"
            yield f"    call._check_apart({first!r}, {second!r}, tensor{a}, tensor{b}, distance)"
        if self._written:
            yield f"increment_version({_tensors(self._written)})"

    def _launches(self, launchers: Sequence[Launcher]) -> Iterator[str]:
        program = self._program
        yield "sized = call._sized"
        yield from (f"tensor{self._slots[name]}.detach().zero_()" for name in program.cleared)
        absent = {each.name for each in program.tensors} - program.layouts.keys()
        for place, (step, launcher) in enumerate(zip(program.steps, launchers, strict=True)):
            args = tuple_text("None" if name in absent else f"arg{self._slots[name]}" for name in passed_to(step))
            launch = f"{self.constant(launcher).text}(stream, {args}, sized[{place}])"
            yield f"if not call._has_run: {launch}" if step.launch.once else launch


def _tensors(slots: Iterable[int]) -> str:
    return tuple_text(f"tensor{at}" for at in slots)


@contextlib.contextmanager
def _restored_on_error(tensors: Sequence[torch.Tensor]) -> Iterator[None]:
    """In the interpreter, a bounds check may fail after some programs have run."""
    before = [(each.detach(), each.detach().clone()) for each in tensors]
    try:
        yield
    except ValueError:
        for tensor, contents in before:
            tensor.copy_(contents)
        raise


def _launchers(steps: Sequence[Step], device: torch.device) -> list[Launcher]:
    if device.type == "cuda":
        return gpu.launchers([step.request for step in steps], device)
    from kdsl.runtime.internals import interpreter  # only a CPU call needs it

    return [interpreter.launcher(step.request) for step in steps]
