"""How far a correct kernel's states may drift from the reference's.

Intervals double with each step of a rule that mixes its elements, however stable the rule is, and would soon accept
anything. So a smooth recurrence is run several times side by side, each replica disturbed at every step by as much as
rounding could, and its error is a multiple of their spread. One with a jump, such as a threshold, keeps intervals.
"""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from kdsl.reference.accumulation import Accumulation
from kdsl.reference.approx import ROUNDOFF, Approx, distance, nan_as_unknown
from kdsl.reference.binding import Binding
from kdsl.reference.reducers import Block, Totals, add_up
from kdsl.semantics.expr import F32, Bitcast, Cast, Expr, Load, Op, Reduce, walk
from kdsl.semantics.states import Recurrence, State

_BIASED_MARGIN, _RANDOM_MARGIN = 2, 6
_REORDERING = 4 * ROUNDOFF  # a scan adds in another order, so a sum that is exact in a loop need not be
_LONGEST_CHUNK = 128
_READOUT_ROUNDINGS = 1.5
_CORRECTED_SHARE = 0.5  # a correction makes the terms along a key cancel, and leaves their errors
_JUMPS = ("floor", "ceil", "round", "//", "%")


class _Replicas(NamedTuple):
    """They lie along the last dimension of a state's values."""

    exact: Tensor
    biased: Tensor  # always pushed upwards, and away from 0, as by a function that errs one way
    random: Tensor
    unseen: Tensor  # the step's own sums do not see their errors, just as a chunk's do not see those of its dots
    blank: Tensor  # 0 before each step, so that it shows how much the step writes

    @staticmethod
    def of(x: Approx) -> "_Replicas":
        return _Replicas(*x.value.split(_COUNTS, -1))


class Rounding(NamedTuple):
    roundoff: float
    least_share: float  # of the elements' errors that a sum of them keeps


_COUNTS = [1, 2, 12, 12, 1]
REPLICAS = sum(_COUNTS)


class Drift:
    def __init__(self, recurrence: Recurrence, binding: Binding) -> None:
        values = [each.value for each in recurrence.steps]
        downstream = set[Expr](recurrence.reads_in(*values))
        for node in walk(*values):
            if not downstream.isdisjoint(node.children):
                downstream.add(node)
        self.replicas = 1 if any(map(_may_jump, downstream)) else REPLICAS
        casts = (binding.dtype(each.element) for each in downstream if isinstance(each, Cast))
        self._cast_roundoff = max((torch.finfo(each).eps for each in casts if each.is_floating_point), default=0.0)
        steps = zip(recurrence.states, values, strict=True)
        self._dot_types = {state: _dot_type(state, value, binding) for state, value in steps}
        self._is_corrected = any(isinstance(each, Reduce) for each in downstream) and any(self._dot_types.values())
        self._generator = torch.Generator(binding.device).manual_seed(0)

    def started(self, x: Approx) -> Approx:
        return self._pushed(x, x.radius) if self.replicas > 1 else x

    def disturbed(self, state: State, now: Approx, before: Approx) -> Approx:
        """A step's result, as the next step is to read it."""
        if not now.is_float:
            return now
        size, earlier = (each.magnitude[..., :1].detach() for each in (now, before))
        noise = now.radius + _REORDERING * (size + earlier) + self._cast_roundoff * size
        if (limits := self._dot_types[state]) is not None:
            written = now.magnitude[..., -1:].detach() if self.replicas > 1 else size + earlier
            noise = noise + limits.eps / 2 * (written + limits.smallest_normal)
        return self._pushed(now, noise) if self.replicas > 1 else Approx(now.value, noise, now.fault)

    def in_a_sum(self, state: State, x: Approx) -> Approx:
        """The state as a sum in its own step reads it, which in a chunk is after rounding."""
        if (limits := self._dot_types[state]) is None:
            return x
        rounding = limits.eps * x.magnitude[..., :1].detach()
        if self.replicas == 1:
            return Approx(x.value, x.radius + rounding, x.fault)
        own = _Replicas.of(x)
        random = own.random + self._either_way(rounding + distance(own.unseen, own.exact).detach(), own.random)
        unseen = own.exact + self._either_way(rounding, own.unseen)
        return Approx(torch.cat(own._replace(random=random, unseen=unseen), -1), x.error, x.fault)

    def settled(self, state: State, x: Approx) -> Approx:
        """The exact replica, with the error that a reader of the state is to allow."""
        exact = x.map(lambda part: part.expand(x.value.shape)[..., 0])
        if not x.is_float:
            return exact
        error = exact.radius
        if self.replicas > 1:
            own = _Replicas.of(x)
            spread = distance(torch.cat((own.random, own.unseen), -1), own.exact).square().mean(-1).sqrt()
            error = error + _BIASED_MARGIN * distance(own.biased, own.exact).amax(-1) + _RANDOM_MARGIN * spread
        if (limits := self._dot_types[state]) is not None:
            error = error + limits.eps * exact.magnitude
        return Approx(exact.value, error.detach().expand(exact.value.shape), exact.fault)

    def rounding_of(self, state: State) -> Rounding | None:
        """By the dots that read it, if its errors are random."""
        if (limits := self._dot_types[state]) is None or self.replicas == 1:
            return None
        return Rounding(limits.eps, _CORRECTED_SHARE * self._is_corrected)

    def _pushed(self, x: Approx, noise: Tensor) -> Approx:
        own = _Replicas.of(x)
        bias, noise = (each.expand(x.value.shape)[..., :1].detach() for each in (x.radius, noise))
        biased = own.biased + torch.cat((bias, torch.copysign(bias, own.exact.detach())), -1)
        unseen = own.unseen
        if self._is_corrected:  # the next chunk's sums do see them
            unseen = torch.where(own.exact.isfinite(), unseen.lerp(own.exact, 1 / _LONGEST_CHUNK), unseen)
        random, unseen = (each + self._either_way(noise, each) for each in (own.random, unseen))
        return Approx(torch.cat((own.exact, biased, random, unseen, torch.zeros_like(own.blank)), -1), None, x.fault)

    def _either_way(self, size: Tensor, like: Tensor) -> Tensor:
        return size * (2 * torch.randint(2, like.shape, generator=self._generator, device=size.device) - 1)


def add_up_readout(blocks: Iterable[Block], accumulation: Accumulation, rounding: Rounding) -> Approx:
    """A sum over a 16-bit matrix state, whose operands and result may be rounded too.

    The errors of its elements add in quadrature. Those of a rounded value are shared by a whole key, so they cancel
    just as far as the sum's own terms do. One sum may be small by chance, so the others count too.
    """
    sums = Totals()

    def exact() -> Iterator[Block]:
        for block in blocks:
            size = block.body.magnitude.detach()
            error = block.body.radius.detach() + _READOUT_ROUNDINGS * rounding.roundoff * size
            sums.add(size=block.sum(size), error=block.sum(error), squares=block.sum(error.square()))
            yield replace(block, body=replace(block.body, error=None))

    result = add_up(exact(), accumulation, average=False)
    left = result.magnitude.detach()
    share = torch.maximum((left / sums["size"]).nan_to_num(1.0), (left.sum() / sums["size"].sum()).nan_to_num(1.0))
    error = torch.maximum(sums["squares"].sqrt(), nan_as_unknown(share.clamp(min=rounding.least_share) * sums["error"]))
    return replace(result, error=result.radius + error)


def _may_jump(node: Expr) -> bool:
    return node.types != F32 or isinstance(node, Bitcast) or (isinstance(node, Op) and node.op in _JUMPS)


def _dot_type(state: State, step: Expr, binding: Binding) -> torch.finfo | None:
    """The 16-bit type that a matrix state's dots may round to, if its step has a key and a value of such a type."""
    nodes = list(binding.nodes(step))
    summed = {index for each in nodes if isinstance(each, Reduce) for index in each.indices}
    sides = [
        (each.axes & {*state.indices, *summed}, dtype)
        for each in nodes
        if isinstance(each, Load) and state.time in each.axes
        if (dtype := binding.dtype(each.tensor.element)).is_floating_point and dtype.itemsize == 2
    ]
    crossed = (x for (a, x), (b, y) in itertools.combinations(sides, 2) if a - b and b - a and x == y)
    return max(map(torch.finfo, crossed), key=lambda limits: limits.eps, default=None)
