"""The packages that `kdsl.load` has built, as submodules that any process can import, which is what pickle needs."""

import hashlib
import importlib
import importlib.util
import re
import sys
from importlib.machinery import ModuleSpec, SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any

from kdsl.runtime.places import home

__path__: list[str] = []


def cache() -> Path:
    return home() / "loaded"


def import_folder(folder: Path) -> ModuleType:
    """The name ends in a digest of the cache's place, since one process may use several caches in turn."""
    place = hashlib.sha256(bytes(cache().absolute())).hexdigest()[:8]
    return importlib.import_module(f"{__name__}.v{folder.parent.name}_{folder.name}_{place}")


class _Package(ModuleType):
    def __reduce__(self) -> tuple[Any, ...]:
        return importlib.import_module, (self.__name__,)


class _Loader(SourceFileLoader):
    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return _Package(spec.name)


class _Finder:
    def find_spec(self, name: str, _path: object = None, _target: object = None) -> ModuleSpec | None:
        if not (found := re.fullmatch(rf"{re.escape(__name__)}\.v(\w+)_(\w+)_\w+", name)):
            return None
        path = cache().absolute() / found[1] / found[2] / "__init__.py"
        if not path.exists():
            advice = "set KDSL_HOME as it was then, or call kdsl.load on the same specs, at the same paths, first"
            raise ModuleNotFoundError(f"the package that kdsl.load built is not in {path.parent}; {advice}", name=name)
        return importlib.util.spec_from_file_location(name, path, loader=_Loader(name, str(path)))


sys.meta_path.append(_Finder())
