"""A GEMM operand's tile, in the type that it reaches the dot in."""

from kdsl.analysis.lookup_tables import LookupTable
from kdsl.analysis.operands import DualLoad, element_in_dot, unwidened
from kdsl.analysis.subscripts import parted
from kdsl.ir import ops
from kdsl.ir.values import BOOL, ZERO, Operand, Value
from kdsl.lowering import memory
from kdsl.lowering.casts import converted, narrowed
from kdsl.lowering.gemm.axes import coordinates
from kdsl.lowering.gemm.packed import AsStored, as_loaded, in_half_arithmetic
from kdsl.lowering.parameters import INT, descriptor, element_type, flag, pointer, presence, stride
from kdsl.lowering.scope import Scope
from kdsl.lowering.values import is_compile_time
from kdsl.schedules.contract.model import Axis, Factor, TmaAccess
from kdsl.semantics import expr
from kdsl.semantics.expr import Cast, Expr, Index, Load, Op, Select, Size, conjuncts, loads_in


def name_of(factor: Factor) -> str:
    loads = loads_in(factor.value)
    return max(loads, key=lambda load: len(load.axes)).tensor.name if loads else "operand"


def load(scope: Scope, factor: Factor, own: Axis, summed: Axis, at: tuple[Operand, ...], fits_tma: Value) -> Value:
    """Lanes past the end of the sum, or that are not live, are 0. Those past the end of `own` may hold anything.

    `at` are the tile's last TMA coordinates, and `fits_tma` says whether it has the one size that a descriptor has.
    """

    def spanned_by(node: Expr) -> set[Index]:
        """The node's indices, and enough others that it spans both dimensions."""
        return {*node.reach, *(axis.members[0] for axis in (own, summed) if node.axes.isdisjoint(axis.members))}

    def zeroed(tile: Value, source: Expr, zero: Operand) -> Value:
        return ops.where(scope.mask(summed.members, [factor.live]), scope.spanning(tile, spanned_by(source)), zero)

    def loaded(node: Load | DualLoad) -> Value:
        indices = {*spanned_by(node), *factor.live.reach}
        if AsStored(node) in scope.values:
            return scope(AsStored(node))
        masked = with_range_tests(scope, factor.live)
        tile = as_loaded(masked, node, indices, factor.live)
        if isinstance(node, Load) and (pointers := window(scope, node, summed, indices)) is not None:
            mask = memory.access(masked, node, indices, factor.live)[1]
            tile = ops.load(pointers, mask, element_type(node.tensor.element), other=0.0)
        if (access := dict[Expr, TmaAccess](factor.copies).get(node)) is not None:
            found, exists = descriptor(access.view, access.when)
            transposed = flag(f"{access.view.tensor.name.upper()}_TRANSPOSED", access.transposed)
            copied = ops.read(tile.type, "kl.tma_load", found, coordinates(scope, access, *at), transposed)
            tile = ops.choose(ops.both(exists, fits_tma), copied, tile)
        return ops.choose(presence(node.tensor), tile, None) if isinstance(node, Load) else tile

    def tile_of(node: Expr) -> Value:
        match bare := unwidened(node):
            case Load() | DualLoad():
                return loaded(bare)
            case Cast(element, value) if isinstance(source := unwidened(value), Load | DualLoad):
                return converted(loaded(source), element_type(element))
            case LookupTable(_, (Load(tensor), *_)):
                return tile_of(Cast(tensor.element, bare))
            case Cast() if not bare.optionals and (tile := in_half_arithmetic(scope, bare)):
                return zeroed(tile, bare, ops.cast(0.0, element_type(bare.element)))
            case Cast(element, value):
                return narrowed(zeroed(scope.tensor(value), value, 0), value, element)
            case Select(condition, then, otherwise) if is_compile_time(condition):
                return ops.choose(scope(condition), tile_of(then), tile_of(otherwise))
        return narrowed(zeroed(scope.tensor(node), node, 0), node, element_in_dot(node))

    tile, kept = tile_of(factor.value), factor.kept
    return ops.named(name_of(factor), tile if kept is expr.TRUE else ops.apply("kl.zero_unless", tile, scope(kept)))


def with_range_tests(outer: Scope, live: Expr) -> Scope:
    """A scope for masks that include `live`, in which `x >= 0` and `x < size` are one comparison.

    LLVM would pack four comparisons into the bits of a word, which takes 20 instructions.
    """
    scope, tests = outer.inner(), conjuncts(live)
    for test in tests:
        match test:
            case Op("<", (x, Size() as size)) if (lower := Op(">=", (x, expr.ZERO))) in tests and x.types == expr.INT:
                inside = ops.elementwise("kl.is_within", scope.tensor(x), scope(size), INT, dtype=BOOL)
                scope.define(test, inside)
                scope.define(lower, inside)
    return scope


def window(scope: Scope, load: Load, summed: Axis, indices: set[Index]) -> Value | None:
    """Pointers to a convolution's input. A lane's window has its offset before the loop, and a step adds the tap's."""
    pairs = list(filter(None, (parted(each, summed.members) for each in load.subscripts)))
    if len(pairs) < len(load.subscripts) or load.tensor.folded or not any(a.axes and b.axes for a, b in pairs):
        return None

    def offset(name: str, subscripts: tuple[Expr, ...]) -> Value:
        terms = [ZERO if e is expr.ZERO else scope(e) * stride(load.tensor, at) for at, e in enumerate(subscripts)]
        row = sum(terms[:-1], ZERO)
        row = memory.as_multiple(scope, row) if load in scope.aligned_rows and row is not ZERO else row
        return ops.named(f"{load.tensor.name}_{name}", row + terms[-1])

    start, tap = map(offset, ("window", "tap"), zip(*pairs, strict=True))
    return scope.spanning(pointer(load.tensor) + (start + tap), indices)
