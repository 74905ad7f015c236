"""Binds a loop nest's index to the lanes of a tile, with what Triton needs to know to move them in vectors."""

from kdsl.ir import ops
from kdsl.ir.values import BOOL, FALSE, ZERO, Type, Value
from kdsl.lowering import memory
from kdsl.lowering.parameters import INT, constant
from kdsl.lowering.scope import PeeledTile, Scope
from kdsl.schedules.nest import alignment
from kdsl.schedules.nest.extents import covered_lanes, full_lanes, trims_its_tile
from kdsl.schedules.plan import Peeling, is_part
from kdsl.semantics import build
from kdsl.semantics.expr import Index, Load
from kdsl.semantics.formula import cdiv, divides

_PREFETCH_STEP = 16  # elements, which are a sector if they have two bytes


def bind_tile(
    scope: Scope, index: Index, start: Value, hi: Value, lo: Value | None = None, is_whole: Value = FALSE
) -> None:
    """Its lanes are in range below `hi`, and from `lo` if that is given. All are, if the tile `is_whole`."""
    launch, lanes = scope.launch, ops.named(index.name, start + scope.lanes(index))
    mask = (lanes < hi if lo is None else (lanes < hi) & (lanes >= lo)) | is_whole
    # The length of a row is worth a compile of its own when tiles divide it. A batch size is not, nor is a split.
    is_row = index in launch.tiling.contiguous or index in launch.fusion.held
    if index.has_static_range and is_row and not is_part(index):
        mask |= constant(f"EVEN_{index.name.upper()}", divides(covered_lanes(index, launch), build.length(index)))
    if trims_its_tile(index, launch):  # the assembler drops the work of lanes that are never in range, and the tests
        mask |= lanes < constant(f"FULL_{index.name.upper()}", full_lanes(index, launch))  # of those that always are
        mask &= lanes < constant(f"USED_{index.name.upper()}", covered_lanes(index, launch))
    if launch.peeling and launch.peeling.index is index:
        lanes, mask = _peeled(scope, launch.peeling, start, lanes, mask)
    scope.bind(index, scope.builder.let(index.name, lanes), scope.builder.let(f"{index.name}_mask", mask))
    scope.tile_starts[index] = start
    if lo is None:
        scope.tile_origins[index] = (index.lo,)


def _peeled(scope: Scope, peeling: Peeling, start: Value, lanes: Value, mask: Value) -> tuple[Value, Value]:
    """The index's value and mask in each lane, given those for a call that does not peel."""
    index, vector = peeling.index, constant("PEEL", peeling.vector)
    row, hi = memory.row_offset(scope, peeling.accesses[0]), scope(index.hi)
    shift = ZERO if row is ZERO else ops.named(f"{index.name}_shift", row % vector)
    own = lanes if start is ZERO else ops.named(f"{index.name}_lanes", scope.lanes(index))
    shifted = lanes if row is ZERO else ops.choose(vector > 1, lanes - shift, lanes)
    types = {f"{index.name}_mask": Type(BOOL, shifted.shape), f"{index.name}_tile": Type()}
    mask, vectors = ops.results(ops.call(Type(), "kl.peel", mask, start, own, shift, hi, vector), types.items())
    scope.peeled = PeeledTile(start, own, vectors)
    return shifted, mask


def with_margin(scope: Scope, index: Index, hi: Value) -> Value:
    """Where the index's lanes end, counted from its first tile's start."""
    peeling = scope.launch.peeling
    return hi + (constant("PEEL", peeling.vector) - 1) if peeling and peeling.index is index else hi


def by_sectors(scope: Scope, load: Load) -> Scope:
    """With one lane for each sector along the load's rows, since a prefetch takes an instruction for each lane."""
    inner, tiling = scope.inner(), scope.launch.tiling
    inner.peeled = None
    if (index := alignment.row_accesses(scope.launch).get(load)) is not None:
        count = constant(f"{index.name.upper()}_SECTORS", cdiv(scope.launch.tiles[index], _PREFETCH_STEP))
        lanes = ops.lanes(count, INT, tiling.dimensions[index], tiling.rank) * _PREFETCH_STEP
        lanes = ops.named(f"{index.name}_sector", scope.tile_starts[index] + lanes)
        inner.bind(index, lanes, lanes < scope(index.hi))
    return inner
