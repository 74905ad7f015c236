"""What users stored in format 1 opens whole. Nothing in `1/` is ever rebuilt."""

import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
import torch

import kdsl
from kdsl.package import render_package, write_package
from kdsl.semantics import load_files
from kdsl.tuning.packages import import_package
from kdsl.tuning.results import Footprint, Verdict
from kdsl.tuning.store import Comparison, Store

STORED = Path(__file__).parent / "1"


@pytest.fixture
def folder(tmp_path):
    return Path(shutil.copytree(STORED / "package", tmp_path / "package"))


def check_results(kept, device):
    generator = torch.Generator().manual_seed(0)
    x, w = (torch.randint(-3, 4, (rows, 64), generator=generator).to(device, torch.float16) for rows in (40, 24))
    bias = torch.arange(24.0, device=device)
    y, norm = kept(x, w, bias, gain=3)
    assert torch.equal(y, 3 * (x.float() @ w.float().T) + bias)
    torch.testing.assert_close(norm, x.float().norm(dim=1))


def test_the_package_runs(folder, device):
    check_results(import_package(folder).kept, device)


def test_its_table_serves(folder):
    choice = kdsl.which(import_package(folder).kept, torch.ones(40, 64).half(), torch.ones(24, 64).half())
    assert (choice.source, choice.config["tile.m"], choice.config["split.k"]) == ("tuned", 16, 2)


def test_its_spec_builds_over_it_and_keeps_the_table(folder):
    tables = {path: path.read_bytes() for path in folder.glob("tuned/*.json")}
    write_package(render_package(load_files([STORED / "package/specs/kept.kspec"])), folder)
    check_results(import_package(folder).kept, "cpu")
    assert tables and {path: path.read_bytes() for path in tables} == tables


def test_the_store_has_every_row(tmp_path):
    with closing(sqlite3.connect(tmp_path / "store")) as database:
        database.executescript((STORED / "store.sql").read_text(encoding="utf-8"))
    with closing(Store(tmp_path / "store", create=False)) as store:
        timed, failed = (result for *_, result in store.measurements_of("kept"))
        assert (timed.microseconds, failed.verdict, failed.detail) == (1.0, Verdict.NO_COMPILE, "a reason")
        assert [each for _, each in store.comparisons_of("kept")] == [Comparison("default", 2.0, 1.0)]
        assert [each for *_, each in store.footprints_of("kept")] == [Footprint(32, 0, 1024, True, 500, 40, 8000)]
