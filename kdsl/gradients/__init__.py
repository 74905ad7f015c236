"""Derived gradients: a pass from a kernel with a `grad NAME` line to the kernels of its backward."""

from kdsl.gradients.program import with_gradients

__all__ = ["with_gradients"]
