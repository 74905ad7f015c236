"""Rendering a package, and putting it on disk."""

import importlib
import itertools
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from kdsl.diagnostics import SpecError
from kdsl.package import MANIFEST, render_package, write_package
from kdsl.semantics import load_files, load_text
from kdsl.semantics.names import python_name
from kdsl.tuning.packages import import_package
from tests.building import ROOT, build_text

DIGEST = """
import hashlib, pathlib, sys
from kdsl.package import render_package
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
    """Every schedule, and staged plans. `test_generated_is_current` builds the stock specs under a random seed."""
    paths = [
        ROOT / each for each in ("specs/masked_attention.kspec", "specs/norms.kspec", "examples/drafts/serving.kspec")
    ]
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


def test_a_spec_that_lies_where_its_copy_would_go_is_not_taken_over(tmp_path):
    package = package_of("a")
    (tmp_path / "specs").mkdir()
    (tmp_path / "specs/spec.kspec").write_text(package.files["specs/spec.kspec"])
    with pytest.raises(SpecError, match=r"will not overwrite .*spec\.kspec"):
        write_package(package, tmp_path)


def test_a_link_to_nowhere_is_a_foreign_file(tmp_path):
    (tmp_path / "_a.py").symlink_to("unmounted")
    with pytest.raises(SpecError, match="will not overwrite"):
        write_package(package_of("a"), tmp_path)


def before_step(monkeypatch, step, act):
    """Acts once, before that many files have been written, renamed or removed."""
    steps = itertools.count()
    for method in ("write_bytes", "replace", "unlink"):

        def counted(*args, real=getattr(Path, method), **kwargs):  # noqa: B008
            if next(steps) == step:
                act()
            return real(*args, **kwargs)

        monkeypatch.setattr(Path, method, counted)


@pytest.mark.parametrize("failure", [OSError(28, "No space left on device"), KeyboardInterrupt()])
def test_a_build_that_stops_at_any_step_leaves_the_previous_package(tmp_path, monkeypatch, failure):
    def fail():
        raise failure

    write_package(package_of("a", "b"), tmp_path)
    before, package = contents(tmp_path), package_of("a", "c", factor=3)
    for step in itertools.count():
        with monkeypatch.context() as patch:
            before_step(patch, step, fail)
            try:
                write_package(package, tmp_path)
                break
            except (SpecError, KeyboardInterrupt):
                assert contents(tmp_path) == before
    assert step > 10


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGKILL])
def test_a_build_that_is_killed_at_any_step_leaves_what_the_next_can_mend(tmp_path, monkeypatch, ending):
    old, new = package_of("a", "b"), package_of("a", "c", factor=3)
    wholes = [{name: text.encode() for name, text in each.files.items()} for each in (old, new)]
    for step in itertools.count():
        write_package(old, tmp_path)
        assert contents(tmp_path) == wholes[0]
        if (child := os.fork()) == 0:
            try:
                signal.signal(signal.SIGTERM, signal.SIG_DFL)
                before_step(monkeypatch, step, lambda: signal.raise_signal(ending))
                write_package(new, tmp_path)
            finally:
                os._exit(0)
        if os.waitpid(child, 0)[1] == 0:
            break
        left = {name: data for name, data in contents(tmp_path).items() if not name.startswith(".")}
        assert left in wholes or ending == signal.SIGKILL
        assert all(f"_{name}.py" in left for name in "abc" if f"from ._{name} ".encode() in left["__init__.py"])
    assert step > 10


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


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("{", "is damaged"),
        ("[]", "is damaged"),
        ('{"format": 1, "kernels": {}, "files": ["../outside"]}', "is damaged"),
        ('{"format": 1, "kernels": {"a": {"module": "_a", "code": "0"}}, "files": []}', "is damaged: 'spec'"),
        ('{"format": 3, "modules": {}}', "needs a newer kdsl"),
    ],
)
def test_a_damaged_or_newer_manifest_is_refused(tmp_path, text, message):
    (tmp_path / MANIFEST).write_text(text)
    with pytest.raises(SpecError, match=message):
        write_package(package_of("a"), tmp_path)


@pytest.mark.parametrize("written", ["../src/defs.kspec", "empty/../defs.kspec", "link.kspec"])
def test_the_copied_specs_load_whatever_way_a_use_went(tmp_path, written):
    source = tmp_path / "src"
    (source / "empty").mkdir(parents=True)
    (source / "defs.kspec").write_text("def g(v) = v * 2\n")
    (source / "link.kspec").symlink_to("defs.kspec")
    (source / "k.kspec").write_text(f"use '{written}'\nkernel k(x: f32[N]) -> (y: f32[N]):\n    y[n] = g(x[n])\n")
    package = render_package(load_files([source / "defs.kspec", source / "k.kspec"]))
    write_package(package, tmp_path / "built")
    assert render_package(load_files([tmp_path / "built/specs/k.kspec"])).files == package.files


@pytest.mark.parametrize("name", ["torch", "tl", "KERNEL", "DESCRIPTION", "runtime", "lambda", "größe", "_"])
def test_a_kernel_is_exported_under_its_own_name(build, name):
    module = build(f"kernel {name}(x: f32[N]) -> (y: f32[N]):\n    y[n] = x[n]\n").module
    (exported,) = module.__all__
    assert exported == name + "_" * (name == "lambda")
    assert callable(getattr(module, exported))


def test_no_export_is_hidden_by_a_module(tmp_path):
    names = ["a", "A", "_a", "_a_2", "b", "_\uff42", "specs"]  # Python reads the full-width b as b
    names += ["a_launches", "kdsl_device"]
    write_package(package_of(*names), tmp_path)
    package = import_package(tmp_path)
    assert sorted(getattr(package, name).__name__ for name in package.__all__) == sorted(map(python_name, names))


@pytest.mark.parametrize("name", ["__path__", "_kdsl_runtime", "_kdsl_device"])
def test_a_kernel_cannot_take_a_name_of_the_packages_own(name):
    with pytest.raises(SpecError, match="a kernel"):
        package_of(name)


def test_a_standalone_build_leaves_a_docstring_alone():
    program = load_text('kernel k() -> (y: f32[]):\n    """A.\n    from kdsl.runtime import b"""\n    y = 1')
    assert "from kdsl.runtime import b" in render_package(program, standalone=True).files["_k.py"]


def test_a_docstring_arrives_as_written(build):
    built = build('kernel k(x: f32[N]) -> (y: f32[N]):\n    "{{ a }} {% b %} \\"\\"\\" \\\\N"\n    y[n] = x[n]\n')
    assert built.module.k.__doc__.split("\n")[0] == built.program.kernel("k").doc
    assert built.module.k.__doc__.startswith("{{ a }} {% b %}")


@pytest.mark.parametrize("name", ["coding=utf-7", "encoding: x", "a\nimport b", 'modèle {{ "1" }} \\', "\udce9"])
def test_a_files_name_stays_a_comment(tmp_path, name):
    text = 'kernel k(x: f32[N]) -> (y: f32[N]):\n    "+ACIAIgAi- é"\n    y[n] = x[n]\n'  # three quotes, in UTF-7
    write_package(render_package(load_text(text, Path(f"{name}.kspec"))), tmp_path)
    assert import_package(tmp_path).k.__doc__.startswith("+ACIAIgAi- é")
    assert (tmp_path / f"specs/{name}.kspec").read_text(encoding="utf-8") == text


def test_long_formulas_docstrings_and_calls_are_wrapped_and_keep_their_meaning(build):
    names, doc = [f"addend_{number}" for number in range(16)], " ".join(["Some words."] * 30)
    scalars, total = ", ".join(f"{each}: f32 = 1" for each in names), " + ".join(f"N % {n}" for n in range(2, 40))
    head = f'kernel k(x: f32[N], {scalars}, last: f32 = {total}) -> (y: f32[N]):\n    "{doc}"\n'
    built = build(head + "    y[n] = x[n] + last\n")
    own = (built.folder / "_k.py").read_text().partition("@triton")[0] + (built.folder / "_k_launches.py").read_text()
    assert max(map(len, own.splitlines())) <= 120
    assert " ".join(built.module.k.__doc__.split()).startswith(doc)
    assert built.module.k(torch.zeros(47))[0] == sum(47 % n for n in range(2, 40))


def test_a_module_refuses_the_description_of_another_build(tmp_path):
    write_package(package_of("a"), tmp_path)
    (tmp_path / "_a_launches.py").write_text(package_of("a", factor=3).files["_a_launches.py"])
    with pytest.raises(ImportError, match="are from different builds"):
        import_package(tmp_path)


def test_a_package_of_a_later_format_says_so(tmp_path):
    write_package(package := package_of("a"), tmp_path)
    (tmp_path / "__init__.py").write_text(package.files["__init__.py"].replace("format=2", "format=3"))
    with pytest.raises(ImportError, match="has package format 3, which needs a newer kdsl"):
        import_package(tmp_path)


def test_a_package_that_is_imported_again_gets_the_helpers_of_its_new_build(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    for reducer, wanted in (("sum", 6), ("max", 3)):
        build_text(f"kernel k(x: f32[N]) -> (y: f32[]):\n    y = {reducer}(n: x[n])\n", tmp_path / "built_again")
        importlib.invalidate_caches()
        assert importlib.import_module("built_again").k(torch.arange(4.0)) == wanted
        del sys.modules["built_again"], sys.modules["built_again._k"]


def test_two_packages_each_run_their_own_helpers(tmp_path):
    package = render_package(load_text("kernel k(x: f32[N]) -> (y: f32[N]):\n    y[n] = maximum(x[n], 5)\n"))
    for name in ("plain", "edited"):
        write_package(package, tmp_path / name)
    for path in tmp_path.glob("edited/_kdsl_device/**/*.py"):
        path.write_text(path.read_text().replace("tl.maximum(", "tl.minimum("))
    assert [import_package(tmp_path / name).k(torch.ones(1)) for name in ("plain", "edited")] == [5, 1]


FORKED = """
import sys
from kdsl.diagnostics import SpecError
from kdsl.package import render_package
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
