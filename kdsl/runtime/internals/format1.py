"""Notices the import of a format 1 package, each of whose modules imports device helpers from the runtime."""

import importlib
import sys
from typing import Any


def removed_module(name: str) -> Any:
    """A package's `__getattr__`. It gives the importing module the migration in place of `kdsl.runtime`."""
    importer = sys._getframe(1).f_globals
    if name not in ("language", "products", "hopper", "slabs") or not {"runtime", "tl"} <= importer.keys():
        raise AttributeError(f"kdsl.runtime has no attribute '{name}'")
    importer["runtime"] = importlib.import_module("kdsl.migration").Runtime()  # the compiler, loaded only now
    return None
