"""kdsl compiles index notation to tuned Triton kernels."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from kdsl.checked_mode import checked
    from kdsl.loading import load
    from kdsl.runtime.controls import batch_invariant, pin, which
    from kdsl.runtime.precompilation import precompile
    from kdsl.tuning.traffic import autotune

__version__ = "0.1.0"
__all__ = ["autotune", "batch_invariant", "checked", "load", "pin", "precompile", "which"]

_MODULES = {
    "autotune": "kdsl.tuning.traffic",
    "checked": "kdsl.checked_mode",
    "load": "kdsl.loading",
    "precompile": "kdsl.runtime.precompilation",
}


def __getattr__(name: str) -> Any:
    """These need torch, which `kdsl build` must not wait for."""
    if name not in __all__:
        raise AttributeError(f"module 'kdsl' has no attribute '{name}'")
    return getattr(importlib.import_module(_MODULES.get(name, "kdsl.runtime.controls")), name)
