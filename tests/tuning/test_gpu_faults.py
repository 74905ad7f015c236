import functools
from contextlib import closing

import pytest

from kdsl.tuning.executor import GpuExecutor
from kdsl.tuning.jobs import Job
from kdsl.tuning.results import Verdict
from kdsl.tuning.worker import Worker
from tests.building import build_text

SPEC = """
kernel total(x: f32[M, N]) -> (y: f32[M]):
    y[m] = sum(n: x[m, n])

workload total one:
    M = 8
    N = 256
"""
ROW = {"variant": "row", "tile.m": 1, "warps": 1, "cache": "default", "overlap": "none"}


@pytest.mark.gpu
def test_an_illegal_access_costs_one_candidate(tmp_path):
    build_text(SPEC, tmp_path)
    path = tmp_path / "_total.py"
    before, name, after = path.read_text().partition("def total_row(")
    path.write_text(before + name + after.replace("x_ptr +", "x_ptr + (BLOCK_M - 1) * 2**40 +"))
    with closing(Worker(functools.partial(GpuExecutor, 0))) as worker:
        worker.open(Job((tmp_path / "specs/spec.kspec",), tmp_path, "total", "one"))
        verdicts = [worker.measure(ROW | {"tile.m": rows}, 1e9).verdict for rows in (2, 1)]
    assert verdicts == [Verdict.CRASHED, Verdict.TIMED]
