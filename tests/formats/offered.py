"""What the runtime offers to generated code, as lines. `python -m tests.formats.offered` prints them."""

import inspect

from kdsl import runtime
from kdsl.runtime import formula, language, products
from kdsl.runtime.internals import hopper, slabs
from tests.building import H100

MODULES = {"kl": language, "kp": products, "hopper": hopper, "slabs": slabs}


def offered():
    """Each name, with its parameters' names and whether they have defaults, or with None if it is a value."""
    found = {f"formula.{name}": None for name in (*formula._FUNCTIONS, *H100)}
    for prefix, module in MODULES.items():
        for name, value in vars(module).items():
            if name.isupper() and not name.startswith("_") and module is not products:  # its assembly is its own
                found[f"{prefix}.{name}"] = None
            elif not name.startswith("_") and hasattr(value, "fn") and value.fn.__module__.startswith("kdsl."):
                found[f"{prefix}.{name}"] = _parameters(value.fn)
    return found | {f"runtime.{name}": _parameters(getattr(runtime, name)) for name in runtime.__all__}


def _parameters(function):
    return {name: each.default is not each.empty for name, each in inspect.signature(function).parameters.items()}


if __name__ == "__main__":
    for name, parameters in sorted(offered().items()):
        print(name, *(each + "=" * has_default for each, has_default in (parameters or {}).items()))
