"""The reducers, each of which folds its domain one block of points at a time."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from kdsl.reference.accumulation import Accumulation
from kdsl.reference.approx import (
    F32_MAX,
    ROUNDOFF,
    SMALLEST_NORMAL,
    Approx,
    as_float,
    computed_in_f32,
    enclose,
    greatest,
    nan_as_unknown,
    total,
    unknown_where,
)
from kdsl.reference.arithmetic import DIVISION_ROUNDOFFS, MONOTONE_FUNCTIONS, operate
from kdsl.reference.elements import joint_shape

_I64 = torch.iinfo(torch.int64)


@dataclass(frozen=True)
class Block:
    """Some points of a domain. Its indices run along the leading dimensions of the tensors."""

    shape: tuple[int, ...]  # the block's extents, then a 1 for each dimension outside the reducer
    depth: int  # how many dimensions are its own
    inside: Approx | None  # which points belong to the domain; None if all do
    position: Tensor  # the first index
    body: Approx
    value: Approx | None

    @property
    def doubtful(self) -> Tensor | None:
        """The points that rounding may move into the domain or out of it."""
        return None if self.inside is None or self.inside.error is None else self.inside.error > 0

    def fold(self, reduce: Callable[..., Tensor], terms: Tensor) -> Tensor:
        """Reduces the terms over every point of the block, in the domain or not."""
        return reduce(terms.expand(joint_shape(terms.shape, self.shape)), tuple(range(self.depth)))

    def masked(self, terms: Tensor, neutral: float) -> Tensor:
        return terms if self.inside is None else torch.where(self.inside.value, terms, neutral)

    def sum(self, terms: Tensor) -> Tensor:
        return self.fold(torch.sum, self.masked(terms, 0))

    def count(self) -> Tensor:
        return self.sum(self.position.new_ones(()))


class Totals(dict[str, Tensor]):
    """Running sums by name, so that each takes its shape and type from its terms."""

    def add(self, **terms: Tensor) -> None:
        self.update({name: self[name] + term if name in self else term for name, term in terms.items()})

    def scale(self, factor: Tensor) -> None:
        self.update({name: each * factor for name, each in self.items()})


def add_up(blocks: Iterable[Block], accumulation: Accumulation, average: bool) -> Approx:
    totals = Totals()
    for block in blocks:
        body = block.body
        totals.add(value=block.sum(body.value), count=block.count())
        if body.is_float:
            totals.add(magnitude=block.sum(body.magnitude))
        if body.error is not None:
            totals.add(error=block.sum(body.error))
        if (doubtful := block.doubtful) is not None:
            at_stake = torch.where(doubtful, nan_as_unknown(body.value.abs() + body.radius), 0.0)
            totals.add(error=block.fold(torch.sum, at_stake), doubtful=block.fold(torch.sum, doubtful.double()))
    error = totals.get("error")
    if (magnitude := totals.get("magnitude")) is not None:
        error = total(error, summation_error(magnitude, totals["count"], accumulation))
    result = Approx(totals["value"], error)
    return operate("/", result, Approx(totals["count"].clamp(min=1), totals.get("doubtful"))) if average else result


def summation_error(magnitude: Tensor, count: Tensor, accumulation: Accumulation) -> Tensor:
    return torch.where(magnitude <= F32_MAX, magnitude * accumulation.relative_error(count), math.inf)


def multiply(blocks: Iterable[Block]) -> Approx:
    """A product in any order: nothing is known if some of the terms could overflow, and some may underflow."""
    products: dict[str, Tensor] = {}
    totals, uncertain = Totals(), False
    for block in blocks:
        body, size = block.body, block.body.value.double().abs()
        largest = size + body.radius
        terms = {"value": body.value, "size": size, "reach": largest, "large": torch.where(largest > 1, largest, 1.0)}
        for name, term in terms.items():
            part = block.fold(_product, block.masked(term, 1))
            products[name] = products[name] * part if name in products else part
        totals.add(count=block.count())
        uncertain |= body.error is not None or block.doubtful is not None
        if (doubtful := block.doubtful) is not None:
            totals.add(doubtful=block.fold(torch.sum, doubtful))
    value, error = products["value"], None
    if uncertain:
        error = nan_as_unknown(products["reach"] - products["size"]).clamp(min=0)
        error = error if (doubts := totals.get("doubtful")) is None else error + unknown_where(doubts > 0)
    if value.is_floating_point():
        rounding = products["reach"] * 2 * ROUNDOFF * totals["count"] + SMALLEST_NORMAL * products["large"]
        rounding = rounding.nan_to_num(0.0, 0.0) * (totals["count"] > 1)
        error = total(error, rounding + unknown_where(products["large"] > F32_MAX))
    return Approx(value, error)


def _product(terms: Tensor, leading: tuple[int, ...]) -> Tensor:
    return terms.flatten(0, leading[-1]).prod(0)


def extreme(blocks: Iterable[Block], is_max: bool, limits: torch.iinfo) -> Approx:
    reduce, combine = (torch.amax, torch.maximum) if is_max else (torch.amin, torch.minimum)
    worst = -math.inf if is_max else math.inf
    results: list[Tensor] = []  # the value, then the extremes over the points surely and possibly inside
    totals, uncertain = Totals(), False
    for block in blocks:
        body = block.body
        neutral = worst if body.is_float else _I64.min if is_max else _I64.max
        value = block.fold(reduce, block.masked(body.value, neutral))
        ends = [value.double()] * 2
        if body.error is not None or block.doubtful is not None:
            uncertain = True
            surely, possibly = membership(block)
            weak, strong = (body.low, body.high) if is_max else (body.high, body.low)
            ends = [block.fold(reduce, torch.where(*pair, worst)) for pair in ((surely, weak), (possibly, strong))]
            totals.add(unknown=block.fold(torch.sum, possibly & (body.radius == math.inf)))
        results = list(map(combine, results, [value, *ends])) if results else [value, *ends]
        totals.add(count=block.count())
    value, *ends = results
    error = enclose(value, ends) + unknown_where(totals["unknown"] > 0) if uncertain else None
    if value.is_floating_point():
        return Approx(value, error)
    empty = totals["count"] == 0
    if error is not None:
        error = torch.where(empty & (ends[1] == worst), 0.0, error)
    return Approx(torch.where(empty, limits.min if is_max else limits.max, value), error)


def membership(block: Block) -> tuple[Tensor, Tensor]:
    """The points that are surely in the domain, and those that may be."""
    inside = block.masked(block.position.new_ones((), dtype=torch.bool), False)
    return (inside, inside) if (doubt := block.doubtful) is None else (inside & ~doubt, inside | doubt)


def argmax(blocks: Callable[[], Iterable[Block]]) -> Approx:
    best = first = None
    uncertain = False
    for block in blocks():
        terms = block.body.value
        top = block.fold(torch.amax, block.masked(terms, -math.inf if block.body.is_float else _I64.min))
        at_top = block.masked((terms == top) | terms.isnan(), False)
        position = block.fold(torch.amin, torch.where(at_top, block.position, _I64.max))
        if best is not None and first is not None:
            better = (position != _I64.max) & ((first == _I64.max) | (top > best) | (top.isnan() & ~best.isnan()))
            top, position = torch.where(better, top, best), torch.where(better, position, first)
        best, first = top, position
        uncertain |= block.body.error is not None or block.doubtful is not None
    assert first is not None
    first = torch.where(first == _I64.max, -1, first)
    return Approx(first, _distance_to_rivals(blocks, first) if uncertain else None)


def _distance_to_rivals(blocks: Callable[[], Iterable[Block]], winner: Tensor) -> Tensor | None:
    """How far away the furthest point is that rounding could make the maximum."""
    floor = furthest = None
    for block in blocks():
        low = torch.where(membership(block)[0] & (block.body.radius < math.inf), block.body.low, -math.inf)
        floor = greatest(floor, block.fold(torch.amax, low))
    assert floor is not None
    for block in blocks():
        rival = membership(block)[1] & ((block.body.high >= floor) | (block.body.radius == math.inf))
        furthest = greatest(furthest, block.fold(torch.amax, (block.position - winner).abs().double() * rival))
        if (doubtful := block.doubtful) is not None:  # the domain may turn out empty
            may_vanish = block.fold(torch.amax, doubtful.double()) * (floor == -math.inf)
            furthest = greatest(furthest, may_vanish * (winner + 1).abs())
    return furthest


def softmax_reduce(blocks: Iterable[Block], accumulation: Accumulation) -> Approx:
    """`attend` if the blocks have values, and `logsumexp` if not."""
    exp = MONOTONE_FUNCTIONS["exp"]
    weighted, plain = Totals(), Totals()
    row_max: Tensor | None = None
    shift = None
    for block in blocks:
        score = as_float(block.body)
        scores = block.masked(score.value, -math.inf)
        previous, row_max = row_max, greatest(row_max, block.fold(torch.amax, scores))
        assert row_max is not None
        shift = row_max.nan_to_num(0.0, 0.0, 0.0)
        if previous is not None:
            weighted.scale((previous - shift).clamp(max=0).exp())
        weights = (scores - shift).exp()
        # The clamp keeps a weight of zero from meeting an infinite drift, as under a score of -1e30.
        slack = (score.radius + (exp.roundoffs + exp.growth * score.magnitude) * ROUNDOFF).clamp(max=50)
        drift = weights * (slack.expm1() + unknown_where(score.radius == math.inf))
        weighted.add(weight=block.sum(weights), drift=block.sum(drift))
        plain.add(count=block.count())
        if block.value is not None:
            value = block.value
            error = drift * value.magnitude + (0 if value.error is None else (weights + drift) * value.error)
            weighted.add(value=block.sum(weights * value.value), error=block.sum(error))
            weighted.add(magnitude=block.sum(weights * value.magnitude))
            plain.add(magnitude=block.sum(value.magnitude))
        if (doubtful := block.doubtful) is not None:
            plain.add(doubtful=block.fold(torch.sum, doubtful))
    assert row_max is not None and shift is not None
    weight = weighted["weight"]
    drift = weighted["drift"] / weight
    shared = accumulation.relative_error(plain["count"]) + exp.growth * ROUNDOFF * shift.abs()
    if weighted.get("value") is None:
        log = MONOTONE_FUNCTIONS["log"]
        error = drift + shared + log.roundoffs * ROUNDOFF * weight.log().abs() + log.absolute
        result = Approx(shift + weight.log(), error)
    else:
        mixed = Approx(torch.where(weight == 0, 0.0, weighted["value"] / weight))
        error = (weighted["error"] / weight + mixed.magnitude * drift) * drift.exp()
        error = error + (shared + accumulation.weight_roundoff) * (weighted["magnitude"] / weight + mixed.magnitude)
        error = error + accumulation.weight_floor * (plain["magnitude"] + plain["count"] * mixed.magnitude) / weight
        result = Approx(mixed.value, error)
    error = computed_in_f32(result, DIVISION_ROUNDOFFS).radius
    error = torch.where((row_max == -math.inf) | row_max.isnan(), 0.0, error)
    if (doubts := plain.get("doubtful")) is not None:
        error = error + unknown_where(doubts > 0)
    return Approx(result.value, error)
