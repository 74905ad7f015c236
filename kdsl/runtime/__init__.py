"""What generated packages import. These names, and those in `internals/gluon_names.py`, are package format 2."""

import importlib
from typing import TYPE_CHECKING, Any

from kdsl.runtime.description import (
    BackwardStep,
    DerivedGradient,
    Description,
    Descriptor,
    Export,
    Gradient,
    Knob,
    Launch,
    Option,
    Scalar,
    Signature,
    Tensor,
    Variant,
)
from kdsl.runtime.internals.format1 import removed_module

if TYPE_CHECKING:
    from kdsl.runtime.exports import LazyExports
    from kdsl.runtime.kernel import Kernel, begin_import

__all__ = [
    "BackwardStep",
    "DerivedGradient",
    "Description",
    "Descriptor",
    "Export",
    "Gradient",
    "Kernel",
    "Knob",
    "Launch",
    "LazyExports",
    "Option",
    "Scalar",
    "Signature",
    "Tensor",
    "Variant",
    "begin_import",
]
_NEEDING_TORCH = {"Kernel": "kernel", "LazyExports": "exports", "begin_import": "kernel"}  # with their modules


def __getattr__(name: str) -> Any:
    """Kernels need torch, which `kdsl build` must not wait for when it evaluates an estimate."""
    if name not in _NEEDING_TORCH:
        return removed_module(name)
    return getattr(importlib.import_module(f".{_NEEDING_TORCH[name]}", __name__), name)
