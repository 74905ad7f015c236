"""`kdsl explain`."""

from collections.abc import Iterator
from pathlib import Path

from kdsl.cli import specs
from kdsl.cli.display import console, show_config
from kdsl.emit import render_package
from kdsl.emit.entry import describe
from kdsl.runtime import tables
from kdsl.schedules import nest, plan_kernel
from kdsl.schedules.plan import KnobRange, Launch, Plan, Strided, Variant
from kdsl.semantics.names import python_name
from kdsl.semantics.printing import show, show_domain


def run(paths: list[Path], names: list[str] | None, output: Path) -> None:
    program, kernels = specs.load(paths, names)
    codes = render_package(program, kernels).codes
    for kernel in kernels:
        plan = plan_kernel(kernel)
        console.print(f"{kernel.name}: the {plan.schedule} schedule", style="bold")
        lines = [*_kernel(plan), *_tuned(python_name(kernel.name), codes[kernel.name], output)]
        console.print("\n".join(f"  {line}".rstrip() for line in lines), end="\n\n", soft_wrap=True)
        for warning in plan.warnings:
            console.print(str(warning), end="\n\n", style="yellow", soft_wrap=True)


def _kernel(plan: Plan) -> Iterator[str]:
    kernel = plan.kernel
    yield from (f"{each.name}: {describe(each)}" for each in kernel.parameters)
    yield from (f"-> {each.name}: {describe(each)}" for each in kernel.outputs)
    for equation in kernel.equations:
        target = f"{equation.target.name}[{', '.join(map(show, equation.subscripts))}]"
        domain = show_domain(equation.indices, equation.predicate) or "one point"
        yield f"line {equation.span.line} writes {target} for {domain}"
    for name, condition in plan.zeroed.items():
        yield f"{name} is cleared first" + ("" if condition == "True" else f" if {condition}")
    yield from (f"a call is refused unless {show(each.condition)}" for each in kernel.requirements)
    for variant in plan.variants:
        yield ""
        yield f"variant {variant.name}: {variant.summary}"
        yield from (f"  {line}" for line in _variant(variant))


def _variant(variant: Variant) -> Iterator[str]:
    fixed = {"True": "the default otherwise", "False": "used only where tuning picks it"}
    yield fixed.get(variant.preferred, f"the default if {variant.preferred}")
    for each in variant.scratch:
        yield f"scratch {each.tensor.name}[{', '.join(map(show, each.tensor.shape))}]"
    for launch in variant.launches:
        yield from _launch(launch)
    yield "knobs: " + "; ".join(map(_knob, variant.knobs))


def _launch(launch: Launch) -> Iterator[str]:
    stage = launch.stage
    if launch.body is not None:
        yield from launch.body.describe()
        return
    grid = ", ".join(f"{'tiles of ' * (index in launch.tiles)}{index.name}" for index in stage.grid)
    held = tuple(index for index in stage.indices if index in stage.held)
    yield f"launch over {grid or 'one program'}" + (f", holding {show_domain(held)}" if held else "")
    yield from (f"  {line}" for line in _block(nest.build_nest(stage)))


def _block(block: nest.Block) -> Iterator[str]:
    for loop in block.loops:
        share = "this program's share of " if isinstance(loop.index, Strided) else ""
        results = f": {', '.join(reducer.kind for reducer in loop.reducers)}" if loop.reducers else ""
        yield f"loop over {share}{show_domain((loop.index,))}{results}"
        yield from (f"  {line}" for line in _block(loop.body))
    yield from (f"{'add atomically to' if each.accumulates else 'store'} {each.target.name}" for each in block.stores)


def _knob(knob: KnobRange) -> str:
    values = [*knob.values[:3], "...", knob.values[-1]] if len(knob.values) > 8 else knob.values
    return f"{knob.name} in {{{', '.join(map(str, values))}}}"


def _tuned(name: str, code: str, output: Path) -> Iterator[str]:
    for path in tables.table_paths(output):
        try:
            table = tables.read_table(path)
        except tables.DamagedTable as failure:
            yield str(failure)
            continue
        yield from ("", f"tuned on {table.gpu}") if name in table.kernels else ()
        for entry in table.kernels.get(name, ()):
            stale = f" (stale: {reason})" if (reason := entry.staleness(code)) else ""
            yield f"  {entry.shape}: {show_config(entry.config)}, {entry.microseconds} µs{stale}"
