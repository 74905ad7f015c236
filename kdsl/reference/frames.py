"""Evaluates expressions over blocks of points.

Each index that is bound adds a leading dimension, and a value has length 1 along the indices that it does not
mention. So broadcasting does the rest, and a nested reducer runs once for each value of its own axes.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from kdsl.diagnostics import SpecError
from kdsl.reference import reducers, selection
from kdsl.reference.accumulation import accumulation_of
from kdsl.reference.approx import Approx, bitcast, cast, distance, greatest, only_where, total, unknown_where
from kdsl.reference.arithmetic import DIVISIONS, both, negation, operate, select
from kdsl.reference.binding import Binding
from kdsl.reference.drift import add_up_readout
from kdsl.reference.elements import gather, joint_shape, widen
from kdsl.reference.faults import Faults
from kdsl.reference.states import States
from kdsl.semantics.expr import (
    BOOL,
    F32,
    I64,
    TRUE,
    Bitcast,
    Cast,
    Const,
    Expr,
    Index,
    Load,
    Op,
    Reduce,
    Select,
    Selection,
    Variable,
    conjuncts,
    element_of,
    walk,
)
from kdsl.semantics.kernel import expressions_of

_MOST_DOUBTFUL_STEPS = 2**16


class Context:
    """What all the frames of one evaluation share."""

    def __init__(self, binding: Binding) -> None:
        self.binding = binding
        self.faults = Faults(binding)
        self.states = States(binding)
        self._ragged: dict[Expr, bool] = {}
        nodes = walk(*expressions_of(binding.kernel.equations))
        scores = [each.body for each in nodes if isinstance(each, Reduce) and each.kind in ("attend", "logsumexp")]
        self.in_scores = set(walk(*scores))

    def is_ragged(self, node: Expr) -> bool:
        """Whether the node has a loop with bounds that vary. Those may be wild where no live point needs them."""
        if node not in self._ragged:
            own = isinstance(node, Reduce) and not all(index.is_rectangular for index in node.indices)
            self._ragged[node] = own or (not isinstance(node, Index) and any(map(self.is_ragged, node.children)))
        return self._ragged[node]


@dataclass(frozen=True)
class Points:
    """A block of a domain. `inside` is None if every point of the frame belongs."""

    frame: Frame
    inside: Approx | None = None

    def narrowed(self, condition: Approx) -> Points:
        return Points(self.frame, condition if self.inside is None else both(self.inside, condition))

    def where(self, predicate: Expr, live: Tensor | None = None) -> Points:
        return self if predicate is TRUE else self.narrowed(self.frame.value(predicate, self.live(live)))

    def where_possible(self, conditions: list[Expr], live: Tensor | None = None) -> Points:
        """Leaves out the points that surely fail a condition. It reports no faults, so any order will do."""
        points = self
        for condition in conditions:
            try:
                truth = self.frame.value(condition, points.live(live))
            except SpecError:  # a wild bound in it ends its loop so. If a point does evaluate it, that is raised again.
                continue
            points = points.narrowed(
                Approx(truth.possibly if truth.fault is None else truth.possibly | (truth.fault > 0))
            )
        return points

    def live(self, outer: Tensor | None = None) -> Tensor | None:
        return outer if self.inside is None else _within(outer, self.inside)

    def fault(self, *faults: Tensor | None) -> Tensor | None:
        """The faults of the domain itself, and those of the given ones that are at its points."""
        if self.inside is None:
            return greatest(*faults)
        return greatest(self.inside.fault, only_where(self.inside.value, greatest(*faults)))


class Frame:
    """Values for some indices, and the expressions worked out at them so far."""

    def __init__(self, context: Context) -> None:
        self.context = context
        self.parent: Frame | None = None
        self.own: frozenset[Index] = frozenset()
        self.indices: Mapping[Index, Tensor] = {}
        self.shape: tuple[int, ...] = ()
        self._known: dict[tuple[Expr, Tensor | None], Approx] = {}

    def bind(self, indices: Mapping[Index, Tensor], length: int) -> Frame:
        """A frame with one more dimension, along which the indices run together."""
        child = self.alongside(indices)
        child.shape = (length, *self.shape)
        return child

    def alongside(self, indices: Mapping[Index, Tensor]) -> Frame:
        """A frame with more indices, whose values follow from those that it has."""
        child = type(self)(self.context)
        child.parent, child.own = self, frozenset(indices)
        child.indices, child.shape = {**self.indices, **indices}, self.shape
        return child

    def along_new_dimension(self, values: Tensor) -> Tensor:
        return values.view(-1, *(1,) * len(self.shape))

    def value(self, node: Expr, live: Tensor | None = None) -> Approx:
        """The node at every point. Outside `live`, a loop with varying bounds may be skipped."""
        frame = self
        if not self.context.is_ragged(node):
            live = None
            while frame.parent is not None and node.reach.isdisjoint(frame.own):
                frame = frame.parent
        if (node, live) not in frame._known:
            frame._known[node, live] = frame._compute(node, live)
        return frame._known[node, live]

    def _compute(self, node: Expr, live: Tensor | None) -> Approx:
        binding = self.context.binding
        if node.types == BOOL and (truth := binding.decide(node)) is not None:
            return self._number(truth, node)
        match node:
            case Const(number):
                result = self._number(number, node)
                if result.is_float and (gap := distance(result.value, result.value.new_full((), float(number)))) > 0:
                    return Approx(result.value, gap)  # the host may fold constants before it rounds them
                return result
            case Variable(name):
                return self._number(binding.values[name], node)
            case Index():
                return Approx(self.indices[node])
            case Load(tensor) if tensor.role == "state":
                return self.context.states.read(self, node, live)
            case Load():
                loaded = self._load(node, live)
                return _as_declared(replace(loaded, value=widen(loaded.value)), node)
            case Bitcast(element, source, Load() as operand) if operand.tensor.role != "state":
                return bitcast(self._load(operand, live), binding.dtype(source), binding.dtype(element))
            case Bitcast(element, source, operand):
                return bitcast(self.value(operand, live), binding.dtype(source), binding.dtype(element))
            case Cast(element, operand):
                return _as_declared(cast(self.value(operand, live), binding.dtype(element)), node)
            case Select() if (chosen := binding.chosen(node)) is not node:
                return self.value(chosen, live)
            case Select(condition, then, otherwise):
                taken = self.value(condition, live)
                return select(taken, self._guarded(then, live, taken), self._guarded(otherwise, live, negation(taken)))
            case Op("and", (left, right)):
                first = self.value(left, live)
                return both(first, self._guarded(right, live, first))
            case Op("or", (left, right)):
                failed = negation(self.value(left, live))
                return negation(both(failed, negation(self._guarded(right, live, failed))))
            case Op():
                return self._operation(node, live)
            case Reduce():
                return self._reduce(node, live)
        raise TypeError(type(node).__name__)

    def _number(self, number: bool | int | float | str, node: Expr) -> Approx:
        assert not isinstance(number, str)
        device = self.context.binding.device
        if node.types == F32:
            return Approx(torch.full((), float(number), dtype=torch.float64, device=device).float().double())
        return Approx(torch.full((), number, dtype=torch.bool if node.types == BOOL else torch.int64, device=device))

    def _guarded(self, node: Expr, live: Tensor | None, guard: Approx) -> Approx:
        return self.value(node, _within(live, guard) if self.context.is_ragged(node) else None)

    def _operation(self, node: Op, live: Tensor | None) -> Approx:
        args = [self.value(arg, live) for arg in node.args]
        if node.op == "**" and node.args[1] is Const(2):
            return operate("*", args[0], args[0])
        if node.op == "!=" and node.args[0] is node.args[1]:
            return operate("isnan", args[0])
        if node.op == "tanh" and node in self.context.in_scores:
            return operate("hardware_tanh", *args)
        result = operate(node.op, *args)
        if node.op in DIVISIONS and not result.is_float:
            return result.with_faults(self.context.faults.zero_divisor(node, args[1].value))
        return result

    def subscripts(self, access: Load, live: Tensor | None) -> list[Approx]:
        """The access's subscripts, each with a fault where it is out of range."""
        found = []
        for dimension, node in enumerate(access.subscripts):
            subscript = self.value(node, live)
            outside = self.context.faults.out_of_range(access, dimension, subscript.value)
            if subscript.fault is not None:  # report the cause, not what came of it
                outside = only_where(subscript.fault == 0, outside)
            found.append(subscript.with_faults(outside))
        return found

    def _load(self, node: Load, live: Tensor | None) -> Approx:
        """The loaded elements, in the tensor's own type."""
        binding = self.context.binding
        tensor, subscripts = binding.tensors[node.tensor.name], self.subscripts(node, live)
        if tensor.numel() == 0:
            values = torch.zeros((), dtype=tensor.dtype, device=tensor.device)
        else:
            sizes = binding.shape(node.tensor)
            values = gather(tensor, [s.value.clamp(0, size - 1) for s, size in zip(subscripts, sizes, strict=True)])
        doubt = total(*(each.error for each in subscripts))
        error = None if doubt is None else unknown_where(doubt > 0)
        return Approx(values, error, greatest(*(each.fault for each in subscripts)))

    def _reduce(self, node: Reduce, live: Tensor | None) -> Approx:
        outer = joint_shape((1,) * len(self.shape), *(self.indices[index].shape for index in node.reach))
        if live is not None:
            for dimension in range(-live.dim(), 0):
                live = live.any(dimension, keepdim=True) if outer[dimension] == 1 else live
        depth, fault = len(node.indices), None
        rank = self.value(node.rank, live) if isinstance(node, Selection) else Approx(torch.zeros(()))
        if isinstance(node, Selection):  # all ranks share a row's blocks
            outer = joint_shape((1,) * len(self.shape), *(self.indices[index].shape for index in node.row_reach))

        def blocks() -> Iterator[reducers.Block]:
            nonlocal fault
            for points in sweep(Points(self), node.indices, node.predicate, live, math.prod(outer)):
                points = points.where(node.predicate, live)
                frame, alive = points.frame, points.live(live) if self.context.is_ragged(node) else None
                body = frame.value(node.body, alive)
                value = None if node.value is None else frame.value(node.value, alive)
                shape = frame.shape[:depth] + (1,) * len(self.shape)
                block = reducers.Block(shape, depth, points.inside, frame.indices[node.indices[0]], body, value)
                if (found := points.fault(body.fault, value.fault if value else None, rank.fault)) is not None:
                    fault = greatest(fault, block.fold(torch.amax, found))
                    if self.context.is_ragged(node):  # a wild bound at a live point could loop for hours
                        self.context.faults.raise_if_any(fault if live is None else only_where(live, fault))
                yield block

        accumulation = accumulation_of(node, self.context.binding)
        limits = torch.iinfo(torch.int64 if self._is_64_bit(node.body) else torch.int32)
        match node.kind:
            case "sum" if rounding := self.context.states.rounding_in(node):
                result = add_up_readout(blocks(), accumulation, rounding)
            case "sum" | "fast_sum" | "mean":
                result = reducers.add_up(blocks(), accumulation, average=node.kind == "mean")
            case "max" | "min":
                result = reducers.extreme(blocks(), node.kind == "max", limits)
            case "prod":
                result = reducers.multiply(blocks())
            case "argmax":
                result = reducers.argmax(blocks)
            case "top":
                result = selection.top(blocks(), rank, limits.min)
            case "argtop":
                result = selection.argtop(blocks(), rank)
            case "cutoff":
                result = selection.cutoff(blocks(), rank, limits.min)
            case "logsumexp" | "attend":
                result = reducers.softmax_reduce(blocks(), accumulation)
            case _:
                raise NotImplementedError(f"the reference has no {node.kind}")
        return result.with_faults(fault)

    def _is_64_bit(self, node: Expr) -> bool:
        if len(node.types) == 1:
            return node.types == I64
        if (element := element_of(node)) is not None:
            return self.context.binding.dtype(element) in (torch.int64, torch.uint32)
        return any(map(self._is_64_bit, node.children))


def sweep(
    points: Points, indices: tuple[Index, ...], predicate: Expr, live: Tensor | None = None, size: int = 1
) -> Iterator[Points]:
    """Blocks that cover the indices' ranges, for each of `size` outer points. There is always at least one.

    The predicate is not applied. It only keeps the bounds of points that fail it from being used.
    """
    if not indices:
        yield points
        return
    index, frame = indices[0], points.frame
    if not index.is_rectangular:
        bound = frame.indices.keys() - set(indices)
        points = points.where_possible([each for each in conjuncts(predicate) if each.reach <= bound], live)
    alive = points.live(live)
    lo, hi = frame.value(index.lo, alive), frame.value(index.hi, alive)
    before, after = (end.radius.clamp(max=_MOST_DOUBTFUL_STEPS).long() for end in (lo, hi))
    first, stop = lo.value - before, hi.value + after
    lengths = torch.where(stop > first, stop - first, 0)
    if (fault := greatest(lo.fault, hi.fault)) is not None:
        lengths = torch.where(fault == 0, lengths, 0)
    longest = int((lengths if alive is None else torch.where(alive, lengths, 0)).max())
    step = max(1, frame.context.binding.chunk // size)
    for start in range(0, max(longest, 1), step):
        length = max(1, min(step, longest - start))
        position = first + frame.along_new_dimension(torch.arange(start, start + length, device=first.device))
        block = replace(points, frame=frame.bind({index: position}, length))
        if longest == 0 or not index.is_rectangular:
            above, below = operate(">=", Approx(position), lo), operate("<", Approx(position), hi)
            block = block.narrowed(both(above, below).with_faults(fault))
        yield from sweep(block, indices[1:], predicate, live, size * length)


def _within(live: Tensor | None, condition: Approx) -> Tensor:
    return condition.possibly if live is None else live & condition.possibly


def _as_declared(x: Approx, node: Expr) -> Approx:
    """Makes an integer of a bool that shares a type variable with numbers."""
    return operate("int", x) if x.value.dtype == torch.bool and node.types != BOOL else x
