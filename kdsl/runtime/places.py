"""Where tuned tables are kept: with a package that is the user's own, and otherwise in the user's folders."""

import contextlib
import functools
import hashlib
import os
from pathlib import Path

_SITES = ("site-packages", "dist-packages")


def home() -> Path:
    """Where kdsl keeps what belongs to the user rather than to a package."""
    return _users_folder("XDG_CACHE_HOME", "~/.cache")


def stand_in(package: Path) -> Path:
    """Holds the tables of a package whose own folder cannot be written."""
    return home() / "packages" / _digest(package)


def folder_to_write(package: Path) -> Path:
    """An installed package is never written, since its installer would replace the tables in an upgrade."""
    installs = _installs(package)
    own = package if installs is None else installs / _digest(package)
    existing = next(each for each in (own / "tuned", own, *own.parents) if os.path.exists(each))
    return own if os.access(existing, os.W_OK) else stand_in(package)


def folders_to_read(package: Path) -> list[Path]:
    """The first has precedence. What was tuned for the same package in another environment serves too."""
    if (installs := _installs(package)) is None:
        return [stand_in(package), package]
    others = []
    with contextlib.suppress(OSError):
        others = sorted(installs.iterdir())
    return list(dict.fromkeys([installs / _digest(package), stand_in(package), *others, package]))


@functools.cache
def installed_name(package: Path) -> str | None:
    """The name that it is imported by, if an installer put it there. An editable install stays in its checkout."""
    package = package.resolve()
    for site in package.parents:
        inner = package.relative_to(site)
        if site.name in _SITES or _has_recorded(site, inner / "__init__.py"):
            return ".".join(inner.parts)
    return None


def _has_recorded(site: Path, file: Path) -> bool:
    """As after `pip install --target`, where the folder may have any name."""
    with contextlib.suppress(OSError):
        return any(b"\n%b," % bytes(file) in b"\n" + each.read_bytes() for each in site.glob("*.dist-info/RECORD"))
    return False


def _installs(package: Path) -> Path | None:
    """These are the only copies of their tables, so they are not among caches, which may be emptied."""
    name = installed_name(package.absolute())
    return None if name is None else _users_folder("XDG_DATA_HOME", "~/.local/share") / "installed" / name


def _users_folder(variable: str, usual: str) -> Path:
    return Path(os.path.expanduser(os.environ.get("KDSL_HOME") or f"{os.environ.get(variable) or usual}/kdsl"))


def _digest(package: Path) -> str:
    return hashlib.sha256(bytes(package.resolve())).hexdigest()[:16]
