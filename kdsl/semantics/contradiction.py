"""Whether conditions cannot all hold at once."""

from collections.abc import Iterable

from kdsl.semantics.build import negate
from kdsl.semantics.expr import CHOICE, FALSE, Const, Expr, Op
from kdsl.semantics.prover import Prover, facts_of, spread_conjuncts

# The ways in which two values can compare. With a NaN, they are unordered.
_OUTCOMES = {"<": "<", "<=": "<=", ">": ">", ">=": ">=", "==": "=", "!=": "<>?"}
_MIRRORED = str.maketrans("<>", "><")
_MOST_NESTING = 4


def is_contradictory(conditions: Iterable[Expr], prover: Prover) -> bool:
    """Whether the conditions are proved never to hold together. `prover` must already assume them."""
    known = list(dict.fromkeys(part for condition in conditions for part in spread_conjuncts(condition)))

    def is_false(condition: Expr, depth: int) -> bool:
        if condition is FALSE or negate(condition) in known or any(_exclude(condition, other) for other in known):
            return True
        match condition:
            case Op("or", parts) if depth:
                return all(is_false(part, depth - 1) for part in parts)
            case Op("and", parts) if depth:
                return any(is_false(part, depth - 1) for part in parts)
            case Op("not", (Op("and" | "or" as op, parts),)) if depth:
                return (all if op == "and" else any)(is_false(negate(part), depth - 1) for part in parts)
            case Op("!=", (a, b)) if a.is_integer and b.is_integer:
                return prover.equal(a, b)
        return any(prover.nonnegative(-fact - 1) for fact in facts_of(condition))

    return any(is_false(condition, _MOST_NESTING) for condition in known)


def _exclude(first: Expr, second: Expr) -> bool:
    """Whether two comparisons rule each other out, even if they compare floats or choices."""
    match first, second:
        case Op("==", (a, Const(one))), Op("==", (b, Const(other))) if a is b and a.types == CHOICE:
            return one != other
        case Op(op, args), Op(other_op, other_args) if op in _OUTCOMES and other_op in _OUTCOMES:
            if args == other_args:
                return set(_OUTCOMES[op]).isdisjoint(_OUTCOMES[other_op])
            if args == other_args[::-1]:
                return set(_OUTCOMES[op]).isdisjoint(_OUTCOMES[other_op].translate(_MIRRORED))
    return False
