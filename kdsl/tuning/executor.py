"""Checks and times candidates on one GPU. It lives in a worker, since a candidate may take its process down."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
import triton

from kdsl.cost.roofline import Traffic, traffic_of
from kdsl.runtime.binding import Binding
from kdsl.runtime.configs import Config
from kdsl.runtime.internals import gpu
from kdsl.tuning import timing
from kdsl.tuning.jobs import Job
from kdsl.tuning.packages import built_kernel
from kdsl.tuning.results import Result, Verdict, describe_failure
from kdsl.tuning.trial import Trial

_FINAL_ROUNDS, _FINAL_SECONDS = 9, 0.4
# Microseconds. A kernel this long hides the host, which can take 200 while every core compiles, so it needs no graph.
_LONG = 1000.0
_LONGEST_STALL = 30_000.0  # what an allocation might add to a first call


@dataclass(frozen=True)
class Opened:
    binding: Binding
    data_digest: str


class Executor(Protocol):
    def describe(self) -> gpu.Device: ...

    def open(self, job: Job) -> Opened:
        """Makes the job's inputs. That is enough for candidates to start compiling."""

    def settle(self) -> None:
        """Does the slow rest, such as working out what the reference expects."""

    def measure(self, config: Config, hopeless: float) -> Result:
        """A candidate slower than `hopeless` microseconds need only be timed roughly."""

    def race(self, configs: Sequence[Config]) -> list[float]:
        """Careful times of candidates that were measured before, taken in shuffled order."""


class Stopwatch:
    """Records a trial's configurations over one rotation of inputs."""

    def __init__(self, trial: Trial, work: Traffic) -> None:
        self._trial = trial
        self.recorder = timing.Recorder()
        outputs = trial.poisoned_outputs()  # shared, as when an allocator hands the same memory to each call
        self.sets = [trial.arrange({**inputs, **outputs}) for inputs in timing.input_sets(trial.inputs, work.read)]

    def once(self, config: Config) -> float:
        call = self._trial.prepare(config)
        return timing.one_call(lambda: call(*self.sets[0][:2]))

    def queued(self, config: Config) -> float:
        """Behind another call, which keeps the GPU busy while the host launches this one."""
        self._trial.prepare(config)(*self.sets[1][:2])
        return self.once(config)

    def replay(self, config: Config) -> timing.Replay:
        call = self._trial.prepare(config)
        return self.recorder.record(lambda arguments: call(*arguments[:2]), self.sets)


class CheckedExecutor:
    """The part of an executor that needs no GPU: a candidate's time counts only after it has matched the reference."""

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def describe(self) -> gpu.Device:
        return gpu.describe(self._device)

    def open(self, job: Job) -> Opened:
        kernel, case = job.load()
        inputs = job.make_inputs(kernel, case, self._device)
        self.trial = Trial(kernel, built_kernel(job.package, job.kernel), inputs, job.buffers(kernel))
        self.work = traffic_of(kernel, case)
        return Opened(self.trial.binding, job.data_digest(case))

    def settle(self) -> None:
        self.trial.expected  # noqa: B018 (a fault here is the job's, not the first candidate's)

    def measure(self, config: Config, hopeless: float) -> Result:
        try:
            if (mismatch := self.trial.mismatch(config)) is not None:
                return Result(Verdict.WRONG, detail=mismatch)
            return Result(Verdict.TIMED, self.time(config, hopeless))
        except triton.OutOfResources as failure:
            return Result(Verdict.TOO_LARGE, detail=describe_failure(failure))
        except torch.OutOfMemoryError as failure:
            return Result(Verdict.NO_MEMORY, detail=describe_failure(failure))
        except Exception as failure:  # an illegal access, for one
            return Result(Verdict.CRASHED, detail=describe_failure(failure))

    def time(self, config: Config, hopeless: float) -> float:
        raise NotImplementedError


class GpuExecutor(CheckedExecutor):
    def __init__(self, index: int) -> None:
        super().__init__(torch.device("cuda", index))
        torch.cuda.set_device(index)

    def open(self, job: Job) -> Opened:
        for name in ("trial", "_stopwatch"):  # the last job's tensors make room for this one's
            vars(self).pop(name, None)
        torch.cuda.empty_cache()
        return super().open(job)

    def settle(self) -> None:
        super().settle()
        self._stopwatch = Stopwatch(self.trial, self.work)

    def time(self, config: Config, hopeless: float) -> float:
        rough = self._stopwatch.once(config)
        if rough > hopeless + _LONGEST_STALL or (rough > _LONG and (rough := self._stopwatch.queued(config)) > _LONG):
            return rough
        return self._stopwatch.replay(config).microseconds()

    def race(self, configs: Sequence[Config]) -> list[float]:
        replays = dict(enumerate(map(self._stopwatch.replay, configs)))
        return list(timing.race(replays, _FINAL_ROUNDS, _FINAL_SECONDS).values())
