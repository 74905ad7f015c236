"""The Jinja environment. A name that a template gets wrong is an error."""

import contextlib
import functools
import json
import os
import textwrap
from importlib import resources
from pathlib import Path

import jinja2


def python_literal(value: object) -> str:
    """Like repr, but with double quotes, and with any text safely escaped."""
    if isinstance(value, str):
        return json.dumps(value, ensure_ascii=False) if value.isprintable() else repr(value)
    if isinstance(value, list):
        return f"[{', '.join(map(python_literal, value))}]"
    if isinstance(value, tuple):
        return f"({', '.join(map(python_literal, value))}{',' * (len(value) == 1)})"
    return repr(value) if not isinstance(value, float) or value - value == 0 else f'float("{value}")'


def _block(text: str, levels: int = 1) -> str:
    return textwrap.indent(text, "    " * levels)


@functools.cache
def template(name: str) -> jinja2.Template:
    return _environment().get_template(name)


def _bytecode_cache() -> jinja2.BytecodeCache | None:
    """Beside the templates, where only those who can change them can write."""
    folder = Path(str(resources.files("kdsl.templates"))) / "__pycache__"
    with contextlib.suppress(OSError):
        folder.mkdir(exist_ok=True)
    return jinja2.FileSystemBytecodeCache(str(folder)) if os.access(folder, os.W_OK) else None


@functools.cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("kdsl.templates", "."),
        bytecode_cache=_bytecode_cache(),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters |= {"python": python_literal, "block": _block}
    return environment
