"""Where each bounds check runs. From the cheapest:

- inline, in a loop nest that loads all that the check needs anyway;
- in extra programs at the front of a launch's grid, beside those that do the work;
- in a launch of its own, ahead of the others.

Extra programs take as much of the GPU as those that do the work, so a great many points are better off in a launch.
"""

import functools
from dataclasses import dataclass, replace

from kdsl.schedules.bounds.checks import Fault
from kdsl.schedules.bounds.domains import compacted, may_be_large, possible_when
from kdsl.schedules.bounds.projection import apart_from
from kdsl.schedules.contract.hopper import HopperGemm
from kdsl.schedules.contract.wave_tail import TailLaunch
from kdsl.schedules.nest.fusion import fuse_equations, holding
from kdsl.schedules.nest.knobs import untuned_launch
from kdsl.schedules.plan import BoundsCheck, Launch, Strided, Variant, is_part
from kdsl.semantics import build, expr
from kdsl.semantics.dtypes import Element
from kdsl.semantics.expr import FALSE, TRUE, Const, Expr, Load, Reduce, conjuncts, loads_in, reducers_in
from kdsl.semantics.formula import Formula, replaced
from kdsl.semantics.guards import Conditions, search
from kdsl.semantics.kernel import Kernel, Requirement, map_equation
from kdsl.semantics.limits import MOST_WRITTEN_OUT
from kdsl.semantics.states import state_reads
from kdsl.transforms.normalise import normalise_checks
from kdsl.transforms.rewriter import Rewriter
from kdsl.transforms.segments import may_be_junk

_ASSERTS = (("debug", TRUE), ("sanitize_overflow", FALSE))  # Triton drops an assertion unless it is debugging
_MOST_POINTS_BESIDE = 2**18  # about 1,000 programs, or several waves of a GEMM's


@dataclass(frozen=True)
class _Forms:
    inline: BoundsCheck | None  # over the spec's own indices
    compact: BoundsCheck
    is_flat: bool  # whether it suits extra programs
    may_be_large: bool


class BoundsChecks:
    def __init__(self, kernel: Kernel, faults: list[Fault], rewriter: Rewriter) -> None:
        found = list(filter(None, (_forms(each, rewriter) for each in faults if not _reads_a_state(each))))
        by_host = [each.compact for each in found if each.compact.value is TRUE and not each.compact.indices]
        self.requirements = tuple(
            Requirement(~each.target.condition, each.message.removeprefix(f"{kernel.name}: "), each.span)
            for each in by_host
        )
        self._forms = [each for each in found if each.compact not in by_host]
        self._rewriter = rewriter
        self._own_launch = functools.cache(functools.partial(own_launch, rewriter=rewriter))

    def placed_in(self, variant: Variant) -> Variant:
        launches = [_asserting(each) if _has_checks(each) else each for each in variant.launches]
        beside, ahead = list[BoundsCheck](), list[Launch]()
        # A sweep's last launch always runs. Where that only redoes tiles, it has no wgmma for an assertion to slow.
        main = next(at for at, each in enumerate(variant.launches) if each is variant.main)
        leading = "totals", "factors", "chunks"
        main += sum(each.fusion.purpose in leading and each.owner is None for each in variant.launches)
        for each in self._forms:
            # Another program may have overwritten an inout by the time a check reads it.
            is_stable = all(load.tensor.role == "input" for load in loads_in(*each.compact.expressions))
            hosts = (_inlined(each.inline, launch, self._rewriter) for launch in launches if each.inline)
            if is_stable and (host := next(((at, new) for at, new in enumerate(hosts) if new), None)):
                launches[host[0]] = host[1]
            elif is_stable and each.is_flat and not isinstance(variant.main.body, HopperGemm):
                if each.may_be_large and variant.main.body is not None:
                    is_small = build.product(map(build.length, each.compact.indices)) <= _MOST_POINTS_BESIDE
                    beside.append(_only_when(each.compact, is_small))
                    ahead.append(self._own_launch(_only_when(each.compact, ~is_small)))
                else:
                    beside.append(each.compact)
            else:
                if any(map(may_be_junk, each.compact.indices)):  # a bad bound has to be found before this runs to it
                    ahead, beside = [*ahead, *map(self._own_launch, beside)], []
                ahead.append(self._own_launch(each.compact))
        for at, launch in enumerate(launches[main : main + 2] if beside else (), main):
            if at == main or isinstance(launch.body, TailLaunch):
                launches[at] = _asserting(replace(launch, checks=tuple(beside)))
        return replace(variant, launches=tuple(launches), checks=tuple(ahead))


def checks_on_states(faults: list[Fault]) -> list[BoundsCheck]:
    """A check that reads a state is planned with it, as one more of its readers."""
    return [_check(each, (*each.evaluated, each.happens)) for each in faults if _reads_a_state(each)]


def _reads_a_state(fault: Fault) -> bool:
    return bool(state_reads(fault.happens, *fault.evaluated))


def _forms(fault: Fault, rewriter: Rewriter) -> _Forms | None:
    possible, compact = possible_when(fault, rewriter.prover), compacted(fault, rewriter.prover)
    if possible is FALSE or FALSE in compact:
        return None
    # A bad bound has to be found before any loop runs to it.
    loads = (load for each in fault.subscripts for load in loads_in(each, skipping=each.axes))
    is_of_data = any(map(expr.reduces, fault.subscripts)) or any(load.axes <= fault.happens.axes for load in loads)
    exact = _as_check(fault, (*fault.evaluated, fault.happens, *conjuncts(possible)), rewriter)
    smallest = _as_check(fault, (*compact, *conjuncts(possible)), rewriter)
    smallest = replace(smallest, value=_lazily(smallest.value))
    reducers = reducers_in(smallest.value)
    only_searches = all(each.kind == "max" and each.body is expr.ONE and len(each.indices) == 1 for each in reducers)
    is_flat = only_searches and all(each.is_rectangular for each in smallest.indices)
    # A check that the sizes usually rule out, or alone decide, should not weigh on another launch.
    is_flat &= possible is TRUE and _reads_data(smallest)
    return _Forms(exact if is_of_data else None, smallest, is_flat, may_be_large(fault, smallest.indices))


def _only_when(check: BoundsCheck, when: Formula) -> BoundsCheck:
    return replace(check, target=replace(check.target, condition=check.target.condition & when))


def _reads_data(check: BoundsCheck) -> bool:
    return any(isinstance(node, Load | expr.Scalar) for node in expr.walk(*check.expressions))


def _check(fault: Fault, conditions: Conditions) -> BoundsCheck:
    by_host = tuple(each for each in conditions if each.is_static)
    by_host = by_host if build.all_of(by_host).length <= MOST_WRITTEN_OUT else ()
    target = expr.Tensor("check", Element.fixed("bool"), (), "check", condition=build.all_of(by_host))
    fails = build.all_of(each for each in conditions if each not in by_host)
    return BoundsCheck(target, (), fails, expr.axes_in_order(*conditions), TRUE, False, fault.span, fault.message)


def _as_check(fault: Fault, conditions: Conditions, rewriter: Rewriter) -> BoundsCheck:
    (lowered,) = normalise_checks((_check(fault, conditions),), rewriter)
    assert isinstance(lowered, BoundsCheck)
    if loaded := list(filter(may_be_junk, lowered.indices)):  # as the predicate, these keep an unused bound from a loop
        return replace(lowered, predicate=apart_from(loaded[-1], lowered.value))
    return lowered


def _has_checks(launch: Launch) -> bool:
    return any(isinstance(each, BoundsCheck) for each in launch.fusion.equations)


def _asserting(launch: Launch) -> Launch:
    return replace(launch, options=tuple(dict.fromkeys((*launch.options, *_ASSERTS))))


def _inlined(check: BoundsCheck, launch: Launch, rewriter: Rewriter) -> Launch | None:
    fusion = launch.fusion
    if launch.body is not None or launch.when is not TRUE or launch.owner is not None:
        return None
    split = (each for each in fusion.indices if isinstance(each, Strided))
    strided = {expr.Index(each.name, each.lo, each.hi, each.tag): each for each in split}
    strided = {index: own for index, own in strided.items() if index not in fusion.indices}
    # The launch may have a reducer in another form, such as a merge of its parts.
    absent = set[Expr](reducers_in(*check.expressions)) - set(fusion.reducers)
    replacements = ((old, new) for new in fusion.nodes for old in rewriter.replaced_by(new))
    forms: dict[Expr, Expr] = {old: new for old, new in replacements if old in absent and old.reach == new.reach}
    moved = map_equation(check, lambda part: expr.substitute(expr.rewrite(part, forms.get), strided))
    indices = set(expr.axes_in_order(*moved.indices))
    spans = [set(each.indices) for each in fusion.equations]
    spans += [{*each.reach, *each.indices} for each in fusion.reducers]
    has_inputs = {*reducers_in(moved.value), *loads_in(moved.value)}.issubset(fusion.nodes)
    if not has_inputs or not any(indices <= span for span in spans):
        return None
    # The launch must have programs whenever the check has points.
    knowing = rewriter.prover.assuming(conjuncts(check.target.condition))
    if not all(each in indices or is_part(each) or knowing.less(each.lo, each.hi) for each in fusion.grid):
        return None
    moved = replace(moved, indices=(*filter(is_part, indices), *moved.indices))
    return _asserting(replace(launch, fusion=replace(fusion, equations=(*fusion.equations, moved))))


def own_launch(check: BoundsCheck, rewriter: Rewriter) -> Launch:
    (fusion,) = fuse_equations((check,), rewriter)
    launch, splits = untuned_launch(replace(holding(fusion, is_part, rewriter), purpose="check"))
    renames: dict[Formula, Formula] = {}
    for knob, default in splits.items():
        renames[knob] = replaced(default, renames)
    launch = replace(launch, overlap=Const("none"), starts_early=FALSE, renames=renames, once=not _reads_data(check))
    return _asserting(launch)


def _lazily(fails: Expr) -> Expr:
    """A search for a point that evaluates a subscript runs only where the subscript is out of range."""
    cheap = build.all_of(each for each in conjuncts(fails) if not expr.reduces(each))

    @functools.cache
    def lazy(condition: Expr) -> Expr:
        match condition:
            case expr.Op("and" | "or"):
                return condition.map_children(lazy)
            case expr.Op(">", (Reduce(_, (index,), predicate), _)) if condition is search(index, predicate):
                if any(not cheap.reach.isdisjoint(each.indices) for each in reducers_in(predicate)):
                    return condition  # that search would capture an index of the new bound
                short = replace(index, hi=build.select(cheap, index.hi, index.lo))
                return search(short, expr.substitute(predicate, {index: short}))
        return condition

    return lazy(fails)
