"""Lists a kernel's plans. Each cuts it into stages for a set of reasons, and each stage is planned as a kernel is."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from kdsl.analysis.contraction import is_matmul, streams_in
from kdsl.schedules.contract.epilogue_reduction import topmost
from kdsl.schedules.plans.cuts import Reason, find_cuts
from kdsl.schedules.plans.masked_terms import without_masked_terms
from kdsl.schedules.plans.peeling import peel
from kdsl.schedules.plans.routing import Router, reduced_keys
from kdsl.schedules.plans.selections import cuts_around_selections
from kdsl.schedules.plans.stores import Stores, by_words
from kdsl.schedules.plans.streams import is_attention, with_plain_weights
from kdsl.schedules.selection import Offer, offer_for
from kdsl.semantics import build
from kdsl.semantics.expr import FALSE, TRUE, Tensor, reducers_in
from kdsl.semantics.formula import Formula
from kdsl.semantics.kernel import Equation, expressions_of
from kdsl.semantics.limits import MOST_EARLIER_STAGES
from kdsl.transforms.rewriter import Equations, Rewriter

# What a call gains from a cut depends mostly on whether it has few rows or many, so these few sets of cuts will do.
_PLANS = {
    "staged": {Reason.NESTED},
    "staged_operands": {Reason.NESTED, Reason.OPERAND},
    "staged_matmuls": {Reason.NESTED, Reason.SCORES},
    "staged_all": set(Reason),
}
_SORTED_PLANS = {"staged_sorted": {Reason.NESTED, Reason.SCORES}, "staged_sorted_all": set(Reason)}


@dataclass(frozen=True)
class Staging:
    name: str
    earlier: tuple[Offer, ...]
    last: Offer
    scratch: tuple[Tensor, ...]  # that the earlier stages write
    assumes: Formula

    @property
    def is_slow(self) -> bool:
        return any(each.is_slow for each in (*self.earlier, self.last))


def stagings(
    equations: Equations, rewriter: Rewriter, is_unserved: Formula = FALSE, stores_scores: bool = True
) -> Iterator[Staging]:
    """A softmax's weights are stored only for calls that the fused variants leave, such as those with wide heads."""
    stores, seen = Stores(rewriter), set[tuple[Equations, ...]]()
    offer = functools.cache(functools.partial(offer_for, rewriter=rewriter))
    plans: list[tuple[str, set[Reason], Equations, Formula]] = [(*each, equations, TRUE) for each in _PLANS.items()]
    if is_unserved is not FALSE and (plain := rewriter.apply(equations, with_plain_weights)) != equations:
        plans.append(("staged_softmax", set(Reason), plain, is_unserved))
    for name, reasons, whole, when in (each for each in plans if stores_scores or Reason.SCORES not in each[1]):
        cutter = _Cutter(reasons, stores, offer, rewriter)
        last = cutter.cut(whole)
        if cutter.is_new(last, seen):
            yield cutter.staging(name, last, when)


def sorted_stagings(equations: Equations, rewriter: Rewriter) -> Iterator[Staging]:
    """The plans that sort rows by a loaded key, if some matmul or reducer gains by that."""
    stores, seen = Stores(rewriter), set[tuple[Equations, ...]]()
    offer, router = functools.cache(functools.partial(offer_for, rewriter=rewriter)), Router(stores, rewriter)
    for name, reasons in _SORTED_PLANS.items() if reduced_keys(equations) or router.has_work(equations) else ():
        cutter = _Cutter(reasons, stores, offer, rewriter, router)
        last = cutter.cut(equations)
        if router.stages and cutter.is_new(last, seen):
            yield cutter.staging(name, last, build.all_of(router.assumes))


class _Cutter:
    def __init__(
        self,
        reasons: set[Reason],
        stores: Stores,
        offer: Callable[[Equations], Offer],
        rewriter: Rewriter,
        router: Router | None = None,
    ) -> None:
        self._reasons, self._stores, self._offer, self._rewriter = reasons, stores, offer, rewriter
        self._router, self._rounds_left = router, 2 * MOST_EARLIER_STAGES
        self.stages: list[Equations] = []  # each after those that it reads
        self.assumes: list[Formula] = []

    def cut(self, equations: Equations) -> Equations:
        """What is left of the equations, once stages have been added for all that they can leave to scratch."""
        while self._rounds_left > 0:
            groups, rest = self._round(equations)
            if rest == equations or equations in groups:
                break
            self._rounds_left -= 1
            for group in groups:
                # One of a round's values may be inside another, whose own cuts then store it first.
                if (wanted := self._unstored(group)) and (stage := self._unstored(self.cut(wanted))):
                    self.stages.append(tuple(by_words(each, self._rewriter) for each in stage))
            equations = rest
        return equations

    def is_new(self, last: Equations, seen: set[tuple[Equations, ...]]) -> bool:
        """Whether its stages make a plan that has not been seen. It then has been."""
        stages = (*self.stages, last)
        is_new = stages not in seen and 0 < len(self.stages) <= MOST_EARLIER_STAGES
        seen.add(stages)
        return is_new

    def staging(self, name: str, last: Equations, when: Formula) -> Staging:
        scratch = tuple(each.target for stage in self.stages for each in stage)
        assumes = build.all_of((when, *self.assumes))
        return Staging(name, tuple(map(self._offer, self.stages)), self._offer(last), scratch, assumes)

    def _round(self, equations: Equations) -> tuple[list[Equations], Equations]:
        """The stores of the outermost cuts, by stage, and the equations that load them."""
        apart = cuts_around_selections(equations, self._stores, self._rewriter)
        if not apart and self._router:
            apart = self._router.key_cuts(equations)
        if not apart and self._router and self._router.has_work(equations):
            apart = self._router.cuts(equations)
            if not apart[0]:
                return [], self._sorted(apart[1], self._router)
        cuts, rest = apart or find_cuts(equations, self._reasons, self._stores, self._rewriter)
        if cuts:
            self.assumes += [each.assumes for each in cuts]
            return _fused(dict.fromkeys(each.store for each in cuts), self._rewriter), rest
        if (peeled := peel(equations, self._stores, self._rewriter)) and self._is_worth_peeling(equations):
            return [tuple(dict.fromkeys(each.store for each in peeled[0]))], peeled[1]
        return ([], equations) if self._reasons == {Reason.NESTED} else self._unmasked(equations)

    def _sorted(self, equations: Equations, router: Router) -> Equations:
        rest = router.sorted(equations)
        self.stages += [each for each in router.stages if self._unstored(each)]
        return rest

    def _unmasked(self, equations: Equations) -> tuple[list[Equations], Equations]:
        found = without_masked_terms(equations, itertools.chain(*self.stages), self._stores, self._rewriter)
        self.stages = [tuple(found.refilled.get(each, each) for each in stage) for stage in self.stages]
        self.assumes += [each.assumes for each in found.cuts]
        return _fused(dict.fromkeys(each.store for each in found.cuts), self._rewriter), found.rest

    def _unstored(self, stores: Equations) -> Equations:
        stored = {each.target for stage in self.stages for each in stage}
        return tuple(each for each in stores if each.target not in stored)

    def _is_worth_peeling(self, equations: Equations) -> bool:
        """A stream that is no attention is a GEMM too, with a reducer that its epilogue can take if it is outermost."""
        streams, outermost = streams_in(equations), topmost(*expressions_of(equations))
        nested = {inner for each in outermost for inner in reducers_in(each) if inner.indices != each.indices}
        needs_a_stage = (is_attention(each) or each not in outermost or each in nested for each in streams)
        return any(needs_a_stage) or self._offer(equations).is_slow


def _fused(stores: Iterable[Equation], rewriter: Rewriter) -> list[Equations]:
    """A stage for each store, but that loop nests share one if they share a reducer or have the same domain."""
    groups: list[list[Equation]] = []
    for store in stores:
        for group in groups:
            may_join = (_is_loop_nest(store) and _is_loop_nest(group[0])) or _share_a_gemm(store, group[0])
            if may_join and (joined := _joined(store, group[0], rewriter)) is not None:
                group.append(joined)
                break
        else:
            groups.append([store])
    return list(map(tuple, groups))


def _is_loop_nest(store: Equation) -> bool:
    return not streams_in([store]) and not any(map(is_matmul, reducers_in(store.value)))


def _share_a_gemm(store: Equation, other: Equation) -> bool:
    """As the adjoints of a gated MLP's two projections do. They are then epilogues of one launch."""
    shared = set(topmost(store.value)).intersection(topmost(other.value))
    return set(store.indices) == set(other.indices) and any(map(is_matmul, shared)) and not streams_in([store, other])


def _joined(store: Equation, other: Equation, rewriter: Rewriter) -> Equation | None:
    """The store, in the other's indices if it needs them to share a launch."""
    reducers = reducers_in(store.value)
    if not set(reducers).isdisjoint(reducers_in(other.value)):
        return store
    is_captured = any(index in other.indices and index not in store.indices for r in reducers for index in r.indices)
    if is_captured or [each.children for each in store.indices] != [each.children for each in other.indices]:
        return None
    changes = {old: new for old, new in zip(store.indices, other.indices, strict=True) if old is not new}
    return None if any(not changes.keys().isdisjoint(r.indices) for r in reducers) else rewriter.rebind(store, changes)
