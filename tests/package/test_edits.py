"""A build loses nothing that someone wrote in a package."""

import json
import shutil

import pytest

from kdsl.diagnostics import SpecError
from kdsl.package import MANIFEST, render_package, write_package
from kdsl.semantics import load_files
from tests.package.test_package import contents

NOTE = b"# mine\n"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def rebuild(tmp_path, out):
    """The package starts with the kernels a and b, each from a file of its own."""

    def rebuild(names="ab", factor=None, backup=False):
        for name in names if factor else ():
            text = f"kernel {name}(x: f32[N]) -> (y: f32[N]):\n    y[n] = x[n] * {factor}\n"
            (tmp_path / f"{name}.kspec").write_text(text)
        package = render_package(load_files(tmp_path / f"{name}.kspec" for name in names))
        return write_package(package, out, backup=backup)

    rebuild(factor=2)
    return rebuild


def edit(path):
    path.write_bytes(edited := path.read_bytes() + NOTE)
    return edited


def without_digests(folder):
    """As the first release wrote it."""
    manifest = json.loads((folder / MANIFEST).read_text())
    del manifest["digests"]
    (folder / MANIFEST).write_text(json.dumps(manifest))


@pytest.mark.parametrize("names", ["ab", "a"], ids=["replaced", "removed"])
@pytest.mark.parametrize("name", ["specs/b.kspec", "_b.py", "_b_launches.py", "__init__.py"])
def test_an_edit_stops_the_build_or_is_backed_up(rebuild, out, name, names):
    edited, before = edit(out / name), contents(out)
    with pytest.raises(SpecError, match=f"will not overwrite {out / name}, which was edited"):
        rebuild(names, factor=3)
    assert contents(out) == before
    assert contents(rebuild(names, backup=True)) == {name: edited, ".gitignore": b"*\n"}
    assert rebuild(names, factor=4) is None


def test_an_edit_that_is_carried_to_the_original_builds(rebuild, out, tmp_path):
    edit(out / "specs/a.kspec")
    with pytest.raises(SpecError, match=f"make the change in {tmp_path / 'a.kspec'}"):
        rebuild()
    shutil.copy(out / "specs/a.kspec", tmp_path)
    assert (rebuild(), rebuild(factor=3)) == (None, None)


def test_a_copy_that_was_edited_and_built_from_is_still_an_edit(rebuild, out):
    edited = edit(out / "specs/a.kspec")
    write_package(render_package(load_files(out.glob("specs/*"))), out)
    with pytest.raises(SpecError, match="was edited"):
        rebuild()
    assert (out / "specs/a.kspec").read_bytes() == edited


def test_a_build_removes_nothing_through_a_link(rebuild, out, tmp_path):
    shutil.rmtree(out / "specs")
    (out / "specs").symlink_to(tmp_path)
    with pytest.raises(SpecError, match=r"will not overwrite .*b\.kspec"):
        rebuild("a")
    assert (tmp_path / "b.kspec").exists()


def test_a_hard_link_keeps_its_contents(rebuild, out, tmp_path):
    (tmp_path / "mine.py").hardlink_to(out / "_a.py")
    before = (tmp_path / "mine.py").read_bytes()
    rebuild(factor=3)
    assert (tmp_path / "mine.py").read_bytes() == before != (out / "_a.py").read_bytes()


@pytest.mark.parametrize("ending", [b"\n", b"\r\n"])
def test_a_checkout_is_no_edit(rebuild, out, ending):
    committed = contents(out)
    rebuild(factor=3)
    for name, data in sorted(committed.items()):
        (out / name).write_bytes(data.replace(b"\n", ending))
    assert rebuild("a", factor=4) is None
    assert b"* 4" in (out / "specs/a.kspec").read_bytes()


def test_without_digests_what_changes_is_backed_up_once(rebuild, out):
    edited = edit(out / "_b.py")
    without_digests(out)
    old = contents(out)
    kept = contents(rebuild("a", factor=3))
    assert kept["_b.py"] == edited
    assert kept.items() >= {(name, old[name]) for name in ("_a.py", "specs/a.kspec", "specs/b.kspec")}
    assert rebuild("a", factor=4) is None
