"""Makes up valid arguments for a case."""

import itertools
import math
import random
from collections.abc import Callable
from typing import Any

import torch

from kdsl.diagnostics import SpecError, error
from kdsl.reference.binding import Binding, default_value
from kdsl.reference.elements import FP8
from kdsl.reference.expectation import expect
from kdsl.reference.output_buffer import OutputBuffer
from kdsl.reference.ranges import Addressing, Interval, under_roots_and_logarithms
from kdsl.semantics import Case, Kernel
from kdsl.semantics.dtypes import ValueType
from kdsl.semantics.expr import Tensor
from kdsl.semantics.kernel import ScalarParameter

MEAN = 0.25  # zero would hide padding that enters a sum
_SMALL_INTEGER = 3
_PLAIN_INTEGERS = (-8, 23)
_PIECE = 2**24  # elements drawn at once, which bounds the temporaries


def make_inputs(kernel: Kernel, case: Case, device: str | torch.device = "cpu", seed: int = 0) -> dict[str, Any]:
    """The arguments by name, in order. The same seed, case and kind of device give the same values."""
    values, tensors = dict(case.values), dict[str, torch.Tensor]()
    binding = Binding(kernel, values, case.given, tensors, torch.device(device))
    present = [each for each in kernel.inputs if not each.optional or each.name in case.given]
    scalars = [each for each in kernel.scalars if not each.optional or each.name in case.given]
    for scalar in scalars:
        if scalar.name not in values and scalar.default is not None:
            values[scalar.name] = default_value(scalar.default, values, case.given)
    filled = {fill.target.name for fill in case.fills}
    ranges, risky = _integer_ranges(binding, present, scalars, filled)
    for scalar in scalars:
        if scalar.name not in values:
            drawn = _scalar(scalar, ranges, random.Random(f"{seed} {case.label} {scalar.name}"))
            # A float that a workload sets is of the right order. A drawn scale could make a softmax pick one key.
            stated = (each.values[scalar.name] for each in kernel.cases if scalar.name in each.values)
            values[scalar.name] = next(stated, drawn) if isinstance(drawn, float) and not scalar.optional else drawn
    positive = under_roots_and_logarithms(binding)
    for tensor in present:
        shape = binding.shape(tensor)
        flat = torch.empty(math.prod(shape), dtype=binding.dtype(tensor.element), device=device)
        if tensor.name in values or tensor.name in filled:
            flat.copy_(
                torch.tensor(values.get(tensor.name, 0), dtype=torch.float64 if flat.is_floating_point() else None)
            )
        elif flat.numel():
            rng = random.Random(f"{seed} {case.label} {tensor.name}")
            _RandomFill(flat, rng).draw(tensor, binding, ranges.get(tensor.name), tensor.name in positive)
        order = case.orders.get(tensor.name, tuple(range(len(shape))))
        tensors[tensor.name] = flat.view([shape[d] for d in order]).permute([order.index(d) for d in range(len(order))])
    for fill in case.fills:
        contents = tensors[fill.target.name].contiguous()
        OutputBuffer(contents).write_all([fill], binding)
        tensors[fill.target.name].copy_(contents)
    numbers = {each.name for each in scalars} | {each.name for each in kernel.options}
    arguments = {p.name: values[p.name] if p.name in numbers else tensors.get(p.name) for p in kernel.parameters}
    if risky:
        _verify(kernel, arguments, risky)
    return arguments


def _integer_ranges(
    binding: Binding, tensors: list[Tensor], scalars: list[ScalarParameter], filled: set[str]
) -> tuple[dict[str, Interval], list[str]]:
    """The ranges that are declared or inferred, and the inferred arguments if they are not proven safe."""
    known: dict[str, Interval] = {}
    ceilings: dict[str, int] = {}
    addressing = Addressing(binding)
    shapes = [binding.shape(each) for each in (*tensors, *binding.results)]
    for tensor in tensors:
        dtype = binding.dtype(tensor.element)
        if tensor.name in binding.values:
            known[tensor.name] = (binding.values[tensor.name],) * 2
        elif tensor.splits is not None:
            known[tensor.name] = 0, binding.static(tensor.splits)
        elif dtype.is_floating_point:
            continue
        elif tensor.drawn_from is not None:
            low, stop = (math.ceil(binding.static(end)) for end in tensor.drawn_from)
            least, most = (0, 1) if dtype == torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
            known[tensor.name] = max(low, least), min(stop - 1, most)
        elif tensor.name in addressing.arguments and tensor.name not in filled and dtype != torch.bool:
            ceilings[tensor.name] = min(max(map(math.prod, shapes)), torch.iinfo(dtype).max)
    for scalar in scalars:
        if scalar.name in binding.values:
            known[scalar.name] = (binding.values[scalar.name],) * 2
        elif scalar.name in addressing.arguments and scalar.type in (ValueType.INT, ValueType.I64):
            ceilings[scalar.name] = _SMALL_INTEGER
    ranges = known | addressing.infer(known, ceilings)
    return ranges, list(ceilings) if ceilings and addressing.risks(ranges) else []


def _verify(kernel: Kernel, arguments: dict[str, Any], inferred: list[str]) -> None:
    try:
        expect(kernel, arguments)
    except SpecError as failure:
        cause, names = failure.diagnostics[0], ", ".join(f"'{name}'" for name in inferred)
        hint = "say where a tensor's values lie by writing 'in lo..hi' after its shape, and set a scalar in a workload"
        raise error(f"cannot make up valid values for {names}: {cause.message}", cause.span, hint) from None


def _scalar(scalar: ScalarParameter, ranges: dict[str, Interval], rng: random.Random) -> bool | int | float:
    if scalar.type == ValueType.BOOL:
        return rng.random() < 0.5
    if scalar.type == ValueType.F32:  # an optional one is often a cap, and a required one a scale or a rate
        return round(rng.uniform(1.5, 3) if scalar.optional else rng.uniform(0.25, 0.75), 2)
    return int(ranges[scalar.name][1]) if scalar.name in ranges else _SMALL_INTEGER


class _RandomFill:
    """Fills one flat tensor that is not empty."""

    def __init__(self, flat: torch.Tensor, rng: random.Random) -> None:
        self._flat, self._rng = flat, rng
        self._generator = torch.Generator(flat.device).manual_seed(rng.getrandbits(63))

    def draw(self, tensor: Tensor, binding: Binding, interval: Interval | None, positive: bool) -> None:
        flat = self._flat
        if tensor.splits is not None:
            flat.copy_(torch.tensor(self._splits(binding.static(tensor.splits))))
        elif flat.is_floating_point():
            self._floats(tensor, binding, positive)
        elif interval is not None or tensor.unique:
            low, high = map(int, interval or (0, 2 * len(flat)))
            needed = len(flat) if tensor.unique and low >= 0 else 1
            if high - low + 1 < needed:
                message = f"'{tensor.name}' needs {needed} different values, but it is drawn from {low}..{high + 1}"
                raise error(message, binding.kernel.span, "change the sizes, or give it a wider range with 'in lo..hi'")
            (self._distinct if tensor.unique else self._integers)(low, high)
        elif flat.dtype == torch.bool:
            self._in_pieces(lambda piece: piece.uniform_(generator=self._generator) < 0.6)
        elif flat.dtype == torch.int8 and not positive:  # bell-shaped like quantised data, and reaching both limits
            self._in_pieces(lambda piece: piece.normal_(12, 48, generator=self._generator).round_().clamp_(-128, 127))
        elif flat.element_size() == 1 or not flat.dtype.is_signed:
            self._integers(0, torch.iinfo(flat.dtype).max)
        else:
            self._integers(1 if positive else _PLAIN_INTEGERS[0], _PLAIN_INTEGERS[1])

    def _in_pieces(self, make: Callable[[torch.Tensor], torch.Tensor]) -> None:
        for piece in self._flat.split(_PIECE):
            piece.copy_(make(torch.empty(len(piece), device=piece.device)))

    def _floats(self, tensor: Tensor, binding: Binding, positive: bool) -> None:
        if tensor.drawn_from is not None or positive or not tensor.shape:  # one element is most often a scale
            low, high = map(binding.static, tensor.drawn_from) if tensor.drawn_from else (0.5, 1.5)
            # Rounding to a narrow type must not reach the end that is excluded.
            high = max(low, high - abs(high) * torch.finfo(self._flat.dtype).eps)
            self._in_pieces(lambda piece: piece.uniform_(low, high, generator=self._generator))
        else:
            scale = 2 if self._flat.dtype in FP8 else 1  # so that few values are subnormal
            self._in_pieces(lambda piece: piece.normal_(MEAN * scale, scale, generator=self._generator))

    def _integers(self, low: int, high: int) -> None:
        is_drawable = self._flat.dtype not in (torch.uint16, torch.uint32)
        flat = self._flat if is_drawable else torch.empty_like(self._flat, dtype=torch.int64)
        flat.random_(low, min(high + 1, 2**63 - 1), generator=self._generator)
        # The ends are where faults are. The low one is often an empty sequence, so a short list goes without.
        ends = (high, low) if len(self._flat) >= 4 else (high,) if len(self._flat) >= 2 else ()
        for position, end in zip(self._rng.sample(range(len(self._flat)), len(ends)), ends, strict=True):
            flat[position] = end
        self._flat.copy_(flat)

    def _distinct(self, low: int, high: int) -> None:
        """One value from each of equal stretches of the range, shuffled. Negative ones are padding, and repeat."""
        count, device = len(self._flat), self._flat.device
        first = 0 if low < 0 <= high else low
        span = min(high - first + 1, 2**62)
        used = min(span, count - 1 if first != low and count > 1 else count)
        steps = torch.arange(used + 1, device=device)
        edges = steps * (span // used) + steps * (span % used) // used
        chosen = torch.randint(2**62, (used,), generator=self._generator, device=device) % edges.diff()
        values = torch.cat([first + edges[:-1] + chosen, torch.full((count - used,), low, device=device)])
        self._flat.copy_(values[torch.randperm(count, generator=self._generator, device=device)])

    def _splits(self, total: int) -> list[int]:
        segments, rng = len(self._flat) - 1, self._rng
        if segments == 0:
            return [0]
        end = total - rng.randint(1, 1 + total // 8) if total > 1 and rng.random() < 0.5 else total
        occupied = max(1, min(segments - 1, end))
        edges = [0, *sorted(rng.sample(range(1, end), occupied - 1)), end]
        lengths = [stop - start for start, stop in itertools.pairwise(edges)] + [0] * (segments - occupied)
        rng.shuffle(lengths)
        return [0, *itertools.accumulate(lengths)]
