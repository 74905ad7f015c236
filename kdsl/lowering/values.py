"""A spec's expressions as values. An op has the spelling in the op table, unless its context allows a better one."""

import functools
import math

from kdsl.ir import ops
from kdsl.ir.values import F32, I64, Value, lift, operator
from kdsl.lowering import memory, random, reducers, selection
from kdsl.lowering.casts import BITCAST, dtype_of, narrowed, widened
from kdsl.lowering.parameters import DTYPES, INT, constant, element_type, presence
from kdsl.lowering.scope import Scope
from kdsl.semantics import dtypes, expr
from kdsl.semantics.dtypes import Element
from kdsl.semantics.expr import Bitcast, Cast, Const, Expr, Given, Load, Op, Option, Reduce, Scalar, Select, Variable
from kdsl.semantics.formula import gpu
from kdsl.semantics.ops import COMPARISONS, OPS
from kdsl.semantics.printing import PRECEDENCE
from kdsl.transforms.selection import Nth

_SMALLEST_NORMAL = 2.0**-126
_FEWEST_COUNTED_IN_FLOATS = 3
_WRITTEN_POWERS = (-4, -3, -2, -1, 1, 2, 3, 4)


def lower_value(scope: Scope, node: Expr) -> Value:
    match node:
        case Const():
            return _literal(node)
        case Scalar() if node.types == expr.BOOL:
            return scope.variables(node).ne(0)
        case Option() if node.types == expr.I64:
            return ops.cast(scope.variables(node), I64)
        case Variable():
            return scope.variables(node)
        case Given(name):
            return constant(f"HAS_{name.upper()}", node)
        case Load():
            name = scope.name(node, memory.name_of(scope, node))
            return ops.named(name, memory.load(scope, node), scope.comment(node))
        case Cast(element, Bitcast() as bits) if bits.element == element:
            return scope(bits)
        case Bitcast(element, source, value):
            return widened(_as_stored(scope, value, source).to(element_type(element), BITCAST), element)
        case Cast(element, value):
            return widened(narrowed(scope.tensor(value), value, element), element)
        case Select(condition, then, otherwise) if is_compile_time(condition):
            return ops.choose(scope(condition), scope(then), scope(otherwise))
        case Select(condition, then, otherwise):
            has_no_width = node.types == expr.INT and is_compile_time(then) and is_compile_time(otherwise)
            return ops.where(scope(condition), scope.tensor(then) if has_no_width else scope(then), scope(otherwise))
        case Nth():
            return selection.select_held(scope, node)
        case Reduce():
            return reducers.reduce_held(scope, node)
        case Op():
            return _operation(scope, node)
    raise TypeError(f"{type(node).__name__} is not bound here")


def is_compile_time(node: Expr) -> bool:
    """Whether Python itself works out the value while Triton compiles."""
    if isinstance(node, Op):
        is_python = node.op in PRECEDENCE and node.op not in ("/", "//", "%", "**", "<<", ">>")
        return is_python and node.is_static and all(map(is_compile_time, node.args))
    return isinstance(node, Const | Option | Given) and node.types != expr.I64


def _literal(node: Const) -> Value:
    """Triton would make an f64 or a u32 of a number that is outside the usual range."""
    value, largest = node.value, dtypes.DTYPES["f32"].max
    if isinstance(value, float):
        if math.isnan(value) or abs(value) > largest * (1 + 2**-25):
            return lift(value * math.inf)
        value = math.copysign(min(abs(value), largest), value)
        if 0 < abs(value) < _SMALLEST_NORMAL:
            return ops.full((), value, F32)
    return ops.full((), value, I64) if node.types == expr.I64 else lift(value)


def _as_stored(scope: Scope, node: Expr, element: Element) -> Value:
    """A narrow float is loaded as it is, since widening it would change the bits of a NaN."""
    if isinstance(node, Cast):
        return narrowed(scope.tensor(node.value), node.value, element)
    dtype = element_type(element)
    if not isinstance(node, Load) or node.is_integer or element.choices == ("f32",):
        return scope.tensor(node).to(dtype)
    loaded = ops.load(*memory.access(scope, node), dtype)
    return ops.named(node.tensor.name, ops.choose(presence(node.tensor), loaded, ops.full((), 0, dtype)))


def _operation(scope: Scope, node: Op) -> Value:
    """`scope` may give a Python number, and `tensor` never does."""
    name, first, last = node.op, node.args[0], node.args[-1]
    spelling, tensor, prover = OPS[name].triton or name, scope.tensor, scope.plan.prover
    match name:
        case "float" | "int":
            return scope(first).to(dtype_of(node)) if scope(first).is_tensor else ops.cast(scope(first), dtype_of(node))
        case "wide" if first.is_integer:
            return ops.cast(scope(first), I64)
        case "wide":
            return ops.apply("kl.widen", tensor(first), I64)
        case "saturate":
            return ops.elementwise("kl.saturate", tensor(first), INT, dtype=INT)
        case "call_int":
            return tensor(first).to(INT)
        case "segment_of":
            return memory.segment_of(scope, first, last)
        case "merged_key":
            return selection.merged_key(scope, *node.args)
        case "best_first":
            return selection.best_first(scope, *node.args)
        case "claim_slots":
            return selection.claim_slots(scope, *node.args)
        case "+" if node.types == expr.INT and len(flags := _counted_comparisons(node)) >= _FEWEST_COUNTED_IN_FLOATS:
            total = functools.reduce(functools.partial(operator, "+"), (tensor(each).to(F32) for each in flags))
            return ops.elementwise("kl.as_count", total, INT, dtype=INT)
        case "tf32":
            return scope(first)
        case "uniform":
            return random.uniform(scope, node)
        case "and" | "or" | "not" if is_compile_time(node):
            return operator(name, *map(scope, node.args))
        case "not":
            return ~tensor(first)
        case _ if isinstance(first, Option) and first.name in scope.variables.types and isinstance(last, Const):
            return operator(name, scope(first), DTYPES[str(last.value)])
        # Python would raise on these, even in a branch that the options do not take.
        case "<<" | ">>" if node.is_static and not prover.nonnegative(last):
            return operator(name, tensor(first), tensor(last))
        case "/" if node.is_static:
            return operator(name, scope(first), tensor(last))
        case "//" | "%" | "cdiv" if node.is_integer and _is_plain_division(scope, node):
            return ops.apply("tl.cdiv" if name == "cdiv" else name, scope(first), scope(last))
        case "//" | "%" | "cdiv":
            return ops.apply(spelling, tensor(first), scope(last))
        case "maximum" | "minimum":
            return ops.apply(f"tl.{name}" if node.is_integer else spelling, scope(first), scope(last))
        case "floor" | "ceil" | "round" if node.types != expr.F32:
            return ops.apply("kl.round_floats", tensor(first), name)
        case "**" if isinstance(last, Const) and last.value in _WRITTEN_POWERS:
            power = functools.reduce(functools.partial(operator, "*"), [tensor(first)] * abs(int(last.value)))
            return power if int(last.value) > 0 else operator("/", 1.0, power)
        case "div_rn" if last.reach < first.reach:
            return ops.apply("kl.divide", tensor(first), tensor(last))
        case "fast_tanh":
            return ops.apply("kl.fast_tanh", tensor(first), constant("HAS_TANH", gpu.capability >= 75))
    return ops.apply(spelling, *map(scope if spelling in PRECEDENCE else tensor, node.args))


def _counted_comparisons(node: Expr) -> list[Expr]:
    """The comparisons of floats that a sum adds up, as a quantiser's thresholds are. Empty if it has other terms."""
    match node:
        case Op("int", (Op(name, (left, _)) as test,)) if name in COMPARISONS and left.types == expr.F32:
            return [test]
        case Op("+", (left, right)) if (last := _counted_comparisons(right)) and (rest := _counted_comparisons(left)):
            return rest + last
    return []


def _is_plain_division(scope: Scope, node: Op) -> bool:
    """Nothing is negative, and the divisor is never a 0 that Python meets, or that only turns up at run time."""
    (dividend, divisor), prover = node.args, scope.plan.prover
    if divisor.is_static and not node.is_static:  # a size that divides is a compile-time constant
        return prover.nonnegative(dividend) and prover.nonnegative(divisor)
    return prover.nonnegative(dividend) and prover.less(expr.ZERO, divisor)
