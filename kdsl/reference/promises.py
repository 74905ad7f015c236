"""What a caller promises about the contents of its tensors: `splits`, `unique`, and subscripts that are in range."""

import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from kdsl.reference.binding import Binding, bind
from kdsl.reference.frames import Context, Frame, Points, sweep
from kdsl.semantics import Kernel
from kdsl.semantics.accesses import Access, reads_of, write_of
from kdsl.semantics.expr import TRUE, ZERO, Expr, Index, Load, Op, Scalar, Tensor, axes_in_order, walk
from kdsl.semantics.printing import show


def broken_promise(kernel: Kernel, arguments: Mapping[str, Any]) -> str | None:
    """The first promise that the arguments break, with the position at fault. No results are worked out."""
    binding = bind(kernel, arguments)
    present = [tensor for tensor in kernel.inputs if tensor.name in binding.tensors]
    faults = itertools.chain(
        (_splits_fault(binding, tensor) for tensor in present if tensor.splits is not None),
        (_range_fault(binding, access, dimension) for access, dimension in _subscripts_to_check(kernel)),
        (_unique_fault(binding, tensor) for tensor in present if tensor.unique),
    )
    return next(filter(None, faults), None)


def _splits_fault(binding: Binding, tensor: Tensor) -> str | None:
    assert tensor.splits is not None
    name, offsets, limit = tensor.name, binding.tensors[tensor.name].flatten().tolist(), binding.static(tensor.splits)
    promise = f"'{name}' promises to split {show(tensor.splits)} = {limit}, but"
    for at, offset in enumerate(offsets):
        if at == 0 and offset != 0:
            return f"{promise} {name}[0] is {offset}, not 0"
        if at > 0 and offset < offsets[at - 1]:
            return f"{promise} {name}[{at}] is {offset}, below {name}[{at - 1}] = {offsets[at - 1]}"
        if offset > limit:
            return f"{promise} {name}[{at}] is {offset}"
    return None


@functools.lru_cache(maxsize=256)
def _subscripts_to_check(kernel: Kernel) -> list[tuple[Access, int]]:
    """Each access and dimension in doubt, inner loads first, so that a cause is found before its effects."""
    accesses = [each for equation in kernel.equations for each in (*reads_of(equation), write_of(equation))]
    pairs = [
        (access, dimension)
        for access in accesses
        for dimension, (subscript, size) in enumerate(zip(access.subscripts, access.tensor.shape, strict=True))
        if access.tensor.role != "state" and not _is_plainly_inside(subscript, size)
    ]
    return sorted(pairs, key=lambda pair: pair[0].subscripts[pair[1]].height)


def _is_plainly_inside(subscript: Expr, size: Expr) -> bool:
    if isinstance(subscript, Index):
        return subscript.lo is ZERO and subscript.hi is size
    return isinstance(subscript, Op) and subscript.op == "%" and subscript.args[1] is size


def _range_fault(binding: Binding, access: Access, dimension: int) -> str | None:
    subscript = access.subscripts[dimension]
    if (guards := _guards(binding, access)) is None:
        return None
    size = binding.static(access.tensor.shape[dimension])

    def first_outside(indices: Sequence[Index], conditions: Sequence[Expr]) -> _Point | None:
        for frame, live in _blocks(binding, indices, conditions):
            value = frame.value(subscript, live).value
            if (outside := live & ((value < 0) | (value >= size))).any():
                return _Point(frame, live, tuple(outside.nonzero()[0].tolist()))
        return None

    # Most subscripts are in range wherever their own indices go, which is far quicker to find than where they are used.
    own = [guard for guard in guards if guard.reach <= subscript.reach]
    if first_outside(axes_in_order(subscript), own) is None:
        return None
    if (point := first_outside(_indices(access, subscript, *guards), guards)) is None:
        return None
    sources = [
        point.describe(node)
        for node in binding.nodes(subscript)
        if isinstance(node, Load | Scalar) and node.reach <= subscript.reach
    ]
    where = ", ".join(f"{index.name} = {point[index]}" for index in axes_in_order(subscript))
    return (
        f"the subscript {show(subscript)} of '{access.tensor.name}' is {point[subscript]}, outside 0..{size}"
        + (f", at {where}" if where else "")
        + (f", where {' and '.join(sources)}" if sources else "")
    )


def _unique_fault(binding: Binding, tensor: Tensor) -> str | None:
    """A repeat among the entries in use, which are those that the subscripts of a write load."""
    values = binding.tensors[tensor.name].reshape(binding.shape(tensor))
    used = torch.zeros_like(values, dtype=torch.bool)
    for equation in binding.kernel.equations:
        loads, written_if = set(walk(*equation.subscripts)), set(write_of(equation).guards)
        for access in reads_of(equation):
            is_target = access.tensor == tensor and access.load in loads and written_if <= set(access.guards)
            if is_target and values.dim() and (guards := _guards(binding, access)) is not None:
                for frame, live in _blocks(binding, _indices(access, access.load, *guards), guards):
                    at = (frame.value(each, live).value.expand(live.shape)[live] for each in access.subscripts)
                    used[tuple(at)] = True
    ordered, order = values[used].sort(stable=True)
    repeats = (ordered[1:] == ordered[:-1]).nonzero()
    if not len(repeats):
        return None
    repeat = int(repeats[0])
    first, second = used.nonzero()[order[repeat : repeat + 2]].tolist()
    name = tensor.name
    return f"'{name}' promises unique entries, but {name}{first} and {name}{second} are both {int(ordered[repeat])}"


def _guards(binding: Binding, access: Access) -> list[Expr] | None:
    """The guards that the host cannot decide. None if the call never makes the access, or where is unknown."""
    guards = []
    for guard in access.guards:
        decided = binding.decide(guard)
        if decided is False or (isinstance(guard, Scalar) and guard.name not in binding.values):
            return None
        guards += [guard] * (decided is None)
    ranges = (index for index in access.indices if index.is_rectangular)
    return None if any(binding.static(index.hi) <= binding.static(index.lo) for index in ranges) else guards


def _indices(access: Access, *nodes: Expr) -> tuple[Index, ...]:
    """The indices of the nodes, and any other whose range may be empty at some points."""
    return axes_in_order(*nodes, *(index for index in access.indices if not index.is_rectangular))


def _blocks(binding: Binding, indices: Sequence[Index], guards: Sequence[Expr]) -> Iterator[tuple[Frame, torch.Tensor]]:
    """Frames that cover the indices, each with the points at which the guards hold."""
    predicate: Expr = TRUE
    for guard in guards:
        predicate = Op("and", (predicate, guard))
    everywhere = torch.ones((), dtype=torch.bool, device=binding.device)
    for points in sweep(Points(Frame(Context(binding))), tuple(indices), predicate):
        points = points.where(predicate)
        yield points.frame, (everywhere if points.inside is None else points.inside.value).expand(points.frame.shape)


class _Point:
    def __init__(self, frame: Frame, live: torch.Tensor, position: tuple[int, ...]) -> None:
        self._frame, self._live, self._position = frame, live, position

    def __getitem__(self, node: Expr) -> Any:
        return self._frame.value(node, self._live).value.expand(self._frame.shape)[self._position].item()

    def describe(self, node: Load | Scalar) -> str:
        name = f"{node.tensor.name}{[self[each] for each in node.subscripts]}" if isinstance(node, Load) else node.name
        return f"{name} is {self[node]}"
