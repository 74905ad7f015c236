"""What a correct kernel may return, worked out once and compared with many results."""

import math
import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kdsl.reference.binding import Binding, bind
from kdsl.reference.cost import CostModel
from kdsl.reference.elements import gather, holds_nan, widen
from kdsl.reference.evaluation import equations_of, initial_contents
from kdsl.reference.frames import Context, Frame
from kdsl.reference.output_buffer import BoundedBuffer
from kdsl.reference.sampling import choose_grid, points_writing
from kdsl.semantics import Kernel, expr

DEFAULT_POINTS = 2**18
# In nodes evaluated at a point: a few tenths of a second.
_WORK_ON_CPU, _WORK_ON_GPU = 2**24, 2**29


@dataclass(frozen=True)
class _Expected:
    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    subscripts: list[Tensor] | None  # the sampled grid, or None for the whole tensor
    wanted: Tensor
    low: Tensor
    high: Tensor
    unknown: Tensor
    nan_wanted: Tensor
    scans_for_nan: bool

    def sample(self, result: Tensor) -> Tensor:
        picked = result.reshape(self.wanted.shape) if self.subscripts is None else gather(result, self.subscripts)
        return widen(picked).to(self.wanted.device)

    def accepts(self, got: Tensor) -> Tensor:
        return ((got >= self.low) & (got <= self.high)) | self.unknown | (self.nan_wanted & got.isnan())

    def passes(self, result: Tensor) -> Tensor:
        passed = self.accepts(self.sample(result)).all()
        return passed & ~holds_nan(result).to(passed.device) if self.scans_for_nan else passed

    def describe_failure(self, result: Tensor) -> str:
        got = self.sample(result)
        wrong = (~self.accepts(got)).nonzero()
        if len(wrong) == 0:
            return f"{self.name}{_first_nan(result)} is nan, but every element should be a number"
        at = tuple(wrong[0].tolist())
        kept = [each.flatten()[slot] for each, slot in zip(self.subscripts, at, strict=True)] if self.subscripts else at
        row, *rest = map(int, kept or (0,))  # the first stands for all the leading dimensions
        position = [*map(int, np.unravel_index(row, self.shape[: len(self.shape) - len(rest)])), *rest]
        value, wanted, low, high = (_show(each[at]) for each in (got, self.wanted, self.low, self.high))
        margin = "" if low == high else f" (from {low} to {high})"
        count = f"{len(wrong)} of the {got.numel()} elements checked {'is' if len(wrong) == 1 else 'are'} wrong"
        return f"{self.name}{position} is {value}, but should be {wanted}{margin}; {count}"


class Expectation:
    """The allowed results of one call. It keeps no reference to the arguments, so a kernel may overwrite them."""

    def __init__(self, tensors: Sequence[_Expected]) -> None:
        self._tensors = tensors

    @property
    def points(self) -> int:
        """How many elements are compared."""
        return sum(each.wanted.numel() for each in self._tensors)

    @property
    def is_complete(self) -> bool:
        return all(each.subscripts is None for each in self._tensors)

    def mismatch(self, results: Mapping[str, Tensor]) -> str | None:
        """What is wrong with the outputs and inouts, or None. Right results cost one synchronisation."""
        for each in self._tensors:
            if (result := results.get(each.name)) is None:
                return f"{each.name} is missing"
            if tuple(result.shape) != each.shape or result.dtype != each.dtype:
                wanted = f"{each.dtype} {list(each.shape)}"
                return f"{each.name} is {result.dtype} {list(result.shape)}, but should be {wanted}"
        verdicts = [each.passes(results[each.name].detach()) for each in self._tensors]
        for each, passed in zip(self._tensors, torch.stack(verdicts).tolist() if verdicts else [], strict=True):
            if not passed:
                return each.describe_failure(results[each.name].detach())
        return None


def expect(kernel: Kernel, arguments: Mapping[str, Any], points: int = DEFAULT_POINTS) -> Expectation:
    """The expectation for at most about `points` elements of each tensor. Call it before the kernel writes inouts."""
    binding = bind(kernel, arguments)
    budget = (_WORK_ON_CPU if binding.device.type == "cpu" else _WORK_ON_GPU) / max(1, len(binding.results))
    rng = random.Random(0)
    return Expectation([_expect_tensor(binding, target, points, budget, rng) for target in binding.results])


def _expect_tensor(binding: Binding, target: expr.Tensor, points: int, budget: float, rng: random.Random) -> _Expected:
    equations, shape = equations_of(binding.kernel, target), binding.shape(target)
    root = Frame(Context(binding))
    cost = CostModel(root, equations, shape)
    is_cheap = math.prod(shape) == 0 or (math.prod(shape) <= points and cost.whole() <= budget)
    quotas = list(shape) if is_cheap else cost.quotas(points, budget)
    subscripts = None
    if quotas == list(shape):
        buffer = BoundedBuffer(initial_contents(binding, target))
        buffer.write_all(equations, binding)
    else:
        grid = choose_grid(root, equations, shape, quotas, rng)
        subscripts = [
            (torch.arange(size, device=binding.device) if kept is None else kept).view(-1, *(1,) * (len(shape) - d - 1))
            for d, (size, kept) in enumerate(zip(shape, grid, strict=True))
        ]
        if target.role == "output":
            sizes = [len(each) for each in subscripts]
            initial = torch.zeros(sizes, dtype=binding.dtype(target.element), device=binding.device)
        else:
            initial = gather(binding.tensors[target.name], subscripts).contiguous()
        buffer = BoundedBuffer(initial, grid)
        for equation in equations:
            for block in points_writing(root, equation, shape, grid):
                buffer.write(equation, block)
        buffer.finish()
    wanted, dtype = widen(buffer.values), buffer.values.dtype
    # An inout may have held NaN all along in the slots that nothing reads.
    may_scan = subscripts is not None and target.role == "output" and dtype.is_floating_point
    scans = may_scan and not bool((wanted.isnan() | buffer.unknown).any())
    low, high = widen(buffer.low), widen(buffer.high)
    real_shape = binding.real_shape(target)
    return _Expected(
        target.name, real_shape, dtype, subscripts, wanted, low, high, buffer.unknown, wanted.isnan(), scans
    )


def _first_nan(tensor: Tensor) -> list[int]:
    """The position of the first NaN, by bisection, since a mask of the whole tensor might not fit."""
    position = []
    while tensor.dim():
        start = 0
        while len(tensor) > 1:
            half = len(tensor) // 2
            tensor, start = (tensor[:half], start) if holds_nan(tensor[:half]) else (tensor[half:], start + half)
        position.append(start)
        tensor = tensor[0]
    return position


def _show(element: Tensor) -> str:
    return f"{element.item():.9g}" if element.is_floating_point() else str(element.item())
