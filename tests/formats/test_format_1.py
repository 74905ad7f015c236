"""What users stored in format 1 opens whole. Nothing in `1/` is ever rebuilt.

`package/` is as kdsl 0.1.0 built it. `later/` is from the last kdsl that wrote format 1, which kept files' digests.
"""

import os
import pickle
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest
import torch

import kdsl
from kdsl import migration
from kdsl.package import read_manifest, render_package, write_package
from kdsl.runtime import configs
from kdsl.runtime.internals.gpu import typical
from kdsl.runtime.targets import TARGETS
from kdsl.runtime.tuned_calls import contiguous_call
from kdsl.semantics import load_files
from kdsl.tuning.packages import built_kernel, import_package
from kdsl.tuning.pool import CompilePool
from kdsl.tuning.results import Footprint, Verdict
from kdsl.tuning.store import Comparison, Store
from tests.package.test_package import contents

STORED = Path(__file__).parent / "1"
BY_NAME = """
import pickle, sys, torch, later
from later._square import square

x = torch.tensor([3.0], requires_grad=True)
for function in (later.square, square, torch.ops.later.square, pickle.loads(bytes.fromhex(sys.argv[1]))):
    assert torch.autograd.grad(function(x), x)[0] == 6
assert pickle.loads(pickle.dumps(square)) is square
assert torch.compile(lambda x: later.square(x) + 1, backend="eager", fullgraph=True)(x.detach()) == 10
"""


@pytest.fixture
def folder(tmp_path):
    return Path(shutil.copytree(STORED / "package", tmp_path / "package"))


@pytest.fixture
def later(tmp_path):
    return Path(shutil.copytree(STORED / "later", tmp_path / "later"))


def stored_files(folder):
    return {name: data for name, data in contents(folder).items() if "__pycache__" not in name}


def check_results(kept, device):
    generator = torch.Generator().manual_seed(0)
    x, w = (torch.randint(-3, 4, (rows, 64), generator=generator).to(device, torch.float16) for rows in (40, 24))
    bias = torch.arange(24.0, device=device)
    y, norm = kept(x, w, bias, gain=3)
    assert torch.equal(y, 3 * (x.float() @ w.float().T) + bias)
    torch.testing.assert_close(norm, x.float().norm(dim=1))


def check_table(kept):
    choice = kdsl.which(kept, torch.ones(40, 64).half(), torch.ones(24, 64).half())
    assert (choice.source, choice.config["tile.m"], choice.config["split.k"]) == ("tuned", 16, 2)


def test_the_package_runs_with_its_table_and_is_left_as_it_was(folder, device):
    kept = import_package(folder).kept
    check_results(kept, device)
    check_table(kept)
    with kdsl.checked():
        check_results(kept, device)
    assert stored_files(folder) == stored_files(STORED / "package")


def test_it_is_rebuilt_once_and_again_if_the_cache_is_damaged(folder, home, tmp_path, monkeypatch):
    import_package(folder)
    with monkeypatch.context() as patch:
        patch.delattr(migration, "render_package")
        check_results(import_package(Path(shutil.copytree(folder, tmp_path / "second"))).kept, "cpu")
    next(home.rglob("_kept.py")).write_text("def kept(")
    check_results(import_package(Path(shutil.copytree(folder, tmp_path / "third"))).kept, "cpu")


def test_the_folder_of_a_removed_module_does_not_hide_it(folder, tmp_path, monkeypatch):
    for name in ("language", "products"):
        (tmp_path / "runtime" / name / "__pycache__").mkdir(parents=True)
    monkeypatch.setattr(kdsl.runtime, "__path__", [*kdsl.runtime.__path__, str(tmp_path / "runtime")])
    check_results(import_package(folder).kept, "cpu")


def test_it_needs_no_home_that_can_be_written(folder, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("KDSL_HOME", str(tmp_path / "file/home"))
    check_results(import_package(folder).kept, "cpu")


def test_two_processes_import_it_at_once_with_its_ops_gradients_and_pickles(later):
    pickled = pickle.GLOBAL + b"later._square\nsquare\n" + pickle.STOP
    command, environment = [sys.executable, "-c", BY_NAME, pickled.hex()], os.environ | {"PYTHONWARNINGS": "ignore"}
    processes = [subprocess.Popen(command, cwd=later.parent, env=environment) for _ in range(2)]
    assert [each.wait() for each in processes] == [0, 0]


def test_the_entries_of_every_variant_still_serve(later):
    assert import_package(later).__all__ == ["slabs", "square", "square_backward"]
    built, choices = built_kernel(later, "slabs"), {}
    for rows in (16, 4096):
        call = contiguous_call(
            built, {}, {"M": rows, "N": 4096, "K": 4096}, torch.device("cpu"), typical(TARGETS["sm90"])
        )
        choices[rows] = built.choose(call).source, built.choose(call).config["variant"]
    assert choices == {16: ("tuned", "product"), 4096: ("tuned", "hopper")}


def test_the_tuners_workers_compile_the_rebuilt_kernel(folder):
    built, device = built_kernel(folder, "kept"), typical(TARGETS["sm90"])
    call = contiguous_call(built, {"gain": 2}, {"M": 16, "N": 16, "K": 64}, torch.device("cpu"), device)
    step, *_ = built.launches(call, configs.default_config(built.variants, call.known)).steps
    with closing(CompilePool(1)) as pool:
        assert pool.outcome(step.request, device, deadline=300) is None


def test_an_edit_that_the_rebuild_cannot_keep_is_named(later):
    shutil.rmtree(later / "tuned")
    (later / "_square.py").write_text((later / "_square.py").read_text() + "# mine\n")
    with pytest.warns(UserWarning, match=r"edits in _square\.py; .* edits to its modules have no effect"):
        import_package(later)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda folder: shutil.rmtree(folder / "specs"), r"No such file or directory: .*kept\.kspec"),
        (lambda folder: (folder / "kdsl-package.json").unlink(), r"kdsl-package\.json is missing"),
        (lambda folder: (folder / "specs/kept.kspec").write_text("kernel kept("), r"specs/kept\.kspec:1"),
    ],
)
def test_a_package_that_cannot_be_rebuilt_says_why(folder, damage, cause):
    damage(folder)
    with pytest.raises(ImportError, match=f"(?s)has package format 1, .* run kdsl build .*{cause}"):
        import_package(folder)


def test_its_spec_builds_over_it_and_keeps_the_table(folder):
    tables = contents(folder / "tuned")
    write_package(render_package(load_files([STORED / "package/specs/kept.kspec"])), folder)
    check_results(import_package(folder).kept, "cpu")
    check_table(import_package(folder).kept)
    assert tables and contents(folder / "tuned") == tables
    assert "_kept_launches.py" in read_manifest(folder).files


def test_the_store_has_every_row(tmp_path):
    with closing(sqlite3.connect(tmp_path / "store")) as database:
        database.executescript((STORED / "store.sql").read_text(encoding="utf-8"))
    with closing(Store(tmp_path / "store", create=False)) as store:
        timed, failed = (result for *_, result in store.measurements_of("kept"))
        assert (timed.microseconds, failed.verdict, failed.detail) == (1.0, Verdict.NO_COMPILE, "a reason")
        assert [each for _, each in store.comparisons_of("kept")] == [Comparison("default", 2.0, 1.0)]
        assert [each for *_, each in store.footprints_of("kept")] == [Footprint(32, 0, 1024, True, 500, 40, 8000)]
