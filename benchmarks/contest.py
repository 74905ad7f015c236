"""One case of a benchmark: its inputs, its contenders, and how they are checked and timed."""

import functools
import gc
import math
import operator
import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from kdsl.runtime.configs import Config
from kdsl.tuning import timing
from kdsl.tuning.results import describe_failure

Inputs = Mapping[str, Any]
# Returns its results, or a function that puts them in kdsl's layout and is not timed.
Call = Callable[[], Any]
# Prepares, untimed, what its caller would have for one set of inputs, such as a block mask. Those that are named
# "family: setting" count as one contender, with the time of the fastest.
Contender = Callable[[Inputs], Call]

OURS, TUNED, COPY = "kdsl", "tuned", "copy"
_ROUNDS, _SECONDS = 15, 1.5
_TOLERANCE = 0.02
_SAMPLED = 2**20  # elements of each result
_LARGEST_COPY = 2**31  # bytes; a copy's time is linear long before this
_HEADROOM = 2**31  # bytes
_HOST_CALLS = 1000


class WrongResult(Exception):
    pass


class Contest:
    def __init__(self, device: str, inputs: Inputs, contenders: Mapping[str, Contender]) -> None:
        self.device, self.inputs, self.contenders = device, inputs, dict(contenders)
        self.copied = 0  # bytes; if any, a copy that moves as many is timed too
        self.uncompared: Sequence[str] = ()  # peers whose results need not agree with kdsl's
        self.not_run: dict[str, str] = {}  # why, for each peer that has dropped out

    def fresh_inputs(self) -> Inputs:
        """With copies of whatever a call overwrites."""
        return self.inputs

    def input_sets(self) -> Sequence[Inputs]:
        return [self.inputs]

    def check(self) -> None:
        """Raises `WrongResult` unless kdsl's result is right."""
        raise NotImplementedError

    def figures(self) -> dict[str, str]:
        """Further columns of the case's row."""
        return {}

    def note(self) -> str:
        """A sentence for under the table."""
        return ""

    def enter_tuned(self, found: Config | None) -> None:
        """Adds what a search found, or else a table's entry for the very shape, if the case is of one kernel."""

    def run(self, name: str) -> list[Tensor]:
        return as_tensors(self.contenders[name](self.fresh_inputs())())

    def warm_up(self) -> None:
        """Compiles each contender, and drops the peers that cannot run or that disagree with kdsl."""
        # Inductor's autotuner clones a mutated argument only within the memory's peak so far. Past that it restores
        # the argument from the host in each timed call, which would drown the differences between its candidates.
        torch.empty(_HEADROOM, dtype=torch.uint8, device=self.device)
        torch.cuda.empty_cache()
        ours = _sample(self.run(OURS))
        for name in [each for each in self.contenders if each != OURS]:
            with self._dropping(name):
                theirs = _sample(self.run(name))
                if name not in self.uncompared:
                    require_agreement(ours, theirs)

    def race(self) -> dict[str, float]:
        """Microseconds for a call of each contender, by replaying CUDA graphs."""
        sets, recorder, replays = self.input_sets(), timing.Recorder(), {}
        calls = {name: [contender(each) for each in sets] for name, contender in self.contenders.items()}
        for call in (call for each in calls.values() for call in each):
            call()  # nothing may compile during a capture
        torch.cuda.empty_cache()  # nor can a capture free cached blocks when memory runs short
        for name, each in calls.items():
            with self._dropping(name):
                replays[name] = recorder.record(operator.call, each)
        size = min(self.copied, _LARGEST_COPY)
        copies = timing.copy_replays(recorder, size, max(len(sets), 2)) if size else {}
        times = timing.race(replays | copies, _ROUNDS, _SECONDS)
        if copies:
            times[COPY] = min(times.pop(name) for name in copies) * self.copied / size
        return times

    def race_on_host(self) -> dict[str, float]:
        """Microseconds of host time for a call, without graphs."""
        calls = {name: contender(self.inputs) for name, contender in self.contenders.items()}
        samples: dict[str, list[float]] = {name: [] for name in calls}
        for _ in range(_ROUNDS):
            for name, call in calls.items():
                call()
                synchronize(self.device)
                start = time.perf_counter()
                for _ in range(_HOST_CALLS):
                    call()
                samples[name].append((time.perf_counter() - start) * 1e6 / _HOST_CALLS)
        return {name: statistics.median(each) for name, each in samples.items()}

    def peak_bytes(self, call: Call) -> int:
        """The most that a call allocates at once, its results included."""
        if self.device == "cpu":
            return 0
        gc.collect()  # or tensors that are freed during the call would hide some of its own
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_stats()["requested_bytes.all.current"]
        call()
        return int(torch.cuda.memory_stats()["requested_bytes.all.peak"] - before)

    def keep(self, times: Mapping[str, float], store: Path, out: Path | None) -> None:
        """If the case is of one kernel: its peers' times for `kdsl report`, and its stock entry as measured now."""

    @contextmanager
    def _dropping(self, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as failure:
            if name == OURS:
                raise
            self.not_run[name] = describe_failure(failure)[:200]
            del self.contenders[name]


@dataclass(frozen=True)
class Case:
    label: str
    group: str  # the cases of a group share a geometric mean
    against: tuple[str, ...]  # that mean is against the fastest of these
    build: Callable[[str], Contest]  # on a device
    stand_in: Callable[[str], Contest] | None = None  # compiles the same kernels in less memory
    on_host: bool = False


def calling(function: Callable[..., Any], *names: str) -> Contender:
    """A contender that passes these inputs, and needs nothing prepared."""
    return lambda inputs: functools.partial(function, *(inputs[name] for name in names))


def synchronize(device: str) -> None:
    torch.get_device_module(device).synchronize()


def as_tensors(result: Any) -> list[Tensor]:
    result = result() if callable(result) else result
    return [result] if isinstance(result, Tensor) else list(result or ())


def difference(ours: Sequence[Tensor], theirs: Sequence[Tensor]) -> float:
    """The worst result's relative error, or for integers the share of them that differ."""
    errors = [
        (a.float() - b.float()).norm() / b.float().norm() if a.is_floating_point() else (a != b).float().mean()
        for a, b in zip(ours, theirs, strict=True)
    ]
    return float(torch.stack(errors).max())


def require_agreement(ours: Sequence[Tensor], theirs: Sequence[Tensor]) -> None:
    error = difference(ours, theirs) if [a.shape for a in ours] == [b.shape for b in theirs] else math.inf
    if not error < _TOLERANCE:
        raise WrongResult(f"its result differs from kdsl's by {error:.3g}")


def _sample(results: Sequence[Tensor]) -> list[Tensor]:
    """An odd stride reaches every column of rows whose width is a power of two."""
    return [each.flatten()[:: each.numel() // _SAMPLED | 1].clone() for each in results]
