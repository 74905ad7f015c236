"""Notices the import of a format 1 package, each of whose modules imports device helpers from the runtime."""

import importlib
import sys
import traceback
from typing import Any


def removed_module(name: str) -> Any:
    """A package's `__getattr__`. It gives the importing module the migration in place of `kdsl.runtime`."""
    # importlib asks first. Refused, it would import the empty folder that old bytecode leaves in a checkout.
    callers = (frame.f_globals for frame, _ in traceback.walk_stack(sys._getframe(1)))
    importer = next(each for each in callers if each.get("__name__") not in ("importlib._bootstrap", "kdsl.runtime"))
    if name not in ("language", "products", "hopper", "slabs") or not {"runtime", "tl"} <= importer.keys():
        raise AttributeError(f"kdsl.runtime has no attribute '{name}'")
    importer["runtime"] = importlib.import_module("kdsl.migration").Runtime()  # the compiler, loaded only now
    return None
