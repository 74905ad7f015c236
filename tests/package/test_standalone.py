import ast
import subprocess
import sys

import pytest

from kdsl.cli import build
from kdsl.diagnostics import SpecError
from kdsl.package import render_package, write_package
from kdsl.package.standalone import with_own_runtime
from tests.building import ROOT, stock

WITHOUT_KDSL = """
import sys
sys.modules["kdsl"] = None
import torch
from alone import rms_norm

x, w = torch.randn(3, 37, device=sys.argv[1], requires_grad=True), torch.randn(37, device=sys.argv[1])
results = [rms_norm(x, w), torch.ops.alone.rms_norm(x, w), torch.nn.functional.rms_norm(x, (37,), w, 1e-6)]
*got, wanted = [(y, *torch.autograd.grad(y.sum(), x)) for y in results]
torch.testing.assert_close(got, [wanted] * 2)
"""


def test_a_standalone_package_runs_without_kdsl(tmp_path, device):
    build.run([ROOT / "specs/norms.kspec"], ["rms_norm"], tmp_path / "alone", standalone=True)
    subprocess.run([sys.executable, "-c", WITHOUT_KDSL, device], cwd=tmp_path, check=True)


def test_it_imports_only_torch_and_triton():
    needs = {}
    files = {str(path.relative_to(stock().folder)): path.read_text("utf-8") for path in stock().folder.rglob("*.py")}
    for name, text in with_own_runtime(files).items():
        for node in ast.walk(ast.parse(text)) if name.endswith(".py") else ():
            if isinstance(node, ast.Import) or (isinstance(node, ast.ImportFrom) and not node.level):
                module = node.names[0].name if isinstance(node, ast.Import) else node.module
                needs.setdefault(module.partition(".")[0], set()).add(name)
    # Triton's own interpreter needs NumPy too, and only a CPU call loads either.
    assert needs.pop("numpy") == {"_kdsl_runtime/internals/interpreter.py"}
    assert needs.keys() - sys.stdlib_module_names == {"torch", "triton"}


def test_only_an_ordinary_build_removes_the_copy_of_the_runtime(tmp_path):
    build.run([ROOT / "specs/cache.kspec"], ["rope"], tmp_path, standalone=True)
    with pytest.raises(SpecError, match="is a standalone package"):
        write_package(render_package(stock().program, (stock().program.kernel("rope"),)), tmp_path)
    assert (tmp_path / "_kdsl_runtime").exists()
    build.run([ROOT / "specs/cache.kspec"], ["rope"], tmp_path)
    assert not (tmp_path / "_kdsl_runtime").exists()
