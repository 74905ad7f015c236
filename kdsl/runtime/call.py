"""A call that is ready to launch. What is left for each time is to allocate, and to pass addresses."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch

from kdsl.runtime import overlap
from kdsl.runtime.binding import Binding
from kdsl.runtime.description import Signature
from kdsl.runtime.internals import gpu
from kdsl.runtime.internals.compiler import Launcher
from kdsl.runtime.launches import Program, Step

_INTEGER_LIMITS = {"i32": 2**31, "i64": 2**63}


class Call:
    def __init__(self, name: str, signature: Signature, binding: Binding, program: Program) -> None:
        self._name, self._program = name, program
        tensors, layouts = program.tensors, program.layouts
        position = {tensor.name: at for at, tensor in enumerate(tensors)}
        self._index = binding.device.index if binding.device.type == "cuda" else None
        self._scratch_slots = [None] * (len(tensors) - len(signature.tensors))
        self._fresh = [
            (position[n], gpu.allocator(layouts[n], binding.device)) for n in layouts if n not in binding.supplied
        ]
        self._cleared = [position[name] for name in program.cleared]
        self._defaults = [
            (at, binding.defaults[s.name]) for at, s in enumerate(signature.scalars) if s.name in binding.defaults
        ]
        self._integers = [
            (at, s.name, _INTEGER_LIMITS[s.type]) for at, s in enumerate(signature.scalars) if s.type in _INTEGER_LIMITS
        ]
        self._written = [
            position[t.name] for t in signature.tensors if t.role != "input" and t.name in binding.supplied
        ]
        self._pairs = self._pairs_to_keep_apart(binding)
        self._known_apart: set[tuple[int, int, int]] = set()
        slots = position | {scalar.name: len(tensors) + at for at, scalar in enumerate(signature.scalars)}
        self._launches = [_prepare(step, slots, binding.device) for step in program.steps]
        self._repeated = [
            each for each, step in zip(self._launches, program.steps, strict=True) if not step.launch.once
        ]
        results = [position[t.name] for t in signature.outputs if t.name in layouts]
        self._has_first_checks = len(self._repeated) < len(self._launches)
        self._result: Callable[[list[Any]], Any] = operator.itemgetter(*results) if results else lambda _: None

    def __call__(self, passed: Sequence[Any], scalars: Sequence[Any]) -> Any:
        index = self._index
        if index is not None and index != gpu.current_index():
            with torch.cuda.device(index):
                return self(passed, scalars)
        tensors: list[Any] = [*passed, *self._scratch_slots]
        for at, allocate in self._fresh:
            tensors[at] = allocate()
        args: list[Any] = [None if tensor is None else tensor.data_ptr() for tensor in tensors]
        args += scalars
        for at, value in self._defaults:
            args[len(tensors) + at] = value
        for at, name, limit in self._integers:
            if not -limit <= args[len(tensors) + at] < limit:
                raise ValueError(f"{self._name}: '{name}' must fit in {limit.bit_length()} bits, got {scalars[at]}")
        if self._written:
            for a, b, before, after in self._pairs:
                if before < args[b] - args[a] < after:
                    self._check_apart(a, b, args[b] - args[a])
            torch.autograd.graph.increment_version([tensors[at] for at in self._written])
        if index is None:
            self._interpret(tensors, args)
            return self._result(tensors)
        for at in self._cleared:
            tensors[at].detach().zero_()
        stream = gpu.current_stream(index)
        for (launch, head), pick, fixed in self._launches:
            launch(stream, *head, *pick(args), *fixed)
        if self._has_first_checks and not torch.cuda.is_current_stream_capturing():
            self._launches, self._has_first_checks = self._repeated, False
        return self._result(tensors)

    def _interpret(self, tensors: list[Any], args: list[Any]) -> None:
        """A bounds check may fail after some programs have run, and the caller's tensors are then put back."""
        before = [(tensors[at].detach(), tensors[at].detach().clone()) for at in self._written]
        try:
            for at in self._cleared:
                tensors[at].detach().zero_()
            for (launch, head), pick, fixed in self._launches:
                launch(0, *head, *pick(args), *fixed)
        except ValueError:
            for tensor, contents in before:
                tensor.copy_(contents)
            raise

    def _pairs_to_keep_apart(self, binding: Binding) -> list[tuple[int, int, int, int]]:
        """Each written tensor and another, with the distances between their addresses at which their spans meet."""
        layouts = {
            at: binding.layouts[t.name] for at, t in enumerate(self._program.tensors) if t.name in binding.supplied
        }
        size = {at: layout.span * layout.dtype.itemsize for at, layout in layouts.items() if layout.count}
        for at in self._written:
            if overlap.overlaps_itself(layouts[at]):
                name = self._program.tensors[at].name
                raise ValueError(f"{self._name}: '{name}' is written, but its elements overlap; pass {name}.clone()")
        return [
            (a, b, -size[b], size[a])
            for a in self._written
            if a in size
            for b in size
            if b not in self._written or b > a
        ]

    def _check_apart(self, a: int, b: int, distance: int) -> None:
        if (a, b, distance) not in self._known_apart:
            first, second = self._program.tensors[a].name, self._program.tensors[b].name
            if overlap.overlap(self._program.layouts[first], self._program.layouts[second], distance):
                raise ValueError(
                    f"{self._name}: '{first}' is written, but shares memory with '{second}'; pass a copy of one"
                )
            self._known_apart.add((a, b, distance))


def _prepare(step: Step, slots: dict[str, int], device: torch.device) -> tuple[Launcher, Any, tuple[Any, ...]]:
    """The launcher, what picks its arguments from the call's, and the arguments that never change."""
    if device.type == "cuda":
        launch = gpu.launcher(step.request, step.programs, device)
    else:
        from kdsl.runtime.internals import interpreter  # only a CPU call needs it

        launch = interpreter.launcher(step.request, step.programs)
    wanted = [slots[name] for name in step.launch.tensors + step.launch.scalars]
    # With fewer than two, only a slice gives a sequence.
    pick = operator.itemgetter(*wanted if len(wanted) > 1 else [slice(sum(wanted), sum(wanted) + len(wanted))])
    return launch, pick, step.request.args[len(wanted) :]
