"""Imports generated packages from wherever they are."""

import hashlib
import importlib
import importlib.util
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from types import ModuleType

from kdsl import runtime
from kdsl.diagnostics import error
from kdsl.package import Package, render_package, write_package
from kdsl.package.linker import DEVICE
from kdsl.runtime.kernel import kernel_of
from kdsl.semantics import Kernel, Program
from kdsl.semantics.names import python_name

_IMPORTING = threading.RLock()  # each GPU is tuned by a thread, and none may see the package half imported


def import_package(folder: Path) -> ModuleType:
    """Under a name of its own, which changes when it is rebuilt."""
    files = sorted([*folder.glob("*.py"), *folder.glob(f"{DEVICE}/**/*.py")])
    digest = hashlib.sha256(b"".join([bytes(folder.resolve()), *(path.read_bytes() for path in files)]))
    name = f"kdsl_package_{digest.hexdigest()[:16]}"
    with _IMPORTING:
        if name not in sys.modules:
            spec = importlib.util.spec_from_file_location(name, folder / "__init__.py")
            assert spec is not None and spec.loader is not None
            sys.modules[name] = importlib.util.module_from_spec(spec)
            try:
                spec.loader.exec_module(sys.modules[name])
            except BaseException:
                del sys.modules[name]
                raise
        return sys.modules[name]


def built_kernel(folder: Path, name: str) -> runtime.Kernel:
    try:
        function = getattr(import_package(folder), python_name(name))
    except (ImportError, SyntaxError, AttributeError, OSError) as failure:
        raise error(f"cannot import '{name}' from {folder}: {failure}", None, "build it again") from failure
    return kernel_of(function)


def temporary_package(program: Program, kernels: tuple[Kernel, ...]) -> AbstractContextManager[Path]:
    return temporary_folder(render_package(program, kernels))


@contextmanager
def temporary_folder(package: Package) -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="kdsl-") as folder:
        write_package(package, Path(folder))
        yield Path(folder)
