"""`kdsl.precompile` with example arguments. What it does with tuned shapes is in test_dispatch.py."""

import ast
import os
import threading
import time

import pytest
import torch
import triton

import kdsl
from kdsl import kernels
from kdsl.runtime.internals.compiler import compile_requests
from kdsl.runtime.kernel import kernel_of
from tests.runtime.hopper import H100, as_on_an_h100, empty


def decoding(keys):
    return empty(1, 1, 8, 64).transpose(1, 2), empty(1, 2, keys, 64), empty(1, 2, keys, 64)


def test_no_call_in_the_range_needs_another_binary():
    loads = []
    with as_on_an_h100(loads.append) as launched:
        assert kdsl.precompile(kernels.attention, args=decoding(1), sizes={"J": range(1, 700)}) == 699
        assert loads and not launched
        loads.clear()
        for keys in (1, 2, 16, 33, 128, 257, 699):
            kernels.attention(*decoding(keys))
    assert launched and not loads


def test_a_model_is_run_once_and_each_of_its_kernels_is_covered():
    loads, runs, w = [], [], empty(64, 128)

    def model(x):
        runs.append(x)
        return kernels.act_and_mul(kernels.linear(kernels.rms_norm(x, w[0]), w))

    with as_on_an_h100(loads.append):
        assert kdsl.precompile(model, args=[empty(2, 5, 128)], sizes={"M": [1, 10, 77, 4096]}) == 12
        assert len(runs) == 1
        loads.clear()
        for rows in (1, 77, 4096):
            model(empty(1, rows, 128))
    assert not loads


def test_sizes_vary_together_or_apart_and_impossible_ones_are_left_out():
    with as_on_an_h100():
        assert kdsl.precompile(kernels.attention, args=decoding(5), sizes={("I", "J"): [3, 4, 5]}) == 3
        assert kdsl.precompile(kernels.attention, args=decoding(5), sizes={"I": [3, 4], "J": [5, 6, 7]}) == 6
        example = {"x": empty(2, 128), "group": 64}
        assert kdsl.precompile(kernels.group_quant, kwargs=example, sizes={"N": range(64, 257)}) == 4


@pytest.mark.parametrize(
    ("named", "error", "message"),
    [
        ({"args": decoding(1), "sizes": {"Q": [1]}}, ValueError, "no kernel has a size Q; theirs are B, "),
        ({"args": decoding(1), "sizes": {"J": 8192}}, TypeError, r"must be integers, as in range\(1, 8193\)"),
        ({"args": decoding(1), "sizes": {"J": [-1]}}, ValueError, "none that is negative"),
        ({"args": decoding(1), "sizes": dict.fromkeys("BIJ", range(8192))}, ValueError, "list fewer values"),
        ({"sizes": {"J": [1]}}, ValueError, "takes `sizes` and example arguments together"),
    ],
)
def test_a_bad_request_says_why(named, error, message):
    with as_on_an_h100(), pytest.raises(error, match=message):
        kdsl.precompile(kernels.attention, **named)


def test_threads_compile_what_one_would():
    kernel, requests = kernel_of(kernels.rms_norm), []
    with as_on_an_h100(requests.extend):
        kdsl.precompile(kernel.function, args=(empty(4, 64), empty(64)), sizes={"N": [64, 100, 256]})
    together = compile_requests(requests, H100.target)
    assert len({each.hash for each in together}) == 3
    assert [each.hash for each in together] == [compile_requests([each], H100.target)[0].hash for each in requests]


@pytest.mark.gpu
def test_a_call_afterwards_compiles_nothing(monkeypatch):
    x, w = (torch.randn(rows, 256, dtype=torch.float16, device="cuda") for rows in (300, 192))
    kdsl.precompile(kernels.linear, args=(x, w), sizes={"M": range(1, 301)})
    monkeypatch.setattr(triton, "compile", None)
    for rows in (1, 16, 17, 130, 299):
        torch.testing.assert_close(kernels.linear(x[:rows], w), x[:rows] @ w.T, rtol=0.01, atol=0.05)


def test_threads_take_turns_to_parse(monkeypatch, tmp_path):
    """On Python 3.11.7, one fails if a finaliser lets another thread into `ast.parse`."""
    kernel, requests, inside, overlaps, parse = kernel_of(kernels.rms_norm), [], [], [], ast.parse
    with as_on_an_h100(requests.extend):
        kdsl.precompile(kernel.function, args=(empty(4, 64), empty(64)), sizes={"N": [64, 256]})

    def slow_parse(*args, **named):
        overlaps.extend(inside)
        inside.append(threading.current_thread())
        time.sleep(0.02)
        inside.pop()
        return parse(*args, **named)

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1})
    monkeypatch.setattr(ast, "parse", slow_parse)
    assert len({each.hash for each in compile_requests(requests, H100.target)}) == 2
    assert overlaps == []
