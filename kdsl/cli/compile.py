"""`kdsl compile`."""

import re
from collections.abc import Iterator
from contextlib import ExitStack, closing
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import typer
from rich.progress import track

from kdsl import reference, runtime
from kdsl.cli import specs
from kdsl.cli.display import console, error_console, print_json, show_config, table
from kdsl.cli.outputs import write_output
from kdsl.diagnostics import error
from kdsl.runtime.binding import Binding
from kdsl.runtime.internals import gpu
from kdsl.runtime.launches import missing_type
from kdsl.runtime.targets import TARGETS, Target, nearest_target
from kdsl.semantics import Case, Kernel
from kdsl.tuning.binaries import Compiled, compile_configs, keep_footprints, sample_of, whole_space
from kdsl.tuning.offline import case_binding
from kdsl.tuning.packages import built_kernel, temporary_package
from kdsl.tuning.pool import COMPILE_DEADLINE, DEFAULT_DEADLINE, CompilePool
from kdsl.tuning.space import Space
from kdsl.tuning.store import Store


@dataclass(frozen=True)
class Request:
    targets: list[str] | None
    workload: str | None
    whole_space: bool
    assembly: Path | None
    store: Path | None
    sample: int | None = None  # how many configurations of each space

    @property
    def explores(self) -> bool:
        return self.whole_space or self.sample is not None


@dataclass(frozen=True)
class _Call:
    """One workload on one target."""

    kernel: Kernel
    case: Case
    built: runtime.Kernel
    binding: Binding

    @property
    def names(self) -> tuple[str, str, str]:
        return self.kernel.name, self.case.label, self.binding.gpu.architecture.name


def run(paths: list[Path], names: list[str] | None, request: Request, as_json: bool) -> None:
    program, kernels = specs.load(paths, names)
    targets, cases = list(map(_target, dict.fromkeys(request.targets or TARGETS))), _cases(kernels, request.workload)
    with temporary_package(program, kernels) as folder, closing(CompilePool()) as pool, ExitStack() as ending:
        calls = []
        for kernel, case in cases:
            built = built_kernel(folder, kernel.name)
            calls += [_Call(kernel, case, built, case_binding(kernel, built, case, gpu.typical(t))) for t in targets]
        refusals = [(call, reason) for call in calls if (reason := _refusal(call))]
        if request.targets and len(refusals) == len(calls):
            call, reason = refusals[0]
            lacks_type = missing_type(call.binding) is not None
            hint = "pick another target, or give the workload other types" if lacks_type else "widen the block"
            raise error(f"cannot compile {call.kernel.name} {call.case.label}: {reason}", call.kernel.span, hint)
        store = ending.enter_context(closing(Store(request.store))) if request.explores else None
        started = [(call, *_start(call, request, pool)) for call in calls if not _refusal(call)]
        steps = ((call, number, each) for call, _, results in started for number, each in enumerate(results))
        total, is_quiet = sum(count for _, count, _ in started), not error_console.is_terminal
        done = []
        for call, number, each in track(steps, "compiling", total, console=error_console, disable=is_quiet):
            if store is not None:
                keep_footprints(store, call.built, call.binding, [each])
            if request.assembly is not None:
                _write_assembly(request.assembly, call, number, each)
            done.append((call, number, replace(each, assembly={})))  # a whole space's runs to gigabytes
    (_print_records if as_json else _print_table)(done, refusals)
    if any(number == 0 and compiled.fault is not None for _, number, compiled in done):
        raise typer.Exit(1)


def _target(name: str) -> Target:
    if name not in TARGETS:
        hint = known = "the targets are " + ", ".join(f"{each.name} ({each.card})" for each in TARGETS.values())
        if capability := re.fullmatch(r"sm_?([0-9]{2,3})a?", name):
            nearest = nearest_target("cuda", capability[1])
            hint = f"that GPU counts as '{nearest.name}', but its defaults follow its own shared memory"
            hint = hint if nearest.matrix_units else f"that GPU is too old for matrix products and attention; {known}"
        raise error(f"there is no target '{name}'", None, hint)
    return TARGETS[name]


def _cases(kernels: tuple[Kernel, ...], words: str | None) -> list[tuple[Kernel, Case]]:
    cases = [(kernel, case) for kernel in kernels for case in kernel.cases or reference.small_cases(kernel, 1)]
    chosen = [(kernel, case) for kernel, case in cases if set((words or "").split()) <= set(case.label.split())]
    if not chosen:
        raise error(f"no workload's label has '{words}'", None, f"a label is like '{cases[0][1].label}'")
    return chosen


def _space(call: _Call) -> Space:
    return Space(call.built.variants, call.binding.known, call.binding.gpu)


def _refusal(call: _Call) -> str | None:
    return missing_type(call.binding) or (None if _space(call).default else "its tune block leaves no default")


def _start(call: _Call, request: Request, pool: CompilePool) -> tuple[int, Iterator[Compiled]]:
    """How many configurations there are, and what becomes of them, the default first."""
    space = _space(call)
    configs = whole_space(space) if request.explores else space.defaults[:1]
    if request.sample is not None:
        configs = sample_of(configs, request.sample)
    deadlines = [DEFAULT_DEADLINE] + [COMPILE_DEADLINE] * (len(configs) - 1)
    return len(configs), compile_configs(call.built, call.binding, zip(configs, deadlines, strict=True), pool)


def _write_assembly(folder: Path, call: _Call, number: int, compiled: Compiled) -> None:
    inner = folder.joinpath(*(re.sub(r"[^\w=.]+|^\.", "-", name) for name in call.names))
    try:
        inner.mkdir(parents=True, exist_ok=True)
        for name, text in compiled.assembly.items():
            comment = "// {}" if name.endswith(".ptx") else "; {}"
            titled = f"{comment.format(show_config(compiled.config))}\n{text}"
            write_output(inner / f"{number}-{name}", titled, comment)
    except OSError as failure:
        raise error(f"cannot write the assembly to {folder}: {failure}", None, "give --assembly a folder") from None


def _print_table(done: list[tuple[_Call, int, Compiled]], refusals: list[tuple[_Call, str]]) -> None:
    tables = {}
    for call, _, compiled in done:
        kernel, workload, target = call.names
        if (kernel, workload) not in tables:
            tables[kernel, workload] = table("target", ">registers", ">spilled", ">shared", "matrix", "configuration")
        figures = [""] * 4
        if (used := compiled.footprint) is not None:
            figures = [*map(str, (used.registers, used.spilled_bytes, used.shared_bytes)), "yes" * used.matrix_units]
        fault = "" if compiled.fault is None else f"\n{compiled.fault}"
        tables[kernel, workload].add_row(target, *figures, show_config(compiled.config) + fault)
    for title, rows in tables.items():
        console.print(" ".join(title), style="bold", soft_wrap=True)
        console.print(rows, "")
    for call, reason in refusals:
        console.print(f"Refused {' '.join(call.names)}: {reason}.", soft_wrap=True)
    console.print("Compiled, not run. Registers and spilled bytes are a thread's, and shared bytes a program's.")


def _print_records(done: list[tuple[_Call, int, Compiled]], refusals: list[tuple[_Call, str]]) -> None:
    def named(call: _Call) -> dict[str, object]:
        return dict(zip(("kernel", "workload", "target"), call.names, strict=True))

    compiled = [
        named(call)
        | {"config": each.config, "default": number == 0, "fault": each.fault and str(each.fault)}
        | {"footprint": each.footprint and asdict(each.footprint)}
        for call, number, each in done
    ]
    print_json(compiled=compiled, refused=[named(call) | {"reason": reason} for call, reason in refusals])
