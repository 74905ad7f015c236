"""Accumulator init: for two matmuls `a + c * b`, `c * b` is computed first, and `a` accumulates on top of it."""

from kdsl.analysis.operands import is_zero, when_i8
from kdsl.schedules.contract.matmul import Matmul, matmuls_in
from kdsl.semantics import build
from kdsl.semantics.expr import FALSE, TRUE, ZERO, Expr, Op, Reduce, Select, walk
from kdsl.semantics.kernel import expressions_of
from kdsl.transforms.rewriter import Equations, Rewriter


def with_accumulator_init(equations: Equations, rewriter: Rewriter) -> tuple[Equations, dict[Reduce, Expr]]:
    """Equations in which one matmul stands for such a sum, and the initial value of its accumulator."""
    roots = expressions_of(equations)
    for node in walk(*roots) if len(matmuls_in(*roots)) == 2 else ():
        is_used_elsewhere = (isinstance(each, Matmul) for each in walk(*roots, skipping=[node]))
        if (found := _as_init(node)) is not None and not any(is_used_elsewhere):
            return rewriter.replace(equations, {node: found[0]}), {found[0]: found[1]}
    return equations, {}


def _as_init(node: Expr) -> tuple[Matmul, Expr] | None:
    match node:
        case Select(condition, then, otherwise) if condition.is_static and (inner := _as_init(then)):
            return (inner[0], build.select(condition, inner[1], ZERO)) if inner[0] is otherwise else None
        case Op("+", (a, b)):
            for last, first in ((a, b), (b, a)):
                if type(last) is not Matmul or last.predicate is not TRUE:
                    continue  # a distance, or one with a condition, may be summed a second time
                accumulates_in_f32 = all(when_i8(each) is FALSE for each in last.factors)
                if accumulates_in_f32 and (other := _scaled_matmul(first)):
                    return (last, first) if other.indices != last.indices else None
    return None


def _scaled_matmul(node: Expr) -> Matmul | None:
    """The matmul that the node is proportional to, so that its split-K partials may be scaled one by one."""
    match node:
        case Matmul():
            return node
        case Op("neg", (a,)):
            return _scaled_matmul(a)
        case Op("*", (a, b)) if not (matmuls_in(a) and matmuls_in(b)):
            return _scaled_matmul(a) or _scaled_matmul(b)
        case Select(condition, then, otherwise) if is_zero(otherwise) and not matmuls_in(condition):
            return _scaled_matmul(then)
    return None
