"""Dual GEMM: two matmuls that share their left operand, as one dot over a tile that holds both right operands."""

import functools

from kdsl.analysis.lookup_tables import as_table
from kdsl.analysis.operands import DualLoad, is_always_given
from kdsl.analysis.subscripts import expression_of
from kdsl.semantics import build
from kdsl.semantics.expr import ONE, Cast, Expr, Index, Load, Op, Select
from kdsl.semantics.polynomial import polynomial


def concatenated(first: Expr, second: Expr, selector: Index) -> Expr:
    """`first` where `selector` is 0 and `second` where it is 1, with the choice as near to the loads as it will go."""
    is_second = build.op("==", selector, ONE)

    @functools.cache
    def merge(a: Expr, b: Expr) -> Expr:
        if a is b:
            return a
        if (one := as_table(a)) and (other := as_table(b)) and one.entries == other.entries:
            return build.refolded(a, {one.code: merge(one.code, other.code)})
        match a, b:
            case Load(), Load() if a.tensor == b.tensor:
                return Load(a.tensor, tuple(map(merge_subscripts, a.subscripts, b.subscripts)))
            case Load(), Load() if a.tensor.element == b.tensor.element and all(map(is_always_given, (a, b))):
                return DualLoad(is_second, b, a)
            case Op(), Op() if a.op == b.op and a.op != "**" and a.types == b.types:
                return Op(a.op, tuple(map(merge, a.args, b.args)))
            case Cast(), Cast() if a.element == b.element:
                return Cast(a.element, merge(a.value, b.value))
            case Select(), Select() if a.condition is b.condition:
                return Select(a.condition, merge(a.then, b.then), merge(a.otherwise, b.otherwise))
        return build.select(is_second, b, a)

    def merge_subscripts(a: Expr, b: Expr) -> Expr:
        gap = polynomial(b) - polynomial(a)
        step = expression_of(gap)
        if a is b or step is None or not step.is_static:
            return merge(a, b)
        return a + step * selector

    return merge(first, second)
