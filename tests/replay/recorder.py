"""All that replay knows of kdsl's internals. Each commit runs its own copy, so change it along with them.

What it returns is compared across commits, and must keep its form.
"""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from kdsl import reference, runtime
from kdsl.runtime import configs, tables
from kdsl.runtime.binding import Binding
from kdsl.runtime.internals import assembler, compiler, gpu
from kdsl.runtime.internals.descriptors import Box
from kdsl.runtime.invariance import invariant_choice
from kdsl.runtime.launches import Program as Launches
from kdsl.runtime.launches import Step, missing_type
from kdsl.runtime.targets import TARGETS
from kdsl.semantics import Case, Kernel, Program, load_files, load_text
from kdsl.tuning.offline import case_binding
from kdsl.tuning.packages import built_kernel, temporary_package
from kdsl.tuning.space import Space
from tests.random_programs.program import Program as RandomProgram
from tests.replay.records import Call, Launch, Source

Recorded = tuple[Call, Sequence[Callable[[], Any]]]  # with a function that compiles each launch

PTX_REWRITES = inspect.getsource(assembler)  # they change a binary after Triton has made it
_packages = contextlib.ExitStack()  # they last as long as the process


def resources(compiled: Any) -> dict[str, int]:
    used = compiler.resources(compiled)
    return {"registers": used.registers, "spilled bytes": used.spilled_bytes, "shared bytes": used.shared_bytes}


def kernel_names(source: Source) -> list[str]:
    return [kernel.name for kernel in _program(source).kernels]


def calls(source: Source, name: str, target: str) -> Iterator[tuple[str, Recorded]]:
    """By label: each variant's default on each workload, then the table entries."""
    kernel, built, device = _program(source).kernel(name), _built(source, name), gpu.typical(TARGETS[target])
    if source.text and source.path is None:
        yield from _random_calls(RandomProgram.read(source.text), kernel, built, device)
        return
    for case in kernel.cases or reference.small_cases(kernel, 2):
        yield from _defaults(case.label, built, case_binding(kernel, built, case, device))
    for path in sorted(Path("generated/tuned").glob("*.json")) if source.path is None else ():
        table = tables.read_table(path)
        entries = table.kernels.get(name, []) if table.family == device.family else []
        for entry in entries:
            binding = case_binding(kernel, built, _case_of(entry, kernel, built, device), device)
            label = f"{table.gpu} entry {entry.shape.label([each.shape for each in entries])}"
            yield label, _record(built, binding, entry.config, {"distance": entry.shape.distance(built.shape(binding))})


@functools.cache
def _program(source: Source) -> Program:
    if source.path is not None:
        return load_files([source.path])
    return load_text(source.text) if source.text else load_files(sorted(Path("specs").glob("*.kspec")))


@functools.cache
def _built(source: Source, name: str) -> runtime.Kernel:
    program = _program(source)
    return built_kernel(_packages.enter_context(temporary_package(program, (program.kernel(name),))), name)


def _random_calls(
    program: RandomProgram, kernel: Kernel, built: runtime.Kernel, device: gpu.Device
) -> Iterator[tuple[str, Recorded]]:
    from tests.random_programs.inputs import StridedTrial  # slow to import
    from tests.schedules.exercising import wide

    binding = StridedTrial(replace(program, spoils=False, poison=[]), kernel, built, "cpu").binding
    with wide(program.wide):
        yield from _defaults("its call", built, replace(binding, gpu=device))


def _case_of(entry: tables.Entry, kernel: Kernel, built: runtime.Kernel, device: gpu.Device) -> Case:
    """The nearest workload, with the entry's sizes and options."""
    case = min(kernel.cases, key=lambda c: entry.shape.distance(built.shape(case_binding(kernel, built, c, device))))
    optional = [each.name for each in built.signature.tensors if each.optional]
    optional += [each.name for each in built.signature.scalars if each.optional]
    values = {**case.values, **entry.other_sizes, **entry.shape.sizes, **entry.shape.options}
    return replace(case, values=values, given=frozenset(name for name in optional if values.get(name)))


def _defaults(label: str, built: runtime.Kernel, binding: Binding) -> Iterator[tuple[str, Recorded]]:
    if missing_type(binding):
        return
    space = Space(built.variants, binding.known, binding.gpu)
    facts: dict[str, Any] = {"table key": asdict(built.shape(binding))}
    with contextlib.suppress(ValueError):
        facts["batch-invariant configuration"] = dict(invariant_choice(built.name, built.variants, binding).config)
    yield f"{label}, untuned", (Call(dict(configs.default_config(built.variants, binding.known) or {}), facts), [])
    for config in space.defaults:
        steps = sorted(f"{k}={v}" for each in space.neighbours(config) for k, v in each.items() - config.items())
        yield f"{label}, {config['variant']} default", _record(built, binding, config, {"tuner's neighbours": steps})


def _record(built: runtime.Kernel, binding: Binding, config: configs.Config, facts: dict[str, Any]) -> Recorded:
    try:
        program = built.launches(binding, config)
    except ValueError:
        return Call(dict(config), {"refused": True}), []
    tensors = _tensors(program, binding)
    facts = facts | {"zeroed": sorted(tensors[name] for name in program.cleared if name in tensors)}
    compilers = [functools.partial(compiler.compile_request, s.request, binding.gpu.target) for s in program.steps]
    return Call(dict(config), facts, tuple(_launch(step, tensors) for step in program.steps)), compilers


def _tensors(program: Launches, binding: Binding) -> dict[str, str]:
    """Scratch is numbered in the order of its first use, so that its names do not count."""
    used = dict.fromkeys(name for step in program.steps for name in step.launch.tensors if name in program.layouts)
    scratch = [name for name in used if name not in binding.layouts]
    described = {}
    for name in used:
        layout, title = program.layouts[name], f"scratch{scratch.index(name)}" if name in scratch else name
        described[name] = f"{title}:{str(layout.dtype).removeprefix('torch.')}{layout.shape}{layout.strides}"
    return described


def _launch(step: Step, tensors: dict[str, str]) -> Launch:
    request, launch = step.request, step.launch
    values: list[Any] = [*map(tensors.get, launch.tensors), *launch.scalars]
    for value in request.args[len(values) :]:
        is_box = isinstance(value, Box)
        values.append(
            f"TMA {tuple((asdict(value) | {'pointer': values[value.pointer]}).values())}" if is_box else value
        )
    passed = zip(request.function.params, values, strict=True)
    arguments = tuple(str(value) for parameter, value in passed if not parameter.is_constexpr and value is not None)
    options = {"warps": request.warps, "PDL": bool(request.pdl), "i64": request.wide, "once": launch.once}
    return Launch(request.function.__name__, step.programs, arguments, options | dict(request.options))
