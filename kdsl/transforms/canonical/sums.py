"""Canonical sums: scales outside, one reducer for a nest of them, and a matmul inside a sum set apart."""

from collections import Counter
from dataclasses import replace

from kdsl.analysis.contraction import Summand, is_matmul, product_of, query_and_key, scores_in, summand_of, widest
from kdsl.semantics import build
from kdsl.semantics.expr import F32, TRUE, ZERO, Const, Expr, Op, Reduce, loads_in, reducers_in, reduces, walk
from kdsl.semantics.graph import descend
from kdsl.semantics.kernel import expressions_of
from kdsl.semantics.primitives import SUMS
from kdsl.semantics.reducers import Scales, has_points, maximum_of, over, scaled, split_scales, to_primitives
from kdsl.transforms.canonical.binders import by_domain
from kdsl.transforms.canonical.order import by_parameter
from kdsl.transforms.online import to_online_softmax
from kdsl.transforms.rewriter import Equations, Rewriter

_ASSOCIATIVE = (*SUMS, "prod", "max", "min", "logsumexp")


def canonical_nests(equations: Equations, rewriter: Rewriter) -> Equations:
    means = [each for each in reducers_in(*expressions_of(equations)) if each.kind == "mean" and _is_a_box(each)]
    equations = rewriter.apply_to(means, equations, lambda node: to_primitives(node, rewriter.prover))
    return rewriter.rewrite(equations, _Nests(equations, rewriter).rule)


def _is_a_box(reducer: Reduce) -> bool:
    return reducer.predicate is TRUE and all(index.is_rectangular for index in reducer.indices)


class _Nests:
    """Rewrites each nest of reducers from its outermost."""

    def __init__(self, equations: Equations, rewriter: Rewriter) -> None:
        self._rewriter = rewriter
        roots = expressions_of(equations)
        reducers = reducers_in(*roots)
        uses = Counter(child for node in walk(*roots) for child in node.children) + Counter(roots)
        self._scores = {each for outer in reducers for each in scores_in(outer)}
        terms = ((outer, _split(outer)[0]) for outer in reducers)
        self._inner = {term for outer, term in terms if _can_merge(outer, term) and _is_used_once(outer, term, uses)}
        self._waiting = set[Expr]()  # the same, with their children rewritten

    def rule(self, old: Expr, new: Expr) -> Expr:
        if old in self._inner:
            self._waiting.add(new)
        elif isinstance(new, Reduce):
            return self._canonical(new, old in self._scores)
        return new

    def _canonical(self, node: Reduce, is_score: bool) -> Expr:
        term, scales = _split(node)
        if term in self._waiting and isinstance(term, Reduce):
            merged = Reduce(node.kind, node.indices + term.indices, node.predicate & term.predicate, term.body)
            total = self._canonical(self._rewriter.moved(node, merged), is_score)
        elif is_matmul(node) or is_score or scores_in(node):  # their schedules know best where a scale goes
            return _factored(node, self._rewriter) if is_matmul(node) else node
        else:
            total = _without_idle_indices(replace(node, body=term))
        return scaled(total, scales, node, self._rewriter.prover)


def _without_idle_indices(node: Reduce) -> Reduce:
    """Indices that the term lacks go to a reducer of their own, so that the others are run through once."""
    parts = (node.predicate, node.body, *_bounds(node))
    idle = tuple(each for each in node.indices if each.is_rectangular and all(each not in part.reach for part in parts))
    if node.kind not in _ASSOCIATIVE or len(idle) in (0, len(node.indices)):
        return node
    return Reduce(node.kind, idle, TRUE, replace(node, indices=tuple(i for i in node.indices if i not in idle)))


def _split(reducer: Reduce) -> tuple[Expr, Scales]:
    """Under a predicate, it takes a count to tell an empty sum, so only a scale that saves a loop is worth moving."""
    if reducer.kind not in SUMS:
        return reducer.body, ()
    varying = frozenset().union(*(each.axes for each in summand_of(reducer).factors))
    is_cheap = reducer.predicate is TRUE and all(each.reach.isdisjoint(reducer.indices) for each in _bounds(reducer))
    return split_scales(reducer, lambda scale: is_cheap or isinstance(scale, Const) or not scale.axes <= varying)


def _bounds(reducer: Reduce) -> list[Expr]:
    return [bound for index in reducer.indices for bound in index.children]


def _can_merge(outer: Reduce, inner: Expr) -> bool:
    if not isinstance(inner, Reduce) or inner.kind != outer.kind or outer.kind not in _ASSOCIATIVE:
        return False
    names = {each.name for each in (*outer.indices, *outer.reach)}
    if any(each.name in names for each in inner.indices) or inner.reach.isdisjoint(outer.indices):
        return False
    # A row that has reducers of its own, or a matmul of its own length, is a unit of work.
    varying = descend([inner.body], lambda node: (e for e in node.children if not e.reach.isdisjoint(outer.indices)))
    is_apart = any(isinstance(each, Reduce) and each.reach.isdisjoint(inner.indices) for each in varying)
    return not (is_apart or (is_matmul(inner) and loads_in(*inner.indices)) or _loses_scores(outer, inner))


def _loses_scores(outer: Reduce, inner: Reduce) -> bool:
    """Whether the outer reducer runs over the rows of the inner one's scores, and not over more of their keys."""
    term = _split(inner)[0]
    dots = (each for each in reducers_in(inner.body) if each is not term or each.kind != inner.kind)
    both = outer.indices + inner.indices
    return any(query_and_key(each, inner.indices) != query_and_key(each, both) for each in dots)


def _is_used_once(outer: Reduce, inner: Expr, uses: Counter[Expr]) -> bool:
    return all(uses[node] == 1 for node in walk(outer.body) if inner in walk(node))


def _factored(node: Reduce, rewriter: Rewriter) -> Expr:
    """`sum(r, k: x[k] * a[r, k] * b[n, r])` as `sum(r: sum(k: x[k] * a[r, k]) * b[n, r])`, which is far less work."""
    summand = summand_of(node)
    factors = sorted(summand.factors, key=lambda each: by_parameter(each, rewriter))
    users = {index: tuple(each for each in factors if index in each.reach) for index in node.indices}
    parts = (
        Reduce(node.kind, tuple(index for index in node.indices if users[index] == some), TRUE, product_of(some))
        for some in sorted(set(users.values()) - {(), tuple(factors)}, key=lambda some: list(map(factors.index, some)))
    )
    candidates = [each for each in parts if len(each.indices) < len(node.indices) and _stands_alone(each, node)]
    if not candidates:
        is_ambiguous = len(factors) > 2 and any(_suits_both_operands(each, summand) for each in factors)
        return replace(node, body=summand.signed(product_of((*factors, *summand.scales)))) if is_ambiguous else node
    inner = min(candidates, key=lambda each: len(each.axes))
    others = (each for each in factors if each not in users[inner.indices[0]])
    body = summand.signed(product_of((rewriter.moved(node, inner), *others, *summand.scales)))
    outer = Reduce("sum", tuple(each for each in node.indices if each not in inner.indices), node.predicate, body)
    total = _factored(outer, rewriter) if is_matmul(outer) else outer
    return build.select(has_points(inner, rewriter.prover), rewriter.moved(node, total), ZERO)


def _stands_alone(inner: Reduce, whole: Reduce) -> bool:
    """Whether its indices are best summed first. Taps are too few for a dot, unless that leaves fewer results."""
    around = (whole.predicate, *(each for each in whole.indices if each not in inner.indices))
    subscripts = (each for load in loads_in(inner.body) for each in load.subscripts)
    slides = any(not each.axes.isdisjoint(inner.indices) and not each.axes <= set(whole.indices) for each in subscripts)
    is_tied = any(not each.reach.isdisjoint(inner.indices) for each in around)
    return _is_a_box(inner) and whole.types == F32 and not is_tied and not (slides and inner.axes >= whole.axes)


def _suits_both_operands(factor: Expr, summand: Summand) -> bool:
    """Such a factor joins the first operand, so the order of the factors decides which that is."""
    sides = widest(each.axes - summand.summed for each in summand.factors)
    return all(factor.axes - summand.summed <= each for each in sides)


def canonical_softmax(equations: Equations, rewriter: Rewriter) -> Equations:
    """Writes a sum that a softmax weighs as `sum(exp(s - max(s)) * value)` over its total, which takes one pass."""
    return rewriter.apply(equations, _with_weight_first)


def online_pooling(equations: Equations, rewriter: Rewriter) -> Equations:
    """A softmax that weighs vectors, with no dot, gets the reducers that `attend` does. Their weights stay in f32."""
    pooled = set[Reduce]()
    for group in by_domain(equations):
        weighs_vectors = any(each.axes - other.axes for each in group for other in group if other.kind == "max")
        pooled.update(group if weighs_vectors and not any(is_matmul(each) or scores_in(each) for each in group) else ())
    return rewriter.apply_to(pooled, equations, lambda node: to_online_softmax(node, rewriter.prover))


def _with_weight_first(node: Expr) -> Expr:
    if not isinstance(node, Reduce) or node.kind != "sum" or node.types != F32:
        return node
    summand = summand_of(node)
    for weight in summand.factors:
        match weight:
            case Op("exp", (Op("-", (score, Reduce("max" | "logsumexp" as kind) as shift)),)):
                others = [each for each in summand.factors if each is not weight]
                is_own = shift is over(node, kind, score) and len(others) == len(summand.factors) - 1
                if is_own and others and shift not in walk(*others):
                    term = build.op("exp", score - maximum_of(shift))
                    divisor = [] if kind == "max" else [1.0 / over(node, "sum", term)]
                    late = [each for each in (*summand.scales, *divisor) if reduces(each)]  # they leave the sum
                    value = summand.signed(product_of(each for each in (*others, *summand.scales) if each not in late))
                    return replace(node, body=product_of((term * value, product_of(late))))
    return node
