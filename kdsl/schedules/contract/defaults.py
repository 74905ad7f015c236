"""The settings that an untuned GEMM weighs. The estimate picks its tile, split and tail, and the others follow."""

from kdsl.analysis.operands import element_in_dot, is_as_loaded
from kdsl.schedules.contract import footprint
from kdsl.schedules.contract.coalescing import all_operand_loads, epilogue_accesses
from kdsl.schedules.contract.model import HAS_TAIL, Contraction, spans
from kdsl.schedules.contract.packing import has_bit_fields
from kdsl.schedules.contract.wave_tail import can_halve_rows, can_have_tail, tail_fits
from kdsl.schedules.nest.alignment import when_present
from kdsl.schedules.plan import KnobRange
from kdsl.semantics import build, formula
from kdsl.semantics.expr import FALSE, ONE, TRUE, Const
from kdsl.semantics.formula import Formula, Terms, config, equal, fit, gpu, maximum, minimum, next_power_of_2, where

TILES = (16, 32, 64, 128, 256)
SPLITS = (1, 2, 3, 4, 6, 8, 12, 16, 32, 64)
GROUP = KnobRange(config.group, (1, 4, 8, 16), Const(8))  # tiles of rows that run side by side, to share L2
_IS_ROOMY = gpu.shared_bytes > 160000
_STREAMING_DEPTH = 256
_HEADROOM = 16384  # that a default leaves for the epilogue's layout conversion, while the next tile loads


def splits_for(programs: Formula, tiles: Formula, limit: Formula) -> Formula:
    """The most parts in which these tiles make no more than so many programs."""
    most = minimum(programs // maximum(tiles, 1), limit, SPLITS[-1])
    return maximum(fit(most, most), where(most < 16, 3 * fit(most // 3, most // 3) * (most >= 3), 1))


class Defaults:
    """Throughout, `s` is the launch's settings and `t` its terms."""

    def __init__(self, body: Contraction, terms: Terms) -> None:
        self._body, self._variables = body, (body.settings, terms)
        self._is_packed = has_bit_fields(body.dots[0].right.value)
        self._matmuls_in_a_dot = max(len(dot.matmuls) for dot in body.dots)  # 2 for a dual GEMM

    def options(self) -> dict[Formula, tuple[Formula, ...]]:
        """Each setting's default, and then the others that the estimate picks among. Each may use those before it."""
        body, (s, _) = self._body, self._variables
        return {
            s.rows: self._rows(),
            s.columns: self._columns(),
            s.depth: (self._depth(), where(self._only_streams(), _STREAMING_DEPTH, self._depth())),
            s.split: self._splits() if body.partials else (ONE,),
            s.warps: (self._warps(),),
            s.tma: (gpu.tma & (self._is_tma_quicker() | ~self._has_vectors()) & body.has_tma,),
            s.swap: (equal(gpu.capability, 90) & (self._matmuls_in_a_dot * s.columns >= 64) & self._is_swap_quicker(),),
            s.resident: (where(self._is_persistent(), 1, 0),),
            s.pieces: (self._pieces() if body.has_pieces else ONE,),
            s.stages: (self._stages(),),
            s.group: (GROUP.default,),
            s.halved_tail: self._tails(),
        }

    def _most_elements(self) -> Formula:
        """Of a tile whose accumulators leave registers for the rest."""
        _, t = self._variables
        return where(_IS_ROOMY & gpu.tma & ~t.is_narrow & ~t.needs_work, 32768, 16384) // t.accumulators

    def _rows(self) -> tuple[Formula, ...]:
        """Tiles of 256 rows are for few columns, or for weights that each tile of rows would unpack again."""
        _, t = self._variables
        most = self._most_elements() // next_power_of_2(t.width) if self._body.has_whole_rows else Const(256)
        tallest = where((t.width <= 128) | t.needs_work, 256, 128)
        sizes = [fit(t.height, minimum(limit, most)) for limit in (128, 64, tallest)]
        if self._body.owner is not None:  # a segment that is longer than its tile loads the other operand again
            sizes.append(fit(2 * t.height, minimum(128, most)))
        sizes.append(where(self._is_skinny(), 16, sizes[0]))
        return tuple(maximum(each, 16) for each in sizes)

    def _is_skinny(self) -> Formula:
        """Whether long rows meet few columns, as in LoRA. Low tiles then fill the GPU with no split-K to merge."""
        _, t = self._variables
        is_long = (t.batches * t.height >= 12 * gpu.sms) & (t.height > 32) & (t.length >= 8 * _STREAMING_DEPTH)
        return self._is_plain() & is_long & (t.width <= 32)

    def _is_plain(self) -> Formula:
        _, t = self._variables
        return gpu.tma & _IS_ROOMY & ~t.needs_work & ~t.is_narrow & equal(t.bytes, 2)

    def _streams_rows(self) -> Formula:
        return self._is_skinny() & equal(self._body.settings.rows, 16)

    def _columns(self) -> tuple[Formula, ...]:
        """The default is the widest that still gives about a tile for each SM."""
        (s, t), matmuls = self._variables, self._matmuls_in_a_dot
        if self._body.has_whole_rows:
            return (maximum(fit(t.width, TILES[-1]), 16),)
        most = where(s.rows > 32, 256, 128 if self._is_packed else 64) // matmuls
        widest = fit(t.width, minimum(self._most_elements() // s.rows, most))
        # A tile that is taller than it is wide gains nothing on its transpose, unless its weights need work.
        narrowest = minimum(widest, where((s.rows > 64) & ~t.needs_work & ~t.is_narrow, 128, 64) // matmuls)
        filling = 3 * t.batches * formula.cdiv(t.height, s.rows) * t.width // (2 * gpu.sms)
        return tuple(maximum(fit(widest, each), narrowest, 16) for each in (filling, widest, widest // 2, widest // 4))

    def _depth(self) -> Formula:
        """It leaves room for two stages."""
        s, t = self._variables
        fitting = (gpu.shared_bytes - _HEADROOM) // (2 * (s.rows + self._matmuls_in_a_dot * s.columns) * t.bytes)
        return maximum(fit(t.length, minimum(self._most_depth(), fitting)), footprint.least_depth(self._body))

    def _only_streams(self) -> Formula:
        """Whether a few rows meet plain 16-bit weights, which deep steps by TMA read with one program on an SM."""
        body, (s, t) = self._body, self._variables
        is_plain = self._is_plain() & (body.is_flat and body.has_tma)
        is_small = equal(s.rows, 16) & equal(self._matmuls_in_a_dot * s.columns, 64)
        return is_plain & is_small & (t.length >= 8 * _STREAMING_DEPTH)

    def _is_streaming(self) -> Formula:
        return self._only_streams() & equal(self._body.settings.depth, _STREAMING_DEPTH)

    def _most_depth(self) -> Formula:
        (s, t), dot = self._variables, self._body.dots[0]
        elements = self._matmuls_in_a_dot * s.rows * s.columns
        if self._is_packed:
            # Lanes past the end of the sum are cleared one by one, so tiles had better divide it.
            dividing = where(equal(t.length % 128, 64), 64, 128)
            deepest = where(equal(t.length % 256, 0) & footprint.unpacks_in_registers(dot), 256, dividing)
            return where(s.rows <= 32, where(_IS_ROOMY, deepest, 128), 64)
        # Triton loads a computed operand's scales ahead only if they give each thread 4 bytes.
        deep = where(s.rows > 32, 256, 512 if dot.left.is_computed else 256)
        is_transposed = formula.replaced(dot.left.transposed, {s.tma: gpu.tma})  # so that its boxes have few rows
        is_large = elements * maximum(t.bytes // 2, 1) >= where(is_transposed, 16384, 8192)
        depth = where(self._streams_rows(), _STREAMING_DEPTH, where(is_large | ~_IS_ROOMY, 128, deep) // t.bytes)
        return where(t.is_narrow, minimum(depth, where(elements >= 8192, 32, 64)), depth)

    def _splits(self) -> tuple[Formula, ...]:
        """Split-K fills the GPU once, or more often if programs have little in flight or do more than multiply."""
        _, t = self._variables
        most = t.steps if self._is_packed else t.steps // 4
        waits = (t.stage_bytes <= 16384) | self._is_packed | bool(self._body.block_loops)
        once, *oftener = (splits_for(where(waits, each, 1) * gpu.sms, t.tiles, most) for each in (1, 2, 4, 8))
        return once, ONE, *oftener

    def _warps(self) -> Formula:
        body, (s, t) = self._body, self._variables
        held = footprint.held_tiles(body) * s.rows * s.columns
        is_heavy = held * maximum(t.bytes // 2, 1) > where(_IS_ROOMY & gpu.tma, 16384, 8192)
        is_full = t.accumulators * s.rows * s.columns > 16384
        unpacks_i8 = self._is_packed and "i8" in element_in_dot(body.dots[0].right.value).choices
        return where(is_heavy | is_full | (t.is_narrow & (s.rows > 64)) | ((held >= 16384) & unpacks_i8), 8, 4)

    def _pieces(self) -> Formula:
        """They leave shared memory for the next tile's loads, or registers for each element's address."""
        s, t = self._variables
        is_narrow = build.any_of(~each.is_wide for each in epilogue_accesses(self._body))
        narrow = fit(s.columns // 16, minimum(t.registers // 32, 4))
        return where(is_narrow & equal(s.split, 1), narrow, where(s.resident & (s.columns > 128), 2, 1))

    def _stages(self) -> Formula:
        """As many as fit. Two programs on an SM hide each other's waits, where registers allow two."""
        body, (s, t) = self._body, self._variables
        has_loads = build.any_of(when_present(each.tensor) for each in body.epilogue_loads)
        has_room = 2 * (3 * t.stage_bytes + t.other_bytes) <= gpu.shared_bytes
        is_paired = has_room & self._is_crowded() & (s.warps < 8) & (s.rows > 32)
        room = gpu.shared_bytes // where(is_paired, 2, 1) - t.other_bytes - where(s.resident & has_loads, _HEADROOM, 0)
        alone = ((s.rows > 32) & ~self._is_crowded()) | self._is_streaming()
        # A third program that had to wait for two would be too alone to keep memory busy.
        has_three = (s.rows <= 32) & equal(formula.cdiv(s.split * t.tiles, gpu.sms), 3) & (t.stage_bytes > 16384)
        most = (6 if body.block_loops else 3) if self._is_packed else where(alone, 8, where(has_three, 3, 4))
        most = where(self._streams_rows(), 6, most)  # with which two programs fit an SM
        scales = 4 * s.rows if body.block_loops else 0  # bytes, which are loaded ahead too
        return maximum(minimum(room // (t.stage_bytes + scales), most, t.steps + 1), 1)

    def _tails(self) -> tuple[Formula, ...]:
        s, t = self._variables
        if can_halve_rows(self._body):
            return ((s.rows >= 128) & (t.height <= 256) & ~t.needs_work,)
        if not can_have_tail(self._body) or s.halved_tail is not HAS_TAIL:  # only a knob brings the second launch
            return (FALSE,)
        # Programs of fewer warps come in pairs, and one alone on an SM is as quick as a halved one.
        return FALSE, tail_fits(s) & equal(s.warps, 8)

    def _is_crowded(self) -> Formula:
        s, t = self._variables
        return s.split * t.tiles > gpu.sms

    def _is_persistent(self) -> Formula:
        """The largest tiles are so even for one wave, which then needs no compile of its own."""
        s, _ = self._variables
        is_largest = (s.rows * s.columns >= 32768) & equal(s.split, 1)
        return (self._is_crowded() | is_largest) & s.tma & equal(s.warps, 8) & self._is_light()

    def _is_light(self) -> Formula:
        """Whether a persistent program's next loads have room to start during its epilogue."""
        body, (_, t) = self._body, self._variables
        loads_tiles = any(spans(each, body.rows, body.columns) for each in body.epilogue_loads)
        has_one_store = len(body.copies) == 1 and all(body.copies) and not loads_tiles
        return ~t.is_narrow & (body.is_flat and is_as_loaded(body.dots[0].left.value) and has_one_store)

    def _is_tma_quicker(self) -> Formula:
        """A step of few rows has too little work to hide it, and it is slow to zero the rows that a tile lacks."""
        s, t = self._variables
        lacks_few = (t.height > 48) | (not any(dot.left.copies for dot in self._body.dots))
        return ((s.rows > 32) & lacks_few) | self._is_streaming()

    def _has_vectors(self) -> Formula:
        return build.all_of(each.has_vectors for each in all_operand_loads(self._body))

    def _is_swap_quicker(self) -> Formula:
        """wgmma needs 64 rows in its first operand, which alone may come from registers."""
        dot, rows = self._body.dots[0], self._body.settings.rows
        if not is_as_loaded(dot.right.value):
            return rows >= 64 if self._is_packed and footprint.unpacks_in_registers(dot) else TRUE
        left, right = footprint.operand_bytes(dot.left), footprint.operand_bytes(dot.right)
        if left is not right:
            return where(right < left, rows >= 64, rows < 64)
        return (rows < 64) | (equal(left, 4) & dot.right.transposed & ~dot.left.transposed)
