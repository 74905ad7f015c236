"""Loads, and the pointers and masks of loads and stores.

A load is masked by the ranges of its own indices, and by the tensor's size wherever a subscript is not proved to be
inside it. So it is safe to make anywhere, whatever conditions the spec puts around it.
"""

from collections.abc import Iterable

from kdsl.analysis.range_tests import range_tests
from kdsl.ir import ops
from kdsl.ir.values import TRUE, ZERO, Value
from kdsl.lowering.casts import widened
from kdsl.lowering.parameters import constant, element_type, pointer, presence, stride
from kdsl.lowering.scope import PeeledTile, Scope
from kdsl.schedules.bounds.checks import UnclampedLoad
from kdsl.schedules.nest.alignment import hinted_multiple, is_scattered, row_accesses, row_bounds
from kdsl.schedules.plan import is_part
from kdsl.schedules.stream.body import GluonStream, LatentStream, PortableStream
from kdsl.semantics import expr
from kdsl.semantics.expr import Const, Expr, Index, Load, Op
from kdsl.semantics.formula import config, equal, gpu, where
from kdsl.transforms.flattening import Flat

_NEIGHBOURS = {"+": "next", "-": "previous"}
_EVICT = constant("EVICT", where(equal(config.cache, "default"), "", "evict_first"))
_RUN = constant("CLAIMED_RUN", where(gpu.capability > 0, 2, 1))  # AMD's passes take pointers apart, and their hints


def access(
    scope: Scope, place: Load, indices: Iterable[Index] = (), predicate: Expr = expr.TRUE, exists: bool = False
) -> tuple[Value, Value]:
    """The pointers and mask of a load or store, over its own indices and these. Missing subscripts are 0."""
    tensor, wanted = place.tensor, place.reach.union(indices)
    indices = [index for index in scope.launch.fusion.indices if index in wanted]
    prover = scope.plan.prover.assuming([predicate], indices)
    offsets, checks, name = list[Value](), [predicate], name_of(scope, place)
    for dimension, (subscript, size) in enumerate(zip(place.subscripts, tensor.shape, strict=False)):
        checks += (unproved := [] if isinstance(subscript, Flat) else range_tests(subscript, size, prover))
        if subscript.length > 3 and any(subscript in check.children for check in unproved):
            scope.define(subscript, scope.local(subscript, f"{name}_index"))
        if (offset := _offset(scope, place, dimension)) is not ZERO:
            offsets.append(offset)
    # In attention's loop, a tile of offsets is half the registers and work of a tile of pointers that is added to.
    # Latent attention's tiles are wide, and features that are added last become the instructions' own offsets.
    if isinstance(scope.launch.body, LatentStream):
        offsets = [sum(offsets[:-1], ZERO), *offsets[-1:]]
    elif isinstance(scope.launch.body, PortableStream | GluonStream):
        offsets = [sum(offsets, ZERO)]
    elif place in scope.aligned_rows and len(offsets) > 1:
        offsets = _aligned(scope, place, row_offset(scope, place), offsets[-1])
    pointers = scope.spanning(sum(offsets, pointer(tensor, exists)), indices)
    pointers = ops.hinted(f"{name}_ptrs", pointers)
    return along_rows(pointers) if is_scattered(place, scope.launch) else pointers, ops.hinted(
        f"{name}_mask", scope.mask(indices, checks)
    )


def along_rows(pointers: Value) -> Value:
    """Where no axis is contiguous, Triton 3.6 lays a warp's threads along the first, and no load is coalesced.

    So it is told of runs along the last. Told too that they are aligned only to a byte, it still loads one by one.
    """
    ones = (1,) * len(pointers.shape)
    unaligned = ops.call(pointers.type, "tl.multiple_of", pointers, ones)
    hinted = ops.call(pointers.type, "tl.max_contiguous", unaligned, (*ones[1:], _RUN))
    return ops.choose(pointers.shape[-1] > 1, hinted, pointers)  # a tile of one becomes a scalar, which the hints break


def _offset(scope: Scope, place: Load, dimension: int) -> Value:
    return offset_at(scope(place.subscripts[dimension]), place.tensor, dimension)


def offset_at(at: Value, tensor: expr.Tensor, dimension: int) -> Value:
    if at is ZERO:
        return ZERO
    step = stride(tensor, dimension)
    return ops.elementwise("kl.unfold", at, step) if tensor.folded and dimension == 0 else at * step


def row_offset(scope: Scope, place: Load) -> Value:
    return sum((_offset(scope, place, dimension) for dimension in range(len(place.subscripts) - 1)), ZERO)


def _aligned(scope: Scope, place: Load, row: Value, along: Value) -> list[Value]:
    """The offsets of a row and along it, such that Triton sees what the first is a multiple of."""
    if (tile := peeled_tile(scope, place)) is None:
        return [as_multiple(scope, row), along]
    assert scope.launch.peeling is not None
    vector = scope.launch.peeling.vector
    multiple = constant("ROW_ALIGN", where(vector > 1, vector, hinted_multiple(scope.launch)))
    last = len(place.subscripts) - 1
    step = stride(place.tensor, last)  # added last and alone, the lanes become the instructions' own offsets
    row = ops.elementwise("kl.multiple_of", row, multiple)
    return [row if tile.start is ZERO else row + tile.start * step, tile.lanes * step]


def align_rows(scope: Scope) -> None:
    scope.aligned_rows = accesses = row_accesses(scope.launch)
    for bound in row_bounds(accesses.values()):
        if not scope(bound).is_constexpr:
            scope.define(
                bound, ops.hinted(f"aligned_{_word_for(scope, bound) or 'end'}", as_multiple(scope, scope(bound)))
            )


def as_multiple(scope: Scope, value: Value) -> Value:
    """For a bound of the launch's rows, or the offset of one."""
    return ops.elementwise("kl.multiple_of", value, constant("ALIGN", hinted_multiple(scope.launch)))


def peeled_tile(scope: Scope, place: Load) -> PeeledTile | None:
    peeling = scope.launch.peeling
    return scope.peeled if peeling and place in peeling.accesses else None


def mask_of_rows(scope: Scope, place: Load, indices: Iterable[Index] = (), predicate: Expr = expr.TRUE) -> Value:
    """A peeled access's mask, but for the range of the peeled index."""
    assert scope.launch.peeling is not None
    inner = scope.inner()
    inner.masks[scope.launch.peeling.index] = TRUE
    return access(inner, place, indices, predicate)[1]


def segment_of(scope: Scope, end: Expr, rows: Expr) -> Value:
    assert isinstance(end, Load)
    offsets = pointer(end.tensor), stride(end.tensor, 0), scope(end.subscripts[0])
    return ops.named("segment", ops.read(scope(rows).type, "kl.segment_of", *offsets, scope(rows)))


def name_of(scope: Scope, place: Load) -> str:
    """The tensor's name, with a subscript that sets this access apart from the launch's first, as in `cu_next`."""
    first = next((each for each in scope.launch.fusion.accesses if each.tensor.name == place.tensor.name), None)
    for own, other in zip(place.subscripts, first.subscripts if first else (), strict=False):
        word, others = _word_for(scope, own), _word_for(scope, other)
        differs = word and others not in _NEIGHBOURS.values() and not word.startswith(others)
        if differs or word in _NEIGHBOURS.values():
            return f"{place.tensor.name}_{word}"
    return place.tensor.name


def _word_for(scope: Scope, subscript: Expr) -> str:
    match subscript:
        case Op("+" | "-" as op, (_, Const(1))):
            return scope.name(subscript, _NEIGHBOURS[op])
        case Load(tensor):
            return scope.name(subscript, tensor.name)
    return scope.name(subscript, str(getattr(subscript, "name", "")))


def load_as_stored(scope: Scope, node: Load, indices: Iterable[Index] = (), live: Expr = expr.TRUE) -> Value:
    """A tile in the tensor's own type, which is 0 where it is masked."""
    return ops.load(*access(scope, node, indices, live), element_type(node.tensor.element), other=0.0)


def access_either(
    scope: Scope, condition: Expr, first: Load, second: Load, indices: set[Index], live: Expr
) -> tuple[Value, Value]:
    """The choice is made between the pointers, so the elements need not pass through registers."""
    (a, mask), (b, other) = access(scope, first, indices, live), access(scope, second, indices, live)
    return ops.where(scope(condition), a, b), mask if mask is other else ops.where(scope(condition), mask, other)


def load_either(scope: Scope, condition: Expr, first: Load, second: Load, indices: set[Index], live: Expr) -> Value:
    place = access_either(scope, condition, first, second, indices, live)
    return ops.load(*place, element_type(first.tensor.element), other=0.0)


def load(scope: Scope, node: Load) -> Value:
    value = load_from(scope, node, *access(scope, node, (), scope.live_rows.get(node, expr.TRUE)))
    return ops.choose(presence(node.tensor), value, {expr.F32: 0.0, expr.BOOL: False}.get(node.types, 0))


def load_from(scope: Scope, node: Load, pointers: Value, mask: Value) -> Value:
    """A tile, widened to the type that it is computed in."""
    tensor, other = node.tensor, 0 if node.is_integer else None
    policy = _EVICT if _is_last_use(scope, node) else None
    value = ops.load(pointers, mask, element_type(tensor.element), other=other, eviction_policy=policy)
    if (tile := peeled_tile(scope, node)) is not None:
        rows = mask_of_rows(scope, node, (), scope.live_rows.get(node, expr.TRUE))
        value = ops.read(value.type, "kl.load_row", pointers, rows, tile.vectors, policy or "")
    value = widened(value, tensor.element)
    if tensor.splits is not None and not isinstance(node, UnclampedLoad):
        value = ops.elementwise("kl.clamp_offset", value, scope(tensor.splits))
    return value


def _is_last_use(scope: Scope, node: Load) -> bool:
    """Whether the launch has no further use for what this load reads."""
    fusion = scope.launch.fusion
    if "cache" not in scope.launch.knobs or node.tensor.role == "scratch" or fusion.purpose == "copy":
        return False
    is_own = node.reach >= {index for index in fusion.grid if not is_part(index)}
    is_wide = len(node.reach) > 1 or len(fusion.indices) == 1
    return is_own and is_wide and scope.reread.isdisjoint(node.reach)
