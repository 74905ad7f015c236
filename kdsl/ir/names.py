"""Python's literals, and unique names that stay as close as they can to the spec's own."""

import functools
import itertools
import json
import keyword
import re
import unicodedata
from collections.abc import Iterable

RESERVED = frozenset({
    *keyword.kwlist, "__debug__", "_",
    # The globals of generated kernels, and one that Triton's interpreter adds.
    "tl", "kl", "gl", "gluon", "hopper", "libdevice", "triton", "range", "float", "interpreter_semantic",
    # Triton binds arguments with a function that has the kernel's parameters, and these names of its own.
    "options", "params", "specialization", "specialize_impl", "backend",
})  # fmt: skip
_quoted = json.JSONEncoder(ensure_ascii=False).encode


def python_literal(value: object) -> str:
    """Like repr, but with double quotes, and with any text safely escaped."""
    if isinstance(value, str):
        return _quoted(value) if value.isprintable() else repr(value)
    if isinstance(value, tuple):
        return f"({', '.join(map(python_literal, value))}{',' * (len(value) == 1)})"
    if isinstance(value, list):
        return f"[{', '.join(map(python_literal, value))}]"
    return repr(value) if not isinstance(value, float) or value - value == 0 else f'float("{value}")'


@functools.lru_cache(4096)
def ascii_name(name: str) -> str:
    """Symbols in GPU assembly, and portable file names, are ASCII."""
    plain = re.sub(r"\W", "", unicodedata.normalize("NFKD", name), flags=re.ASCII)
    return plain if plain.isidentifier() else f"v{plain}"


def numbered(name: str) -> Iterable[str]:
    return itertools.chain([name], (f"{name}_{number}" for number in itertools.count(2)))


class Namer:
    def __init__(self, reserved: Iterable[str] = ()) -> None:
        self._taken = {*reserved, *keyword.kwlist, "__debug__"}

    def claim(self, wanted: str) -> str:
        self._taken.add(name := next(each for each in numbered(ascii_name(wanted)) if each not in self._taken))
        return name
