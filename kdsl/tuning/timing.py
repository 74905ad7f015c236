"""GPU time by replaying CUDA graphs over more inputs than the cache holds, with contenders in shuffled order."""

import math
import random
import statistics
import time
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from kdsl.tuning.trial import copy_inputs

Key = TypeVar("Key", bound=Hashable)

_BEYOND_THE_CACHE = 200_000_000
_MOST_SETS = 64
_FEWEST_ROUNDS = 3
_SHORTEST_SAMPLE = 500.0  # microseconds


def input_sets(inputs: Mapping[str, Any], bytes_read: int) -> list[Mapping[str, Any]]:
    count = max(2, min(_MOST_SETS, _BEYOND_THE_CACHE // max(bytes_read, 1) + 1))
    return [copy_inputs(inputs) for _ in range(count)]


@dataclass
class Replay:
    graph: torch.cuda.CUDAGraph
    sets: Sequence[Any]  # a graph does not keep its inputs alive
    repeats: int = 1

    def microseconds(self) -> float:
        """For one call."""
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        self.graph.replay()  # warms up, and keeps the GPU busy while the host queues the rest
        start.record()
        for _ in range(self.repeats):
            self.graph.replay()
        end.record()
        end.synchronize()
        each = float(start.elapsed_time(end)) * 1000 / self.repeats
        self.repeats = max(self.repeats, min(32, int(_SHORTEST_SAMPLE / max(each, 1)) + 1))
        return each / len(self.sets)


class Recorder:
    """Its graphs share one memory pool, so every contender's outputs land in the same place."""

    def __init__(self) -> None:
        self._stream = torch.cuda.Stream()
        self._first: torch.cuda.CUDAGraph | None = None  # keeps the pool alive

    def record(self, function: Callable[[Any], object], sets: Sequence[Any]) -> Replay:
        graph = torch.cuda.CUDAGraph()
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            function(sets[0])
            # Not torch.cuda.graph, which collects garbage and empties the allocator's cache each time.
            graph.capture_begin(pool=None if self._first is None else self._first.pool())
            try:
                for each in sets:
                    function(each)
            finally:
                graph.capture_end()
        torch.cuda.current_stream().wait_stream(self._stream)
        self._first = self._first or graph
        return Replay(graph, sets)


def one_call(function: Callable[[], object]) -> float:
    """Microseconds, the launch included."""
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    start.record()
    function()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) * 1000


def race(replays: Mapping[Key, Replay], rounds: int, seconds: float = math.inf) -> dict[Key, float]:
    """Median microseconds for a call. Long kernels get fewer rounds, if they would take more than `seconds`."""
    deadline = time.monotonic() + seconds
    samples: dict[Key, list[float]] = {key: [] for key in replays}
    shuffler = random.Random(0)
    for replay in replays.values():
        replay.microseconds()  # settles how many repeats it needs
    for done in range(rounds):
        if done >= _FEWEST_ROUNDS and time.monotonic() > deadline:
            break
        for key in shuffler.sample(list(replays), len(replays)):
            samples[key].append(replays[key].microseconds())
    return {key: statistics.median(times) for key, times in samples.items()}


def copy_replays(recorder: Recorder, bytes_moved: int, sets: int) -> dict[str, Replay]:
    """Copies that read and write this many bytes in all. In a graph, either way can be much the slower."""
    sources = [torch.randn(max(bytes_moved // 4, 1), dtype=torch.bfloat16, device="cuda") for _ in range(sets)]
    return {
        "copy by memcpy": recorder.record(torch.clone, sources),
        "copy by kernel": recorder.record(torch.neg, sources),
    }
