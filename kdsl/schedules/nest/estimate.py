"""The time of a loop nest's launch, from its times in DRAM, in the caches, in issue slots and in waiting."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from functools import cached_property

from kdsl.analysis.contraction import is_matmul
from kdsl.cost.instructions import instructions
from kdsl.cost.model import Estimate, Limit, fitted, in_microseconds, overlapped, rate
from kdsl.schedules.nest import selection, traffic
from kdsl.schedules.nest.extents import largest_loads, longest_to_typical, loop_steps
from kdsl.schedules.nest.levels import Level, levels_of
from kdsl.schedules.nest.taps import clamped_loads, unrolled_steps
from kdsl.schedules.nest.threads import Threads
from kdsl.schedules.nest.traffic import if_present
from kdsl.schedules.plan import Launch
from kdsl.semantics import build
from kdsl.semantics.expr import ONE, ZERO, Const, Expr, Index, Load, Reduce, Tensor
from kdsl.semantics.formula import Formula, cdiv, config, equal, gpu, largest, maximum, minimum, type_bytes, where
from kdsl.semantics.guards import when_used
from kdsl.transforms.selection import Nth

_MOST_PROGRAMS, _SCHEDULERS = 32, 4  # of an SM
_MOST_REGISTERS, _BASE_REGISTERS = 255, 16  # of a thread
_FOR_A_CLAMPED_LOAD = 12  # issue slots, since an SM takes a warp's load only every third cycle
_CARRIES = {"first_at_max": 2}  # registers for each lane, if not 1
_FOR_EACH_TERM = {"sum_of_exp": 8, "first_at_max": 6, "deviations": 5, "count": 0}  # instructions, if not 2


def with_estimate(launch: Launch, read_before: Collection[Tensor] = ()) -> Launch:
    """`read_before` are the tensors that the variant's earlier launches read, and so may have left in L2."""
    return replace(launch, estimate=_Model(launch, read_before).estimate())


class _Model:
    """Amounts are for one program, and times are in cycles, unless they say otherwise."""

    def __init__(self, launch: Launch, read_before: Collection[Tensor]) -> None:
        self.launch, self.fusion, self.read_before = launch, launch.fusion, read_before
        self.levels, self.threads = levels_of(launch.fusion), Threads(launch)
        self.clamped = set(clamped_loads(launch.fusion, launch.tiling))
        self.uses = when_used(launch.fusion.equations, lambda node: instructions(node) > 1, longest=0)
        self.programs = build.product(map(launch.tile_count, launch.fusion.grid))
        self.per_sm = cdiv(self.programs, gpu.sms)

    def estimate(self) -> Estimate:
        limits = tuple(self.limits())
        fixed = in_microseconds(fitted.nest_launch + fitted.nest_warp_start * self.launch.warps)
        dram, caches, issue, waiting, dispatch = (each.microseconds for each in limits)
        in_turn = fitted.nest_not_overlapped * (caches + issue + dispatch)
        return Estimate(fixed + overlapped(dram, caches, issue, waiting, dispatch) + in_turn, limits)

    def limits(self) -> Iterator[Limit]:
        load, reducer = (next(iter(each), None) for each in (largest_loads(self.fusion), self.fusion.reducers))
        yield Limit("it moves more bytes than its arguments have", self.dram_bytes / rate.memory, load)
        caches = in_microseconds(self.per_sm * self.cache_time)
        yield Limit("its tiles read or write memory in short runs, or read it many times", caches, load)
        issue = in_microseconds(self.per_sm * self.threads.count * self.instructions / rate.lanes)
        matmul = next(filter(is_matmul, self.fusion.reducers), None)
        cause = "a matmul misses the tensor cores" if matmul else "it needs many instructions for each element"
        yield Limit(cause, issue, matmul)
        loops = dict.fromkeys(index for level in self.levels for index in level.loops)
        waves = maximum(self.per_sm / self.resident, largest(map(longest_to_typical, loops)))
        cause = "too few loads are in flight, since its programs are few or run long loops"
        # The first loads find their data prefetched, and the GPU idle. The others queue.
        queueing = maximum(waves * self.round_trips - 1, 0) * fitted.nest_queueing
        yield Limit(cause, in_microseconds(waves * self.latency + queueing), reducer)
        yield Limit("it has very many small programs", in_microseconds(self.programs * fitted.nest_dispatch))

    def steps(self, level: Level) -> Formula:
        return build.product(loop_steps(index, self.launch) for index in level.loops) * level.passes

    def in_all_steps(self, amount: Callable[[Level], Formula]) -> Formula:
        return build.total(self.steps(level) * amount(level) for level in self.levels)

    def stages(self, level: Level) -> Formula:
        """Triton pipelines an innermost loop's loads if they are of four bytes or more."""
        is_innermost = level.loops and not any(other.loops[:-1] == level.loops for other in self.levels)
        if not is_innermost or not level.loads or "stages" not in self.launch.knobs:
            return ONE
        return where(self.threads.vector > 1, config.stages, 1)

    @cached_property
    def registers(self) -> Formula:
        """Of a thread: its share of the tiles that are loaded or carried at one time. A vector stays packed."""

        def loaded(load: Load) -> Formula:
            packed = type_bytes(load.tensor.element) / 4
            each = where(self.threads.vector_of(load) > 1, packed, fitted.nest_scalar_registers)
            return if_present(load.tensor, each * self.threads.share(load.reach))

        def live(level: Level) -> Formula:
            # An online softmax adds up a thread's lanes as it goes.
            by_lane = (each for each in level.carried if each.kind not in ("max", "sum_of_exp"))
            carried = build.total(_CARRIES.get(each.kind, 1) * self.threads.share(_span(each)) for each in by_lane)
            widest = largest(self.threads.share(each.reach) for each in level.accesses)
            return build.total(map(loaded, level.loads)) + carried + fitted.nest_registers * widest

        *inner, top = map(live, self.levels)
        return _BASE_REGISTERS + top + largest(inner)

    @cached_property
    def kept_registers(self) -> Formula:
        return minimum(self.registers, _MOST_REGISTERS, rate.registers / self.threads.count)

    @cached_property
    def resident(self) -> Formula:
        """The programs that share an SM."""
        threads = minimum(rate.registers / self.kept_registers, rate.threads)
        buffers = largest((self.stages(level) - 1) * self.loaded_bytes(level) for level in self.levels)
        return maximum(minimum(threads / self.threads.count, gpu.shared_bytes / maximum(buffers, 1), _MOST_PROGRAMS), 1)

    def loaded_bytes(self, level: Level) -> Formula:
        return build.total(if_present(each.tensor, traffic.tile_bytes(each, self.launch)) for each in level.loads)

    @cached_property
    def cache_time(self) -> Formula:
        """Each run of neighbouring elements is a request of its own, which costs as much as some more bytes."""

        def cost(access: Load, overhead: Formula) -> Formula:
            run = traffic.run_bytes(access, self.launch)
            return if_present(access.tensor, traffic.tile_bytes(access, self.launch) * (1 + overhead / run))

        def in_level(level: Level) -> Formula:
            loads = (
                cost(each, fitted.nest_load_run) * self.miss_share(each) / self.sharing(each, level)
                for each in level.loads
            )
            return build.total((*loads, *(cost(each, fitted.nest_store_run) for each in level.stores)))

        spilled = (self.registers - self.kept_registers) * self.threads.count * largest(map(self.steps, self.levels))
        return (self.in_all_steps(in_level) + fitted.nest_spill_bytes * spilled) / fitted.nest_sm_bytes

    def miss_share(self, load: Load) -> Formula:
        """What a load costs beside one from L2. Windows that overlap, and small tensors that are shared, hit in L1."""
        if traffic.overlaps_others(load, self.fusion) or load in self.clamped:
            return fitted.nest_l1_hit
        if load.reach.issuperset(self.fusion.grid):
            return ONE
        return where(
            traffic.distinct_bytes(load.tensor, [load], self.fusion) <= gpu.shared_bytes // 2, fitted.nest_l1_hit, 1
        )

    @cached_property
    def dram_bytes(self) -> Formula:
        """Of all the programs. What fits in L2 stays there: scratch, and what is soon read again."""
        room = fitted.nest_l2_share * rate.l2_bytes
        if "cache" in self.launch.knobs:  # what is marked evict-first takes none
            room *= where(equal(config.cache, "bypass"), fitted.nest_l2_bypassed, 1)

        def moved(tensor: Tensor, accesses: list[Load]) -> Formula:
            own = [each for each in accesses if each.tensor == tensor]
            distinct = traffic.distinct_bytes(tensor, dict.fromkeys(own), self.fusion)
            is_cached = tensor.role == "scratch" or tensor in self.read_before
            first = distinct * _missed(room, distinct) if is_cached else distinct
            if not (later_passes := max(map(own.count, own)) - 1):
                return first
            return first + later_passes * distinct * _missed(room, distinct * minimum(self.resident / self.per_sm, 1))

        def of(accesses: list[Load]) -> Formula:
            tensors = dict.fromkeys(each.tensor for each in accesses)
            return build.total(if_present(tensor, moved(tensor, accesses)) for tensor in tensors)

        loads = [each for level in self.levels for each in level.loads]
        return fitted.nest_dram * (of(loads) + of([each for level in self.levels for each in level.stores]))

    @cached_property
    def instructions(self) -> Formula:
        """Of a thread."""
        return fitted.nest_prologue + self.in_all_steps(self.instructions_in)

    def instructions_in(self, level: Level) -> Formula:
        counts: dict[Formula, dict[Formula, Formula]] = {}  # by a thread's elements, then by the options that need them
        for node in (*level.nodes, *level.carried):
            options = build.all_of(each for each in self.uses.get(node, ()) if each.is_static)
            count = _FOR_EACH_TERM.get(node.kind, 2) if isinstance(node, Reduce) else instructions(node)
            cost = selection.term_instructions(node, self.launch) if isinstance(node, Nth) else Const(count)
            own = counts.setdefault(self.threads.share(_span(node)), {})
            own[options] = own.get(options, ZERO) + cost
        arithmetic = (share * build.total(where(*each, 0) for each in own.items()) for share, own in counts.items())
        accesses = (
            if_present(each.tensor, self.access_instructions(each) / self.sharing(each, level))
            for each in level.accesses
        )
        loop = fitted.nest_step / self.unrolled(level) if level.loops else ZERO
        loop += where(self.stages(level) > 1, fitted.nest_staged * len(level.loads), 0)
        reductions = build.total(map(self.reduction_instructions, level.results))
        return fitted.nest_issue * build.total(arithmetic) + build.total(accesses) + reductions + loop

    def access_instructions(self, access: Load) -> Formula:
        """A tile whose vectors are not those of the largest goes through shared memory, to change its layout."""
        share, vector = self.threads.share(access.reach), self.threads.vector_of(access)
        if access in self.clamped:
            return _FOR_A_CLAMPED_LOAD * share
        count = fitted.nest_access * cdiv(share, vector)
        if self.launch.peeling and access in self.launch.peeling.accesses:
            count += where(self.launch.peeling.vector > 1, fitted.nest_peeled * share, 0)
        if access in largest_loads(self.fusion)[:1] or not access.reach:
            return count
        own = minimum(vector, cdiv(traffic.tile_elements(access, self.launch), self.threads.count))
        is_alike = equal(own, self.threads.vector) if traffic.runs_along_last(access, self.launch) else equal(own, 0)
        return count + where(is_alike, 0, fitted.nest_conversion + fitted.nest_converted * share)

    def reduction_instructions(self, reducer: Reduce) -> Formula:
        """Shuffles within a warp, and then shared memory between warps."""
        within, along = (self.threads.along(reducer.indices, each) for each in (gpu.warp_size, self.threads.count))
        each = fitted.nest_shuffle * build.apply("log2", within) + where(along > within, fitted.nest_across_warps, 0)
        return self.threads.share(reducer.reach) * each * selection.crossings(reducer, self.launch)

    def sharing(self, access: Load, level: Level) -> Formula:
        """In an unrolled loop, a window that is a step behind another adds one load to those of all the steps."""
        is_shared = level.loops and access in level.loads and traffic.is_shifted(access, self.fusion)
        return unrolled_steps(level.loops[-1], self.launch) or ONE if is_shared else ONE

    def unrolled(self, level: Level) -> Formula:
        return build.product(unrolled_steps(index, self.launch) or ONE for index in level.loops)

    @cached_property
    def round_trips(self) -> Formula:
        """To memory, one after another."""

        def in_level(level: Level) -> Formula:
            in_flight = self.unrolled(level) * (1 + fitted.nest_pipelined * (self.stages(level) - 1))
            return max(map(traffic.dependent_loads, level.loads), default=0) / in_flight

        return self.in_all_steps(in_level)

    @cached_property
    def latency(self) -> Formula:
        """Of a program that has an SM to itself."""

        def shuffles(level: Level) -> Formula:
            depths = {each: build.apply("log2", self.threads.along(each.indices)) for each in level.results}
            return build.total(depth * selection.crossings(each, self.launch) for each, depth in depths.items())

        waits = (
            self.round_trips * fitted.nest_memory_latency + self.in_all_steps(shuffles) * fitted.nest_shuffle_latency
        )
        issue = self.instructions * maximum(self.launch.warps / _SCHEDULERS, fitted.nest_instruction_latency)
        return waits + issue + self.cache_time


def _span(node: Expr) -> frozenset[Index]:
    return selection.term_span(node) if isinstance(node, Reduce) else node.reach


def _missed(room: Formula, used: Formula) -> Formula:
    """The share of so many bytes that a cache has lost by the time that they are needed again."""
    return maximum(1 - room / maximum(used, 1), 0)
