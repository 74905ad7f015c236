"""How Triton shares a loop nest's tiles among threads: a vector each along the last dimension, and then outwards."""

import functools
from collections.abc import Iterable, Iterator

from kdsl.schedules.nest import traffic
from kdsl.schedules.nest.extents import covered_lanes, footprints, largest_loads
from kdsl.schedules.plan import Launch
from kdsl.semantics import build
from kdsl.semantics.expr import Index, Load
from kdsl.semantics.formula import Formula, cdiv, gpu, largest, maximum, minimum


class Threads:
    def __init__(self, launch: Launch) -> None:
        self._launch, self.count = launch, launch.warps * gpu.warp_size
        self.vector_of = functools.cache(functools.partial(traffic.vector_length, launch=launch))
        self._along = functools.cache(self._threads_along)
        accesses = largest_loads(launch.fusion)[:1] or launch.fusion.accesses[:1]
        widest = largest(traffic.if_present(each.tensor, self.vector_of(each)) for each in accesses)
        imposed = (traffic.tile_elements(each, launch) for each in gemv_vectors(launch))
        tiles = (largest(footprints(launch.tiling, launch.tiles)), *imposed)
        self.vector = maximum(minimum(widest, minimum(*tiles) // self.count), 1)

    def along(self, indices: Iterable[Index], among: Formula | None = None) -> Formula:
        """How many threads have different points of these indices, of all or `among` the first so many."""
        return build.product(
            self._along(index, self.count if among is None else among) for index in self._tiled(indices)
        )

    def share(self, indices: Iterable[Index]) -> Formula:
        """The elements that a thread has of a value over these indices."""
        lanes = ((covered_lanes(index, self._launch), self._along(index, self.count)) for index in self._tiled(indices))
        return build.product(cdiv(*each) for each in lanes)

    def _tiled(self, indices: Iterable[Index]) -> list[Index]:
        wanted = set(indices)
        return [index for index in self._launch.tiling.dimensions if index in wanted]

    def _threads_along(self, index: Index, threads: Formula) -> Formula:
        tiles, found = self._launch.tiles, self._launch.tiling.footprints
        footprint = next((each for each in found if index in each), (index,))  # a sum may only count its points
        if inside := footprint[footprint.index(index) + 1 :]:
            return minimum(tiles[index], cdiv(threads * self.vector, build.product(tiles[each] for each in inside)))
        return minimum(threads, cdiv(tiles[index], self.vector))


def gemv_vectors(launch: Launch) -> Iterator[Load]:
    """Loads such as a GEMV's vector. With no store to go by, Triton gives the matrix their layout."""
    fusion = launch.fusion
    for load in (each for each in fusion.loads if len(each.reach) == 1 and traffic.runs_along_last(each, launch)):
        if not any(load.reach.intersection(equation.indices) for equation in fusion.equations):
            yield load
