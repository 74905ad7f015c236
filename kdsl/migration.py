"""Imports a format 1 package by rebuilding it from its own specs, into the user's cache. Its folder is only read.

The old modules still run, but their Triton is never used. Each ends in a call of `runtime.Kernel`, which comes here and
swaps in the rebuilt module's contents. So the package keeps its name, its ops' namespace, its folder and its tables.
"""

import functools
import hashlib
import importlib.util
import inspect
import sys
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import kdsl
from kdsl.diagnostics import SpecError
from kdsl.package import MANIFEST, edits, read_manifest, render_package
from kdsl.package.folder import write_cached
from kdsl.package.manifest import Manifest
from kdsl.runtime import Kernel, places
from kdsl.semantics import load_files
from kdsl.semantics.names import python_name

_ADVICE = "run kdsl build on the original specs, with -o this folder; its tuned tables are kept"


class Runtime:
    """Stands in for `kdsl.runtime` in an old module, and ignores its launch description."""

    def __getattr__(self, name: str) -> Callable[..., Any]:
        return _swap_module if name == "Kernel" else lambda *_args, **_keywords: None


def _swap_module(name: str, module: str, **_description: object) -> Kernel:
    old, package = sys.modules[module], sys.modules[module.rpartition(".")[0]]
    folder = Path(old.__file__ or "").parent
    if "_kdsl_rebuilt" not in vars(package):
        try:
            vars(package)["_kdsl_rebuilt"] = _rebuild(folder)
        except (SpecError, OSError) as failure:
            reason = f"{folder} has package format 1, and cannot be rebuilt from its own specs; {_ADVICE}"
            raise ImportError(f"{reason}\n\n{failure}", name=package.__name__) from None
        package.__path__.append(str(package._kdsl_rebuilt[0]))  # for the helpers and the launch descriptions
    rebuilt, manifest = package._kdsl_rebuilt
    entry = next(entry for kernel, entry in manifest.kernels.items() if python_name(kernel) == name)
    spec = importlib.util.spec_from_file_location(module, rebuilt / f"{entry['module']}.py")
    assert spec is not None and spec.loader is not None
    spec.loader.exec_module(new := importlib.util.module_from_spec(spec))
    (exported,) = (key for key, value in vars(old).items() if inspect.isfunction(value) and value.__module__ == module)
    (kernel,) = (value for value in vars(new).values() if isinstance(value, Kernel))
    vars(old).update({key: value for key, value in vars(new).items() if not key.startswith("__")})
    vars(old)[exported] = kernel.function
    return kernel


def _rebuild(folder: Path) -> tuple[Path, Manifest]:
    if (old := read_manifest(folder)) is None:
        raise FileNotFoundError(f"{folder / MANIFEST} is missing")
    if edited := [
        name for name in old.digests if (folder / name).exists() and not edits.is_unchanged(folder, name, old)
    ]:
        effect = "it is rebuilt from its copies of the specs as they are now, and edits to its modules have no effect"
        warnings.warn(f"{folder} has package format 1 and edits in {', '.join(edited)}; {effect}", stacklevel=1)
    specs = {name: (folder / name).read_bytes() for name in old.files if name.startswith("specs/")}
    key = hashlib.sha256(repr((kdsl.__version__, list(old.kernels), specs)).encode()).hexdigest()[:16]
    rebuilt = places.home() / "migrated" / key
    if (manifest := _whole_manifest(rebuilt)) is not None:
        return rebuilt, manifest
    program = load_files(sorted({folder / entry["spec"] for entry in old.kernels.values()}))
    package = render_package(program, tuple(map(program.kernel, old.kernels)))
    try:
        write_cached(package, rebuilt)
    except (SpecError, OSError):  # a server may have no home to write to
        write_cached(package, rebuilt := Path(_temporary_folder().name) / key)
    return rebuilt, package.manifest


def _whole_manifest(folder: Path) -> Manifest | None:
    try:
        manifest = read_manifest(folder)
    except SpecError:
        return None
    return manifest if manifest and all(edits.is_as_built(folder, each, manifest) for each in manifest.files) else None


@functools.cache
def _temporary_folder() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="kdsl-")
