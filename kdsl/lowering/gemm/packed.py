"""Values that only GEMMs have: those that a run of lanes shares, such as a packed word, and their dequantisation."""

from collections.abc import Callable, Iterable

from kdsl.analysis.lookup_tables import LookupTable
from kdsl.analysis.operands import DualLoad, element_in_dot, unwidened
from kdsl.ir import ops
from kdsl.ir.values import I32, Operand, Type, Value, lift
from kdsl.lowering import memory
from kdsl.lowering.casts import converted, widened
from kdsl.lowering.parameters import constant, element_type, flag, pointer, stride
from kdsl.lowering.scope import Scope
from kdsl.lowering.values import is_compile_time, lower_value
from kdsl.schedules.contract.exactness import RoundingError, half_factors, is_exact
from kdsl.schedules.contract.hopper import HopperGemm
from kdsl.schedules.contract.packing import BitFields, Repeat, is_look_up
from kdsl.semantics import expr
from kdsl.semantics.dtypes import Element
from kdsl.semantics.expr import Cast, Const, Expr, Index, Load, Op, Select
from kdsl.semantics.formula import gpu

_NATIVE = constant("NATIVE", gpu.capability >= 80)  # there is PTX, and arithmetic on 16-bit floats
_MANTISSA_BITS = 7  # of bf16, which so holds every integer up to 256


class AsStored(Expr):
    """A load's tile in its own type, which a scope defines if it has that from shared memory or an earlier step."""

    load: Expr


def lower_packed(scope: Scope, node: Expr) -> Value:
    match node:
        case BitFields():
            return _unpacked(scope, node, I32, "kl.unpack")
        case LookupTable():
            return widened(_decoded(scope, node, element_in_dot(node)), element_in_dot(node))
        case Repeat(value):
            return _repeated(scope, node, scope.spanning(scope.tensor(value), value.reach))
        case DualLoad(_, Load(tensor)) | Load(tensor) if isinstance(node, DualLoad) or is_look_up(node):
            return ops.named(tensor.name, widened(as_loaded(scope, node), tensor.element))
        case Op("log1p", (x,)):  # libdevice's branches for each element, and a GEMM has too few warps to hide that
            return ops.apply("kl.branchless_log1p", scope.tensor(x))
    return lower_value(scope, node)


def as_loaded(scope: Scope, node: Load | DualLoad, indices: Iterable[Index] = (), live: Expr = expr.TRUE) -> Value:
    """A tile in its own type, with a lane for each point of the indices too, and 0 where it is masked."""
    if AsStored(node) in scope.values:
        return scope(AsStored(node))
    if isinstance(node, Load) and is_look_up(node) and live is expr.TRUE and not indices:
        entries = pointer(node.tensor) + scope.local(node.subscripts[0], "codes") * stride(node.tensor, 0)
        return ops.read(entries.to(element_type(node.tensor.element)).type, "kl.look_up", entries, _NATIVE)
    indices = {*indices, *node.reach, *live.reach}
    if isinstance(node, Load):
        return memory.load_as_stored(scope, node, indices, live)
    assert isinstance(node.then, Load) and isinstance(node.otherwise, Load)
    return memory.load_either(scope, node.condition, node.then, node.otherwise, indices, live)


def _along(scope: Scope, node: Repeat, tile: Value, dtype: Value | None, function: str, *further: Operand) -> Value:
    """Calls a helper that widens a tile's second dimension from runs to lanes, with `further` or else their count."""
    dimension = scope.launch.tiling.dimensions[node.fine]
    upright: Callable[[Value], Value] = ops.transposed if dimension == 0 else lambda each: each
    tile, length = upright(tile), scope.shape([node.fine])[dimension]
    return upright(ops.call(Type(dtype, (tile.shape[0], length)), function, tile, *further or [length]))


def _repeated(scope: Scope, node: Repeat, tile: Value) -> Value:
    if (terms := scope(node.fine).type).layout is None:
        return _along(scope, node, tile, tile.type.dtype, "kl.repeat")
    depth = terms.shape[1]
    return ops.call(Type(tile.type.dtype, (tile.shape[0], depth), terms.layout), "hopper.repeat", tile, depth, depth)


def _unpacked(scope: Scope, node: BitFields, dtype: Value, function: str, *further: Operand) -> Value:
    words = scope.local(node.value, "words")
    if (terms := scope(node.fine).type).layout is None:
        return _along(scope, node, words, dtype, function, node.shifts, node.bits, node.inner, *further)
    if scope.launch.tiling.dimensions[node.fine] == 0:  # each lane has its word, and takes one field of it
        own = function.replace("kl.unpack", "hopper.own_fields")
        return ops.call(words.type._replace(dtype=dtype), own, words, node.shifts, node.bits, *further[:-1])

    def as_terms(relabel: str, tile: Value, shifts: tuple[int, ...]) -> Value:
        fields = _along(scope, node, tile, dtype, function, shifts, node.bits, 1, *further)
        return ops.call(fields.type._replace(layout=terms.layout), relabel, fields)

    pairs = words
    if node.shifts[2:]:  # a thread unpacks only the pairs of terms that wgmma wants from it
        pairs = ops.named("pairs", ops.call(words.type, "hopper.for_each_pair", words, terms.shape[1], node.pair_step))
    gemm = scope.launch.body
    assert isinstance(gemm, HopperGemm)
    permuted = as_terms("hopper.as_permuted_terms", words, node.paired_shifts or ())
    return ops.choose(flag("PERMUTES", gemm.permutes), permuted, as_terms("hopper.as_terms", pairs, node.shifts[:2]))


def _decoded(scope: Scope, node: LookupTable, element: Element) -> Value:
    """The table's entry for each code, rounded to a floating type."""
    assert isinstance(node.code, BitFields)
    dtype, first = element_type(element), node.entries[0]
    if isinstance(first, Load):
        entries = pointer(first.tensor), stride(first.tensor, 0), len(node.entries)
        table = ops.read(Type(), "kl.load_table", *entries, dtype)
    else:
        table = ops.call(Type(), "kl.table", lift(node.constants[:8] if node.is_mirrored else node.constants), dtype)
    return _unpacked(scope, node.code, dtype, "kl.decode", ops.named("table", table), _NATIVE)


def in_half_arithmetic(scope: Scope, node: Cast) -> Value | None:
    """None unless it rounds a value, or a product of two, that its 16-bit type holds exactly. The bits are f32's."""
    if (factors := half_factors(node)) is None:
        return None
    tiles = []
    for each in factors:
        name = "entries" if isinstance(each, LookupTable) else "codes" if each.is_integer else "scales"
        name = scope.name(each.value if isinstance(each, Repeat) else each, name)
        tiles.append(ops.named(name, _half(scope, each, node.element)))
    if isinstance(node, RoundingError):
        return ops.apply("kl.rounding_error", *tiles, _NATIVE)
    return ops.apply("kl.half_multiply", *tiles, _NATIVE) if len(tiles) == 2 else tiles[0]


def _half(scope: Scope, node: Expr, element: Element) -> Value:
    dtype = element_type(element)
    match node := unwidened(node):
        case LookupTable():
            return _decoded(scope, node, element)
        case BitFields() if node.bits <= _MANTISSA_BITS:
            return _unpacked(scope, node, dtype, "kl.unpack_as", 0, dtype, _NATIVE)
        case Op("-", (BitFields() as codes, Const(int(zero)))) if codes.bits <= _MANTISSA_BITS and 0 <= zero <= 128:
            return _unpacked(scope, codes, dtype, "kl.unpack_as", zero, dtype, _NATIVE)
        case Op("-", (codes, Select(condition, then, otherwise))) if is_compile_time(condition):
            sides = (_half(scope, Op("-", (codes, zero)), element) for zero in (then, otherwise))
            return ops.choose(scope(condition), *sides)
        case Op("-", (codes, zero)) if _is_field(codes) and _is_field(zero):
            return ops.apply("kl.half_subtract", _biased(scope, codes, dtype), _biased(scope, zero, dtype), _NATIVE)
        case Op("-", (BitFields() as codes, zero)) if zero.axes and all(is_exact(x, element) for x in (codes, zero)):
            return ops.apply("kl.half_subtract", _half(scope, codes, element), _half(scope, zero, element), _NATIVE)
        case Repeat(value) if not isinstance(node, BitFields):
            return _repeated(scope, node, _half(scope, value, element))
        case Load() | DualLoad() if not node.optionals:
            tile = as_loaded(scope, node)
            return tile if element_in_dot(node) == element else converted(tile, dtype)
    return converted(scope.tensor(node), dtype)


def _is_field(node: Expr) -> bool:
    """Whether it is a bit field that fits a mantissa, or repeats one."""
    if isinstance(node, BitFields):
        return node.bits <= _MANTISSA_BITS
    return isinstance(node, Repeat) and _is_field(node.value)


def _biased(scope: Scope, node: Expr, dtype: Value) -> Value:
    """A bit field plus the power of two whose mantissa holds it. A difference of two fields cancels that."""
    assert isinstance(node, Repeat)
    if isinstance(node, BitFields):
        return _unpacked(scope, node, dtype, "kl.unpack_biased", dtype, _NATIVE)
    return _repeated(scope, node, _biased(scope, node.value, dtype))
