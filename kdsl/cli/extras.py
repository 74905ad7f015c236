"""Optional dependencies."""

import importlib.util

from kdsl.diagnostics import error


def require_extra(module: str, feature: str, extra: str) -> None:
    if importlib.util.find_spec(module) is None:
        raise error(f"{feature} needs {module}, which is not installed", None, f"install kdsl with its '{extra}' extra")
