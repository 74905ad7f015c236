import subprocess
import sys

from kdsl.package.estimates import warnings_of
from kdsl.schedules import plan_kernel
from kdsl.semantics import load_files
from tests.building import ROOT

# Each element's address is loaded, and is a cache line of its own.
SCATTERED = """
kernel pick(x: f16[N], at: i32[M] in 0..N, scale: f16[M]) -> (y: f16[M], z: f16[M]):
    z[m] = scale[m]
    y[m] = max(j < 64: x[(at[m] + 4099 * j) % N])
workload pick small:
    N = 64
    M = 64
workload pick large:
    N = 4000000
    M = 4000000
"""


def test_a_workload_far_from_its_roofline_gets_the_line_and_the_cause(tmp_path):
    (tmp_path / "a.kspec").write_text(SCATTERED)
    (warning,) = warnings_of(plan_kernel(load_files([tmp_path / "a.kspec"]).kernel("pick")))
    assert warning.message.startswith("'pick' is slow on large: ") and warning.span.line == 4
    assert "µs on an H100" in warning.hint


def test_a_build_estimates_without_importing_pytorch(tmp_path):
    command = [sys.executable, "-X", "importtime", "-m", "kdsl", "build", ROOT / "examples/map.kspec", "-o", tmp_path]
    imports = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    assert "kdsl.runtime.configs" in imports and " torch" not in imports
