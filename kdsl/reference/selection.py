"""`top`, `argtop` and `cutoff`, by sorting whole rows.

A result only grows with the terms, the weights and the domain. So the rows of their least and of their greatest values
give its bounds.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from kdsl.reference.approx import Approx, as_float, distance, enclose, unknown_where
from kdsl.reference.elements import joint_shape
from kdsl.reference.reducers import Block, membership

_FRACTION_BITS = 32  # a kernel rounds each weight to this many bits below the mass's first
_HUGE = 1e300  # stands for infinity, so that NaN and then infinity itself can lie beyond it


@dataclass(frozen=True)
class _Rows:
    """Every point of a domain, along the first dimension."""

    position: Tensor
    inside: Tensor
    surely: Tensor
    possibly: Tensor
    term: Approx
    weight: Approx

    @property
    def is_exact(self) -> bool:
        return self.term.error is None and torch.equal(self.surely, self.possibly)

    @property
    def is_unknown(self) -> Tensor:
        radii = (self.term.radius, self.weight.radius)
        return (self.possibly & (torch.maximum(*radii) == math.inf)).any(0)


def _rows(blocks: Iterable[Block]) -> _Rows:
    columns, is_exact = [], True
    for block in blocks:
        weight = block.value or Approx(block.position.new_ones(()))
        inside = block.masked(block.position.new_ones((), dtype=torch.bool), False)
        numbers = (block.body.value, block.body.radius, weight.value, weight.radius)
        parts = (block.position, inside, *membership(block), *numbers)
        shape = joint_shape(block.shape, *(each.shape for each in parts))
        columns.append([each.expand(shape) for each in parts])
        is_exact &= block.body.error is None
    outer = joint_shape(*(each[0].shape[1:] for each in columns))
    joined = (torch.cat([part.expand(len(part), *outer) for part in each]) for each in zip(*columns, strict=True))
    position, inside, surely, possibly, term, radius, weights, slack = joined
    return _Rows(position, inside, surely, possibly, Approx(term, None if is_exact else radius), Approx(weights, slack))


def _in_order(terms: Tensor, members: Tensor) -> Tensor:
    """The points from the greatest, with equals as they came and the others after all members."""
    order = (terms + 0).argsort(dim=0, descending=True, stable=True)  # adding 0 makes one of the two zeros
    return order.gather(0, (~members).gather(0, order).byte().argsort(dim=0, stable=True))


def _at(rows: Tensor, place: Tensor) -> Tensor:
    """A row's entry at a place, which may have axes that the row lacks."""
    shape = joint_shape(rows.shape[1:], place.shape)
    return rows.expand(len(rows), *shape).gather(0, place.clamp(0, len(rows) - 1).expand(1, *shape))[0]


def _pick(terms: Tensor, members: Tensor, weights: Tensor, mass: Tensor) -> tuple[Tensor, Tensor]:
    """The first point in order at which the weights reach the mass, and whether there is one."""
    order = _in_order(terms, members)
    totals = torch.where(members & (weights > 0), weights, 0).gather(0, order).cumsum(0)
    short = torch.zeros_like(mass, dtype=torch.int64)  # how many totals are below the mass, by a binary search
    for bit in reversed(range(len(totals).bit_length())):
        short = short + 2**bit * ~(_at(totals, short + 2**bit - 1) >= mass)
    return _at(order, short), short < members.sum(0)


def top(blocks: Iterable[Block], rank: Approx, least_integer: int) -> Approx:
    rows = _rows(blocks)
    result = _threshold(rows, rows.weight, Approx(rank.value + 1, rank.error), least_integer)
    value = torch.where(rank.value < 0, -math.inf if result.is_float else least_integer, result.value)
    if result.error is None:
        return Approx(value)
    return Approx(value, torch.where(rank.high < 0, 0.0, result.error + unknown_where(rank.low < 0)))


def cutoff(blocks: Iterable[Block], mass: Approx, least_integer: int) -> Approx:
    rows = _rows(blocks)
    weight = rows.weight
    if weight.is_float or mass.is_float:
        weight, mass = as_float(weight), as_float(mass)
        unit = (mass.high.abs().log2().floor() - _FRACTION_BITS).exp2()
        is_whole = (weight.radius == 0) & (weight.value % unit == 0)
        weight = Approx(weight.value, weight.radius + torch.where(is_whole, 0.0, unit.nan_to_num(0.0, 0.0)))
    return _threshold(rows, weight, mass, least_integer)


def _threshold(rows: _Rows, weight: Approx, mass: Approx, least_integer: int) -> Approx:
    def picked(terms: Tensor, members: Tensor, weights: Tensor, wanted: Tensor) -> Tensor:
        terms, members, weights = torch.broadcast_tensors(terms, members, weights)
        point, is_found = _pick(terms, members, weights, wanted)
        return torch.where(is_found, _at(terms, point), -math.inf if terms.is_floating_point() else least_integer)

    value = picked(rows.term.value, rows.inside, weight.value, mass.value)
    if rows.is_exact and mass.error is None and not weight.radius.any():
        return Approx(value)
    low = picked(rows.term.low, rows.surely, weight.low, mass.high)
    high = picked(rows.term.high, rows.possibly, weight.high, mass.low)
    ends = [end if value.is_floating_point() else end.clamp(min=least_integer) for end in (low, high)]
    return Approx(value, enclose(value, ends, mass) + unknown_where(rows.is_unknown))


def argtop(blocks: Iterable[Block], rank: Approx) -> Approx:
    rows = _rows(blocks)
    point, is_found = _pick(rows.term.value, rows.inside, rows.weight.value, rank.value + 1)
    value = torch.where(is_found & (rank.value >= 0), _at(rows.position, point), -1)
    if rows.is_exact and rank.error is None:
        return Approx(value)
    return Approx(value, _distance_to_rivals(rows, rank, value))


def _distance_to_rivals(rows: _Rows, rank: Approx, winner: Tensor) -> Tensor:
    """How far away the furthest point is that rounding could bring to this rank.

    That is a point of its run of near ties. If the domain is in doubt that far, or the rank is, it may be any or none.
    """
    order = _in_order(rows.term.value, rows.possibly)
    members, position = rows.possibly.gather(0, order), rows.position.gather(0, order)
    runs = _runs_of_near_ties(rows.term.map(lambda each: each.gather(0, order)), members)

    def of_run(values: Tensor, reduce: str) -> Tensor:
        return _at(values.scatter_reduce(0, runs, values, reduce, include_self=False).gather(0, runs), rank.value)

    nearby = torch.maximum(*(distance(winner, of_run(position, each)) for each in ("amin", "amax")))
    is_among = (rank.value >= 0) & (rank.value < members.sum(0))
    doubts = (rows.possibly & ~rows.surely).gather(0, order).cumsum(0)
    is_open = (is_among & (of_run(doubts, "amax") > 0)) | (rank.radius > 0)
    ends = (position.amin(0).clamp(max=-1), position.amax(0).clamp(min=-1))
    return torch.where(is_open, torch.maximum(*(distance(winner, end) for end in ends)), nearby * is_among)


def _runs_of_near_ties(terms: Approx, members: Tensor) -> Tensor:
    """Numbers the runs of sorted terms. One starts where no term before could be passed by any from there on."""
    value = terms.value.double().nan_to_num(2 * _HUGE, _HUGE, -_HUGE)
    radius = terms.radius.expand_as(value).clamp(max=4 * _HUGE)
    is_inexact = members & (radius > 0)

    def is_clear(before: Tensor, after: Tensor) -> Tensor:
        least = torch.where(before, value - radius, math.inf).cummin(0).values
        greatest = torch.where(after, value + radius, -math.inf).flip(0).cummax(0).values.flip(0)
        return least[:-1] > greatest[1:]

    starts = is_clear(is_inexact, members) & is_clear(members, is_inexact)
    return torch.cat([torch.zeros_like(members[:1]), starts]).cumsum(0)
