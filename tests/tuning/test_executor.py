"""How much a GPU is asked to do for one candidate, with a clock and graphs that are made up."""

from types import SimpleNamespace

import pytest
import torch

from kdsl.runtime import Kernel
from kdsl.runtime.call import Call
from kdsl.tuning import timing
from kdsl.tuning.executor import CheckedExecutor, GpuExecutor
from kdsl.tuning.jobs import Job
from kdsl.tuning.results import Result, Verdict

SPEC = """
kernel double(x: f32[N]) -> (y: f32[N]):
    y[n] = 2 * x[n]

workload double one:
    N = 100
"""
GRAPHED = 7.0


class Graphs:
    def record(self, function, sets):
        function(sets[0])
        return SimpleNamespace(microseconds=lambda: GRAPHED)


@pytest.mark.parametrize(
    ("readings", "microseconds", "calls"),
    [
        ([20.0], GRAPHED, 3),
        ([5000.0, 20.0], GRAPHED, 5),  # the host stalled
        ([2100.0, 2000.0], 2000.0, 4),
        ([90_000.0], 90_000.0, 2),
    ],
)
def test_a_candidate_is_prepared_once_and_a_long_one_is_run_little(build, monkeypatch, readings, microseconds, calls):
    folder, clock, events = build(SPEC).folder, iter(readings), []
    prepare, call = Kernel.prepare, Call.__call__
    monkeypatch.setattr(timing, "Recorder", Graphs)
    monkeypatch.setattr(timing, "one_call", lambda function: (function(), next(clock))[1])
    monkeypatch.setattr(Kernel, "prepare", lambda *args: events.append("prepare") or prepare(*args))
    monkeypatch.setattr(Call, "__call__", lambda *args: events.append("call") or call(*args))
    executor = GpuExecutor.__new__(GpuExecutor)
    CheckedExecutor.__init__(executor, torch.device("cpu"))
    binding = executor.open(Job((folder / "specs/spec.kspec",), folder, "double", "one")).binding
    executor.settle()
    result = executor.measure(executor.trial.built.choose(binding).config, hopeless=3000.0)
    assert result == Result(Verdict.TIMED, microseconds)
    assert events == ["prepare", *["call"] * calls]


def test_a_race_that_is_out_of_time_stops_after_a_few_rounds():
    samples = []
    replay = SimpleNamespace(microseconds=lambda: samples.append(1.0) or 1.0)
    assert timing.race({"only": replay}, rounds=100, seconds=-1) == {"only": 1.0}
    assert len(samples) == 4
