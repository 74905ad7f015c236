"""kdsl compiles index notation to tuned Triton kernels.

`load` builds spec files and `loads` a spec's text. In a notebook, `%load_ext kdsl` adds the `%%kspec` cell.
The stock kernels are in `kdsl.kernels`.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from kdsl.checked_mode import checked
    from kdsl.loading import load, loads
    from kdsl.notebook import load_ipython_extension
    from kdsl.runtime.controls import batch_invariant, pin, which
    from kdsl.runtime.precompilation import precompile
    from kdsl.tuning.traffic import autotune

__version__ = "0.1.0"
__all__ = [
    "autotune",
    "batch_invariant",
    "checked",
    "load",
    "load_ipython_extension",
    "loads",
    "pin",
    "precompile",
    "which",
]

_MODULES = {
    "autotune": "kdsl.tuning.traffic",
    "checked": "kdsl.checked_mode",
    "load": "kdsl.loading",
    "load_ipython_extension": "kdsl.notebook",
    "loads": "kdsl.loading",
    "precompile": "kdsl.runtime.precompilation",
}


def __dir__() -> list[str]:
    return [*__all__, *(name for name in globals() if name.startswith("__"))]


def __getattr__(name: str) -> Any:
    """These need torch, which `kdsl build` must not wait for."""
    if name not in __all__:
        raise AttributeError(f"module 'kdsl' has no attribute '{name}'")
    return getattr(importlib.import_module(_MODULES.get(name, "kdsl.runtime.controls")), name)
