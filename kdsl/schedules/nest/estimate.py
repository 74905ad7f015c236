"""The time of a loop nest's launch: the greatest of its times in DRAM, in the caches, in issue slots and in waiting."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property

from kdsl.analysis.contraction import is_matmul
from kdsl.cost.instructions import instructions
from kdsl.cost.model import Estimate, Limit, fitted, in_microseconds, overlapped, rate
from kdsl.schedules.nest import traffic
from kdsl.schedules.nest.extents import footprints, largest_loads, loop_steps, tile_fill
from kdsl.schedules.nest.loops import Block, build_nest, computed_in
from kdsl.schedules.nest.traffic import if_present
from kdsl.schedules.plan import BoundsCheck, Launch
from kdsl.semantics import build
from kdsl.semantics.expr import F32, Expr, Index, Load, Reduce, Tensor
from kdsl.semantics.formula import Formula, cdiv, config, gpu, largest, maximum, minimum, type_bytes, where
from kdsl.semantics.guards import when_used

_MOST_PROGRAMS = 32  # that an SM holds
_MOST_REGISTERS, _BASE_REGISTERS = 255, 16  # of a thread
_SCHEDULERS = 4  # of an SM


def with_estimate(launch: Launch) -> Launch:
    return replace(launch, estimate=_Model(launch).estimate())


@dataclass(frozen=True)
class _Level:
    """The work that is done once in each step of these loops."""

    loops: tuple[Index, ...]
    nodes: list[Expr]
    stores: list[Load]
    results: list[Reduce]  # those that are reduced across lanes here
    carried: list[Reduce]  # those that take in a tile here

    @property
    def loads(self) -> list[Load]:
        return [node for node in self.nodes if isinstance(node, Load)]


def _levels(
    block: Block, launch: Launch, around: tuple[_Level, ...] = (), index: Index | None = None
) -> Iterator[_Level]:
    """A node belongs to the innermost loop that it varies in, since it is hoisted out of the others."""
    fusion, loops = launch.fusion, (*around[-1].loops, index) if index else ()
    stores = [each.destination for each in block.stores if not isinstance(each, BoundsCheck)]
    finished = [reducer for loop in block.loops for reducer in loop.reducers]
    levels = (*around, own := _Level(loops, [], stores, finished, list(block.updates)))
    for node in computed_in(block, fusion):
        level = next(each for each in reversed(levels) if not each.loops or each.loops[-1] in node.reach)
        if node not in level.nodes and not (isinstance(node, Reduce) and fusion.looped(node)):
            level.nodes.append(node)
            level.results.extend([node] if isinstance(node, Reduce) else [])
    for loop in block.loops:
        yield from _levels(loop.body, launch, levels, loop.index)
    yield own


class _Model:
    """Amounts are for one program, and times in cycles, unless they say otherwise."""

    def __init__(self, launch: Launch) -> None:
        self.launch, self.fusion = launch, launch.fusion
        self.levels = list(_levels(build_nest(launch.fusion), launch))
        self.uses = when_used(launch.fusion.equations, lambda node: instructions(node) > 1, longest=0)
        self.threads = launch.warps * gpu.warp_size
        self.programs = build.product(map(launch.tile_count, launch.fusion.grid))
        self.per_sm = cdiv(self.programs, gpu.sms)

    def estimate(self) -> Estimate:
        matmul = next(filter(is_matmul, self.fusion.reducers), None)
        largest_load = next(iter(largest_loads(self.fusion)), None)
        issue = self.per_sm * self.threads * self.instructions * fitted.nest_issue / rate.lanes
        limits = (
            Limit("it moves more bytes than the kernel's arguments have", self.dram_bytes / rate.memory, largest_load),
            Limit(
                "its tiles read memory in short runs, or read it many times",
                in_microseconds(self.per_sm * self.cache_bytes / fitted.nest_cache_bytes),
                largest_load,
            ),
            Limit(
                "a matmul misses the tensor cores" if matmul else "it needs many instructions for each element",
                in_microseconds(issue),
                matmul,
            ),
            Limit(
                "too few loads are in flight, since its programs are few or run long loops",
                in_microseconds(maximum(self.per_sm / self.resident, 1) * self.latency),
                next(iter(self.fusion.reducers), None),
            ),
            Limit("it has very many small programs", in_microseconds(self.programs * fitted.nest_dispatch)),
        )
        fixed = in_microseconds(fitted.nest_launch + fitted.nest_warp_start * self.launch.warps)
        return Estimate(fixed + overlapped(*(each.microseconds for each in limits)), limits)

    def steps(self, level: _Level) -> Formula:
        return build.product(loop_steps(index, self.launch) for index in level.loops)

    def tiled(self, indices: Iterable[Index]) -> list[Index]:
        wanted = set(indices)
        return [index for index in self.launch.tiling.dimensions if index in wanted]

    def elements(self, indices: Iterable[Index]) -> Formula:
        return build.product(self.launch.tiles[index] for index in self.tiled(indices))

    def per_thread(self, indices: Iterable[Index]) -> Formula:
        return cdiv(self.elements(indices), self.threads)

    def over_levels(self, amounts: Iterable[Formula]) -> Formula:
        return build.total(self.steps(level) * each for level, each in zip(self.levels, amounts, strict=True))

    @cached_property
    def registers(self) -> Formula:
        """Of a thread: its share of the tiles that are loaded or carried at one time."""

        def live(level: _Level) -> Formula:
            loaded = build.total(if_present(each.tensor, self.per_thread(each.reach)) for each in level.loads)
            carried = build.total(self.per_thread((*each.reach, *each.indices)) for each in level.carried)
            return fitted.nest_registers * loaded + carried

        *inner, top = map(live, self.levels)
        return _BASE_REGISTERS + top + largest(inner)

    @cached_property
    def kept_registers(self) -> Formula:
        return minimum(self.registers, _MOST_REGISTERS, rate.registers / self.threads)

    @cached_property
    def resident(self) -> Formula:
        """The programs that share an SM."""
        by_registers = rate.registers // (self.kept_registers * self.threads)
        return maximum(minimum(by_registers, rate.threads // self.threads, _MOST_PROGRAMS), 1)

    def moved_bytes(self, access: Load) -> Formula:
        fill = build.product(tile_fill(index, self.launch) for index in self.tiled(access.reach))
        return fill * type_bytes(access.tensor.element) * traffic.sector_waste(access, self.launch)

    @cached_property
    def cache_bytes(self) -> Formula:
        moved = self.over_levels(
            build.total(if_present(each.tensor, self.moved_bytes(each)) for each in (*level.loads, *level.stores))
            for level in self.levels
        )
        spilled = (self.registers - self.kept_registers) * self.threads * largest(map(self.steps, self.levels))
        return moved + fitted.nest_spill_bytes * spilled

    @cached_property
    def dram_bytes(self) -> Formula:
        """Of all the programs. Scratch that fits stays in L2, and so does a row that is soon read again."""
        loads = [load for level in self.levels for load in level.loads]
        stores = [store for level in self.levels for store in level.stores]
        room, total = fitted.nest_l2_share * rate.l2_bytes, []
        for accesses in (loads, stores):
            by_tensor: dict[Tensor, list[Load]] = {}
            for access in accesses:
                by_tensor.setdefault(access.tensor, []).append(access)
            for tensor, own in by_tensor.items():
                distinct = traffic.distinct_bytes(tensor, dict.fromkeys(own), self.fusion)
                moved = maximum(distinct - room, 0) if tensor.role == "scratch" else distinct
                if passes := max(map(own.count, own)) - 1:
                    under_way = distinct * minimum(self.resident / self.per_sm, 1)
                    moved += passes * distinct * maximum(1 - room / under_way, 0)
                total.append(if_present(tensor, moved))
        return fitted.nest_dram * build.total(total)

    @cached_property
    def instructions(self) -> Formula:
        """Of a thread."""
        return fitted.nest_prologue + self.over_levels(map(self.instructions_in, self.levels))

    def instructions_in(self, level: _Level) -> Formula:
        counts: dict[Formula, Counter[Formula]] = {}  # by the elements of a thread, then by the options that need them
        for node in (*level.nodes, *level.carried):
            indices, count = (
                (node.reach.union(node.indices), _per_term(node))
                if isinstance(node, Reduce)
                else (node.reach, instructions(node))
            )
            options = build.all_of(each for each in self.uses.get(node, ()) if each.is_static)
            counts.setdefault(self.per_thread(indices), Counter())[options] += count
        accesses = build.total(
            if_present(each.tensor, cdiv(self.per_thread(each.reach), traffic.vector_length(each, self.launch)))
            for each in (*level.loads, *level.stores)
        )
        arithmetic = build.total(
            elements * build.total(where(options, count, 0) for options, count in own.items())
            for elements, own in counts.items()
        )
        shuffles = build.total(map(self.shuffles, level.results))
        return arithmetic + fitted.nest_access * accesses + fitted.nest_shuffle * shuffles

    @cached_property
    def vector(self) -> Formula:
        """The neighbouring elements that a thread has."""
        loads = largest_loads(self.fusion)[:1]
        widest = largest(if_present(each.tensor, traffic.vector_length(each, self.launch)) for each in loads)
        share = cdiv(largest(footprints(self.launch.tiling, self.launch.tiles)), self.threads)
        return maximum(minimum(widest, share), 1)

    def threads_along(self, reducer: Reduce) -> Formula:
        """Triton lays threads out from a tile's last dimension."""
        dimensions, points = self.launch.tiling.dimensions, self.elements(reducer.indices)
        last = max(dimensions[index] for index in reducer.indices)
        inside = [index for index in self.tiled(reducer.reach) if dimensions[index] > last]
        if not inside:
            return minimum(self.threads, cdiv(points, self.vector))
        return minimum(points, cdiv(self.threads * self.vector, self.elements(inside)))

    def shuffles(self, reducer: Reduce) -> Formula:
        along = self.threads_along(reducer)
        return cdiv(self.elements(reducer.reach) * along, self.threads) * build.apply("log2", along)

    @cached_property
    def latency(self) -> Formula:
        """Of a program that has an SM to itself."""

        def waits(level: _Level) -> Formula:
            trips = max(map(traffic.dependent_loads, level.loads), default=0)
            wait = trips * fitted.nest_memory_latency
            if level.loops and "stages" in self.launch.knobs:
                wait = where(config.stages > 1, wait * fitted.nest_pipelined / (config.stages - 1), wait)
            depth = build.total(build.apply("log2", self.threads_along(each)) for each in level.results)
            return wait + fitted.nest_shuffle_latency * depth

        issue = self.instructions * maximum(self.launch.warps / _SCHEDULERS, fitted.nest_instruction_latency)
        return self.over_levels(map(waits, self.levels)) + issue + self.cache_bytes / fitted.nest_cache_bytes


def _per_term(reducer: Reduce) -> int:
    online = {"sum_of_exp": 12, "first_at_max": 6, "deviations": 6}
    return online.get(reducer.kind, 1 if reducer.types == F32 else 2)
