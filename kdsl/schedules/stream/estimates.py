"""How long a stream's launches take. Times are in cycles of one SM, unless they say otherwise.

A step through the keys needs the tensor cores, the other lanes and loads from L2. A warp group does the first two in
turn, so an SM is busy only if several share it. The keys and values must also come from memory once.
"""

from collections.abc import Mapping
from functools import cached_property

from kdsl.analysis.operands import element_in_attention
from kdsl.cost.model import Estimate, Limit, fitted, in_microseconds, overlapped, rate
from kdsl.schedules.plan import RESERVED_BYTES, THREADS
from kdsl.schedules.stream import geometry, work
from kdsl.schedules.stream.body import HopperStream, LatentStream, PortableStream, Stream
from kdsl.schedules.stream.geometry import COLUMNS, KEY_BYTES, QUERY_BYTES, ROWS, STAGED_BYTES, WIDTH, Tiles
from kdsl.semantics import build
from kdsl.semantics.expr import ONE, Const, Expr, Index, Tensor
from kdsl.semantics.formula import Formula, cdiv, config, equal, gpu, maximum, minimum, type_bytes, where

_SCHEDULERS = 4  # of an SM, each with a quarter of its lanes and tensor cores
_SPARE_REGISTERS = 66, 48  # of a thread, with wgmma and without: addresses, bounds, row statistics and rounded weights
_RECOMPUTED_REGISTERS = 32  # that ptxas saves under a cap before it spills
_HELD_QUERIES = 96  # registers; the rest of them come from shared memory at each step
_SPLIT_F32 = 6  # an f32 dot is three of tf32, at half the rate
_LEAST_RUN = 128  # of the keys that a sparse mask is taken to keep together
_SEARCH_LOADS = 3  # one after another, to find a segment and its bounds

_MMA = "its dots keep the tensor cores busy, padding and masked scores included"
_SCORES = "working out its scores and weights takes many instructions"
_NARROW = "its keys, values or bias are loaded one element at a time"
_COMPUTED = "its operands are worked out again for each tile"
_SPILLS = "its tiles spill registers"
_LATENCY = "too few programs share an SM to hide the latency of each step"
_L2 = "each tile of rows loads the keys and values again"
_MEMORY = "it reads its operands from memory many times"

Times = Mapping[str, Formula]  # by cause


def portable_estimate(body: PortableStream, tiles: Tiles, split: Formula) -> Estimate:
    model = _Portable(body.stream, tiles, split, geometry.uses_tma(body.tma_loads))
    return model.estimate(where(build.any_of(body.by_pairs.values()), fitted.stream_paired, fitted.stream_computed))


def deep_estimate(stream: Stream, tiles: Tiles, split: Formula) -> Estimate:
    """A step is a GEMM's loop over K, which loads the rows' operand too, and then the reductions of its tile."""
    depth = tiles[stream.dots[0].main.feature]
    whole = {dot.main.feature: cdiv(build.length(dot.main.feature), depth) * depth for dot in stream.dots}
    model = _Model(stream, tiles | whole, split, with_rest=False)
    operands = model.queries * model.rows + model.keys * model.columns
    is_wgmma = (gpu.capability >= 90) & (model.rows >= 64) & (config.warps >= 4)
    step = {
        _MMA: model.mma * where(is_wgmma, 1.0, fitted.stream_mma_sync),
        _SCORES: model.scores / rate.lanes + fitted.stream_deep_step,
        _NARROW: operands.narrow_loads * fitted.stream_narrow / rate.lanes,
        _COMPUTED: operands.instructions / rate.lanes,
    }
    loads = model.steps_of_an_sm * _from_l2(operands.bytes) * fitted.stream_deep_l2
    fixed = fitted.stream_launch + model.turns(1) * fitted.stream_deep_program
    return model.combined(fixed, step, {"each tile loads both operands again": loads})


def hopper_estimate(body: HopperStream, tiles: Tiles, widened: Formula, tma_result: Formula) -> Estimate:
    """Each consumer's softmax runs beside the others' wgmmas. The producer widens so many elements for each key."""
    widths = {rest.feature: rest.start + rest.width for rest in (body.keys[-1], body.values[-1])}
    model = _Model(body.stream, tiles | widths, ONE, with_rest=False)
    mma = model.mma * KEY_BYTES / (2 * build.total(each.width for each in (*body.keys, *body.values)))  # fp8 takes half
    maxima = model.rows * model.columns * where(body.speculates, 0.0, fitted.stream_hopper_maximum)
    lanes = (model.scores + maxima) / rate.lanes
    own = (
        (mma * fitted.stream_consumer_mma + lanes * fitted.stream_consumer_lanes) * tiles[body.stream.row] / model.rows
    )
    loads = _from_l2(model.loaded) * where(geometry.uses_tma(body.tma_loads), 1.0, fitted.stream_hopper_pointers)
    # A consumer loads a bias itself, an element at a time and with nothing to hide the wait.
    bias = model.bias_loads(is_aligned=False)
    if body.stream.spans.blocks:  # and likewise the mask of a tile that spans several blocks
        bias += where(geometry.tiles_fit_blocks(body.stream, model.rows), 0.0, fitted.stream_hopper_blocks)
    step = {
        _SCORES: lanes * fitted.stream_hopper_lanes,
        _LATENCY: own + fitted.stream_consumer_step + model.bias_latency,
        _L2: loads + model.columns * widened * fitted.stream_hopper_widening / rate.lanes,
        _NARROW: model.rows * model.columns * bias / rate.lanes,
    }
    # A tile's first step and its epilogue run once, so each consumer waits for their instructions to be fetched.
    store = where(tma_result, fitted.stream_hopper_tma_store, fitted.stream_hopper_store)
    once = WIDTH * store + model.columns * fitted.stream_hopper_first_step
    tile = fitted.stream_hopper_tile + model.rows * once / rate.lanes
    if body.stream.spans.prepass or body.stream.spans.blocks:  # too long for the rings to hide
        tile += model.search
    fixed = fitted.stream_hopper_launch + model.turns(1) * tile + model.search
    fixed += where(equal(config.grid, "dynamic"), fitted.stream_clear_counter, 0.0)
    beside = {cause: model.steps_of_an_sm * each for cause, each in step.items()}
    return model.combined(fixed, {_MMA: mma * fitted.stream_hopper_wgmma}, beside)


def latent_estimate(body: LatentStream, tiles: Tiles, split: Formula) -> Estimate:
    """A program has an SM to itself, so nothing hides its first loads or its stores."""
    model, rows = _Model(body.stream, tiles, split, with_rest=True), tiles[body.stream.row]
    terms = maximum(model.columns, 32 + model.columns // 2) * KEY_BYTES // 2 + model.columns * WIDTH
    wait = fitted.stream_latent_step + where(geometry.uses_tma(body.tma_loads), 0.0, fitted.stream_latent_pointers)
    step = {_MMA: 2 * rows * terms / rate.mma + wait}
    results = minimum(model.rows, ROWS) * WIDTH * where(split > 1, 4, 2)
    ends = fitted.stream_latent_program + results * fitted.stream_latent_store + model.search
    return model.combined(fitted.stream_launch + model.turns(1) * ends, step, {})


def backward_estimate(
    stream: Stream, tiles: Tiles, split: Formula, members: Formula, dq_sum: Tensor, is_wide: Formula
) -> Estimate:
    """A step has a fifth matmul, and is taken for each member of a group. The scratch for dq is cleared first."""
    model = _Model(stream, tiles, split, with_rest=False)
    step = {
        _MMA: 5 / 4 * model.mma * where(is_wide, fitted.stream_backward_wide, fitted.stream_backward_wgmma),
        _SCORES: model.scores / rate.lanes * fitted.stream_backward_lanes,
        _NARROW: model.rows * model.columns * model.bias_loads(is_aligned=False) / rate.lanes,
    }
    clearing = 2 * fitted.stream_clear_counter + 4 * build.product(dq_sum.shape) / rate.memory * rate.clock
    fixed = fitted.stream_hopper_launch + clearing + model.turns(1) * (fitted.stream_backward_tile + model.search)
    return model.combined(fixed, {cause: members * each for cause, each in step.items()}, {})


def redo_estimate() -> Estimate:
    """It seldom finds a flag."""
    return Estimate(in_microseconds(fitted.stream_launch), ())


def _from_l2(size: Formula) -> Formula:
    return size * fitted.stream_l2 * gpu.sms * rate.clock / rate.l2


class _Model:
    """What the variants have in common. Amounts are for one step of one program."""

    def __init__(self, stream: Stream, tiles: Tiles, split: Formula, with_rest: bool) -> None:
        self.stream, self.tiles, self.split, self.with_rest = stream, tiles, split, with_rest
        self.rows, self.columns = tiles[stream.rows.each], tiles[stream.column]
        self.programs = geometry.busy_programs(stream, self.rows) * split
        pieces, shared = stream.feature_tiles(with_rest), geometry.shared_keys(stream, tiles) if with_rest else {}
        streamed = {node: each for node, each in stream.keys_and_values(with_rest).items() if node not in shared}
        self.queries = work.operand_traffic({each.query: each.feature for each in pieces}, stream.row, tiles)
        self.keys, self.biases = work.operand_traffic(streamed, stream.key, tiles), work.score_traffic(stream)
        self.loaded = self.columns * (self.keys.bytes + minimum(self.rows, ROWS) * self.biases.bytes)
        self.bias_latency = where(self.biases.bytes > 0, fitted.stream_bias_latency, 0.0)
        self._count_steps()

    def _count_steps(self) -> None:
        """A tile's later rows see further than its first, and in a sliding window they also start later."""
        stream, columns, seen, most = self.stream, self.columns, work.MEAN_SEEN, work.MOST_SEEN
        height = minimum(self.rows, ROWS) // maximum(stream.rows_per_step, 1)
        slide = where(most < COLUMNS, height, 0)
        longest = cdiv(minimum(most + slide, COLUMNS), columns)
        visited = where(work.is_sparse(stream), maximum(seen * fitted.stream_density, minimum(seen, _LEAST_RUN)), seen)
        steps = minimum((visited + (maximum(height, columns) + slide) / 2) / columns, longest)
        self.edges = where(most < COLUMNS, 2, 1)  # steps that need a mask
        self.is_uneven = work.is_uneven(stream)
        self.longest = cdiv(longest, self.split)
        self.steps = where(self.is_uneven, maximum(steps / self.split, 1.0), self.longest)

    def turns(self, at_once: Formula | int) -> Formula:
        """How many programs in turn take each of an SM's places. Uneven ones fill the gaps that the others leave."""
        places = at_once * gpu.sms
        return where(self.is_uneven, maximum(self.programs / places, 1.0), cdiv(self.programs, places))

    @cached_property
    def steps_of_an_sm(self) -> Formula:
        """The busiest one's."""
        return maximum((self.turns(1) + where(self.is_uneven, fitted.stream_imbalance, 0.0)) * self.steps, self.longest)

    @cached_property
    def mma(self) -> Formula:
        """At the nominal rate. Under 64 columns, the queries' way from shared memory is what takes the time."""
        keys = self._terms({each.key: each.feature for each in self.stream.feature_tiles(self.with_rest)})
        values = self._terms({each.value: each.feature for each in self.stream.products if each.value and each.feature})
        return 2 * self.rows * (maximum(self.columns, 32 + self.columns // 2) * keys + self.columns * values) / rate.mma

    def _terms(self, operands: dict[Expr, Index]) -> Formula:
        sizes = ((self.tiles[feature], type_bytes(element_in_attention(node))) for node, feature in operands.items())
        return build.total(lanes * where(equal(size, 4), _SPLIT_F32, 1) for lanes, size in sizes)

    @cached_property
    def scores(self) -> Formula:
        """Instructions: the scores' own, their weights', and the mask's in the steps that need one."""
        stream, spans = self.stream, self.stream.spans
        tile, softmaxes = (stream.row, stream.column), sum(each.row_max is not None for each in stream.weights)
        dots = [dot.node for dot in stream.dots]
        own = work.instructions_for(tile, *stream.scores, *stream.kept, done=dots) * fitted.stream_score
        masked = (
            1.0
            if spans.has_left_overs and not (spans.prepass or spans.certain)
            else minimum(self.edges / self.steps, 1.0)
        )
        mask = (work.instructions_for(tile, stream.mask) + 1) * fitted.stream_mask * masked
        return self.rows * self.columns * (own + mask + len(stream.weights) + softmaxes * fitted.stream_softmax)

    @cached_property
    def search(self) -> Formula:
        """What a program spends on finding its segment, and on the prepass over a mask."""
        loads: Formula = Const(0 if self.stream.segments is None else _SEARCH_LOADS)
        if self.stream.spans.prepass or self.stream.spans.blocks:
            loads += cdiv(COLUMNS, geometry.PREPASS_TILE)
        return loads * fitted.stream_search

    def bias_loads(self, is_aligned: bool) -> Formula:
        """Instructions for one score."""
        contiguous = self.biases.held * (0.0 if is_aligned else fitted.stream_unaligned_bias)
        return where(self.biases.narrow_loads > 0, self.biases.narrow_loads * fitted.stream_narrow, contiguous)

    @cached_property
    def memory(self) -> Formula:
        """Microseconds."""
        results = WIDTH * where(self.split > 1, 4 * self.split, 2)  # partial results are f32
        keys = minimum(work.MOST_SEEN + ROWS, COLUMNS) * self.keys.bytes
        size = geometry.element_count(self.stream) * (ROWS * (self.queries.bytes + results) + keys)
        return size / rate.memory

    def combined(self, fixed: Formula, step: Times, beside: Times, memory: Formula | None = None) -> Estimate:
        """The parts of a step follow one another. The other times are for the whole launch, and run beside them."""
        in_turn = {cause: in_microseconds(self.steps_of_an_sm * each) for cause, each in step.items()}
        others = {cause: in_microseconds(each) for cause, each in beside.items()}
        others[_MEMORY] = self.memory if memory is None else memory
        total = in_microseconds(fixed) + overlapped(build.total(in_turn.values()), *others.values())
        limits = (Limit(cause, each, self.stream.dots[0].node) for cause, each in (*in_turn.items(), *others.items()))
        return Estimate(total, tuple(limits))


class _Portable(_Model):
    def __init__(self, stream: Stream, tiles: Tiles, split: Formula, by_tma: Formula) -> None:
        super().__init__(stream, tiles, split, with_rest=True)
        self.by_tma = by_tma
        narrow = where(by_tma, self.keys.narrow_loads, 0)  # TMA takes any length of row
        self.keys += work.Traffic(narrow_loads=-narrow, held=-narrow)
        self.is_wgmma = (gpu.capability >= 90) & (self.rows >= 64) & (config.warps >= 4)
        self.allowed_registers = minimum(config.registers, rate.registers // THREADS)

    def estimate(self, per_conversion: Formula) -> Estimate:
        step = self._step(per_conversion)
        busy = build.total(step.values()) * _SCHEDULERS / minimum(config.warps, _SCHEDULERS)
        ahead = where(self.keys.held > 0, 1, work.steps_ahead(self.stream, config.stages))
        wait = fitted.stream_load_latency * work.round_trips(self.stream) / ahead + _from_l2(self.loaded)
        alone = overlapped(busy * fitted.stream_alone + fitted.stream_step_latency, wait) + self.bias_latency
        queries = self.queries.narrow_loads * fitted.stream_narrow + self.queries.instructions
        ends = fitted.stream_program + self.rows * (queries + WIDTH * fitted.stream_store) / rate.lanes + self.search
        turns = self.turns(self._occupancy())
        in_turn = maximum((turns - 1) * ends + turns * self.steps * alone, self.longest * alone)
        beside = {_LATENCY: in_turn, _L2: self.steps_of_an_sm * _from_l2(self.loaded)}
        # A last wave takes a program's whole time, however few it has to keep the memory busy.
        before_it = (turns - 1) * self._occupancy() * gpu.sms / self.programs
        last_wave = in_microseconds(self.steps * alone * fitted.stream_tail)
        memory = where(
            self.is_uneven | (turns <= 1), self.memory, maximum(self.memory, self.memory * before_it + last_wave)
        )
        # Nothing hides the first start and the last end.
        return self.combined(fitted.stream_launch + ends, step, beside, memory)

    @property
    def _widened(self) -> Formula:
        """A key's 8-bit values that meet a softmax's weights, which have 16 bits."""
        sums = (each for weights in self.stream.weights if weights.row_max is not None for each in weights.sums)
        values = ((element_in_attention(each.value), each.feature) for each in sums if each.value and each.feature)
        return build.total(where(equal(type_bytes(element), 1), self.tiles[feature], 0) for element, feature in values)

    def _step(self, per_conversion: Formula) -> Times:
        # After a prepass a tile may start at any column, so even a contiguous bias has narrow loads.
        bias = self.bias_loads(is_aligned=self.stream.spans.prepass is None)
        narrow = self.keys.narrow_loads * fitted.stream_narrow + self.rows * bias
        pointers = where(self.by_tma, 0.0, self.loaded * fitted.stream_pointers)
        control = THREADS * (fitted.stream_step + fitted.stream_prologue / self.steps)
        room = self.allowed_registers + where(config.registers <= 168, _RECOMPUTED_REGISTERS, 0)
        lanes = {
            _SCORES: self.scores + self.rows * WIDTH + control + pointers,
            _NARROW: self.columns * narrow,
            _COMPUTED: self.columns
            * (self.keys.instructions + where(self.is_wgmma, self._widened, 0))
            * per_conversion,
            _SPILLS: maximum(self._registers - room, 0) * THREADS * fitted.stream_spill,
        }
        mma = self.mma * where(self.is_wgmma, fitted.stream_wgmma, fitted.stream_mma_sync)
        return {_MMA: mma} | {cause: each / rate.lanes for cause, each in lanes.items()}

    @cached_property
    def _registers(self) -> Formula:
        """Of a thread. With wgmma a warp has at least 16 whole rows. Without it, it holds its rows' queries."""
        sharing = maximum(16 * config.warps // self.rows, 1)
        scores = self.columns + self.columns // 2 * self.stream.extra_dots  # each is freed as it is used
        # The keys' gradients load lse and delta for each column, and hold those with their addresses.
        vectors = sum(self.stream.column in each.axes for each in self.stream.loads_beside(*self.stream.scores))
        scores += self.columns * vectors * self.stream.extra_dots
        sums = (WIDTH + scores) * where(self.is_wgmma, sharing, 1)
        queries = where(self.is_wgmma, 0, minimum(QUERY_BYTES * sharing // 4, _HELD_QUERIES * THREADS // self.rows))
        loads = 2 * self.keys.held + self.rows * self.biases.held + where(self.by_tma, 0, STAGED_BYTES // 8)
        return (self.rows * (sums + queries) + self.columns * loads) // THREADS + where(
            self.is_wgmma, *_SPARE_REGISTERS
        )

    def _occupancy(self) -> Formula:
        """mma.sync takes its operands out of shared memory before the next are loaded. wgmma needs a buffer more."""
        ahead = work.steps_ahead(self.stream, config.stages)
        keys, biases = (ahead + where(self.is_wgmma, 1, 0)) * STAGED_BYTES, ahead * self.rows * self.biases.bytes
        kept = self.rows * len(self.stream.kept)  # dropout's mask changes its layout there, a byte for each score
        size = self.rows * QUERY_BYTES + self.columns * (keys + biases + kept)
        by_shared = (gpu.shared_bytes + RESERVED_BYTES) // (size + RESERVED_BYTES)
        warp = gpu.warp_size * minimum(self._registers, self.allowed_registers)
        by_registers = rate.registers // _SCHEDULERS // warp * _SCHEDULERS // config.warps  # each has its own
        return maximum(minimum(by_shared, by_registers, rate.threads // THREADS), 1)
