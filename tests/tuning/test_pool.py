import os
import subprocess
import sys
from contextlib import closing
from dataclasses import replace

import pytest
import torch

from kdsl.runtime.internals.gpu import Device
from kdsl.tuning.pool import CompilePool
from kdsl.tuning.results import Verdict
from tests.building import build_text
from tests.targets import nvidia_target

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


def sabotaged(folder, fault):
    """A package whose compiles run this Python."""
    package = build_text(SPEC, folder)
    path = folder / "_total.py"
    hook = f"@triton.constexpr_function\ndef hook():\n    {fault}\n\n\n@triton.jit"
    path.write_text(
        path.read_text().replace("@triton.jit", hook, 1).replace("    kl.pdl_wait", "    hook()\n    kl.pdl_wait")
    )
    return package


@pytest.mark.parametrize(
    ("fault", "detail"),
    [("assert False, 'refused'", "refused"), ("__import__('os')._exit(1)", "the compiler crashed")],
)
def test_a_failed_compile_spares_the_others(build, pool, tmp_path, fault, detail):
    bad = request(sabotaged(tmp_path, fault), SMALL)
    good = request(build(SPEC), SMALL | {"tile.m": 2 if "assert" in fault else 4})
    pool.submit(bad, SM89), pool.submit(good, SM89)
    assert pool.outcome(good, SM89) is None
    assert pool.outcome(bad, SM89).verdict == Verdict.NO_COMPILE
    assert detail in pool.outcome(bad, SM89).detail


@pytest.fixture
def endless(tmp_path):
    """A request whose compile starts a program that never ends, and a pipe that is open for as long as that runs."""
    os.mkfifo(tmp_path / "pipe")
    return request(sabotaged(tmp_path, f"__import__('os').system('sleep 600 > {tmp_path}/pipe')"), SMALL)


def test_a_compile_that_overruns_is_killed_with_what_it_started(build, endless, tmp_path):
    with closing(CompilePool(1)) as pool:
        assert pool.outcome(request(build(SPEC), SMALL), SM89, 600) is None  # so that its process is under way
        late = pool.submit(endless, SM89, deadline=5)
        assert (tmp_path / "pipe").read_text() == ""
        assert str(late.result()) == "did not compile: the compiler took over 5 s"
        assert pool.outcome(request(build(SPEC), SMALL | {"warps": 8}), SM89, 600) is None


def test_closing_does_not_wait_for_a_compile(endless, tmp_path):
    pool = CompilePool(1)
    pool.submit(endless, SM89, deadline=600)
    with (tmp_path / "pipe").open() as pipe:
        pool.close()
        assert pipe.read() == ""


def test_a_binary_has_one_key_whatever_was_compiled_before():
    script = """
import sys
import kdsl.kernels
from kdsl.runtime.internals.compiler import _hash_callees_first
from kdsl.runtime.kernel import kernel_of

for name in sys.argv[1:]:
    functions = [each.function for v in kernel_of(getattr(kdsl.kernels, name)).variants for each in v.launches]
    for function in functions:
        _hash_callees_first(function)
print([function.cache_key for function in functions])
"""
    orders = (["attention"], ["varlen_attention", "attention"])
    alone, later = (subprocess.check_output([sys.executable, "-c", script, *names]) for names in orders)
    assert alone == later
