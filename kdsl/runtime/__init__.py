"""What generated packages import. These names, and those in `internals/gluon_names.py`, are package format 2."""

from typing import TYPE_CHECKING, Any

from kdsl.runtime.description import (
    BackwardStep,
    DerivedGradient,
    Description,
    Descriptor,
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
    from kdsl.runtime.kernel import Kernel, begin_import

__all__ = [
    "BackwardStep",
    "DerivedGradient",
    "Description",
    "Descriptor",
    "Gradient",
    "Kernel",
    "Knob",
    "Launch",
    "Option",
    "Scalar",
    "Signature",
    "Tensor",
    "Variant",
    "begin_import",
]


def __getattr__(name: str) -> Any:
    """Kernels need torch, which `kdsl build` must not wait for when it evaluates an estimate."""
    if name not in ("Kernel", "begin_import"):
        return removed_module(name)
    from kdsl.runtime.kernel import Kernel, begin_import

    return Kernel if name == "Kernel" else begin_import
