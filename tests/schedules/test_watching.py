"""The watcher finds the faults that the other tests rely on it to find."""

import pytest
import torch

from kdsl.package import Package, render_package, write_package
from kdsl.semantics import load_text
from kdsl.tuning.packages import import_package
from tests.schedules.watching import MemoryFault, watching

SPEC = "kernel bump(inout x: f32[N]):\n    x[n] = x[n] + 1\n"


@pytest.mark.parametrize(
    ("right", "wrong", "message"),
    [
        ("kl.multiple_of(N, ALIGN)", "(N + 1)", "outside every tensor"),
        ("tl.debug_barrier()", "pass", "no barrier"),
        ("pid_n * BLOCK_N", "pid_n", "reads what this launch has stored"),
    ],
)
def test_a_broken_kernel_is_caught(tmp_path, right, wrong, message):
    package = render_package(load_text(SPEC))
    files = package.files | {"_bump.py": package.files["_bump.py"].replace(right, wrong)}
    write_package(Package(files, package.kernels, ()), tmp_path)
    with watching(), pytest.raises(MemoryFault, match=message):
        import_package(tmp_path).bump(torch.zeros(100_002)[:-1])


def test_two_programs_that_disagree_are_caught(tmp_path):
    package = render_package(load_text("kernel copy(x: f32[N]) -> (y: f32[N]):\n    y[n] = x[n]\n"))
    text = package.files["_copy.py"].replace("y_ptr + n *", "y_ptr + n % BLOCK_N *")
    write_package(Package(package.files | {"_copy.py": text}, package.kernels, ()), tmp_path)
    with watching(), pytest.raises(MemoryFault, match="stored twice"):
        import_package(tmp_path).copy(torch.arange(100_000.0))
