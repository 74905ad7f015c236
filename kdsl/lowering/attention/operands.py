"""Attention's dots in plain Triton: queries by keys, and weights by values."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, field

from kdsl.analysis.operands import (
    element_in_attention,
    rounded_operand,
    stored_alternatives,
    stored_operand,
    without_tf32,
)
from kdsl.ir import ops
from kdsl.ir.values import F32, TRUE, ZERO, Type, Value, Variable
from kdsl.lowering import dots, memory
from kdsl.lowering.attention import rows
from kdsl.lowering.attention.keys import tma_rows
from kdsl.lowering.casts import converted, dtype_of, narrowed
from kdsl.lowering.parameters import INT, constant, descriptor, element_type
from kdsl.lowering.scope import Scope
from kdsl.lowering.values import is_compile_time
from kdsl.schedules.stream.alignment import lanes_sharing, quotient_in
from kdsl.schedules.stream.body import Dot, FeatureTile, PortableStream, Stream, Sum, TmaLoad, Weights
from kdsl.schedules.stream.geometry import shared_keys
from kdsl.semantics import build, expr
from kdsl.semantics.expr import Cast, Expr, Index, Load, Select, loads_in
from kdsl.semantics.formula import config, equal, gpu

_Fetch = Callable[[Value], Value]


def _tile(scope: Scope, node: Expr, indices: set[Index], live: Expr, fetch: _Fetch | None = None) -> Value:
    """An operand, with 0 in lanes that are out of range or not `live`. `fetch` may replace its load, if stored."""
    node, indices = rounded_operand(node) or without_tf32(node), indices | node.reach
    if (load := stored_operand(node)) is not None:
        tile = memory.load_as_stored(scope, load, indices, live)
        tile = fetch(tile) if fetch else tile
        return converted(tile, element_type(node.element)) if isinstance(node, Cast) else tile
    if (alternatives := stored_alternatives(node)) is not None:
        return memory.load_either(scope, *alternatives, indices, live)
    if isinstance(node, Select) and is_compile_time(node.condition):
        return ops.choose(scope(node.condition), *(_tile(scope, x, indices, live) for x in (node.then, node.otherwise)))
    source = node.value if isinstance(node, Cast) else node
    scope = _with_shared_loads(scope, source)
    tile = ops.where(scope.mask(indices, [live]), scope.tensor(source), 0.0 if source.types == expr.F32 else 0)
    return narrowed(tile, source, node.element) if isinstance(node, Cast) else tile


def _with_shared_loads(outer: Scope, operand: Expr) -> Scope:
    """A packed word or a group's scale is loaded once for its run of features, which makes its loads wide too."""
    scope, body = outer.inner(), outer.launch.body
    assert isinstance(body, PortableStream)
    held = () if body.is_deep else (*body.stream.features, *(dot.main.feature for dot in body.stream.dots))
    for load, feature in itertools.product(loads_in(operand), operand.axes.intersection(held)):
        if (found := quotient_in(load, feature)) is not None and load.axes <= operand.axes:
            scope.define(load, _once_for_each_run(outer, load, feature, *found))
    return scope if len(scope.values) > len(outer.values) else outer


def _once_for_each_run(outer: Scope, load: Load, feature: Index, quotient: Expr, run: Expr) -> Value:
    scope, width, name = outer.inner(), outer.block(feature), memory.name_of(outer, load)
    tile_size = scope.launch.tiles[feature]
    sharing = constant(f"{name.upper()}_RUN", lanes_sharing(load, feature, tile_size))
    runs = ops.named(f"{name}_run", ops.lanes(width // sharing, INT, 1, 2))
    is_even = constant(f"EVEN_{feature.name.upper()}", tile_size <= build.length(feature))
    scope.bind(feature, runs * sharing, (runs < ops.apply("tl.cdiv", scope(feature.hi), sharing)) | is_even)
    scope.define(quotient, ops.choose(sharing.eq(scope(run)), runs, scope(quotient)))
    for size in (size for at, size in zip(load.subscripts, load.tensor.shape, strict=True) if at is quotient):
        is_inside = constant(f"{name.upper()}_IS_INSIDE", (run > 0) & (tile_size <= size * run))  # so loads stay wide
        scope.define(quotient < size, scope(quotient < size) | is_inside)
    tile = scope.spanning(scope.tensor(load), load.reach)
    return ops.call(
        Type(tile.type.dtype, (tile.shape[0], width)),
        "kl.repeat_words" if load.is_integer else "kl.repeat",
        tile,
        width,
    )


def _name(operand: Expr, otherwise: str, is_rest: bool = False) -> str:
    load = stored_operand(operand)
    return (load.tensor.name if load else otherwise) + "_rest" * is_rest


def _bind_rest(outer: Scope, dot: Dot) -> Scope:
    """The features past the main tile's. There are none unless their block is above 0."""
    scope, feature = outer.inner(), dot.rest.feature
    lanes = scope.from_start(feature, ops.guarded(scope.lanes(feature), scope.block(feature)))
    scope.bind_lanes(feature, scope.block(dot.main.feature) + lanes, scope(feature.hi))
    return scope


def load_queries(scope: Scope, stream: Stream) -> dict[FeatureTile, Value]:
    queries, builder, row = dict[FeatureTile, Value](), scope.builder, stream.row
    for dot in stream.dots:
        tile = _tile(scope, dot.main.query, {row, dot.main.feature}, expr.TRUE)
        queries[dot.main] = builder.define(_name(dot.main.query, "query"), tile, scope.comment(dot.node))
        rest = builder.variable(_name(dot.rest.query, "query", True), None)
        with builder.only_if(scope.block(dot.rest.feature)):
            builder.assign(rest, _tile(_bind_rest(scope, dot), dot.rest.query, {row, dot.rest.feature}, expr.TRUE))
        queries[dot.rest] = rest.value
    return queries


@dataclass(frozen=True)
class Operands:
    """The operands of one step through the keys, whose tile runs from `start`, and stops at `end` if that is sooner."""

    stream: Stream
    tma_loads: dict[Expr, TmaLoad]
    start: Value
    end: Value
    _keys: dict[Expr, Value] = field(default_factory=dict)

    def _fetch(self, scope: Scope, operand: Expr, feature: Index, first_feature: Value = ZERO) -> Value:
        def by_tma(loaded: Value) -> Value:
            load, when = self.tma_loads[operand], equal(config.loads, "tma") & (scope.launch.tiles[feature] > 0)
            found, exists = descriptor(load.view, when, "_rest" * (first_feature is not ZERO))
            at = tma_rows(scope, load, self.start, self.end)
            return ops.choose(exists, ops.read(loaded.type, "kl.tma_load_rows", found, *at, first_feature), loaded)

        return _tile(scope, operand, {self.stream.key, feature}, self.stream.live, by_tma if self.tma_loads else None)

    def _dot(self, scope: Scope, dot: Dot, part: FeatureTile, query: Value, acc: Variable | None) -> Value:
        is_rest = part is dot.rest
        names = _name(part.query, "query", is_rest), _name(part.key, "key", is_rest)
        key = self._fetch(scope, part.key, part.feature, scope.block(dot.main.feature) if is_rest else ZERO)
        key = self._keys[part.key] = ops.named(names[1], key, "" if is_rest else scope.comment(dot.node))
        query, key = dots.promoted(query, key, (f"{names[0]}_operand", f"{names[1]}_operand"))
        return dots.dot(query, ops.transposed(key), acc.value if acc else None, dots.precision(part.query, part.key))

    def multiply(self, scope: Scope, dot: Dot, queries: dict[FeatureTile, Value]) -> Value:
        builder, name = scope.builder, scope.name(dot.node, "qk")
        qk = builder.variable(name, self._dot(scope, dot, dot.main, queries[dot.main], None))
        with builder.only_if(scope.block(dot.rest.feature)):
            builder.assign(qk, self._dot(_bind_rest(scope, dot), dot, dot.rest, queries[dot.rest], qk))
        is_exact = "i8" in element_in_attention(dot.main.query).choices or dot.node.is_integer
        return ops.named(name, qk.to(dtype_of(dot.node))) if is_exact else qk.value

    def multiply_in_a_loop(self, outer: Scope, dot: Dot) -> Value:
        """Queries by keys, where the features are too many to hold."""
        scope, builder, part, feature = outer.inner(), outer.builder, dot.main, dot.main.feature
        zeros = ops.full(scope.shape((self.stream.row, self.stream.column)), 0, F32)
        qk, stages = builder.variable(scope.name(dot.node, "qk"), zeros), constant("STAGES", config.stages)
        bounds = scope(feature.lo), scope(feature.hi), scope.block(feature)
        with builder.loop(f"{feature.name}_start", *bounds, carries=[qk], num_stages=stages) as start:
            rows.bind(scope, feature, start, bounds[1])
            query = _tile(scope, part.query, {self.stream.row, feature}, expr.TRUE)
            query = builder.let(_name(part.query, "query"), query, scope.comment(dot.node))
            builder.assign(qk, self._dot(scope, dot, part, query, qk))
            if not isinstance(part.query, Load) or element_in_attention(part.query) != element_in_attention(part.key):
                builder.assign(qk, ops.apply("kl.wait_for_dot", qk, constant("WAIT", gpu.reuses_registers)))
        return qk.value

    def load_values(self, scope: Scope, total: Sum) -> Value:
        assert total.value is not None and total.feature is not None
        tile = self._fetch(scope, total.value, total.feature)
        if (shared := shared_keys(self.stream, dict(scope.launch.tiles)).get(total.value)) is not None:
            tile = ops.choose(constant("KEY_IS_VALUE", shared[1]), ops.retyped(self._keys[shared[0]], tile.type), tile)
        return scope.builder.let(_name(total.value, "value"), tile, scope.comment(total.node))


def weighted_sum(weights: Weights, total: Sum, p: Value, values: Value, acc: Value) -> Value:
    """`acc + p @ values`. Weights that may be rounded take the values' type, but no fewer than 16 bits.

    Scaled weights may be of any size, so f16 cannot hold them. Against bytes they are exact, as three bf16 each.
    """
    assert total.value is not None
    is_scaled = total.scale is not None
    kinds, precision = dots.choices(values), dots.precision(weights.rest, total.value)
    if weights.may_round and kinds <= dots.HALVES | {"f32"} and not is_scaled:
        rounded = p.to(values.type.dtype or F32)
    elif weights.may_round:
        rounded = p.to(ops.constexpr("kl.weight_dtype", ops.dtype_of(values), is_scaled))
    else:
        rounded = p
    product = dots.dot(*dots.promoted(rounded, values, ("p_operand", "v_operand")), acc, precision)
    if kinds.isdisjoint(dots.BYTES) or not (weights.may_round or is_scaled):
        return product
    is_byte = TRUE if kinds <= dots.BYTES else ops.constexpr("kl.is_byte", ops.dtype_of(values))
    return ops.choose(is_byte, ops.dot(p, values, acc, F32, "kl.dot_bytes"), product)
