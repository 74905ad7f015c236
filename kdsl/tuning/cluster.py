"""Devices on a Ray cluster: an actor for each GPU. The search and the store stay here, so losing one loses nothing."""

import contextlib
import functools
import socket
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import ray
import triton
from ray.exceptions import RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

import kdsl
from kdsl.diagnostics import SpecError, error
from kdsl.package import MANIFEST, read_manifest
from kdsl.runtime.configs import Config
from kdsl.runtime.internals import gpu
from kdsl.tuning.child import Stopped
from kdsl.tuning.devices import Device, Disconnected
from kdsl.tuning.executor import Executor, GpuExecutor, Opened
from kdsl.tuning.jobs import Job
from kdsl.tuning.pool import CompilePool, Order
from kdsl.tuning.results import Result
from kdsl.tuning.worker import Worker

_MOST_CONNECTIONS = 4  # to one GPU; a node that keeps failing is given up
_START_DEADLINE, _CLOSE_DEADLINE, _ANSWER_DEADLINE = 120.0, 5.0, 10.0  # seconds
_ADDRESS_HINT = "give the HOST:PORT of a running cluster's head, or auto on one of its nodes"
_OWN_GPU = functools.partial(GpuExecutor, 0)  # Ray shows an actor only its own


@contextmanager
def cluster_devices(address: str, make_executor: Callable[[], Executor] = _OWN_GPU) -> Iterator[Sequence[Device]]:
    """Joins a cluster that is running. It never starts one."""
    _check_answers(address)
    with ExitStack() as stack:
        try:
            ray.init(address, log_to_driver=False, logging_level="ERROR")
        except (ConnectionError, RuntimeError, ValueError, RayError) as failure:
            raise error(f"cannot join the Ray cluster at {address}: {failure}", None, _ADDRESS_HINT) from None
        stack.callback(ray.shutdown)
        devices = []
        for node in (each for each in ray.nodes() if each["Alive"]):
            gpus, cores = (int(node["Resources"].get(kind, 0)) for kind in ("GPU", "CPU"))
            for _ in range(gpus):
                device = _RemoteDevice(node["NodeID"], max(cores // gpus, 1), make_executor)
                devices.append(stack.enter_context(closing(device)))
        if not devices:
            raise error(f"the Ray cluster at {address} has no GPU", None, "ray status lists what it has")
        yield devices


def _check_answers(address: str) -> None:
    """Ray itself would retry for minutes, and takes some other words as an order to start a cluster."""
    if address == "auto":
        return
    try:
        parts = urlsplit(address if "://" in address else f"//{address}")
        if not parts.hostname or not parts.port:
            raise ValueError("that is not a host and a port")
        socket.create_connection((parts.hostname, parts.port), _ANSWER_DEADLINE).close()
    except (OSError, ValueError) as failure:
        raise error(f"there is no Ray cluster at '{address}': {failure}", None, _ADDRESS_HINT) from None


class _RemoteDevice:
    def __init__(self, node: str, cores: int, make_executor: Callable[[], Executor]) -> None:
        self._node, self._cores, self._make_executor = node, cores, make_executor
        self._actor: Any = None
        self._connections = 0
        self._stopped = False
        self.executor = _RemoteExecutor(self.ask)
        self.pool: CompilePool | None = None

    def connect(self) -> bool:
        self.close()
        self._connections += 1
        if self._connections > _MOST_CONNECTIONS:
            return False
        self._actor = (
            ray.remote(_Host)
            .options(
                num_gpus=1,
                num_cpus=0,  # compiles run at a low priority, on whatever is idle
                max_concurrency=self._cores + 2,
                scheduling_strategy=NodeAffinitySchedulingStrategy(self._node, soft=False),
            )
            .remote(self._make_executor, self._cores)
        )
        try:
            theirs = self.ask("versions", deadline=_START_DEADLINE)
        except Disconnected:
            self.close()
            return False
        if theirs != _versions():
            raise error(f"a node of the cluster has {theirs}, and this machine {_versions()}", None, "install the same")
        self.pool = _RemotePool(self._cores, self.ask)
        return True

    def ask(self, method: str, *args: Any, deadline: float | None = None) -> Any:
        try:
            if (actor := self._actor) is None:
                raise Disconnected
            answer = ray.get(getattr(actor, method).remote(*args), timeout=deadline)
        except (RayError, Disconnected) as failure:
            if self._stopped:
                raise Stopped from None
            if isinstance(failure, RayTaskError):
                raise error(f"a node of the cluster failed: {failure.cause!r}", None, "see Ray's logs there") from None
            raise Disconnected from failure
        if isinstance(answer, SpecError):
            raise answer
        return answer

    def rest(self) -> None:
        with contextlib.suppress(Disconnected):
            self.ask("work", "close")

    def stop(self) -> None:
        self._stopped = True
        self._end_actor()

    def close(self) -> None:
        self._end_actor()
        pool, self.pool = self.pool, None
        if pool is not None:
            pool.close()

    def _end_actor(self) -> None:
        actor, self._actor = self._actor, None
        if actor is not None:
            ray.wait([actor.close.remote()], timeout=_CLOSE_DEADLINE)
            ray.kill(actor)


class _RemoteExecutor:
    def __init__(self, ask: Callable[..., Any]) -> None:
        self._ask = ask

    def describe(self) -> gpu.Device:
        device: gpu.Device = self._ask("work", "describe")
        return device

    def open(self, job: Job) -> Opened:
        """The package goes along, with its copies of the specs, so the nodes need no shared folder."""
        manifest = read_manifest(job.package)
        assert manifest is not None
        files = {Path(name): (job.package / name).read_bytes() for name in (MANIFEST, *manifest.files)}
        opened: Opened = self._ask("open", job, files)
        return opened

    def settle(self) -> None:
        self._ask("work", "settle")

    def measure(self, config: Config, hopeless: float) -> Result:
        result: Result = self._ask("work", "measure", config, hopeless)
        return result

    def race(self, configs: Sequence[Config]) -> list[float]:
        times: list[float] = self._ask("work", "race", configs)
        return times


class _RemotePool(CompilePool):
    def __init__(self, cores: int, ask: Callable[..., Any]) -> None:
        super().__init__(cores)
        self._ask = ask

    def carry_out(self, order: Order) -> Result | None:
        outcome: Result | None = self._ask("compile", order)
        return outcome


class _Host:
    """The actor. Candidates run in its worker, so a crash of its own is never theirs."""

    def __init__(self, make_executor: Callable[[], Executor], cores: int) -> None:
        self._worker, self._pool = Worker(make_executor), CompilePool(cores)
        self._room = tempfile.TemporaryDirectory(prefix="kdsl-", ignore_cleanup_errors=True)
        self._package, self._files = Path(), dict[Path, bytes]()

    def versions(self) -> str:
        return _versions()

    def open(self, job: Job, files: dict[Path, bytes]) -> Any:
        if files != self._files:
            self._package, self._files = Path(tempfile.mkdtemp(dir=self._room.name)), files
            for path, content in files.items():
                (self._package / path).parent.mkdir(parents=True, exist_ok=True)
                (self._package / path).write_bytes(content)
        package = self._package
        manifest = read_manifest(package)
        assert manifest is not None
        return self.work("open", replace(job, package=package, specs=(package / manifest.kernels[job.kernel]["spec"],)))

    def work(self, method: str, *args: Any) -> Any:
        try:
            return getattr(self._worker, method)(*args)
        except SpecError as failure:
            return failure

    def compile(self, order: Order) -> Result | None:
        return self._pool.carry_out(replace(order, path=self._package / order.path.name))

    def close(self) -> None:
        self._worker.stop()
        self._pool.close()
        self._room.cleanup()


def _versions() -> str:
    return f"kdsl {kdsl.__version__} and Triton {triton.__version__}"
