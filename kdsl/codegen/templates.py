"""The Jinja environment. A name that a template gets wrong is an error."""

import contextlib
import functools
import os
import textwrap
from importlib import resources
from pathlib import Path

import jinja2

from kdsl.ir.names import python_literal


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
    environment.filters |= {"python": python_literal, "block": functools.partial(textwrap.indent, prefix="    ")}
    return environment
