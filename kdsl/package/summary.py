"""A plan in a few lines, for `kdsl explain` and for editors."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import groupby

from kdsl.diagnostics import count
from kdsl.package.estimates import MOST_WORKLOADS, WorkloadEstimate, estimate_workloads
from kdsl.schedules.plan import Plan


def headline(plan: Plan) -> str:
    return f"{plan.kernel.name}: the {plan.schedule} schedule"


def summarise(plan: Plan, card: str, gpu: Mapping[str, float]) -> Iterator[str]:
    """A line for each variant that a workload's untuned calls get. `gpu` is as for `estimate_workloads`."""
    cases = plan.kernel.cases[:MOST_WORKLOADS]
    if not cases:
        yield f"no workload, so no estimate; its variants are {', '.join(each.name for each in plan.variants)}"
        return
    yield f"untuned, on {card}"
    estimates = {each.case.label: each for each in estimate_workloads(plan, cases, gpu)}
    for workload, group in groupby((case.label for case in cases), key=lambda label: label.partition(" ")[0]):
        labels = list(group)
        by_variant: dict[str | None, list[str]] = {}
        for label in labels:
            by_variant.setdefault(estimates[label].described.name if label in estimates else None, []).append(label)
        for variant, own in by_variant.items():
            outcome = f"{variant}, {_figures([estimates[each] for each in own])}" if variant else "nothing is legal"
            yield f"  {_shapes(workload, own, len(labels))}: {outcome}"
    if (left := len(plan.kernel.cases) - len(cases)) > 0:
        yield f"  and {count(left, 'more shape')}"


def _shapes(workload: str, labels: list[str], in_all: int) -> str:
    if len(labels) == 1:
        return labels[0]
    return f"{workload}, {in_all} shapes" if len(labels) == in_all else f"{labels[0]} and {len(labels) - 1} more"


def _figures(estimates: list[WorkloadEstimate]) -> str:
    times = _extremes((each.microseconds for each in estimates), ".1f")
    return f"about {times} µs, {_extremes((each.share for each in estimates), '.0%')} of the roofline"


def _extremes(values: Iterable[float], form: str) -> str:
    least, *others = sorted(values)
    return " to ".join(dict.fromkeys(format(each, form) for each in (least, *others[-1:])))
