"""Spec files to checked kernels. `check_kernel` lists the passes in order."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

from kdsl.diagnostics import ErrorList, Source, error, suggest
from kdsl.semantics.body import check_body
from kdsl.semantics.directives import check_grad, check_tune
from kdsl.semantics.elaborate import Elaborator, Place
from kdsl.semantics.extents import range_requirements
from kdsl.semantics.kernel import Kernel
from kdsl.semantics.legality import check_writes
from kdsl.semantics.names import Ambiguous, Def, Scope, check_distinct
from kdsl.semantics.prover import Prover
from kdsl.semantics.signature import check_signature
from kdsl.semantics.workloads import expand_workload
from kdsl.syntax import make_source, parse, read_source, tree


@dataclass(frozen=True)
class Program:
    kernels: tuple[Kernel, ...]
    sources: tuple[Source, ...]  # every file that was read, used ones included

    def kernel(self, name: str) -> Kernel:
        names = [kernel.name for kernel in self.kernels]
        if name not in names:
            raise error(f"no kernel is named '{name}'", None, suggest(name, names, f"there are: {', '.join(names)}"))
        return self.kernels[names.index(name)]


def load_files(paths: Iterable[Path]) -> Program:
    loader, errors = _Loader(), ErrorList()
    nodes: list[tree.Name] = []
    kernels: list[Kernel] = []
    for path in {path.resolve(): path for path in paths}.values():
        with errors.attempt():
            file, scope = loader.load(read_source(path))
            kernels += _check_file(file, scope)
            nodes += [item.name for item in file.items if isinstance(item, tree.Kernel)]
    errors.raise_if_any()
    check_distinct(nodes, "kernels")
    return Program(tuple(kernels), loader.sources)


def load_text(text: str, path: Path = Path("spec.kspec")) -> Program:
    loader = _Loader()
    return Program(tuple(_check_file(*loader.load(make_source(path, text)))), loader.sources)


def check_kernel(node: tree.Kernel, file_scope: Scope) -> tuple[Kernel, Scope]:
    signature = check_signature(node, file_scope)
    body = check_body(node.body, signature.scope)
    _check_all_written(node, {equation.target.name for equation in body.equations})
    requirements = signature.requirements + body.requirements
    prover = Prover().assuming(requirement.condition for requirement in requirements)
    check_writes(body.equations, body.origins, prover)
    requirements += range_requirements(body.equations, body.origins, prover)
    kernel = Kernel(
        node.name.text,
        node.doc,
        node.span,
        signature.type_variables,
        signature.sizes,
        signature.parameters,
        signature.outputs,
        body.equations,
        requirements,
        body.origins,
    )
    return kernel, signature.scope


def _check_all_written(node: tree.Kernel, written: set[str]) -> None:
    for output in node.outputs:
        if output.name.text not in written:
            raise error(f"no equation writes '{output.name.text}'", output.span, f"add {output.name.text}[...] = ...")
    if not written:
        raise error(f"kernel '{node.name.text}' writes nothing", node.span, "give it an output, and an equation for it")


def _check_file(file: tree.File, file_scope: Scope) -> list[Kernel]:
    nodes = [item for item in file.items if isinstance(item, tree.Kernel)]
    check_distinct([node.name for node in nodes], "kernels")
    errors = ErrorList()
    kernels: dict[str, Kernel] = {}
    scopes: dict[str, Scope] = {}
    for node in nodes:
        with errors.attempt(node.span):
            kernels[node.name.text], scopes[node.name.text] = check_kernel(node, file_scope)
    errors.raise_if_any()
    seen: set[tuple[str, str | None]] = set()
    for item in file.items:
        if not isinstance(item, tree.Tune | tree.Workload | tree.Grad):
            continue
        with errors.attempt(item.span):
            name = item.kernel.text
            if name not in kernels:
                raise error(
                    f"unknown kernel '{name}'", item.kernel.span, suggest(name, kernels, "it must be in this file")
                )
            kernel, scope = kernels[name], scopes[name]
            if isinstance(item, tree.Grad):
                kernels[name] = replace(kernel, gradients=(*kernel.gradients, check_grad(item, kernel, kernels, scope)))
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


class _Loader:
    """Parses each file once, and gives it the defs that it uses."""

    def __init__(self) -> None:
        self._loaded: dict[Path, tuple[tree.File, Scope]] = {}
        self._loading: list[Path] = []

    @property
    def sources(self) -> tuple[Source, ...]:
        return tuple(file.source for file, _ in self._loaded.values())

    def load(self, source: Source) -> tuple[tree.File, Scope]:
        key = source.path.resolve()
        if key not in self._loaded:
            self._loading.append(key)
            try:
                file = parse(source)
                self._loaded[key] = file, self._scope(file)
            finally:
                self._loading.pop()
        return self._loaded[key]

    def _scope(self, file: tree.File) -> Scope:
        used: Scope = ChainMap()
        for use in (item for item in file.items if isinstance(item, tree.Use)):
            if Path(use.path).is_absolute():
                raise error("a used file's path must be relative", use.span, "give it from this file's folder")
            source = read_source(file.source.path.parent / use.path, use.span)
            if source.path.resolve() in self._loading:
                raise error(f"'{use.path}' uses this file in turn", use.span, "move the shared defs to a third file")
            for name, definition in self.load(source)[1].maps[0].items():
                first = used.setdefault(name, definition)
                if isinstance(first, Def) and isinstance(definition, Def) and first is not definition:
                    used[name] = Ambiguous(first, definition)
        scope = used.new_child()
        functions = [item for item in file.items if isinstance(item, tree.Function)]
        check_distinct([function.name for function in functions], "defs")
        scope.update({function.name.text: Def(function, scope) for function in functions})
        errors = ErrorList()
        for function in functions:
            with errors.attempt(function.span):
                _check_def(function, scope)
        errors.raise_if_any()
        return scope


def _check_def(function: tree.Function, scope: Scope) -> None:
    """Finds the unknown names in a def, even one that nothing calls. Its types are checked at each call."""
    check_distinct(list(function.parameters), "parameters")
    parts = tree.descendants(function.body)
    local = {name.text for name in function.parameters} | {p.index.text for p in parts if isinstance(p, tree.Binder)}
    elaborator, place = Elaborator(), Place(scope)
    checked = set()
    for part in parts:
        match part:
            case tree.Call(_, name):
                elaborator.callee(name, place)
                if name.text == function.name.text:
                    raise error(f"'{name.text}' is defined in terms of itself", name.span, "a def cannot be recursive")
                checked.add(name)
            case tree.Reduction(_, name) | tree.Attribute(_, _, name):
                checked.add(name)
            case tree.Name(span, text) if part not in checked and text not in local:
                if elaborator.meaning(part, place) is None:
                    hint = suggest(text, local, "a def sees only its parameters; pass the value in")
                    raise error(f"unknown name '{text}'", span, hint)
