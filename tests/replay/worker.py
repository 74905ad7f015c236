"""The process that runs one commit's compiler, through that commit's recorder."""

import functools
import os
import sys
import tempfile
import tomllib
from importlib.machinery import ModuleSpec
from importlib.util import spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import Any

from tests.replay.records import Binary, Call, Source

_recorder = ModuleType("recorder")


class _TreeFinder:
    """Comes ahead of an editable install, which would give every commit the working tree's packages."""

    def __init__(self, tree: Path) -> None:
        folders = tomllib.loads((tree / "pyproject.toml").read_text("utf-8"))["tool"]["setuptools"]["package-dir"]
        self._files = {name: tree / folder / "__init__.py" for name, folder in folders.items()}

    def find_spec(self, name: str, _path: object = None, _target: object = None) -> ModuleSpec | None:
        return spec_from_file_location(name, self._files[name]) if name in self._files else None


def start(tree: Path, recorder: Path, scratch: str) -> None:
    os.chdir(tree)
    os.environ.update(TRITON_DISABLE_LINE_INFO="1", TRITON_ALWAYS_COMPILE="1", OMP_NUM_THREADS="1")
    os.environ.update(TRITON_CACHE_DIR=scratch, KDSL_HOME=scratch)
    tempfile.tempdir = scratch
    sys.meta_path.insert(0, _TreeFinder(tree))
    sys.modules["tests"].__path__ = [str(tree / "tests")]
    exec(compile(recorder.read_bytes(), recorder, "exec"), vars(_recorder))


def kernel_names(source: Source) -> list[str]:
    return list(_recorder.kernel_names(source))


@functools.lru_cache(2)
def _recorded(source: Source, kernel: str, target: str) -> dict[str, Any]:
    return dict(_recorder.calls(source, kernel, target))


def calls(source: Source, kernel: str, target: str) -> dict[str, Call]:
    return {label: call for label, (call, _) in _recorded(source, kernel, target).items()}


def source_keys(source: Source, kernel: str, target: str, label: str) -> list[str]:
    from tests.replay import compiling  # imports Triton, which the main process need not wait for

    return [compiling.source_key(each, _recorder.PTX_REWRITES) for each in _recorded(source, kernel, target)[label][1]]


def binary(source: Source, kernel: str, target: str, label: str, number: int) -> Binary:
    from tests.replay import compiling

    compile_launch = _recorded(source, kernel, target)[label][1][number]
    return compiling.binary(compile_launch, _recorder.PTX_REWRITES, _recorder.resources)
