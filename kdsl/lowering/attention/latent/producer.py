"""The warp group of latent attention that loads the keys."""

from dataclasses import replace

from kdsl.analysis.operands import stored_operand
from kdsl.ir import ops
from kdsl.ir.values import Type, Value
from kdsl.lowering.attention import rows
from kdsl.lowering.attention.hopper.shared import copy_layout, width_of
from kdsl.lowering.attention.hopper.tiles import first_feature
from kdsl.lowering.attention.keys import tma_rows
from kdsl.lowering.attention.latent.shared import Shared
from kdsl.lowering.parameters import descriptor
from kdsl.lowering.scope import Scope
from kdsl.schedules.stream.body import Piece
from kdsl.schedules.stream.geometry import uses_tma
from kdsl.schedules.stream.pages import TILE_START


def load_keys(shared: Shared) -> None:
    """Pages are looked up before the wait for a free slot."""
    stream, (first, *others), builder = shared.stream, shared.body.keys, shared.scope.builder
    rings = {shared.front: (first,), shared.back: tuple(others)}
    with builder.loop("step", shared.steps, hoists=False) as step:
        scope, (start, end) = shared.scope.inner(), shared.tile_at(step)
        builder.pin(start, end)

        def by_tma() -> None:
            scope.define(TILE_START, start)
            for ring, pieces in rings.items():
                sources = (_tma_source(shared, scope, each, start, end) for each in pieces)
                ring.tma_load(step, *zip(*sources, strict=True))

        def by_pointers() -> None:
            rows.bind(scope, stream.key, start, end, copy_layout(width_of(first)))
            load = stored_operand(first.operand)
            assert load is not None
            builder.pin(*map(scope, load.subscripts[:-1]))
            for ring, pieces in rings.items():
                shared.fill(ring, step, pieces, stream.key, start, end)

        builder.when(shared.tma, by_tma, by_pointers)


def _tma_source(shared: Shared, scope: Scope, piece: Piece, start: Value, end: Value) -> tuple[Value, Value]:
    """A descriptor and its coordinates. The halves of the values share a descriptor."""
    load, is_last = shared.body.tma_loads[piece.operand], piece is shared.body.keys[-1]
    view = replace(load.view, block=(*load.view.block[:-1], piece.width))
    found, _ = descriptor(view, uses_tma(shared.body.tma_loads) & (piece.width > 0), "_rest" * is_last, shared.tma)
    found = ops.guarded(found, width_of(piece)) if is_last else found
    at = ops.call(Type(), "kl.clipped_rows", found, *tma_rows(scope, load, start, end), first_feature(piece))
    return found, ops.hinted(f"{view.tensor.name}_at", at)
