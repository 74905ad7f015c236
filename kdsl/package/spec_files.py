"""Finds spec files, and tells a package's copies from their originals."""

from pathlib import Path

from kdsl.package.manifest import read_manifest


def specs_in(path: Path) -> list[Path]:
    """A folder's specs, or else the file itself."""
    return _specs_in_folder(path) if path.is_dir() else [path]


def _specs_in_folder(folder: Path) -> list[Path]:
    """A package's copies of its specs count only if the folder is that package, or inside it, and has no others."""
    packages = {path: package_of_copy(path) for path in _spec_files(folder)}
    originals = [path for path, package in packages.items() if package is None]
    return originals or [path for path, package in packages.items() if folder.resolve().is_relative_to(package or "")]


def _spec_files(folder: Path) -> list[Path]:
    """Hidden files and folders are passed over."""
    found = sorted(folder.glob("[!.]*.kspec"))
    for inner in sorted(folder.glob("[!.]*/")):
        if inner.is_dir() and not inner.is_symlink():
            found += _spec_files(inner)
    return found


def package_of_copy(spec: Path) -> Path | None:
    spec = spec.parent.resolve() / spec.name
    for package in (each.parent for each in spec.parents if each.name == "specs"):
        if (manifest := read_manifest(package)) and spec.relative_to(package).as_posix() in manifest.files:
            return package
    return None
