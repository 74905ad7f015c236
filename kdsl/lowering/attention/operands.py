"""Attention's dots in plain Triton: queries by keys, and weights by values."""

from __future__ import annotations

from collections.abc import Callable

from kdsl.analysis.operands import element_of, stored_alternatives, stored_operand, without_tf32
from kdsl.ir import ops
from kdsl.ir.values import F32, TRUE, ZERO, Value, Variable
from kdsl.lowering import dots, memory
from kdsl.lowering.attention import rows
from kdsl.lowering.attention.keys import tma_rows
from kdsl.lowering.casts import converted, dtype_of, narrowed
from kdsl.lowering.parameters import constant, descriptor, element_type
from kdsl.lowering.scope import Binding, Scope
from kdsl.lowering.values import is_compile_time
from kdsl.schedules.stream.body import Dot, FeatureTile, PortableStream, Sum, TmaLoad, Weights
from kdsl.schedules.stream.geometry import shared_keys
from kdsl.semantics import expr
from kdsl.semantics.expr import Cast, Expr, Index, Load, Select
from kdsl.semantics.formula import config, equal, gpu


def _tile(
    scope: Scope, node: Expr, indices: set[Index], live: Expr, fetch: Callable[[Value], Value] | None = None
) -> Value:
    """With 0 in the lanes that are out of range or not `live`. `fetch` may replace the load of a stored operand."""
    node, indices = without_tf32(node), indices | node.reach
    if (load := stored_operand(node)) is not None:
        tile = memory.load_as_stored(scope, load, indices, live)
        tile = fetch(tile) if fetch else tile
        return converted(tile, element_type(node.element)) if isinstance(node, Cast) else tile
    if (alternatives := stored_alternatives(node)) is not None:
        return memory.load_either(scope, *alternatives, indices, live)
    if isinstance(node, Select) and is_compile_time(node.condition):
        return ops.choose(scope(node.condition), *(_tile(scope, x, indices, live) for x in (node.then, node.otherwise)))
    source = node.value if isinstance(node, Cast) else node
    tile = ops.where(scope.mask(indices, [live]), scope.tensor(source), 0.0 if source.types == expr.F32 else 0)
    return narrowed(tile, source, node.element) if isinstance(node, Cast) else tile


def _name(operand: Expr, otherwise: str, is_rest: bool = False) -> str:
    load = stored_operand(operand)
    return (load.tensor.name if load else otherwise) + "_rest" * is_rest


def _bind_rest(outer: Scope, dot: Dot) -> Scope:
    """The features past the main tile's. There are none unless their block is above 0."""
    scope, feature = outer.inner(), dot.rest.feature
    lanes = ops.guarded(scope.lanes(feature), scope.block(feature))
    lanes = ops.named(feature.name, scope.block(dot.main.feature) + scope.from_start(feature, lanes))
    scope.bind(feature, lanes, Binding(ops.named(f"{feature.name}_mask", lanes < scope(feature.hi))))
    return scope


def load_queries(scope: Scope, body: PortableStream) -> dict[FeatureTile, Value]:
    queries, builder, row = dict[FeatureTile, Value](), scope.builder, body.stream.row
    for dot in () if body.is_deep else body.stream.dots:
        tile = _tile(scope, dot.main.query, {row, dot.main.feature}, expr.TRUE)
        queries[dot.main] = builder.define(_name(dot.main.query, "query"), tile, scope.comment(dot.node))
        rest = builder.variable(_name(dot.rest.query, "query", True), None)
        with builder.only_if(scope.block(dot.rest.feature)):
            builder.assign(rest, _tile(_bind_rest(scope, dot), dot.rest.query, {row, dot.rest.feature}, expr.TRUE))
        queries[dot.rest] = rest.value
    return queries


class Step:
    """The operands of one step through the keys, whose tile runs from `start`, and stops at `end` if that is sooner."""

    def __init__(
        self, body: PortableStream, queries: dict[FeatureTile, Value], start: Value, end: Value, by_tma: bool
    ) -> None:
        self._body, self._stream, self._queries, self._bounds = body, body.stream, queries, (start, end)
        self._loads: dict[Expr, TmaLoad] = body.tma_loads if by_tma else {}
        self._keys: dict[Expr, Value] = {}

    def _fetch(self, scope: Scope, operand: Expr, feature: Index, first_feature: Value = ZERO) -> Value:
        def by_tma(loaded: Value) -> Value:
            when = equal(config.loads, "tma") & (scope.launch.tiles[feature] > 0)
            found, exists = descriptor(self._loads[operand].view, when, "_rest" * (first_feature is not ZERO))
            at = tma_rows(scope, self._loads[operand], *self._bounds)
            return ops.choose(exists, ops.read(loaded.type, "kl.tma_load_rows", found, *at, first_feature), loaded)

        return _tile(scope, operand, {self._stream.key, feature}, self._stream.live, by_tma if self._loads else None)

    def _multiply(
        self, scope: Scope, dot: Dot, part: FeatureTile, query: Value, acc: Value | None, first: Value = ZERO
    ) -> Value:
        names = _name(part.query, "query", part is dot.rest), _name(part.key, "key", part is dot.rest)
        key = self._keys[part.key] = ops.named(
            names[1], self._fetch(scope, part.key, part.feature, first), scope.comment(dot.node) * (part is dot.main)
        )
        query, key = dots.promoted(query, key, (f"{names[0]}_operand", f"{names[1]}_operand"))
        return dots.dot(query, ops.transposed(key), acc, dots.precision(part.query, part.key))

    def multiply_keys(self, scope: Scope, dot: Dot) -> None:
        builder, name = scope.builder, scope.name(dot.node, "qk")
        if self._body.is_deep:
            scope.define(dot.node, self._multiply_in_a_loop(scope, dot, name))
            return
        qk = builder.variable(name, self._multiply(scope, dot, dot.main, self._queries[dot.main], None))
        with builder.only_if(scope.block(dot.rest.feature)):
            first = scope.block(dot.main.feature)
            builder.assign(
                qk, self._multiply(_bind_rest(scope, dot), dot, dot.rest, self._queries[dot.rest], qk.value, first)
            )
        is_exact = "i8" in element_of(dot.main.query).choices or dot.node.is_integer
        scope.define(dot.node, ops.named(name, qk.to(dtype_of(dot.node))) if is_exact else qk)

    def _multiply_in_a_loop(self, scope: Scope, dot: Dot, name: str) -> Variable:
        builder, part, stream, feature = scope.builder, dot.main, self._stream, dot.main.feature
        qk = builder.variable(name, ops.full(scope.shape((stream.row, stream.column)), 0, F32))
        bounds = scope(feature.lo), scope(feature.hi), scope.block(feature)
        with builder.loop(
            f"{feature.name}_start", *bounds, carries=[qk], num_stages=constant("STAGES", config.stages)
        ) as start:
            rows.bind(inner := scope.inner(), feature, start, bounds[1])
            query = _tile(inner, part.query, {stream.row, feature}, expr.TRUE)
            query = builder.let(_name(part.query, "query"), query, scope.comment(dot.node))
            builder.assign(qk, self._multiply(inner, dot, part, query, qk.value))
            if not isinstance(part.query, Load) or element_of(part.query) != element_of(part.key):
                builder.assign(qk, ops.apply("kl.wait_for_dot", qk, constant("WAIT", gpu.reuses_registers)))
        return qk

    def load_values(self, scope: Scope, total: Sum) -> Value:
        assert total.value is not None and total.feature is not None
        tile = self._fetch(scope, total.value, total.feature)
        if (shared := shared_keys(self._stream, dict(scope.launch.tiles)).get(total.value)) is not None:
            tile = ops.choose(constant("KEY_IS_VALUE", shared[1]), ops.retyped(self._keys[shared[0]], tile.type), tile)
        return scope.builder.let(_name(total.value, "value"), tile, scope.comment(total.node))


def weighted_sum(weights: Weights, total: Sum, p: Value, values: Value, acc: Value, is_scaled: bool) -> Value:
    """`acc + p @ values`. Weights that may be rounded take the values' type, but no fewer than 16 bits.

    Scaled weights may be of any size, so f16 cannot hold them. Against bytes they are exact, as three bf16 each.
    """
    assert total.value is not None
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
