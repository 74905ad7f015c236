"""All of a call that follows from its sizes, as plain tuples, for a trace to build."""

from collections.abc import Sequence
from typing import Any

import torch

from kdsl.runtime import overlap, scratch
from kdsl.runtime.binding import Binding
from kdsl.runtime.description import Signature
from kdsl.runtime.internals import gpu
from kdsl.runtime.internals.compiler import Sized
from kdsl.runtime.internals.descriptors import as_passed
from kdsl.runtime.launches import Program, Step
from kdsl.runtime.layout import Layout

# Its allocations, the scratch within another's, its scalars' defaults, the pairs of tensors that must be apart, and
# each launch's grid and arguments. A tensor goes by its slot, which is its place among the program's.
Geometry = tuple[Sequence[Any], Sequence[Any], dict[str, Any], Sequence[Any], Sequence[Sized]]


def geometry_of(name: str, signature: Signature, binding: Binding, program: Program) -> Geometry:
    present = {at: each.name for at, each in enumerate(program.tensors) if each.name in program.layouts}
    supplied = {at: program.layouts[own] for at, own in present.items() if own in binding.supplied}
    fresh = {at: program.layouts[own] for at, own in present.items() if at not in supplied}
    uncleared = (at for at in fresh if program.tensors[at].role == "scratch" and present[at] not in program.cleared)
    slots = {present[at]: at for at in uncleared}
    parts = _share_one_allocation(fresh, slots, program) if binding.device.type == "cuda" and len(slots) > 1 else ()
    written = written_slots(signature, binding)
    for at in written:
        if overlap.overlaps_itself(supplied[at]):
            raise ValueError(
                f"{name}: '{present[at]}' is written, but its elements overlap; pass {present[at]}.clone()"
            )
    sized = [(step.programs, *as_passed(step.request.args[len(passed_to(step)) :])) for step in program.steps]
    allocations = tuple((at, gpu.allocator(layout, binding.device)) for at, layout in fresh.items())
    return allocations, parts, binding.defaults, _pairs_to_keep_apart(written, supplied), tuple(sized)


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


def written_slots(signature: Signature, binding: Binding) -> list[int]:
    return [at for at, each in enumerate(signature.tensors) if each.role != "input" and each.name in binding.supplied]


def _pairs_to_keep_apart(written: list[int], layouts: dict[int, Layout]) -> tuple[Any, ...]:
    """Each written tensor and another, with the distances between their addresses at which their spans meet."""
    size = {at: layout.span * layout.dtype.itemsize for at, layout in layouts.items() if all(layout.shape)}
    pairs = ((a, b) for a in written if a in size for b in size if b not in written or b > a)
    return tuple((a, b, -size[b], size[a], overlap.room_beside(layouts[a], layouts[b])) for a, b in pairs)


def passed_to(step: Step) -> tuple[str, ...]:
    """The arguments that do not follow from the sizes."""
    return step.launch.tensors + step.launch.scalars
