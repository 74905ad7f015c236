"""What the prover leaves to be tested for a subscript to be in range."""

import functools
from collections.abc import Sequence

from kdsl.semantics import build
from kdsl.semantics.accesses import guarded_children
from kdsl.semantics.expr import ZERO, Const, Expr, Index, Load, Op, Reduce, Selection
from kdsl.semantics.ops import DIVISIONS
from kdsl.semantics.prover import Prover


@functools.lru_cache(256)  # every variant of a kernel asks the same
def range_tests(subscript: Expr, size: Expr, prover: Prover) -> Sequence[Expr]:
    if isinstance(subscript, Index) and (subscript.lo, subscript.hi) == (ZERO, size):
        return []
    low, high = subscript >= 0, subscript < size
    proved = {low: prover.nonnegative(subscript), high: prover.less(subscript, size)}
    # A proof takes it that no divisor is 0, but one may be where a condition would have skipped the division.
    divisors = _doubtful_divisors(subscript, prover) if any(proved.values()) else {}
    if not all(divisors.values()):
        return [low, high]
    return [check for check in proved if not proved[check]] + [build.op("!=", each, ZERO) for each in divisors]


def _doubtful_divisors(subscript: Expr, prover: Prover) -> dict[Expr, bool]:
    """The divisors that may be 0, each with whether the subscript always divides by it."""
    found: dict[Expr, bool] = {}
    pending, seen = [(subscript, True)], set[tuple[Expr, bool]]()
    while pending:
        node, always = each = pending.pop()
        if each in seen or isinstance(node, Load | Selection):  # an argtop's bounds hold whatever its keys are
            continue
        seen.add(each)
        if isinstance(node, Op) and node.op in DIVISIONS and node.is_integer:
            divisor = node.args[1]
            if not isinstance(divisor, Const) and not prover.less(ZERO, divisor):
                found[divisor] = always or found.get(divisor, False)
        always = always and not isinstance(node, Reduce)
        pending += [(child, always and not guards) for child, guards in guarded_children(node)]
    return found
