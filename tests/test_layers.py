"""Each folder imports only those that docs/architecture.md allows."""

import ast
import graphlib
import subprocess
import sys

import pytest

from tests.building import ROOT

# Each may import those before it.
FRONT = ["syntax", "semantics", "analysis", "cost", "transforms", "schedules"]
COMPILER = [*FRONT, "ir", "gradients", "lowering", "passes", "codegen", "pipeline", "package"]
BELOW_TUNING = {"diagnostics", "processes", "reference", "runtime", *COMPILER}
ALLOWED = {each: {"diagnostics", *COMPILER[:at]} for at, each in enumerate(COMPILER) if each != "pipeline"} | {
    "reference": {"diagnostics", "semantics"},
    "ir": {"semantics"},
    "passes": {"semantics", "ir"},
    "codegen": {"semantics", "ir"},
    "package": {"diagnostics", "processes", "runtime", *COMPILER},
    "device": {"runtime"},
    "runtime": set(),
    "tuning": BELOW_TUNING,
    "integrations": {"kernels", "runtime"},
    "editor": {"diagnostics", "processes", "runtime", *COMPILER},
    "report": {*BELOW_TUNING, "tuning"},
}


def imported(paths):
    names = set()
    statements = (each for path in paths for each in ast.parse(path.read_text(encoding="utf-8")).body)
    running = (each for each in statements if not isinstance(each, ast.If) or ast.unparse(each.test) != "TYPE_CHECKING")
    for node in (node for each in running for node in ast.walk(each)):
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


def test_no_modules_import_each_other_in_a_circle():
    paths = {".".join(path.relative_to(ROOT).with_suffix("").parts): path for path in (ROOT / "kdsl").rglob("*.py")}
    modules = {name.removesuffix(".__init__"): path for name, path in paths.items()}
    del modules["kdsl"]  # it imports its names on first use

    def module_of(name):
        return name if name in modules else name.rpartition(".")[0]

    graph = {name: {*map(module_of, imported([path]))} & modules.keys() - {name} for name, path in modules.items()}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(modules)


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
