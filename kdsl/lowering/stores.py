"""Equations as stores, atomic adds and assertions."""

from collections.abc import Iterable

from kdsl.ir import ops
from kdsl.ir.statements import Evaluate, If, Statement, Store, statements
from kdsl.ir.values import POINTER, TRUE, Type, Value
from kdsl.lowering.casts import narrowed
from kdsl.lowering.memory import access, load_as_stored, mask_of_rows, peeled_tile
from kdsl.lowering.parameters import constant, element_type, presence
from kdsl.lowering.scope import Scope, spec_line
from kdsl.schedules.plan import BoundsCheck
from kdsl.semantics.expr import Load
from kdsl.semantics.formula import config, equal, where
from kdsl.semantics.kernel import Equation

_EVICT = constant("EVICT_STORES", where(equal(config.cache, "bypass"), "evict_first", ""))


def rounded(scope: Scope, equation: Equation) -> Value:
    source, target = equation.value, equation.target
    is_copy = isinstance(source, Load) and source.tensor.role != "state" and source.tensor.element == target.element
    if target.role == "scratch" and isinstance(source, Load) and is_copy:
        absent = ops.full((), 0, element_type(target.element))
        copied = ops.choose(presence(source.tensor), load_as_stored(scope, source), absent)
        return ops.hinted(source.tensor.name, copied)  # rounding would saturate an infinity
    value = ops.hinted(equation.target.name, scope.tensor(equation.value), comment(equation))
    return ops.hinted(f"{equation.target.name}_out", narrowed(value, equation.value, equation.target.element))


def comment(equation: Equation) -> str:
    return "" if equation.target.role in ("scratch", "check") else spec_line(equation.span)


def eviction(scope: Scope, equation: Equation) -> Value | None:
    is_plain = equation.target.role != "scratch" and not equation.accumulates
    return _EVICT if is_plain and "cache" in scope.launch.knobs else None


def only_if(condition: Value, statement: Statement) -> Statement:
    return statement if condition is TRUE else If(condition, [statement])


def store(scope: Scope, equation: Equation) -> Statement:
    if isinstance(equation, BoundsCheck):
        return only_if(presence(equation.target), assertion(scope, equation))
    value, launch = rounded(scope, equation), scope.launch
    pointers, mask = access(scope, equation.destination, equation.indices, equation.predicate)
    if (launch.fusion.reducers or value.shape) and launch.tiling.dimensions.keys().isdisjoint(equation.indices):
        shape = scope.shape(())  # reductions keep their dimensions
        pointers = ops.call(Type(POINTER, shape), "tl.broadcast_to", pointers, shape)
    policy = eviction(scope, equation)
    made: Statement = Store(pointers, value, mask, equation.accumulates, policy, comment=comment(equation))
    if (tile := peeled_tile(scope, equation.destination)) is not None:
        rows = mask_of_rows(scope, equation.destination, equation.indices, equation.predicate)
        call = ops.effect("kl.store_row", pointers, value, rows, tile.vectors, policy or "")
        made = Evaluate(call, comment=comment(equation))
    return only_if(presence(equation.target), made)


def assertion(scope: Scope, check: BoundsCheck, traps: Value | None = None) -> Statement:
    """`traps` says when it stops the GPU without the message."""
    fails = scope.tensor(check.value) if scope.mask(check.indices) is TRUE else scope.mask(check.indices, [check.value])
    in_range = ops.hinted("in_range", ~ops.hinted("is_outside", fails))
    if traps is None:
        return Evaluate(ops.effect("tl.device_assert", in_range, check.message))
    return Evaluate(ops.effect("kl.require", in_range, check.message, traps))


def after_loads(scope: Scope, equations: Iterable[Equation], stores: list[Statement]) -> list[Statement]:
    """Makes all the stores' loads here, since an `inout` is read as it was on entry. The caller adds the result."""
    scope.builder.pin(*(value for each in statements(stores) for value in each.operands))
    written = {each.target for each in equations}
    if written.isdisjoint(each.tensor for each in scope.launch.fusion.loads):
        return stores
    barrier = ops.effect("tl.debug_barrier")
    return [Evaluate(barrier, comment="Every thread has read what is about to be overwritten."), *stores]


def add_stores(scope: Scope, equations: tuple[Equation, ...]) -> None:
    scope.builder.add(*after_loads(scope, equations, [store(scope, each) for each in equations]))
