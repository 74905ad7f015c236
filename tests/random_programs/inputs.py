"""A program's arguments, laid out as it says, with junk wherever the spec does not read."""

import functools
import math
import random
from dataclasses import replace

import torch

from kdsl import reference
from kdsl.reference import promises
from kdsl.reference.binding import bind
from kdsl.semantics import Case
from kdsl.semantics.accesses import _SOME_GUARD, reads_of
from kdsl.semantics.expr import ZERO, Index
from kdsl.tuning.trial import Trial

_JUNK = 0xFF  # in every byte, a NaN of each float type, and -1
_BITS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_MOST_POINTS = 2**24
_LONGEST_RANGE = 128  # a guess for one that is loaded, unless a size is longer


class StridedTrial(Trial):
    """Its outputs are laid out as the program says, too."""

    def __init__(self, program, kernel, built, device):
        self._layouts, self._has_poison = program.layouts, bool(program.poison)
        arguments, self.broken_promise = _arguments(program, kernel, device)
        super().__init__(kernel, built, arguments)
        self.binding = self._binding_with_outputs

    def mismatch(self, config):
        if self.broken_promise is None:
            return super().mismatch(config)
        try:
            written = self.run(config)
        except ValueError as refusal:
            names = (form.format(each.name) for each in self.kernel.tensors for form in ("'{}'", " of {}["))
            return None if any(each in str(refusal) for each in names) else f"the error names no argument: {refusal}"
        is_empty = not any(each.numel() for each in written.values())
        return None if is_empty else f"the call did not fail, though {self.broken_promise}"

    @functools.cached_property
    def expected(self):
        """A sample may miss the few elements that a NaN in the inputs reaches."""
        tensors = reference.expect(self.kernel, self.inputs)._tensors
        return reference.Expectation(
            [replace(each, scans_for_nan=False) for each in tensors] if self._has_poison else tensors
        )

    def run(self, config):
        """An infinity times what is tiny in the reference, and 0 in fewer bits, is NaN."""
        written = super().run(config)
        for each in self.expected._tensors if self._has_poison and not self.broken_promise else ():
            if (found := written[each.name]).is_floating_point() and found.itemsize > 1 and each.subscripts is None:
                wanted = each.wanted.to(found).view(found.shape)
                written[each.name] = wanted.where(each.wanted.isinf().view(found.shape) & found.isnan(), found)
        return written

    def poisoned_outputs(self):
        return {name: _laid_out(each, self._layouts.get(name)) for name, each in super().poisoned_outputs().items()}


def case_of(program, kernel):
    defaults = {each.name: each.default for each in kernel.options}
    return Case("random", defaults | program.values, frozenset(program.given))


def _arguments(program, kernel, device):
    """With the promise that they break, if any."""
    arguments = reference.make_inputs(kernel, case_of(program, kernel), seed=program.seed)
    present = [tensor for tensor in kernel.inputs if arguments[tensor.name] is not None]
    layouts = {tensor.name: program.layouts.get(tensor.name) for tensor in present}
    for tensor in present:
        # Otherwise its elements would overlap, or its promise be broken.
        if layouts[tensor.name] == "broadcast" and tensor.role == "input" and tensor.splits is None:
            arguments[tensor.name] = arguments[tensor.name] if tensor.unique else _repeated(arguments[tensor.name])
    rng = random.Random(program.seed)
    for name in program.poison:
        _poison(arguments.get(name), rng)
    broken = _spoil(kernel, arguments, rng) if program.spoils else None
    binding = bind(kernel, arguments)
    read = {tensor: _elements_read(binding, tensor) for tensor in present if tensor.splits is None and not broken}
    for tensor in present:
        value, layout = arguments[tensor.name], layouts[tensor.name]
        if 0 in value.stride():
            arguments[tensor.name] = _unfolded(_repeated(value.to(device)), tensor)
            continue
        if tensor in read and tensor.role == "input" and value.dtype != torch.bool:
            junk = torch.nan if value.is_floating_point() else min(torch.iinfo(value.dtype).max, 2**30)
            bits = torch.tensor([junk]).to(value.dtype).view(_BITS[value.element_size()])
            value = value.view(bits.dtype).where(read[tensor].view(value.shape), bits[0]).view(value.dtype)
        arguments[tensor.name] = _laid_out(_unfolded(value.to(device), tensor), layout)
    return arguments, broken


def _poison(tensor, rng):
    """So few elements that most rows of a masked kernel see none of them."""
    if tensor is not None and tensor.is_floating_point() and tensor.numel():
        for _ in range(rng.choice((1, 1, 2, 4))):
            has_infinity = tensor.dtype != torch.float8_e4m3fn
            value = rng.choice((math.nan, *(math.inf, -math.inf) * has_infinity))
            tensor[tuple(map(rng.randrange, tensor.shape))] = value


def _spoil(kernel, arguments, rng):
    """Returns the promise that this breaks. An entry may be unused, or its new value legal."""
    ranged = (each for each in kernel.inputs if each.drawn_from or each.splits is not None)
    tensors = [each for each in (arguments[tensor.name] for tensor in ranged) if each is not None and each.numel()]
    if tensors := [each for each in tensors if each.dtype in (torch.int32, torch.int64) and each.max() < 2**20]:
        tensor = rng.choice(tensors)
        at, most = tuple(map(rng.randrange, tensor.shape)), int(tensor.max())
        before, tensor[at] = int(tensor[at]), rng.choice((most + 1, most + 1, most + 40, -1, -2))
        if (broken := promises.broken_promise(kernel, arguments)) is None or "unique" not in broken:
            return broken
        tensor[at] = before  # nothing checks that promise
    return None


def _unfolded(value, tensor):
    """With two leading dimensions where the spec takes any number."""
    factor = next((each for each in (2, 3) if tensor.folded and len(value) % each == 0), None)
    return value if factor is None else value.unflatten(0, (factor, len(value) // factor))


def _repeated(tensor):
    return tensor[:1].expand(tensor.shape) if tensor.dim() and tensor.numel() else tensor


def _elements_read(binding, tensor):
    """All of them, if it would take long to tell."""
    read = torch.zeros(binding.shape(tensor), dtype=torch.bool)
    for access in (each for equation in binding.kernel.equations for each in reads_of(equation)):
        if access.tensor == tensor and _SOME_GUARD in access.guards:
            return torch.ones_like(read)
        if access.tensor != tensor or (guards := promises._guards(binding, access)) is None:
            continue
        varying = list(access.subscripts)
        if varying and isinstance(last := varying[-1], Index) and (last.lo, last.hi) == (ZERO, tensor.shape[-1]):
            varying = varying if last in promises._indices(access, *varying[:-1], *guards) else varying[:-1]
        indices = promises._indices(access, *varying, *guards)
        longest = max([_LONGEST_RANGE, *(binding.values[name] for name in binding.kernel.sizes)])
        points = math.prod(binding.static(each.hi) if each.hi.is_static else longest for each in indices)
        if not varying or not read.numel() or points > _MOST_POINTS:
            return torch.ones_like(read)
        for frame, live in promises._blocks(binding, indices, guards):
            read[tuple(frame.value(each, live).value.expand(live.shape)[live] for each in varying)] = True
    return read


def _laid_out(tensor, layout):
    if layout in (None, "broadcast") or not tensor.dim() or not tensor.numel():
        return tensor
    order = list(range(tensor.dim()))  # in memory, slowest first
    if layout == "reversed":
        order.reverse()
    elif layout == "swapped":
        order[:2] = order[1::-1]
    room = [tensor.shape[at] for at in order]
    room[-1] += {"padded": 16 + -room[-1] % 16, "odd_rows": 3}.get(layout, 0)
    step, start = 2 if layout == "gaps" else 1, int(layout == "offset")
    strides = [step * math.prod(room[order.index(at) + 1 :]) for at in range(tensor.dim())]
    size = (start + step * math.prod(room)) * tensor.element_size()
    memory = torch.full((size,), _JUNK, dtype=torch.uint8, device=tensor.device).view(tensor.dtype)
    return memory.as_strided(tensor.shape, strides, start).copy_(tensor)
