"""A large package imports each kernel when it is first asked for. Here every package counts as large."""

import importlib
import itertools
import pickle
import pydoc
import sys
from contextlib import closing

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from kdsl import reference
from kdsl.package import package as rendering
from kdsl.package import render_package, write_package
from kdsl.runtime.internals import gpu
from kdsl.runtime.kernel import kernel_of
from kdsl.runtime.targets import TARGETS
from kdsl.semantics import load_text
from kdsl.tuning.offline import case_binding
from kdsl.tuning.pool import DEFAULT_DEADLINE, CompilePool

SPEC = """
kernel square(x: f32[N]) -> (y: f32[N]):
    "Squares each element."
    y[n] = x[n] * x[n]
grad square
kernel runtime(x: f32[N]) -> (y: f32[N]):
    y[n] = x[n] + 1
"""
NUMBERS = itertools.count()
X = torch.arange(3.0)


@pytest.fixture
def imported(tmp_path, monkeypatch):
    monkeypatch.setattr(rendering, "_MOST_IMPORTED_AT_ONCE", 0)
    monkeypatch.syspath_prepend(tmp_path)

    def build_and_import(standalone=False):
        name = f"lazy_{next(NUMBERS)}"
        write_package(render_package(load_text(SPEC), standalone=standalone), tmp_path / name)
        importlib.invalidate_caches()
        return importlib.import_module(name)

    return build_and_import


def loaded(package):
    return [name for name in package.__all__ if f"{package.__name__}._{name}" in sys.modules]


@pytest.mark.parametrize("standalone", [False, True])
def test_a_kernel_is_imported_by_its_name_its_op_or_a_gradient(imported, standalone):
    package = imported(standalone)
    assert loaded(package) == [] and set(package.__all__) <= set(dir(package))
    assert getattr(torch.ops, package.__name__).square(X).tolist() == [0, 1, 4]
    assert loaded(package) == ["square"]
    y = package.square(x := X.clone().requires_grad_())
    assert loaded(package) == ["square", "square_backward"]
    assert torch.autograd.grad(y.sum(), x)[0].tolist() == [0, 2, 4]
    assert package.runtime(X).tolist() == [1, 2, 3]
    with pytest.raises(AttributeError, match="has no attribute 'cube'"):
        package.cube  # noqa: B018


def test_help_lists_every_kernel(imported):
    assert "Squares each element." in pydoc.render_doc(imported())


def test_a_kernel_may_be_first_named_in_compiled_code(imported):
    package = imported()
    compiled = torch.compile(lambda x: package.square(x) + 1, fullgraph=True, backend="aot_eager")
    assert compiled(X).tolist() == [1, 2, 5]
    with torch.compiler.set_stance("fail_on_recompile"):
        assert compiled(X + 1).tolist() == [2, 5, 10]


def test_a_pickle_that_imports_a_kernels_module_gets_the_packages_op(imported):
    package = imported()
    square = pickle.loads(f"c{package.__name__}._square\nsquare\n.".encode())
    graph = make_fx(lambda x: square(x))(X).graph
    assert getattr(torch.ops, package.__name__).square.default in [node.target for node in graph.nodes]
    assert square is package.square


def test_a_missing_backward_is_explained_without_importing_the_others(imported):
    package = imported()
    with pytest.raises(RuntimeError, match="runtime has no backward for 'x'"):
        package.runtime(X.clone().requires_grad_()).sum().backward()
    assert loaded(package) == ["runtime"]


def test_a_kernel_that_is_rebuilt_before_its_first_use_is_refused(imported, tmp_path):
    package = imported()
    write_package(render_package(load_text(SPEC.replace("+ 1", "+ 2"))), tmp_path / package.__name__)
    with pytest.raises(ImportError, match="'runtime' has been rebuilt since"):
        package.runtime(X)
    assert package.square(X).tolist() == [0, 1, 4]


def test_the_tuner_compiles_a_kernel_that_its_processes_have_not_asked_for(imported):
    package, device = imported(), gpu.typical(TARGETS["sm90"])
    kernel, built = load_text(SPEC).kernel("runtime"), kernel_of(package.runtime)
    binding = case_binding(kernel, built, reference.small_cases(kernel, 1)[0], device)
    (step,) = built.launches(binding, built.choose(binding).config).steps
    with closing(CompilePool(1)) as pool:
        assert pool.outcome(step.request, device, DEFAULT_DEADLINE) is None
