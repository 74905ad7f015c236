"""Spec files to checked kernels. `check_kernel` lists the passes in order."""

import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path

from kdsl.diagnostics import ErrorList, Source, error, suggest
from kdsl.semantics import limits
from kdsl.semantics.body import check_body
from kdsl.semantics.detach import without_detach
from kdsl.semantics.directives import check_derive, check_grad, check_tune, kernel_named
from kdsl.semantics.extents import range_requirements
from kdsl.semantics.kernel import Kernel
from kdsl.semantics.legality import check_writes
from kdsl.semantics.loader import Loader
from kdsl.semantics.names import Scope, check_distinct
from kdsl.semantics.signature import SignatureChecker, prover_of
from kdsl.semantics.workloads import expand_workload
from kdsl.syntax import make_source, read_source, tree


@dataclass(frozen=True)
class Program:
    kernels: tuple[Kernel, ...]
    sources: tuple[Source, ...]  # every file that was read, used ones included
    uses: Mapping[Path, list[tuple[tree.Use, Path]]]  # each source's `use` lines, with the source that each found

    def kernel(self, name: str) -> Kernel:
        names = self._by_name
        if name not in names:
            raise error(f"no kernel is named '{name}'", None, suggest(name, names, f"there are: {', '.join(names)}"))
        return names[name]

    @cached_property
    def _by_name(self) -> dict[str, Kernel]:
        return {kernel.name: kernel for kernel in self.kernels}


def load_files(paths: Iterable[Path]) -> Program:
    distinct = {os.path.realpath(path): path for path in paths}
    return _load(partial(read_source, path) for path in distinct.values())


def load_text(text: str, path: Path = Path("spec.kspec")) -> Program:
    return _load([partial(make_source, path, text)])


def _load(readers: Iterable[Callable[[], Source]]) -> Program:
    """Each source is read in its turn, so one that cannot be read hides no other's errors."""
    errors = ErrorList()
    loader = Loader(errors)
    nodes: list[tree.Name] = []
    kernels: list[Kernel] = []
    for read in readers:
        with errors.attempt():
            file, scope = loader.load(read())
            kernels += _check_file(file, scope)
            nodes += [item.name for item in file.items if isinstance(item, tree.Kernel)]
    errors.raise_if_any()
    check_distinct(nodes, "kernels")
    return Program(tuple(kernels), loader.sources, loader.uses)


def check_kernel(node: tree.Kernel, file_scope: Scope) -> tuple[Kernel, Scope]:
    limits.check_kernel(node)
    kernel, scope = SignatureChecker(node, file_scope).check()
    prover = prover_of(kernel)
    body = check_body(node.body, scope, prover)
    _check_all_written(node, {equation.target.name for equation in body.equations})
    limits.check_indices(body.equations, node.span)
    prover = prover.assuming(requirement.condition for requirement in body.requirements)
    apart = check_writes(body, prover)
    in_range = range_requirements(body, prover.assuming(requirement.condition for requirement in apart))
    origins, written = body.elaborator.origins, body.elaborator.written
    requirements = kernel.requirements + body.requirements + apart + in_range
    kernel = replace(kernel, equations=body.equations, requirements=requirements, origins=origins, written=written)
    return without_detach(kernel), scope


def _check_all_written(node: tree.Kernel, written: set[str]) -> None:
    for output in node.outputs:
        if output.name.text not in written:
            raise error(f"no equation writes '{output.name.text}'", output.span, f"add {output.name.text}[...] = ...")
    if not written:
        raise error(f"kernel '{node.name.text}' writes nothing", node.span, "give it an output, and an equation for it")


def _check_file(file: tree.File, file_scope: Scope) -> list[Kernel]:
    nodes = [item for item in file.items if isinstance(item, tree.Kernel)]
    check_distinct([node.name for node in nodes], "kernels")
    limits.check_workloads([item for item in file.items if isinstance(item, tree.Workload)])
    errors = ErrorList()
    kernels: dict[str, Kernel] = {}
    scopes: dict[str, Scope] = {}
    for node in nodes:
        with errors.attempt(node.span):
            kernels[node.name.text], scopes[node.name.text] = check_kernel(node, file_scope)
    faulty = {node.name.text for node in nodes} - kernels.keys()
    seen: set[tuple[str, str | None]] = set()
    for item in file.items:
        if not isinstance(item, tree.Tune | tree.Workload | tree.Grad | tree.Derive):
            continue
        call = item.backward if isinstance(item, tree.Grad) else None
        if item.kernel.text in faulty or (isinstance(call, tree.Call) and call.function.text in faulty):
            continue
        with errors.attempt(item.span):
            name = item.kernel.text
            kernel, scope = kernel_named(item.kernel, kernels), scopes[name]
            if isinstance(item, tree.Grad):
                kernels[name] = replace(kernel, gradients=(*kernel.gradients, check_grad(item, kernel, kernels, scope)))
                continue
            if isinstance(item, tree.Derive):
                kernels[name] = replace(kernel, request=check_derive(item, kernel, scope))
                continue
            label = item.label if isinstance(item, tree.Workload) else None
            if (name, label) in seen:
                what = f"workload '{label}'" if label else "tune block"
                raise error(f"'{name}' already has a {what}", item.span, "merge the two, or remove one")
            seen.add((name, label))
            if isinstance(item, tree.Tune):
                kernels[name] = replace(kernel, tuning=check_tune(item, kernel, scope))
            else:
                kernels[name] = replace(kernel, cases=(*kernel.cases, *expand_workload(item, kernel, scope)))
    errors.raise_if_any()
    return list(kernels.values())
