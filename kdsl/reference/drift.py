"""How far a correct kernel's states may drift from the reference's.

Intervals double with each step of a rule that mixes its elements, however stable the rule is, and would soon accept
anything. So a smooth recurrence is run several times side by side, each replica disturbed at every step by as much as
rounding could, and its error is a multiple of their spread. One with a jump, such as a threshold, keeps intervals.
"""

import itertools

import torch

from kdsl.reference.approx import ROUNDOFF, Approx, distance
from kdsl.reference.binding import Binding
from kdsl.semantics.expr import F32, Bitcast, Cast, Expr, Load, Op, Reduce, walk
from kdsl.semantics.states import Recurrence, State

# Replica 0 is exact. The next two are always pushed upwards and away from 0, as by a function that errs one way.
_BIASED, _RANDOM = 2, 16
_BIASED_MARGIN, _RANDOM_MARGIN = 2, 6
_REORDERING = 4 * ROUNDOFF  # a scan adds in another order, so a sum that is exact in a loop need not be
_JUMPS = ("floor", "ceil", "round", "//", "%")


class Drift:
    """The replicas lie along the last dimension of a state's values."""

    def __init__(self, recurrence: Recurrence, binding: Binding) -> None:
        values = [each.value for each in recurrence.steps]
        downstream = set[Expr](recurrence.reads_in(*values))
        for node in walk(*values):
            if not downstream.isdisjoint(node.children):
                downstream.add(node)
        self.replicas = 1 if any(map(_may_jump, downstream)) else 1 + _BIASED + _RANDOM
        casts = (binding.dtype(each.element) for each in downstream if isinstance(each, Cast))
        self._cast_roundoff = max((torch.finfo(each).eps for each in casts if each.is_floating_point), default=0.0)
        steps = zip(recurrence.states, values, strict=True)
        self._dot_types = {state: _dot_type(state, value, binding) for state, value in steps}
        self._generator = torch.Generator(binding.device).manual_seed(0)

    def disturbed(self, state: State, now: Approx, before: Approx) -> Approx:
        """A step's result, as the next step is to read it."""
        if not now.is_float:
            return now
        exact, previous = (Approx(each.value[..., :1].detach()) for each in (now, before))
        noise = _REORDERING * (exact.magnitude + previous.magnitude) + self._cast_roundoff * exact.magnitude
        if (limits := self._dot_types[state]) is not None:
            written = Approx(exact.value - previous.value).magnitude
            noise = noise + limits.eps / 2 * (written + limits.smallest_normal)
        if self.replicas == 1:
            return Approx(now.value, now.radius + noise, now.fault)
        own = now.radius.expand(now.value.shape)[..., :1].detach()
        shape = (*own.shape[:-1], _RANDOM)
        signs = 2 * torch.randint(2, shape, generator=self._generator, device=own.device) - 1
        pushes = torch.zeros_like(own), own, torch.copysign(own, exact.value), signs * (own + noise)
        return Approx(now.value + torch.cat(pushes, -1), None, now.fault)

    def settled(self, state: State, x: Approx) -> Approx:
        """The exact replica, with the error that a reader of the state is to allow."""
        exact = x.map(lambda part: part.expand(x.value.shape)[..., 0])
        if not x.is_float:
            return exact
        error = exact.radius
        if self.replicas > 1:
            gaps = distance(x.value[..., 1:].detach(), x.value[..., :1].detach())
            spread = gaps[..., _BIASED:].square().mean(-1).sqrt()
            error = error + _BIASED_MARGIN * gaps[..., :_BIASED].amax(-1) + _RANDOM_MARGIN * spread
        if (limits := self._dot_types[state]) is not None:
            error = error + limits.eps * exact.magnitude
        return Approx(exact.value, error.detach().expand(exact.value.shape), exact.fault)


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
