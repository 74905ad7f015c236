"""What is recorded of each commit, and the cache that keeps it. Nothing here imports kdsl."""

import functools
import hashlib
import os
import pickle
import zlib
from collections.abc import Callable
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path
from typing import Any, TypeVar

_FORMAT = 1  # of the cache; raise it when a record's fields change
_T = TypeVar("_T")


@dataclass(frozen=True)
class Source:
    """The commit's own stock specs, or else a spec file or a saved random program that both commits build."""

    name: str = "stock"
    path: Path | None = field(default=None, repr=False)  # not in a cache key, so checkouts share records
    text: str = ""  # the program; for a file, a digest of it and the files that it uses


@dataclass(frozen=True)
class Launch:
    function: str
    grid: int
    arguments: tuple[str, ...]  # those that are not constexpr
    options: dict[str, Any]


@dataclass(frozen=True)
class Call:
    """One configuration on one shape."""

    config: dict[str, Any]
    facts: dict[str, Any] = field(default_factory=dict)  # what else the host decides
    launches: tuple[Launch, ...] = ()


@dataclass(frozen=True)
class Binary:
    assembly: str  # PTX or AMDGCN, or the compiler's error
    cubin: bytes = b""
    resources: dict[str, int] = field(default_factory=dict)  # empty if it did not compile


def digest(*values: object) -> str:
    return hashlib.sha256(repr(values).encode()).hexdigest()[:32]


@functools.cache
def cache_folder() -> Path:
    root = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return root / "kdsl-replay" / f"{_FORMAT}-triton-{metadata.version('triton')}"


def is_cached(key: str) -> bool:
    return (cache_folder() / key).exists()


def cached(key: str, compute: Callable[[], _T]) -> _T:
    """Several checkouts may share the cache at once."""
    path = cache_folder() / key
    if path.exists():
        value: _T = pickle.loads(zlib.decompress(path.read_bytes()))
        return value
    value = compute()
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_suffix(f".{os.getpid()}")
    partial.write_bytes(zlib.compress(pickle.dumps(value), 1))
    partial.replace(path)
    return value
