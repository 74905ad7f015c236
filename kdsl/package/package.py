"""A program as the files of a Python package."""

import gc
import multiprocessing
import os
import re
import signal
import unicodedata
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from kdsl.codegen.templates import template
from kdsl.diagnostics import Diagnostic, ErrorList, Source, error
from kdsl.gradients import with_gradients
from kdsl.ir.names import Namer
from kdsl.package.estimates import warnings_of
from kdsl.package.linker import DEVICE, Global, helper_files
from kdsl.package.manifest import MANIFEST, PACKAGE_FORMAT, Manifest, digest_of
from kdsl.package.module import Module, render_module
from kdsl.package.printing import Call, Name, statement
from kdsl.package.standalone import RUNTIME, with_own_runtime
from kdsl.processes import end_with_parent
from kdsl.schedules import Plan, plan_kernel
from kdsl.semantics import Kernel, Program
from kdsl.semantics.expr import walk
from kdsl.semantics.graph import descend
from kdsl.semantics.kernel import expressions_of
from kdsl.semantics.names import python_name

_PACKAGE_NAMES = ("__init__", "__main__", "__all__", "__path__", "__name__", "__file__", "__doc__", "__spec__")
_FEWEST_EACH = 4  # kernels that are worth a process
_MOST_IMPORTED_AT_ONCE = 32  # kernels, which take about as long as PyTorch does

_Rendered = tuple[Module, tuple[Diagnostic, ...]]
_Task = Callable[[], _Rendered]
_tasks: list[_Task]  # in a worker


@dataclass(frozen=True)
class Package:
    files: dict[str, str]  # text by relative path, the manifest last
    kernels: dict[str, dict[str, str]]  # as in the manifest: each one's module, description and spec
    warnings: tuple[Diagnostic, ...]
    originals: dict[str, Path] = field(default_factory=dict, compare=False)  # of the specs' copies among `files`
    digests: dict[str, dict[str, str]] = field(default_factory=dict)  # by kernel and variant

    @property
    def manifest(self) -> Manifest:
        return _manifest(self.files, self.kernels)


def render_package(
    program: Program,
    kernels: tuple[Kernel, ...] | None = None,
    standalone: bool = False,
    may_fork: bool = False,
    planner: Callable[[Kernel], Plan] = plan_kernel,
) -> Package:
    """Of these kernels and the backward kernels that they need, or else of all."""
    program = with_gradients(program, [each.name for each in kernels] if kernels else None)
    wanted = _with_backwards(program, kernels or program.kernels)
    specs = _spec_paths(program)
    sources = sorted(program.sources, key=lambda each: specs[each.path])
    files = {specs[source.path]: _copied(source, program, specs) for source in sources}
    namer = Namer((*_PACKAGE_NAMES, RUNTIME, DEVICE, *(python_name(kernel.name).lower() for kernel in wanted)))
    modules = {kernel: namer.claim(f"_{kernel.name.lower()}") for kernel in wanted}
    entries = {
        kernel.name: {
            "module": name,
            "description": namer.claim(f"{name}_launches"),
            "spec": specs[kernel.span.source.path],
        }
        for kernel, name in modules.items()
    }

    def render(kernel: Kernel) -> _Rendered:
        _check_exportable(kernel)
        plan = planner(kernel)
        return render_module(plan, program, entries[kernel.name]), warnings_of(plan)

    exports, digests, helpers, errors = [], {}, set[Global](), ErrorList()
    warnings: list[Diagnostic] = []
    lazy: list[Call] = []
    with _collector_paused(), _started(render, wanted, may_fork) as results:
        for kernel, name in modules.items():
            with errors.attempt(kernel.span):
                module, own_warnings = results[kernel]()
                files |= {f"{name}.py": module.text, f"{entries[kernel.name]['description']}.py": module.description}
                warnings += own_warnings
                helpers |= module.helpers
                digests[kernel.name] = module.digests
                exports.append({"name": python_name(kernel.name), "module": name, "function": module.function})
                lazy.append(module.export)
    errors.raise_if_any()
    files |= helper_files(helpers)
    files["__init__.py"] = _init_text(exports, lazy)
    files = with_own_runtime(files) if standalone else files
    files[MANIFEST] = _manifest(files, entries).text()
    return Package(files, entries, tuple(warnings), {copy: original for original, copy in specs.items()}, digests)


def _init_text(exports: list[dict[str, str]], lazy: list[Call]) -> str:
    is_lazy = len(exports) > _MOST_IMPORTED_AT_ONCE
    getter = is_lazy and statement("__getattr__ = ", Call("runtime.LazyExports", (Name("__name__"), *lazy)))
    return template("package.py.jinja").render(format=PACKAGE_FORMAT, exports=exports, getter=getter)


@contextmanager
def _collector_paused() -> Iterator[None]:
    """Compiling makes many small objects and frees almost none, so collecting would be a quarter of its time."""
    resume = gc.enable if gc.isenabled() else gc.disable
    gc.disable()
    try:
        yield
    finally:
        resume()


@contextmanager
def _started(
    render: Callable[[Kernel], _Rendered], kernels: list[Kernel], may_fork: bool
) -> Iterator[dict[Kernel, _Task]]:
    """For each kernel, a function that gives its result. Workers are forked, since a program cannot be pickled."""
    workers = min(len(os.sched_getaffinity(0)), len(kernels) // _FEWEST_EACH)
    if not may_fork or workers < 2:
        yield {kernel: partial(render, kernel) for kernel in kernels}
        return
    # The largest first, so that no worker is left with one at the end.
    kernels = sorted(kernels, key=lambda kernel: -len(list(walk(*expressions_of(kernel.equations)))))
    tasks: list[_Task] = [partial(render, kernel) for kernel in kernels]
    pool = ProcessPoolExecutor(workers, multiprocessing.get_context("fork"), _start_worker, (tasks,))
    try:
        yield {kernel: pool.submit(_run_task, number).result for number, kernel in enumerate(kernels)}
    finally:
        pool.shutdown(cancel_futures=True)


def _start_worker(tasks: list[_Task]) -> None:
    global _tasks
    _tasks = tasks
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent decides what an interrupt means
    end_with_parent()


def _run_task(number: int) -> _Rendered:
    return _tasks[number]()


def _manifest(files: dict[str, str], kernels: dict[str, dict[str, str]]) -> Manifest:
    digests = {name: digest_of(text.encode()) for name, text in files.items() if name != MANIFEST}
    return Manifest(kernels, tuple(digests), digests)


def _check_exportable(kernel: Kernel) -> None:
    name = python_name(kernel.name)
    if name.startswith("__"):
        raise error("a kernel's name cannot start with two underscores", kernel.span, "Python reserves those")
    if name in (RUNTIME, DEVICE):
        raise error(f"a kernel cannot be named {name}", kernel.span, "a package keeps code of kdsl's own there")


def _with_backwards(program: Program, kernels: tuple[Kernel, ...]) -> list[Kernel]:
    asked = (program.kernel(each.name) if each.request else each for each in kernels)
    found = descend(asked, lambda kernel: map(program.kernel, kernel.gradient_kernels))
    return sorted(found, key=lambda kernel: kernel.name)


def _spec_paths(program: Program) -> dict[Path, str]:
    """Specs keep their places relative to one another."""
    places = {source.path: Path(os.path.abspath(source.path)) for source in program.sources}
    root = os.path.commonpath([place.parent for place in places.values()])
    return {path: f"specs/{place.relative_to(root).as_posix()}" for path, place in places.items()}


def _copied(source: Source, program: Program, specs: dict[Path, str]) -> str:
    """A `use` that went through a link, or through a folder that is not copied, gets the direct path to the copy."""
    text = source.text
    for use, used in reversed(program.uses[source.path]):
        direct = unicodedata.normalize("NFC", os.path.relpath(specs[used], os.path.dirname(specs[source.path])))
        if Path(use.path) != Path(direct):
            escaped = re.sub(r'["\\]', r"\\\g<0>", direct)
            text = f'{text[: use.literal.start]}"{escaped}"{text[use.literal.stop :]}'
    return text
