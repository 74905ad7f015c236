"""Each folder imports only those that docs/architecture.md allows."""

import ast
import subprocess
import sys

import pytest

from tests.building import ROOT

ALLOWED = {
    "syntax": {"diagnostics"},
    "semantics": {"diagnostics", "syntax"},
    "reference": {"diagnostics", "semantics"},
    "analysis": {"semantics"},
    "transforms": {"diagnostics", "semantics", "analysis"},
    "schedules": {"diagnostics", "semantics", "analysis", "transforms"},
    "emit": {"diagnostics", "semantics", "analysis", "transforms", "schedules"},
    "device": {"runtime"},
    "package": {"diagnostics", "processes", "semantics", "analysis", "transforms", "schedules", "emit"},
    "runtime": set(),
    "tuning": {
        "diagnostics",
        "processes",
        "semantics",
        "reference",
        "analysis",
        "transforms",
        "schedules",
        "package",
        "runtime",
    },
    "integrations": {"kernels", "runtime"},
    "report": {"diagnostics", "semantics", "reference", "schedules", "package", "runtime", "tuning"},
}


def imported(paths):
    names = set()
    for node in (node for path in paths for node in ast.walk(ast.parse(path.read_text(encoding="utf-8")))):
        if isinstance(node, ast.Import):
            names.update(alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            names.update(f"{node.module}.{alias.name}" for alias in node.names)
    return names


@pytest.mark.parametrize("folder", ALLOWED)
def test_imports_go_one_way(folder):
    names = imported((ROOT / "kdsl" / folder).rglob("*.py"))
    layers = {name.split(".")[1] for name in names if name.startswith("kdsl.")} - {"__version__"}
    assert layers <= ALLOWED[folder] | {folder}


@pytest.mark.parametrize("module", ["diagnostics", "processes"])
def test_what_the_folders_share_imports_none_of_them(module):
    assert not [name for name in imported([ROOT / "kdsl" / f"{module}.py"]) if name.startswith("kdsl.")]


def test_generated_code_needs_only_the_runtime():
    names = imported((ROOT / "generated").rglob("*.py"))
    assert [name for name in names if not name.startswith(("torch", "triton", "typing", "kdsl.runtime"))] == []


def test_importing_the_stock_library_loads_no_compiler():
    script = "import sys; from kdsl.kernels import rms_norm; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    assert not {"lark", "typer", "kdsl.semantics"} & set(loaded)
