"""Makes a package independent of kdsl, by giving it its own copy of the runtime."""

import re
from pathlib import Path

import kdsl

RUNTIME = "_kdsl_runtime"


def with_own_runtime(files: dict[str, str]) -> dict[str, str]:
    source = Path(kdsl.__file__).parent / "runtime"
    copied = {
        f"{RUNTIME}/{path.relative_to(source).as_posix()}": path.read_text(encoding="utf-8")
        for path in sorted(source.rglob("*.py"))
    }
    return {
        name: _with_relative_imports(name, text) if name.endswith(".py") else text
        for name, text in (files | copied).items()
    }


def _with_relative_imports(name: str, text: str) -> str:
    package = "." * (1 + name.count("/"))
    indent = " *" if name.startswith(f"{RUNTIME}/") else ""  # in a kernel's module, that would be its docstring
    text = re.sub(r"^from kdsl import runtime$", f"from {package} import {RUNTIME} as runtime", text, flags=re.M)
    return re.sub(rf"^({indent})from kdsl\.runtime\b", rf"\1from {package}{RUNTIME}", text, flags=re.M)
