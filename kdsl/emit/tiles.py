"""The shapes of a launch's tiles, as Triton text."""

from collections.abc import Iterable

from kdsl.emit.formula_text import extent, formula
from kdsl.emit.parameters import Parameters
from kdsl.schedules.plan import Launch, is_part
from kdsl.semantics.expr import ZERO, Index, Reduce


class Tiles:
    def __init__(self, launch: Launch, parameters: Parameters) -> None:
        self._launch = launch
        self._dimensions = launch.tiling.dimensions
        self._parameters = parameters
        self.resized: dict[Index, str] = {}  # the names of sizes that the function itself works out

    def block(self, index: Index) -> str:
        if index in self.resized:
            return self.resized[index]
        size = self._launch.tiles[index]
        knob = formula(size).removeprefix("tile.")
        name = knob if knob != formula(size) and knob.isidentifier() else index.name
        return self._parameters.constant(f"BLOCK_{name.upper()}", size)

    def placement(self, index: Index) -> str:
        """The subscript that lays a range along the index's dimension."""
        slices = [":" if each == self._dimensions[index] else "None" for each in range(self._launch.tiling.rank)]
        return f"[{', '.join(slices)}]" if len(slices) > 1 else ""

    def shape(self, indices: Iterable[Index], *further: str, last: str | None = None) -> str:
        sizes = ["1"] * self._launch.tiling.rank
        for index in self.tiled(indices):
            sizes[self._dimensions[index]] = self.block(index)
        if last is not None:
            sizes[-1] = last
        sizes += further
        return f"({', '.join(sizes)}{',' * (len(sizes) == 1)})"

    def reduced_dimensions(self, reducer: Reduce) -> tuple[int, ...]:
        return tuple(sorted((self._dimensions[index] for index in reducer.indices), reverse=True))

    def runs_along_memory(self, reducer: Reduce) -> bool:
        """Over one index, in the last dimension, whose range starts at 0 and is known on the host."""
        tiling, (index, *others) = self._launch.tiling, reducer.indices
        is_last = not others and index in tiling.contiguous and self._dimensions[index] == tiling.rank - 1
        return is_last and index.lo is ZERO and index.hi.is_static

    def peaks(self, index: Index) -> str:
        """How many running maxima a tile keeps: two in each thread, if that holds many elements in aligned runs."""
        # `kl.add_exponentials` takes runs of four, so the tile must be a multiple of four times this.
        threads = f"{self._launch.warps} * gpu.warp_size"
        has_runs = f"{self._launch.tiles[index]} >= 32 * {threads} and divides(16, {extent(index)})"
        return self._parameters.constant("PEAKS", f"2 * {threads} if {has_runs} else 1")

    def may_force_its_layout(self, reducer: Reduce) -> bool:
        """Whether Triton may lay a larger tile out as it does this result.

        It does with one of several sums of parts, and with a row that lies along the same dimension as a group.
        """
        fusion, own = self._launch.fusion, self.reduced_dimensions(reducer)
        if self._launch.body is not None:
            return False
        if any(map(is_part, reducer.indices)):
            sums = [each for each in fusion.reducers if each.kind == "sum" and each.indices == reducer.indices]
            return fusion.purpose != "merge" and reducer in sums and len(sums) > 1
        groups = (each for each in fusion.reducers if reducer.reach < each.reach and each.indices != reducer.indices)
        return any(self.reduced_dimensions(each) == own for each in groups)

    def in_order(self, indices: Iterable[Index]) -> list[Index]:
        """Scalars first, then from the outermost dimension in."""
        wanted = set(indices)
        found = (index for index in self._launch.fusion.indices if index in wanted)
        return sorted(found, key=lambda index: self._dimensions.get(index, -1))

    def tiled(self, indices: Iterable[Index]) -> list[Index]:
        return [index for index in self.in_order(indices) if index in self._dimensions]
