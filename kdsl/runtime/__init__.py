"""All that generated packages import. These names, and the functions that their Triton calls, are package format 1."""

from kdsl.runtime.description import Descriptor, Gradient, Knob, Launch, Option, Scalar, Signature, Tensor, Variant
from kdsl.runtime.kernel import Kernel

__all__ = ["Descriptor", "Gradient", "Kernel", "Knob", "Launch", "Option", "Scalar", "Signature", "Tensor", "Variant"]
