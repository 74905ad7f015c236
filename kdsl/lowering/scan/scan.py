"""A sweep whose steps are associative, as a scan of one tile of them after another."""

import math
from typing import NamedTuple

from kdsl.ir import ops
from kdsl.ir.statements import Store
from kdsl.ir.values import I32, ONE, TRUE, ZERO, Type, Value, Variable, lift
from kdsl.lowering import memory, tiles
from kdsl.lowering.parameters import element_type, presence
from kdsl.lowering.scan import program
from kdsl.lowering.scope import Scope, spec_line
from kdsl.schedules.scan.bodies import Scan, Totals
from kdsl.schedules.scan.linear import Combine
from kdsl.semantics import expr
from kdsl.semantics.expr import Expr, Index, substitute
from kdsl.semantics.kernel import Equation
from kdsl.semantics.ops import OPS

# By the op that merges two steps: its identity, and the function that reduces a tile.
_MERGES = {
    "+": (0.0, "tl.sum"),
    "*": (1.0, "kl.prod"),
    "maximum": (-math.inf, "kl.max"),
    "minimum": (math.inf, "kl.min"),
}


class _Steps(NamedTuple):
    """A tile of one state's steps. A lane that has none changes nothing."""

    merge: str
    term: Value
    decay: Value | None
    keeps: Value | None
    dimension: int
    is_reversed: bool

    def scanned(self, before: Value, name: str, exponents: Value | None = None) -> tuple[Value, Value]:
        """The state after each step, and after them all."""
        if self.decay is None:
            _, reduce = _MERGES[self.merge]
            running = ops.call(self.term.type, "kl.running", self.term, self.dimension, self.merge, self.is_reversed)
            total, merge = ops.reduce(reduce, self.term, self.dimension, keep=True), OPS[self.merge].triton or ""
            return ops.apply(merge, before, running), ops.apply(merge, before, total)
        function, flags = ("kl.scan_affine", ()) if self.keeps is None else ("kl.scan_segments", (self.keeps,))
        args = before, self.decay, self.term, *flags, self.dimension, self.is_reversed
        values = ops.named(name, ops.call(self.term.type, function, *args, exponents=exponents))
        return values, ops.call(before.type, "kl.last_step", values, self.dimension, self.is_reversed)


def lower_scan(scope: Scope, body: Scan) -> None:
    sweep, builder = body.sweep, scope.builder
    is_final = body.totalled is None
    program.begin(scope, sweep, (lambda tail: program.zero_rows(tail, sweep)) if is_final else None)
    states = program.start_states(scope, sweep)
    if is_final and sweep.before:
        with builder.only_if(TRUE if body.part is None else scope(body.part).eq(0)):
            program.add_outer_stores(scope, sweep, states, sweep.before)
    for number in range(len(body.totals) if body.totalled is None else body.totalled):
        _take_in_earlier_parts(scope, body, number, states[sweep.states[number]])
    if body.totalled is not None:
        _add_totals(scope, body, body.totalled, states)
        return
    _add_tiles(scope, body, states, len(sweep.steps), {})
    if sweep.after:
        with builder.only_if(TRUE if body.part is None else scope(body.part).eq(scope(body.part.hi) - 1)):
            program.add_outer_stores(scope, sweep, states, sweep.after)


def _add_tiles(scope: Scope, body: Scan, states: program.States, count: int, products: dict[str, Variable]) -> None:
    """Scans the first so many states. `products` gain those of the last one's decays, and of its flags."""
    sweep, time, builder = body.sweep, body.sweep.time, scope.builder
    (lo, hi), block = program.time_range(scope, sweep), scope.block(time)
    total = program.tile_count(scope, sweep)
    first, end = ZERO, total
    if body.part is not None:
        share = builder.let("share", ops.apply("tl.cdiv", ops.maximum(total, 0), scope(body.part.hi)))
        first = builder.let("first_tile", scope(body.part) * share)
        end = ops.minimum(first + share, total)
    carried = [states[each] for each in sweep.states[:count]]
    with builder.loop(
        "tile", first, end, carries=[*carried, *products.values()], num_stages=program.stages(sweep)
    ) as tile:
        inner, results = scope.inner(), []
        tiles.bind_tile(inner, time, lo + (total - 1 - tile if sweep.is_reversed else tile) * block, hi)
        for step, combine, state in zip(sweep.steps, body.combines, carried, strict=False):
            steps = _steps(inner, step, combine, sweep.elements(step), time, inner.masks[time], sweep.is_reversed)
            values, last = steps.scanned(state.value, f"{step.target.name}_steps")
            values = ops.named(f"{step.target.name}_steps", values, spec_line(step.span))
            before = ops.call(values.type, "kl.steps_before", values, state, steps.dimension, sweep.is_reversed)
            program.carry(inner, sweep, step, 0, values)
            program.carry(inner, sweep, step, 1, ops.named(f"{step.target.name}_before", before))
            results.append(last)
        if body.totalled is None:
            program.add_stores(inner, sweep.during)
        _multiply(scope, products, steps)
        for state, result in reversed(list(zip(carried, results, strict=True))):  # a later one reads an earlier's start
            builder.assign(state, result)


def _multiply(scope: Scope, products: dict[str, Variable], steps: _Steps) -> None:
    factors = {"decays": steps.decay, "kept": steps.keeps}
    if "exponents" in products:
        wide = products["decays"], products["exponents"]
        scope.builder.assign(wide, ops.call(Type(), "kl.wide_product", *wide, factors.pop("decays"), steps.dimension))
    for name, factor in factors.items():
        if name in products and factor is not None:
            scope.builder.assign(
                products[name], products[name] * ops.reduce("kl.prod", factor, steps.dimension, keep=True)
            )


def _steps(
    scope: Scope,
    step: Equation,
    combine: Combine,
    elements: tuple[Index, ...],
    along: Index,
    mask: Value,
    is_reversed: bool,
) -> _Steps:
    mask = mask & scope.mask((), [combine.when])

    def tile(name: str, value: Value, otherwise: Value) -> Value:
        masked = value if mask is TRUE else ops.where(mask, value, otherwise)
        return ops.named(name, program.whole(scope, masked, (*elements, along)))

    def typed(node: Expr) -> Value:
        return program.in_state_type(scope, step, node)

    term = tile("term", typed(combine.term), _identity(step, combine.merge))
    decay = None if combine.decay is None else tile("decay", typed(combine.decay), _identity(step, "*"))
    keeps = None if combine.keeps is expr.TRUE else tile("keeps", scope.tensor(combine.keeps).to(I32), ONE)
    return _Steps(combine.merge, term, decay, keeps, scope.launch.tiling.dimensions[along], is_reversed)


def _identity(step: Equation, merge: str) -> Value:
    value, element = _MERGES[merge][0], step.target.element
    if element.value_types == expr.F32:
        return lift(value)
    if math.isfinite(value):
        return lift(int(value))
    return ops.constexpr("kl.lowest" if value < 0 else "kl.highest", element_type(element))


def _take_in_earlier_parts(scope: Scope, body: Scan, number: int, state: Variable) -> None:
    """Each of those is one step, so they are scanned as any others are."""
    assert body.part is not None and body.earlier is not None
    step, totals, changes = body.sweep.steps[number], body.totals[number], {body.part: body.earlier}
    term, decay, keeps = (each and substitute(each, changes) for each in (totals.term, totals.decay, totals.keeps))
    assert term is not None
    combine = Combine(body.combines[number].merge, term, decay, keeps or expr.TRUE)
    with scope.builder.only_if(presence(totals.term.tensor), "The parts before this one, as one step each."):
        inner = scope.inner()
        inner.bind_lanes(body.earlier, scope.lanes(body.earlier), scope(body.part))
        steps = _steps(inner, step, combine, body.sweep.elements(step), body.earlier, inner.masks[body.earlier], False)
        exponents, indices = None, (*body.sweep.elements(step), body.earlier)
        if totals.exponent is not None:
            exponents = ops.named("exponents", program.padded(inner, substitute(totals.exponent, changes), indices))
        scope.builder.assign(state, steps.scanned(state.value, "parts", exponents)[1])


def _add_totals(scope: Scope, body: Scan, number: int, states: program.States) -> None:
    """What this part's steps make of nothing, and what they multiply an earlier value by."""
    step, builder = body.sweep.steps[number], scope.builder
    totals: Totals = body.totals[number]
    shape, dtype = states[step.target].value.shape, element_type(step.target.element)
    states[step.target] = builder.variable(
        "total", ops.full(shape, _identity(step, body.combines[number].merge), dtype)
    )
    products = {
        name: builder.variable(name, ops.full(shape, first, element_type(place.tensor.element)))
        for name, place, first in (
            ("decays", totals.decay, 1),
            ("exponents", totals.exponent, 0),
            ("kept", totals.keeps, 1),
        )
        if place is not None
    }
    _add_tiles(scope, body, states, number + 1, products)
    for place, value in zip(totals.places, (states[step.target], *products.values()), strict=True):
        pointers, mask = memory.access(scope, place, exists=True)
        builder.add(
            Store(ops.call(Type(pointers.type.dtype, shape), "tl.broadcast_to", pointers, shape), value.value, mask)
        )
