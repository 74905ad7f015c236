"""Keys in a paged cache that TMA can load, where each tile of them lies within one page."""

from collections.abc import Mapping
from dataclasses import replace

from kdsl.schedules.stream.body import FeatureTile, Stream, TmaLoad
from kdsl.schedules.stream.spans import Local
from kdsl.schedules.stream.tma import tma_load
from kdsl.semantics import build
from kdsl.semantics.expr import FALSE, TRUE, ZERO, Expr, Index, Op, Select, rewrite, walk
from kdsl.semantics.formula import Formula, equal, where

TILE_START = Local("start")  # the first key of the tile that is being loaded


def paged_tma_load(stream: Stream, piece: FeatureTile, tiles: Mapping[Index, Formula]) -> TmaLoad | None:
    """The keys need not be paged."""
    key, prover = stream.key, stream.rows.prover
    divisions = (node for node in walk(piece.key) if isinstance(node, Op) and node.op in ("//", "%"))
    sizes = {node.args[1] for node in divisions if node.args[0] is key}
    if not sizes:
        return tma_load(piece.key, key, piece.feature, prover, tiles)
    size, *others = sizes
    if others or not size.is_static:
        return None
    in_its_page: dict[Expr, Expr] = {key // size: TILE_START // size, key % size: key}
    operand = rewrite(piece.key, lambda old, new: in_its_page.get(old, new))
    if key in rewrite(piece.key, lambda old, new: ZERO if old in in_its_page else new).axes:
        return None
    if key % size not in walk(piece.key) or (load := tma_load(operand, key, piece.feature, prover, tiles)) is None:
        return None
    starts_at_zero = build.all_of(map(_is_zero, stream.spans.origins)) if stream.spans.origins else FALSE
    legal = load.legal & starts_at_zero & (size > 0) & equal(size % tiles[key], 0)
    return replace(load, legal=legal, shift=-(TILE_START // size * size)) if load.shift is ZERO else None


def _is_zero(bound: Expr) -> Formula:
    """Under which options, such as that there is no window."""
    if isinstance(bound, Select) and bound.condition.is_static:
        return where(bound.condition, _is_zero(bound.then), _is_zero(bound.otherwise))
    return TRUE if bound is ZERO else FALSE
