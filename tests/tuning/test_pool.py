from contextlib import closing
from dataclasses import replace

import pytest
import torch

from kdsl.runtime.internals.compiler import nvidia_target
from kdsl.runtime.internals.gpu import Device
from kdsl.tuning.pool import CompilePool
from kdsl.tuning.results import Verdict
from tests.building import build_text

SPEC = """
kernel total(x: f32[M, N]) -> (y: f32[M]):
    y[m] = sum(n: x[m, n])
"""
SM89 = Device("L4", 58, 32, 2048, 101376, nvidia_target(89))
SMALL = {
    "variant": "looped",
    "tile.n": 1024,
    "tile.m": 1,
    "warps": 4,
    "stages": 1,
    "cache": "default",
    "overlap": "none",
}


@pytest.fixture(scope="module")
def pool():
    with closing(CompilePool()) as pool:
        yield pool


def request(package, config):
    trial = package.trial("total", {"x": torch.ones(4, 32768)})
    return trial.built.launches(replace(trial.binding, gpu=SM89), config).steps[0].request


def test_what_needs_too_much_shared_memory_is_pruned(build, pool):
    assert pool.outcome(request(build(SPEC), SMALL), SM89) is None
    result = pool.outcome(request(build(SPEC), SMALL | {"tile.n": 16384, "warps": 16, "stages": 3}), SM89)
    assert result.verdict == Verdict.TOO_LARGE
    assert result.detail.endswith("bytes of shared memory, of 101376")


@pytest.mark.parametrize(
    ("fault", "detail"),
    [("assert False, 'refused'", "refused"), ("__import__('os')._exit(1)", "the compiler crashed")],
)
def test_a_failed_compile_spares_the_others(build, pool, tmp_path, fault, detail):
    package = build_text(SPEC, tmp_path)
    path = tmp_path / "_total.py"
    hook = f"@triton.constexpr_function\ndef hook():\n    {fault}\n\n\n@triton.jit"
    path.write_text(
        path.read_text().replace("@triton.jit", hook, 1).replace("    kl.follow", "    hook()\n    kl.follow")
    )
    bad, good = request(package, SMALL), request(build(SPEC), SMALL | {"tile.m": 2 if "assert" in fault else 4})
    pool.submit(bad, SM89), pool.submit(good, SM89)
    assert pool.outcome(good, SM89) is None
    assert pool.outcome(bad, SM89).verdict == Verdict.NO_COMPILE
    assert detail in pool.outcome(bad, SM89).detail
