"""The devices that the tuner drives, each a GPU and the cores that compile for it, and those of this machine."""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from typing import Protocol

import torch

from kdsl.tuning.executor import Executor, GpuExecutor
from kdsl.tuning.pool import CompilePool
from kdsl.tuning.worker import CANDIDATE_DEADLINE, Worker


class Disconnected(Exception):
    """A device was lost, through no fault of a candidate."""


class Device(Protocol):
    @property
    def executor(self) -> Executor: ...

    @property
    def pool(self) -> CompilePool | None: ...

    def connect(self) -> bool:
        """Before the first use, and after `Disconnected`. False if the device cannot be had."""

    def rest(self) -> None:
        """Frees the GPU's memory until it is next used."""

    def stop(self) -> None:
        """Safe from any thread. What is being asked, and all that is asked later, raises `Stopped`."""


@dataclass(frozen=True)
class _LocalDevice:
    executor: Worker
    pool: CompilePool | None

    def connect(self) -> bool:
        return True

    def rest(self) -> None:
        self.executor.close()

    def stop(self) -> None:
        self.executor.stop()


def visible_gpus() -> list[Callable[[], Executor]]:
    return [functools.partial(GpuExecutor, index) for index in range(torch.cuda.device_count())]


@contextmanager
def local_devices(
    executors: Sequence[Callable[[], Executor]], deadline: float = CANDIDATE_DEADLINE, compiles_ahead: bool = True
) -> Iterator[Sequence[Device]]:
    """They share one pool."""
    with ExitStack() as stack:
        pool = stack.enter_context(closing(CompilePool())) if compiles_ahead else None
        yield [_LocalDevice(stack.enter_context(closing(Worker(each, deadline))), pool) for each in executors]
