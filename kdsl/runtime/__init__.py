"""What generated packages import. These names, and those in `internals/gluon_names.py`, are package format 2."""

from kdsl.runtime.description import (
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
from kdsl.runtime.internals.format1 import removed_module as __getattr__  # noqa: F401
from kdsl.runtime.kernel import Kernel, begin_import

__all__ = [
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
