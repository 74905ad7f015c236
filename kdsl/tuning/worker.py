"""An executor in a process of its own, so that a candidate that crashes or hangs costs only itself."""

from collections.abc import Callable, Sequence
from typing import Any

from kdsl.diagnostics import error
from kdsl.runtime.configs import Config
from kdsl.runtime.internals import gpu
from kdsl.tuning.child import Child, Lost
from kdsl.tuning.executor import Executor, Opened
from kdsl.tuning.jobs import Job
from kdsl.tuning.results import Result, Verdict

CANDIDATE_DEADLINE = 30.0  # seconds
_SETUP_DEADLINE = 600.0


class Worker:
    def __init__(self, make_executor: Callable[[], Executor], deadline: float = CANDIDATE_DEADLINE) -> None:
        self._child, self._deadline = Child(make_executor), deadline
        self._job: Job | None = None
        self._is_settled = False

    def describe(self) -> gpu.Device:
        device: gpu.Device = self._essential("describe")
        return device

    def open(self, job: Job) -> Opened:
        self._job, self._is_settled = None, False
        opened: Opened = self._essential("open", job)
        self._job = job
        return opened

    def settle(self) -> None:
        if not self._child.is_running and self._job is not None:
            self.open(self._job)
        if not self._is_settled:
            self._essential("settle")
            self._is_settled = True

    def measure(self, config: Config, hopeless: float) -> Result:
        self.settle()
        try:
            result: Result = self._child.call(self._deadline, "measure", config, hopeless)
        except Lost as lost:
            return lost.result
        if result.verdict == Verdict.CRASHED:
            self.close()  # after an illegal access, every call in that process fails
        return result

    def race(self, configs: Sequence[Config]) -> list[float]:
        self.settle()
        times: list[float] = self._essential("race", configs)
        return times

    def stop(self) -> None:
        """Safe from any thread. What is being asked, and all that is asked later, raises `Stopped`."""
        self._child.stop()

    def close(self) -> None:
        self._child.close()

    def _essential(self, method: str, *args: Any) -> Any:
        try:
            return self._child.call(_SETUP_DEADLINE, method, *args)
        except Lost as lost:
            hint = "if the GPU is short of memory, free some, or give the workload smaller sizes"
            raise error(f"the tuning worker {lost.result}", None, hint) from None
