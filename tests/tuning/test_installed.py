"""What is tuned for an installed package outlives an upgrade."""

import json
import shutil
import tomllib

import pytest
import torch

import kdsl
from kdsl.cli.specs import load
from kdsl.cli.tune import ensure_built
from kdsl.diagnostics import SpecError
from kdsl.runtime import Kernel, places, tables
from tests.building import ROOT, build_text
from tests.package.test_package import contents
from tests.tuning.test_driver import SPEC, pretend, tune


def install(site):
    """As pip does, over any earlier version."""
    shutil.rmtree(site, ignore_errors=True)
    package = build_text(SPEC, site / "theirs/kernels")
    (site / "theirs-1.dist-info").mkdir()
    (site / "theirs-1.dist-info/RECORD").write_text("theirs/kernels/__init__.py,,\r\n")
    Kernel.choose_afresh()
    return package


def files_of(folder):
    return {name: data for name, data in contents(folder).items() if "__pycache__" not in name}


@pytest.mark.parametrize("site", ["lib/python3.11/site-packages", "target"])
def test_results_outlive_an_upgrade_a_new_environment_and_an_emptied_cache(tmp_path, monkeypatch, site):
    for name in ("KDSL_HOME", "XDG_CACHE_HOME", "XDG_DATA_HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("HOME", str(tmp_path))
    folder = install(tmp_path / site).folder
    before = files_of(folder)
    (tuned,) = tune(folder, pretend(), budget=0)
    assert files_of(folder) == before
    shutil.rmtree(tmp_path / ".cache")
    for later in (site, "lib/python3.14/site-packages"):
        choice = kdsl.which(install(tmp_path / later).module.centre, torch.ones(3, 50))
        assert (choice.source, choice.config) == ("tuned", tuned.entry.config)


def test_a_checkout_beside_installed_packages_keeps_its_own_tables(tmp_path):
    install(tmp_path)
    folder = build_text(SPEC, tmp_path / "checkout/generated").folder
    assert places.folder_to_write(folder) == folder


def test_tune_never_builds_an_installed_package(tmp_path):
    folder = install(tmp_path / "site-packages").folder
    (folder / "_centre.py").write_text((folder / "_centre.py").read_text() + "# as another kdsl built it\n")
    before = files_of(folder)
    ensure_built(*load([folder], None), folder)
    (tmp_path / "mine.kspec").write_text(SPEC.replace("mean", "max"))
    with pytest.raises(SpecError, match="it is installed"):
        ensure_built(*load([tmp_path / "mine.kspec"], None), folder)
    assert files_of(folder) == before


def test_tuning_keeps_a_tables_notes_and_its_link(tmp_path):
    folder, shared = build_text(SPEC, tmp_path / "mine").folder, tmp_path / "shared.json"
    tune(folder, pretend(), budget=0)
    (path,) = tables.table_paths(folder)
    data = json.loads(path.read_text()) | {"note": "größe"}
    data["kernels"]["centre"][0]["why"] = "by hand"
    shared.write_text(json.dumps(data, ensure_ascii=False), encoding="utf-8-sig")
    path.unlink()
    path.symlink_to(shared)
    tune(folder, pretend(), shapes=("rows M=3", "rows M=4"), budget=0)
    data = json.loads(shared.read_text())
    assert (data["note"], [each.get("why") for each in data["kernels"]["centre"]]) == ("größe", ["by hand", None])


def test_the_manual_lists_every_dependency_that_pytorch_for_rocm_does_not_bring():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    names = [each.partition(">")[0] for each in project["dependencies"]]
    line = " ".join(["pip install", *(name for name in names if name not in ("torch", "triton"))])
    assert line in (ROOT / "docs/install.md").read_text(encoding="utf-8").splitlines()
