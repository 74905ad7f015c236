"""`kdsl fmt`."""

import contextlib
import errno
import os
import shutil
import sys
import tempfile
from pathlib import Path

import typer

from kdsl.diagnostics import SpecError, count, error
from kdsl.editor.formatting import format_text
from kdsl.package.spec_files import package_of_copy, specs_in
from kdsl.syntax.source import read_saved


def run(paths: list[Path], only_check: bool) -> None:
    """A file that cannot be formatted is left as it is, and does not stop the others."""
    files = {os.path.realpath(file): file for path in paths for file in specs_in(path)}.values()
    if not files:
        raise error(f"there is no spec in {', '.join(map(str, paths))}", None, "a spec file ends in .kspec")
    changed = failed = 0
    for file in files:
        try:
            changed += _format(file, only_check)
        except SpecError as failure:
            print(failure, end="\n\n", file=sys.stderr)
            failed += 1
    print(f"{changed} of {count(len(files), 'file')} {'would change' if only_check else 'changed'}")
    if failed or (changed and only_check):
        raise typer.Exit(1)


def _format(file: Path, only_check: bool) -> bool:
    if (package := package_of_copy(file)) is not None:
        raise error(f"{file} is a copy that belongs to the package {package}", None, "format the original, and build")
    text, encoding = read_saved(file)
    if (formatted := format_text(text, file)) == text:
        return False
    if not only_check:
        try:
            _replace(file.resolve(), formatted.encode(encoding))
        except OSError as failure:
            raise error(f"cannot write {file}: {failure.strerror}", None, "it is left as it was") from None
    print(f"{'would format' if only_check else 'formatted'} {file}")
    return True


def _replace(file: Path, data: bytes) -> None:
    """By a rename, so that a full disk or an interrupt leaves the old file whole."""
    if not file.is_file() or not os.access(file, os.W_OK):
        raise PermissionError(errno.EACCES, "it is not an ordinary file that you may write")
    with tempfile.TemporaryDirectory(dir=file.parent, prefix=".kdsl-") as folder:
        new, status = Path(folder, file.name), file.stat()
        with new.open("wb") as out:
            out.write(data)
            out.flush()
            os.fsync(out.fileno())
        with contextlib.suppress(PermissionError):  # only root may give a file away
            os.chown(new, status.st_uid, status.st_gid)
        shutil.copymode(file, new)
        new.replace(file)
