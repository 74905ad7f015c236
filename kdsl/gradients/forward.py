"""A forward kernel in the form that is differentiated, and what the derivation asks about it."""

import functools
import itertools
import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace

from kdsl.analysis.contraction import is_matmul, scores_in, streams_in, summand_of, widest
from kdsl.diagnostics import Span
from kdsl.gradients.algebra import NOTHING
from kdsl.gradients.ranges import with_plain_ranges
from kdsl.gradients.rewriting import Names
from kdsl.gradients.softmax import with_idle_maxima_detached, with_logsumexp, with_masks
from kdsl.ir.names import numbered
from kdsl.schedules.nest.taps import slides_a_window
from kdsl.schedules.scan.readouts import with_state_for_each_reader
from kdsl.semantics import build, static
from kdsl.semantics.expr import (
    ZERO,
    Const,
    Expr,
    Load,
    Reduce,
    Selection,
    Size,
    Tensor,
    loads_in,
    reducers_in,
    substitute,
    walk,
)
from kdsl.semantics.kernel import Equation, Kernel, expressions_of
from kdsl.semantics.names import python_name
from kdsl.semantics.reducers import over, picked_by
from kdsl.semantics.signature import prover_of
from kdsl.semantics.states import State
from kdsl.transforms.canonical.groups import split_where_divided, with_positive_groups
from kdsl.transforms.canonical.softmax_masks import softmax_masks
from kdsl.transforms.rewriter import Equations, Rewriter

_MOST_COMPARED = 16  # picks, beyond which comparing each point with them all takes longer than its store


class Forward:
    def __init__(self, kernel: Kernel, span: Span) -> None:
        """`span` is that of the `grad` line."""
        self.kernel, self.span, self.prover = kernel, span, prover_of(kernel)
        self.names = Names({node: origin.let_name for node, origin in kernel.origins.items() if origin.let_name})
        equations = with_state_for_each_reader(kernel.differentiable, Rewriter(kernel))  # so its adjoint is a matrix
        equations = tuple(replace(each, value=self.names.rewritten(each.value, self._in_groups)) for each in equations)
        equations = _with_heads_apart(equations, Rewriter(kernel))
        masks = softmax_masks(equations, self.prover)
        equations = tuple(replace(each, value=self.names.rewritten(each.value, masks)) for each in equations)
        self.written = [with_plain_ranges(with_masks(each, self.names), self.prover, self.names) for each in equations]
        self.equations = with_idle_maxima_detached(
            [with_logsumexp(each, self.names) for each in self.written], self.names
        )
        self.nodes = dict.fromkeys(walk(*expressions_of(self.equations)))
        self.reducers = [each for each in self.nodes if isinstance(each, Reduce)]
        self.totals = [logsumexp_of(each) for each in self.reducers if each.kind == "attend"]
        self.stores = [each for each in self.equations if not isinstance(each.target, State)]
        self.pools = {each: _first_place(each) for each in self.reducers if _is_max_pooling(each)}
        self.picks = {place: each for each, place in self.pools.items()}
        self.picks |= {picked_by(each): each for each in self.reducers if isinstance(each, Selection)}
        declared = (*kernel.type_variables, *kernel.parameters, *(each.target for each in equations))
        self.taken = {*map(python_name, kernel.sizes), *(python_name(each.name) for each in declared)}

    def _in_groups(self, _: Expr, node: Expr) -> Expr:
        return with_positive_groups(node, self.prover)

    def claim(self, name: str) -> str:
        """A name for a tensor or an option that no other has, in the forward or in any kernel derived from it."""
        self.taken.add(name := next(each for each in numbered(python_name(name)) if each not in self.taken))
        return name

    def read_by(self, tensor: Tensor) -> list[Tensor]:
        """What its equations read, if it has any."""
        return tensors_in(each for each in self.equations if each.target == tensor)

    def span_of(self, node: Expr) -> Span:
        """Where it was written, or else the nearest value around it."""
        around = (self.kernel.origins.get(each) for each in self.nodes if node in walk(each))
        return next((each.span for each in around if each), self.span)

    def weights(self, total: Reduce) -> Expr:
        """The softmax that goes with a logsumexp. It is 0 in a row whose scores are all -inf."""
        if (written := build.op("exp", total.body - total)) in self.nodes and total not in self.totals:
            return written
        shift = build.select(build.op("==", total, Const(-math.inf)), NOTHING, total)
        return self.names.named(build.op("exp", total.body - self.names.named(shift, "shift")), "p")

    @functools.cached_property
    def scores(self) -> list[Reduce]:
        """The matmuls that a reducer runs along. They may be far larger than any argument, so none is ever stored."""
        inside = ((dot, outer) for outer in self.reducers for dot in reducers_in(*outer.children) if is_matmul(dot))
        outputs = [each.destination for each in self.stores]
        return [dot for dot, outer in inside if not dot.axes.isdisjoint(outer.indices) and not fits(dot, outputs)]

    @functools.cached_property
    def transposes(self) -> dict[Reduce, dict[Expr, Expr]]:
        """Each score that is an earlier one with two of its indices swapped, and that swap."""
        found: dict[Reduce, dict[Expr, Expr]] = {}
        for earlier, score in itertools.combinations(dict.fromkeys(self.scores), 2):
            for a, b in itertools.combinations(score.axes, 2):
                if a.children == b.children and substitute(score, {a: b, b: a}) is earlier:
                    found[score] = {a: b, b: a}
        return found

    @functools.cached_property
    def is_attention(self) -> bool:
        """Whether its scores have a softmax over values, a batch, or a mask by rows. An MLP's and a loss's do not."""
        has_values = any(each.kind == "attend" and each.axes != logsumexp_of(each).axes for each in self.reducers)
        for score in self.scores:
            left, *others = widest(each.axes.difference(score.indices) for each in summand_of(score).factors)
            masks = (each.predicate for each in self.reducers if score in walk(each) and is_matmul(each))
            if has_values or left.intersection(*others) or any(len(each.axes) > 1 for each in masks):
                return True
        return False

    def scatters_to_picks(self, selection: Selection) -> bool:
        """Whether each pick sends its gradient to its point. Otherwise each point looks for itself among a few."""
        ranks = selection.reach - selection.row_reach
        if any(not each.is_rectangular or any(isinstance(node, Size) for node in walk(each)) for each in ranks):
            return True
        defaults = {each.name: each.default for each in self.kernel.options}
        return math.prod(int(static.evaluate_or(0, build.length(each), defaults)) for each in ranks) > _MOST_COMPARED

    def is_like_a_bias(self, node: Expr) -> bool:
        """Whether attention's scores have all of its indices, so that it has no features."""
        return self.is_attention and any(node.reach <= each.reach for each in self.scores)

    def is_as_large_as_scores(self, node: Expr) -> bool:
        return any(each.axes <= node.reach for each in self.scores)

    @staticmethod
    def has_dot(node: Expr) -> bool:
        return any(each.kind == "attend" or is_matmul(each) for each in reducers_in(node))


def tensors_in(equations: Iterable[Equation]) -> list[Tensor]:
    return list(dict.fromkeys(each.tensor for each in loads_in(*expressions_of(equations))))


def _with_heads_apart(equations: Equations, rewriter: Rewriter) -> Equations:
    """In attention into `o[b, i, n]` whose score has its head as `n // D`, `n` becomes a head and a feature."""
    scores = [dot for each in streams_in(equations) if each.kind == "attend" for dot in scores_in(each)]
    return split_where_divided(equations, scores, rewriter)


def _is_max_pooling(node: Reduce) -> bool:
    """Its backward would search each window again for every element that it covers."""
    if node.kind not in ("max", "min") or not isinstance(node.body, Load):
        return False
    windows = [each for each in node.body.subscripts if each.axes & node.axes and not each.axes <= node.axes]
    return all(each.is_rectangular for each in node.indices) and (len(windows) > 1 or slides_a_window(node))


def place_in_window(pool: Reduce) -> Expr:
    place: Expr = ZERO
    for index in pool.indices:
        place = place * build.length(index) + (index - index.lo)
    return place


def _first_place(pool: Reduce) -> Expr:
    is_picked = build.op("==", pool.body, pool) | build.op("!=", pool.body, pool.body)
    return Reduce("min", pool.indices, pool.predicate & is_picked, place_in_window(pool))


def fits(node: Expr, accesses: Sequence[Load]) -> bool:
    """Whether the node has no more points than one of the accesses, or than its tensor."""
    own, *others = (Counter(index.children for index in each.reach) for each in (node, *accesses))
    others += [Counter((ZERO, size) for size in each.tensor.shape) for each in accesses]
    return any(own <= each for each in others)


def logsumexp_of(attend: Reduce) -> Reduce:
    return over(attend, "logsumexp", attend.body)
