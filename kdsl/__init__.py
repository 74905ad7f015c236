"""kdsl compiles index notation to tuned Triton kernels."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from kdsl.runtime.controls import pin, precompile, which
    from kdsl.tuning.traffic import autotune

__version__ = "0.1.0"
__all__ = ["autotune", "pin", "precompile", "which"]


def __getattr__(name: str) -> Any:
    """These need torch, which `kdsl build` must not wait for."""
    if name not in __all__:
        raise AttributeError(f"module 'kdsl' has no attribute '{name}'")
    return getattr(
        importlib.import_module("kdsl.tuning.traffic" if name == "autotune" else "kdsl.runtime.controls"), name
    )
