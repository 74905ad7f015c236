"""A CPU call beside whatever else the process does with Triton."""

import contextlib
import multiprocessing
import os
import subprocess
import sys
import threading
from unittest import mock

import pytest
import torch
import triton
import triton.language as tl
from triton.compiler import ASTSource
from triton.language.extra import libdevice
from triton.runtime.interpreter import InterpretedFunction, InterpreterBuilder

from kdsl import kernels
from kdsl.runtime.kernel import Kernel
from tests.building import build_text
from tests.targets import nvidia_target

TWICE = "kernel twice(x: f32[N]) -> (y: f32[N]):\n    y[n] = 2 * x[n]\n"


@triton.jit
def own(x, y):
    total = tl.zeros([16], tl.float32)
    for step in tl.static_range(2):
        total += libdevice.tanh(tl.load(x + step * 16 + tl.arange(0, 16)))
    tl.store(y + tl.program_id(0), total.sum())


@triton.jit
def number(y):
    tl.store(y + tl.program_id(0), tl.program_id(0))


@contextlib.contextmanager
def paused_call(package, owner=InterpreterBuilder, method="create_masked_load"):
    """Another thread waits in the middle of a call of several programs, which must still come out right."""
    x, results = torch.arange(100_000.0), []
    arrived, resume, plain = threading.Event(), threading.Event(), getattr(owner, method)

    def pause(*args):
        if threading.current_thread() is thread:
            arrived.set()
            resume.wait(60)
        return plain(*args)

    thread = threading.Thread(target=lambda: results.append(package.module.twice(x)))
    with mock.patch.object(owner, method, pause):
        thread.start()
        try:
            assert arrived.wait(60)
            yield resume
        finally:
            resume.set()
            thread.join()
    assert results[0].equal(2 * x)


def test_another_thread_compiles_its_own_triton(build, monkeypatch, tmp_path):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    with paused_call(build(TWICE)):
        assert triton.compile(ASTSource(own, {"x": "*fp32", "y": "*fp32"}), target=nvidia_target(90)).asm["cubin"]


def test_another_thread_interprets(build):
    with paused_call(package := build(TWICE)):
        InterpretedFunction(number.fn)[(3,)](y := torch.empty(3, dtype=torch.int32))
        assert y.tolist() == [0, 1, 2]
        assert package.module.twice(torch.ones(70_000)).eq(2).all()


def _check_softmax():
    torch.testing.assert_close(kernels.softmax(x := torch.randn(3, 11)), x.softmax(-1))


@pytest.mark.filterwarnings("ignore:.*multi-threaded")
@pytest.mark.parametrize("place", [(), (Kernel, "prepare")], ids=["running", "preparing"])
def test_another_thread_forks(tmp_path, place):
    child = multiprocessing.get_context("fork").Process(target=_check_softmax)
    with paused_call(build_text(TWICE, tmp_path), *place) as resume:
        threading.Timer(0.2, resume.set).start()
        child.start()
    child.join(60)
    child.kill()
    assert child.exitcode == 0


def test_a_function_runs_as_it_was_imported(tmp_path):
    first = build_text(TWICE, tmp_path).module
    build_text(TWICE.replace("2 *", "3 *"), tmp_path)
    assert first.twice(torch.ones(1)) == 2


UNDER_TRITON_INTERPRET = """
import torch, triton, triton.language as tl
from kdsl import kernels

@triton.jit
def total(x, y):
    tl.store(y, tl.sum(tl.load(x + tl.arange(0, 16)) + tl.zeros([16], tl.float32)))

for dtype in (torch.bfloat16, torch.float16):
    total[(1,)](torch.ones(16), y := torch.empty(1))
    assert y == 16
    q = torch.randn(1, 2, 20, 16, dtype=dtype)
    wanted = torch.nn.functional.scaled_dot_product_attention(q, q, q, is_causal=True)
    torch.testing.assert_close(kernels.attention(q, q, q), wanted, rtol=0.02, atol=0.02)
    torch.testing.assert_close(kernels.softmax(q), q.softmax(-1))
"""


def test_under_triton_interpret(tmp_path):
    (script := tmp_path / "script.py").write_text(UNDER_TRITON_INTERPRET)
    subprocess.run([sys.executable, script], env=os.environ | {"TRITON_INTERPRET": "1"}, check=True)
