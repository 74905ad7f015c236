"""Triton and Gluon helpers. A package carries a copy of those that its kernels reach."""
