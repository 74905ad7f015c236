"""A program as the files of a Python package."""

import os
import re
import unicodedata
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from kdsl.diagnostics import Diagnostic, ErrorList, Source, error
from kdsl.emit.names import Namer
from kdsl.emit.templates import template
from kdsl.package.forking import attempt_in_parallel
from kdsl.package.manifest import MANIFEST, Manifest, digest_of
from kdsl.package.module import Module, render_module
from kdsl.package.standalone import RUNTIME, with_own_runtime
from kdsl.schedules import Plan, plan_kernel
from kdsl.semantics import Kernel, Program
from kdsl.semantics.names import python_name

_PACKAGE_NAMES = ("__init__", "__main__", "__all__", "__path__", "__name__", "__file__", "__doc__", "__spec__")


@dataclass(frozen=True)
class Package:
    files: dict[str, str]  # text by relative path, the manifest last
    kernels: dict[str, dict[str, str]]  # as in the manifest: each one's module, spec, and a digest of its Triton
    warnings: tuple[Diagnostic, ...]
    originals: dict[str, Path] = field(default_factory=dict, compare=False)  # of the specs' copies among `files`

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
    wanted = _with_backwards(program, kernels or program.kernels)
    specs = _spec_paths(program)
    sources = sorted(program.sources, key=lambda each: specs[each.path])
    files = {specs[source.path]: _copied(source, program, specs) for source in sources}
    namer = Namer((*_PACKAGE_NAMES, RUNTIME, *(python_name(kernel.name).lower() for kernel in wanted)))
    exports, entries, errors = [], {}, ErrorList()
    warnings: list[Diagnostic] = []

    def render(kernel: Kernel) -> tuple[Module, tuple[Diagnostic, ...]]:
        plan = planner(kernel)
        return render_module(plan, program, specs[kernel.span.source.path]), plan.warnings

    rendered = attempt_in_parallel(render, wanted) if may_fork else {}
    for kernel in wanted:
        with errors.attempt(kernel.span):
            _check_exportable(kernel)
            module, own_warnings = rendered.get(kernel) or render(kernel)
            name, spec = namer.claim(f"_{kernel.name.lower()}"), specs[kernel.span.source.path]
            files[f"{name}.py"] = module.text
            warnings += own_warnings
            exports.append({"name": python_name(kernel.name), "module": name, "function": module.function})
            entries[kernel.name] = {"module": name, "spec": spec, "code": module.code}
    errors.raise_if_any()
    files["__init__.py"] = template("package.py.jinja").render(exports=exports)
    files = with_own_runtime(files) if standalone else files
    files[MANIFEST] = _manifest(files, entries).text()
    return Package(files, entries, tuple(warnings), {copy: original for original, copy in specs.items()})


def _manifest(files: dict[str, str], kernels: dict[str, dict[str, str]]) -> Manifest:
    digests = {name: digest_of(text.encode()) for name, text in files.items() if name != MANIFEST}
    return Manifest(kernels, tuple(digests), digests)


def _check_exportable(kernel: Kernel) -> None:
    name = python_name(kernel.name)
    if name.startswith("__"):
        raise error("a kernel's name cannot start with two underscores", kernel.span, "Python reserves those")
    if name == RUNTIME:
        raise error(f"a kernel cannot be named {RUNTIME}", kernel.span, "a standalone package keeps its runtime there")


def _with_backwards(program: Program, kernels: tuple[Kernel, ...]) -> list[Kernel]:
    found: dict[str, Kernel] = {}
    pending = list(kernels)
    while pending:
        if (kernel := pending.pop()).name not in found:
            found[kernel.name] = kernel
            pending += [program.kernel(gradient.backward) for gradient in kernel.gradients]
    return [found[name] for name in sorted(found)]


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
