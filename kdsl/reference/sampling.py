"""Picks a grid of a tensor's elements, and finds the points of its equations that write there."""

import itertools
import math
import random
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from kdsl.reference.approx import Approx
from kdsl.reference.cost import Group, dimensions_of, linked_groups
from kdsl.reference.frames import Frame, Points, sweep
from kdsl.reference.output_buffer import Grid, locate
from kdsl.semantics.expr import conjuncts
from kdsl.semantics.kernel import Equation


def choose_grid(
    root: Frame, equations: Sequence[Equation], shape: tuple[int, ...], quotas: list[int], rng: random.Random
) -> Grid:
    """Samples both ends of each dimension, written coordinates, some that a predicate skips, and an even spread.

    The spread alone would miss a scatter into a large cache.
    """
    wanted: list[set[int]] = [{0, size - 1} for size in shape]
    for equation in equations:
        for group in linked_groups(equation):
            dimensions = dimensions_of(equation, group)
            sampled = [quotas[d] for d in dimensions if quotas[d] < shape[d]]
            if not sampled:
                continue
            share = max(1, min(sampled) // (4 * len(equations)))
            for coordinates in _example_targets(root, equation, group, shape, share, rng):
                for dimension, coordinate in zip(dimensions, coordinates, strict=True):
                    wanted[dimension].add(coordinate)
    grid: list[Tensor | None] = []
    for size, quota, kept in zip(shape, quotas, wanted, strict=True):
        if quota == size:
            grid.append(None)
        else:
            kept.update(_spread(size, quota - len(kept), rng))
            grid.append(torch.tensor(sorted(kept), device=root.context.binding.device))
    return grid


def points_writing(root: Frame, equation: Equation, shape: tuple[int, ...], grid: Grid) -> Iterator[Points]:
    """The points that write into the grid. Each group of indices gets one dimension, which lists its own."""

    def extend(outer: Points, groups: list[Group]) -> Iterator[Points]:
        if not groups:
            yield outer
            return
        frame, group = outer.frame, groups[0]
        step = max(1, root.context.binding.chunk // math.prod(frame.shape))
        for indices, inside in _kept_points(root, equation, group, shape, grid):
            for start in range(0, len(inside.value), step):

                def part(values: Tensor, start: int = start) -> Tensor:
                    return frame.along_new_dimension(values[start : start + step])

                positions = dict(zip(group, map(part, indices), strict=True))
                block = Points(frame.bind(positions, len(positions[group[0]])), outer.inside)
                yield from extend(block.narrowed(inside.map(part)), groups[1:])

    return extend(Points(root), linked_groups(equation))


def _blocks(root: Frame, equation: Equation, group: Group) -> Iterator[tuple[Points, Points, list[Approx]]]:
    """A group's blocks: within the bounds, and where the predicate may hold too, with the subscripts there."""
    conditions = [each for each in conjuncts(equation.predicate) if each.reach <= set(group)]
    # Where another group is empty this one's bounds are never read, and may be junk that takes hours to sweep.
    ranges = ((root.value(each.lo), root.value(each.hi)) for each in equation.indices if each.is_rectangular)
    is_read = torch.tensor(all(lo.value < hi.value for lo, hi in ranges), device=root.context.binding.device)
    for bounded in sweep(Points(root), group, equation.predicate, is_read):
        bounded = bounded.narrowed(Approx(torch.ones((), dtype=torch.bool, device=root.context.binding.device)))
        points = bounded.where_possible(conditions)
        subscripts = [points.frame.value(equation.subscripts[d], points.live()) for d in dimensions_of(equation, group)]
        yield bounded, points, subscripts


def _kept_points(
    root: Frame, equation: Equation, group: Group, shape: tuple[int, ...], grid: Grid
) -> Iterator[tuple[list[Tensor], Approx]]:
    for _, points, subscripts in _blocks(root, equation, group):
        assert points.inside is not None
        keep = points.inside.possibly
        for dimension, subscript in zip(dimensions_of(equation, group), subscripts, strict=True):
            # A doubtful subscript may land in the grid, and an illegal one must be reported.
            odd = (subscript.radius > 0) | ~locate(None, shape[dimension], subscript.value)[1]
            odd = odd if subscript.fault is None else odd | (subscript.fault > 0)
            keep = keep & (odd | locate(grid[dimension], shape[dimension], subscript.value)[1])
        if points.inside.fault is not None:
            keep = keep | (points.inside.fault > 0)

        def pick(values: Tensor, mask: Tensor = keep.expand(points.frame.shape)) -> Tensor:  # noqa: B008
            return values.expand(mask.shape)[mask]

        yield [pick(points.frame.indices[index]) for index in group], points.inside.map(pick)


def _example_targets(
    root: Frame, equation: Equation, group: Group, shape: tuple[int, ...], count: int, rng: random.Random
) -> list[list[int]]:
    """The coordinates of `count` points that write, and of a few that the predicate keeps from writing."""
    written: list[list[int]] = []
    skipped: list[list[int]] = []
    for bounded, points, subscripts in _blocks(root, equation, group):
        assert bounded.inside is not None and points.inside is not None
        legal = bounded.inside.value
        for dimension, subscript in zip(dimensions_of(equation, group), subscripts, strict=True):
            legal = legal & locate(None, shape[dimension], subscript.value)[1]
        for examples, mask in ((written, legal & points.inside.value), (skipped, legal & ~points.inside.value)):
            mask = mask.expand(points.frame.shape)
            found = [subscript.value.expand(mask.shape)[mask] for subscript in subscripts]
            chosen = torch.tensor(_spread(len(found[0]), count, rng), dtype=torch.int64, device=mask.device)
            examples += torch.stack([each[chosen] for each in found], dim=1).tolist()
    return [
        examples[position]
        for examples, share in ((written, count), (skipped, math.ceil(count / 4)))
        for position in _spread(len(examples), share, rng)
    ]


def _spread(size: int, count: int, rng: random.Random) -> list[int]:
    """One random position from each of `count` equal stretches, so that no long run is missed."""
    count = min(count, size)
    edges = [size * part // count for part in range(count + 1)] if count > 0 else []
    return [rng.randrange(start, stop) for start, stop in itertools.pairwise(edges)]
