"""kdsl compiles index notation to tuned Triton kernels."""

__version__ = "0.1.0"
