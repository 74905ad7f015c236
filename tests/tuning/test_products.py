"""Faults that other tuners have had with matrix products."""

import subprocess
import sys

import torch

from kdsl.runtime import configs, tables
from kdsl.runtime.internals.gpu import typical
from kdsl.runtime.targets import TARGETS
from kdsl.tuning.offline import case_binding
from kdsl.tuning.packages import built_kernel
from kdsl.tuning.space import Space
from tests.building import ROOT, build_text, table_entry

SPEC = """
kernel product(x: f16[M, K], w: f16[K, N]) -> (y: f16[M, N]):
    y[m, n] = sum(k: x[m, k] * w[k, n])

workload product large:
    M = 4096
    N = 4096
    K = 4096
"""


def test_a_stored_split_needs_no_zeroed_output_in_a_new_process(tmp_path):
    package = build_text(SPEC, tmp_path / "mine")
    trial = package.trial("product", {"x": torch.ones(1, 128).half(), "w": torch.ones(128, 16).half()})
    config = configs.with_defaults(trial.built.variants[0], {"tile.k": 16, "split.k": 4}, trial.binding.known)
    tables.add_entry(package.folder, trial.binding.gpu, "product", table_entry(trial.built, trial.binding, config))
    script = f"""
import sys; sys.path.append({str(tmp_path)!r})
import kdsl, mine, torch
x, w, dirty = torch.ones(1, 128).half(), torch.ones(128, 16).half(), torch.full((1, 16), 7.0).half()
print(kdsl.which(mine.product, x, w).config["split.k"], mine.product(x, w, y=dirty).unique().tolist())
"""
    done = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True)
    assert done.stdout == "4 [128.0]\n", done.stderr


def test_a_tile_that_needs_too_much_shared_memory_is_pruned_before_it_is_compiled(build):
    package = build(SPEC)
    kernel, built = package.program.kernel("product"), built_kernel(package.folder, "product")
    large = {"tile.m": 128, "tile.n": 128, "tile.k": 128, "stages": 3, "warps": 8}

    def admits(target):
        binding = case_binding(kernel, built, kernel.cases[-1], typical(TARGETS[target]))
        space = Space(built.variants, binding.known, binding.gpu)
        portable = next(each for each in space.defaults if each["variant"] == "product")
        return portable | large | {"grid": "tiles", "pieces": 1} in space

    assert (admits("sm89"), admits("sm90")) == (False, True)
