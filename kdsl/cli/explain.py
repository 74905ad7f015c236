"""`kdsl explain`."""

import functools
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path

import torch

from kdsl import runtime
from kdsl.cli import specs
from kdsl.cli.display import console, error_console, print_json, show_config
from kdsl.diagnostics import count
from kdsl.package import Package, render_package
from kdsl.package.entry import describe
from kdsl.package.estimates import MOST_WORKLOADS, estimate_workloads, warnings_of
from kdsl.package.summary import headline, summarise
from kdsl.runtime import tables
from kdsl.runtime.choice import refuse_old_gpu
from kdsl.runtime.internals import gpu
from kdsl.runtime.targets import TARGETS
from kdsl.schedules import plan_kernel
from kdsl.schedules.nest import loops as nest
from kdsl.schedules.plan import BoundsCheck, KnobRange, Launch, Plan, Strided, Variant
from kdsl.semantics.expr import FALSE, TRUE, Expr
from kdsl.semantics.formula import text
from kdsl.semantics.kernel import Equation, Kernel
from kdsl.semantics.names import python_name
from kdsl.semantics.printing import show, show_domain
from kdsl.tuning.packages import built_kernel, temporary_folder


def run(paths: list[Path], names: list[str] | None, output: Path, details: bool, as_json: bool) -> None:
    program, kernels = specs.load(paths, names)
    tuned, damaged = tables.read_tables(output)
    for failure in damaged.values():
        error_console.print(failure, soft_wrap=True)
    planner = functools.cache(plan_kernel)
    plans = list(map(planner, kernels))
    device = gpu.describe(torch.device("cuda")) if torch.cuda.is_available() else gpu.typical(TARGETS["sm90"])
    # Generating code takes longer than planning. Only tuned entries and a GPU that may be too old need it.
    has_entries = {name for table in tuned for name in table.kernels}
    is_old = not device.architecture.matrix_units
    digests = defaultdict[str, dict[str, str]](dict)
    refusals = defaultdict[str, list[str]](list)
    if generated := tuple(each for each in kernels if is_old or python_name(each.name) in has_entries):
        package = render_package(program, generated, planner=planner)
        digests |= package.digests
        refusals |= _refusals(package, generated, device) if is_old else {}
    if as_json:
        print_json(kernels=[_record(plan, digests[plan.kernel.name], tuned, device) for plan in plans])
        return
    for plan in plans:
        name = plan.kernel.name
        summary = refusals[name] or summarise(plan, device.name, device.values)
        _print(headline(plan), [*summary, *_tuned_counts(python_name(name), digests[name], tuned)])
        for warning in warnings_of(plan):
            console.print(str(warning), end="\n\n", style="yellow", soft_wrap=True)
    if not details:
        console.print("--details adds each shape's knobs, each variant's loops and the tuned entries.", soft_wrap=True)
        return
    for plan in plans:
        name = plan.kernel.name
        defaults = () if refusals[name] else _defaults(plan, device)
        _print(f"{name} in detail", [*defaults, *describe_plan(plan), *_tuned(python_name(name), digests[name], tuned)])


def _print(title: str, lines: list[str]) -> None:
    console.print(title, style="bold", soft_wrap=True)
    console.print("\n".join(f"  {line}".rstrip() for line in lines), end="\n\n", soft_wrap=True)


def _record(plan: Plan, digests: dict[str, str], tuned: list[tables.Table], device: gpu.Device) -> dict[str, object]:
    return {
        "kernel": plan.kernel.name,
        "schedule": plan.schedule,
        "workloads": [
            {
                "label": each.case.label,
                "gpu": device.name,
                "config": each.config,
                "estimated_microseconds": each.microseconds,
                "roofline_microseconds": each.roofline.microseconds,
            }
            for each in estimate_workloads(plan, plan.kernel.cases, device.values)
        ],
        "variants": [
            {
                "name": variant.name,
                "summary": variant.summary,
                "knobs": {knob.name: knob.values for knob in variant.knobs},
                "launches": [list(_launch(launch)) for launch in variant.launches],
            }
            for variant in plan.variants
        ],
        "tuned": [
            {
                "gpu": table.gpu,
                "shape": asdict(entry.shape),
                "config": entry.config,
                "microseconds": entry.microseconds,
                "stale": entry.staleness(digests),
            }
            for table in tuned
            for entry in table.kernels.get(python_name(plan.kernel.name), ())
        ],
        "warnings": [{"message": warning.message, "hint": warning.hint} for warning in warnings_of(plan)],
    }


def describe_plan(plan: Plan) -> Iterator[str]:
    kernel = plan.kernel
    yield from (f"{each.name}: {describe(each)}" for each in kernel.parameters)
    yield from (f"-> {each.name}: {describe(each)}" for each in kernel.outputs)
    for equation in kernel.equations:
        target = f"{equation.target.name}[{', '.join(map(show, equation.subscripts))}]"
        domain = show_domain(equation.indices, equation.predicate) or "one point"
        yield f"line {equation.span.line} writes {target} for {domain}"
    for name, condition in plan.zeroed.items():
        yield f"{name} is cleared first" + ("" if condition is TRUE else f" if {text(condition)}")
    yield from (f"a call is refused unless {show(each.condition)}" for each in kernel.requirements)
    for variant in plan.variants:
        yield ""
        yield f"variant {variant.name}: {variant.summary}"
        yield from (f"  {line}" for line in _variant(variant))


def _variant(variant: Variant) -> Iterator[str]:
    fixed: dict[Expr, str] = {
        TRUE: "the default where its estimate is the least",
        FALSE: "used only where tuning picks it",
    }
    if variant.applies is not TRUE:
        yield f"applies if {text(variant.applies)}"
    yield fixed.get(variant.preferred, f"weighed as a default if {text(variant.preferred)}")
    for each in variant.scratch:
        yield f"scratch {each.tensor.name}[{', '.join(map(text, each.tensor.shape))}]"
    for launch in (*variant.checks, *variant.launches):
        if launch.owner is not None and launch.fusion is launch.owner.launches[0].fusion:
            yield f"earlier stage{'' if launch.when is TRUE else f', if {text(launch.when)}'}: {launch.owner.summary}"
        yield from (f"{'  ' * (launch.owner is not None)}{line}" for line in _launch(launch))
        yield from (f"  in extra programs, {_action(check)}" for check in launch.checks)
    yield "knobs: " + "; ".join(map(_knob, variant.knobs))


def _launch(launch: Launch) -> Iterator[str]:
    fusion = launch.fusion
    if fusion.purpose == "align":
        yield f"launch to copy {fusion.loads[0].tensor.name}, if operands is aligned and its rows are not"
        return
    if launch.body is not None:
        yield from launch.body.describe()
        return
    grid = ", ".join(f"{'tiles of ' * (index in launch.tiles)}{index.name}" for index in fusion.grid)
    held = tuple(index for index in fusion.indices if index in fusion.held)
    yield f"launch over {grid or 'one program'}" + (f", holding {show_domain(held)}" if held else "")
    yield from (f"  {line}" for line in _block(nest.build_nest(fusion)))


def _block(block: nest.Block) -> Iterator[str]:
    for loop in block.loops:
        share = "this program's share of " if isinstance(loop.index, Strided) else ""
        results = f": {', '.join(reducer.kind for reducer in loop.reducers)}" if loop.reducers else ""
        yield f"loop over {share}{show_domain((loop.index,))}{results}"
        yield from (f"  {line}" for line in _block(loop.body))
    yield from map(_action, block.stores)


def _action(equation: Equation) -> str:
    if isinstance(equation, BoundsCheck):
        return f'check for "{equation.message}"'
    return f"{'add atomically to' if equation.accumulates else 'store'} {equation.target.name}"


def _knob(knob: KnobRange) -> str:
    values = [*knob.values[:3], "...", knob.values[-1]] if len(knob.values) > 8 else knob.values
    return f"{knob.name} in {{{', '.join(map(str, values))}}}"


def _refusals(package: Package, kernels: tuple[Kernel, ...], device: gpu.Device) -> dict[str, list[str]]:
    with temporary_folder(package) as folder:
        return {kernel.name: _refusal(built_kernel(folder, kernel.name), device) for kernel in kernels}


def _refusal(built: runtime.Kernel, device: gpu.Device) -> list[str]:
    try:
        refuse_old_gpu(built.variants, device, built.name)
    except RuntimeError as refusal:
        return [str(refusal)]
    return []


def _defaults(plan: Plan, device: gpu.Device) -> Iterator[str]:
    if not (cases := plan.kernel.cases):
        return
    yield f"untuned, on {device.name}"
    estimates = {each.case.label: each for each in estimate_workloads(plan, cases[:MOST_WORKLOADS], device.values)}
    for case in cases[:MOST_WORKLOADS]:
        if (each := estimates.get(case.label)) is None:
            yield f"  {case.label}: nothing is legal"
            continue
        yield f"  {case.label}: {show_config(each.config)}"
        roofline = f"{each.share:.0%} of the roofline, which is set by {each.roofline.resource}"
        cause = "; {}, at line {.line}".format(*each.bottleneck) if each.is_far else ""
        yield f"    about {each.microseconds:.1f} µs, {roofline}{cause}"
    yield from [f"  and {len(cases) - MOST_WORKLOADS} more"] if len(cases) > MOST_WORKLOADS else ()
    yield ""


def _tuned_counts(name: str, digests: dict[str, str], tuned: list[tables.Table]) -> Iterator[str]:
    for table in tuned:
        if entries := table.kernels.get(name):
            stale = sum(bool(entry.staleness(digests)) for entry in entries)
            yield f"tuned on {table.gpu} for {count(len(entries), 'shape')}" + (f", {stale} stale" if stale else "")


def _tuned(name: str, digests: dict[str, str], tuned: list[tables.Table]) -> Iterator[str]:
    for table in tuned:
        yield from ("", f"tuned on {table.gpu}") if name in table.kernels else ()
        entries = table.kernels.get(name, [])
        for entry in entries:
            label = entry.shape.label([each.shape for each in entries])
            stale = f" (stale: {reason})" if (reason := entry.staleness(digests)) else ""
            yield f"  {label}: {show_config(entry.config)}, {entry.microseconds} µs{stale}"
