"""Rendering a package, and putting it on disk."""

import os
import subprocess
import sys

import pytest

from kdsl.diagnostics import SpecError
from kdsl.emit import MANIFEST, render_package, write_package
from kdsl.semantics import load_text
from tests.building import ROOT

DIGEST = """
import hashlib, pathlib, sys
from kdsl.emit import render_package
from kdsl.semantics import load_files
files = render_package(load_files(map(pathlib.Path, sys.argv[1:]))).files
print(hashlib.sha256(repr(files).encode()).hexdigest())
"""


def package_of(*names, factor=2):
    kernels = (f"kernel {name}(x: f32[N]) -> (y: f32[N]):\n    y[n] = x[n] * {factor}\n" for name in names)
    return render_package(load_text("".join(kernels)))


def contents(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_the_bytes_depend_on_neither_hashing_nor_the_order_of_files():
    paths = [*sorted((ROOT / "specs").glob("*.kspec")), ROOT / "tests/schedules/awkward.kspec"]
    digests = {
        subprocess.check_output([sys.executable, "-c", DIGEST, *order], env=os.environ | {"PYTHONHASHSEED": seed})
        for seed, order in (("1", paths), ("2", paths[::-1]))
    }
    assert len(digests) == 1


@pytest.mark.parametrize("name", ["__init__.py", "_b.py"])
def test_a_foreign_file_stops_the_build_before_any_change(tmp_path, name):
    if name != "__init__.py":
        write_package(package_of("a"), tmp_path)
    (tmp_path / name).write_text("mine")
    before = contents(tmp_path)
    with pytest.raises(SpecError, match="will not overwrite"):
        write_package(package_of("a", "b", factor=3), tmp_path)
    assert contents(tmp_path) == before


def test_a_rebuild_removes_only_its_own_stale_files(tmp_path):
    write_package(package_of("a", "b"), tmp_path)
    (tmp_path / "tuned").mkdir()
    kept = {"tuned/h100.json": b"{}", "_notes.py": b"mine"}
    for name, data in kept.items():
        (tmp_path / name).write_bytes(data)
    package = package_of("a", factor=3)
    write_package(package, tmp_path)
    assert contents(tmp_path) == kept | {name: text.encode() for name, text in package.files.items()}


def test_unchanged_files_are_not_touched(tmp_path):
    write_package(package_of("a"), tmp_path)
    os.utime(tmp_path / "_a.py", (1, 1))
    write_package(package_of("a", "b"), tmp_path)
    assert (tmp_path / "_a.py").stat().st_mtime == 1


@pytest.mark.parametrize("text", ["{", "[]", '{"format": 1, "kernels": {}, "files": ["../outside"]}'])
def test_a_damaged_manifest_is_refused(tmp_path, text):
    (tmp_path / MANIFEST).write_text(text)
    with pytest.raises(SpecError, match="is damaged"):
        write_package(package_of("a"), tmp_path)


@pytest.mark.parametrize("name", ["torch", "tl", "KERNEL", "lambda", "größe", "_"])
def test_a_kernel_is_exported_under_its_own_name(build, name):
    module = build(f"kernel {name}(x: f32[N]) -> (y: f32[N]):\n    y[n] = x[n]\n").module
    (exported,) = module.__all__
    assert exported == name + "_" * (name == "lambda")
    assert callable(getattr(module, exported))


def test_a_docstring_arrives_as_written(build):
    built = build('kernel k(x: f32[N]) -> (y: f32[N]):\n    "{{ a }} {% b %} \\"\\"\\" \\\\N"\n    y[n] = x[n]\n')
    assert built.module.k.__doc__.split("\n")[0] == built.program.kernel("k").doc
    assert built.module.k.__doc__.startswith("{{ a }} {% b %}")


FORKED = """
import sys
from kdsl.diagnostics import SpecError
from kdsl.emit import render_package
from kdsl.semantics import load_text
text = "".join(f"kernel k{n}(x: f32[N]) -> (y: f32[N]):\\n    y[n] = x[n] * {n}\\n" for n in range(12))
program = load_text(text + "tune k3:\\n    stages in {2}\\n")
forked, alone = (render_package(program, may_fork=each) for each in (True, False))
assert (forked.files, list(map(str, forked.warnings))) == (alone.files, list(map(str, alone.warnings)))
try:
    render_package(load_text(text + "tune k3:\\n    variant in {none}\\n"), may_fork=True)
except SpecError as failure:
    print(len(forked.warnings), failure)
"""


def test_a_build_shared_among_processes_gives_the_same_files_warnings_and_errors():
    output = subprocess.check_output([sys.executable, "-c", FORKED], text=True)
    assert output.startswith("1 error: this kernel has none of these variants")
