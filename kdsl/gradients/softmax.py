"""A softmax that is written out. The maximum that keeps it in range changes nothing, and needs no gradient."""

from collections.abc import Sequence
from dataclasses import replace

from kdsl.analysis.contraction import product_of, scores_in, summand_of
from kdsl.gradients.rewriting import Names
from kdsl.schedules.stream.factors import masks_as_predicate
from kdsl.semantics import build
from kdsl.semantics.expr import F32, Cast, Expr, Op, Reduce, Select, walk
from kdsl.semantics.kernel import Equation, expressions_of

# With `c` added to the maximum, a value gains `shift * c`, or is multiplied by `exp(growth * c)`.
_Change = tuple[int, int] | None  # (shift, growth), or None if it changes in some other way
_UNCHANGED = (0, 0)


def with_masks(equation: Equation, names: Names) -> Equation:
    """A score of -inf as a predicate, so that the values' gradient too leaves out the keys that are not seen."""

    def rule(_: Expr, node: Expr) -> Expr:
        if isinstance(node, Reduce) and node.kind in ("attend", "logsumexp"):
            return replace(masks_as_predicate(replace(node, kind="sum_of_exp")), kind=node.kind)
        return node

    return replace(equation, value=names.rewritten(equation.value, rule))


def with_logsumexp(equation: Equation, names: Names) -> Equation:
    """`e / sum(n: e)` as `exp(x - logsumexp(n: x))`, and attention as `attend`. Their gradients need only results."""

    def rule(_: Expr, node: Expr) -> Expr:
        match node:
            case Op("/", (Op("exp", (Op("-", (score, shift)),)) as weight, Reduce("sum", indices, mask, body))):
                if body is weight and shift is Reduce("max", indices, mask, score):
                    return build.op("exp", score - Reduce("logsumexp", indices, mask, score))
            case Op("/", (Reduce("sum") as weighted, Reduce("sum", indices, mask, Op("exp", (power,)) as weight))):
                if (weighted.indices, weighted.predicate) == (indices, mask):
                    return _as_attend(weighted, weight, _without_maximum(power, weighted)) or node
            case Reduce("sum", indices, mask):
                for factor in map(_unrounded, summand_of(node).factors):
                    match factor:
                        case Op("exp", (Op("-", (score, total)),)) if total is Reduce(
                            "logsumexp", indices, mask, score
                        ):
                            return _as_attend(node, factor, score) or node
        return node

    return replace(equation, value=names.rewritten(equation.value, rule))


def _as_attend(weighted: Reduce, weight: Expr, score: Expr) -> Expr | None:
    """If the scores come from a matmul, and the sum is their weights times values that have features."""
    summand = summand_of(weighted)
    values, weights = summand.operands(lambda factor: _unrounded(factor) is weight)
    if len(weights) != 1 or not scores_in(replace(weighted, body=score)) or product_of(values).axes <= score.reach:
        return None
    attended = Reduce("attend", weighted.indices, weighted.predicate, score, product_of(values))
    return summand.signed(product_of([attended, *summand.scales]))


def _unrounded(weight: Expr) -> Expr:
    return weight.value if isinstance(weight, Cast) and weight.types == F32 else weight


def _without_maximum(power: Expr, domain: Reduce) -> Expr:
    match power:
        case Op("-", (score, shift)) if shift is Reduce("max", domain.indices, domain.predicate, score):
            return score
    return power


def with_idle_maxima_detached(equations: Sequence[Equation], names: Names) -> list[Equation]:
    """Those that no output depends on, in exact arithmetic."""
    idle = {each for each in walk(*expressions_of(equations)) if _is_a_maximum(each) and _is_idle(each, equations)}

    def rule(old: Expr, new: Expr) -> Expr:
        return Op("detach", (new,)) if old in idle else new

    return [replace(each, value=names.rewritten(each.value, rule)) for each in equations]


def _is_a_maximum(node: Expr) -> bool:
    """Of scores, and perhaps of something else too, such as a sink."""
    if isinstance(node, Op) and node.op == "maximum":
        return any(map(_is_a_maximum, node.args))
    return isinstance(node, Reduce) and node.kind == "max"


def _is_idle(maximum: Expr, equations: Sequence[Equation]) -> bool:
    changes: dict[Expr, _Change] = {}
    for node in walk(*expressions_of(equations)):
        changes[node] = (1, 0) if node is maximum else _change(node, [changes[x] for x in node.children], maximum)
    return all(changes[each] == _UNCHANGED for each in expressions_of(equations))


def _change(node: Expr, of_children: list[_Change], maximum: Expr) -> _Change:
    if all(each == _UNCHANGED for each in of_children):
        return _UNCHANGED
    match node, of_children:
        case Op("+" | "-" as name), [(a, 0), (b, 0)]:
            return a + b if name == "+" else a - b, 0
        case Op("*" | "/" as name), [(0, a), (0, b)]:
            return 0, a + b if name == "*" else a - b
        case Op("+" | "-"), [(0, a), (0, b)] if a == b:
            return 0, a
        case Op("neg"), [(shift, growth)]:
            return -shift, growth
        case Op("exp"), [(shift, 0)]:
            return 0, shift
        case Op("log"), [(0, growth)]:
            return growth, 0
        case Cast(), [change] if node.types == F32:
            return change
        case Select(), [(0, 0), then, otherwise] if then == otherwise:
            return then
        case Reduce("sum" | "mean", indices), [*domain, (0, growth)] if maximum.reach.isdisjoint(indices):
            return (0, growth) if set(domain) == {_UNCHANGED} else None
    return None
