"""Tuning over a real Ray cluster on this machine, with stand-ins for the GPUs."""

import functools
import os
import signal
import socket
import tempfile
from contextlib import closing

import pytest

from kdsl.diagnostics import SpecError
from kdsl.runtime import tables
from kdsl.tuning import driver
from kdsl.tuning.jobs import Job
from kdsl.tuning.store import Store, default_store
from tests.building import ROOT, build_text
from tests.tuning.executors import ReplaysForNode

SPEC = """
kernel centre(x: f32[M, N]) -> (y: f32[M, N]):
    y[m, n] = x[m, n] - mean(n: x[m, n])

workload centre rows:
    M in {3, 4}
    N = 50

tune centre:
    variant in {row, looped}
    tile.m in {4}
    tile.n in {16, 32}
    warps in {1}
    stages in {1}
    cache in {default}
"""
TIMES = {"A": {"row": 1, "looped": 2}, "B": {"row": 3, "looped": 1}}
CANDIDATES = 3


@pytest.fixture(scope="module")
def ray_settings():
    """Ray reads these as it is imported. Without the first, it finds its own address by way of a public one."""
    with pytest.MonkeyPatch.context() as patch, tempfile.TemporaryDirectory(prefix="ray") as folder:
        patch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
        patch.setenv("RAY_USAGE_STATS_ENABLED", "0")
        patch.setenv("RAY_AUTH_MODE", "token")
        patch.setenv("RAY_AUTH_TOKEN", os.urandom(16).hex())
        patch.setenv("RAY_TMPDIR", folder)  # short, since it holds sockets
        patch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
        ray = pytest.importorskip("ray")
        assert not ray._private.ray_constants.ENABLE_RAY_CLUSTER
        # Even with the dashboard and usage statistics off, that server asks the clouds' metadata services and reports.
        patch.setattr("ray._private.node.Node.start_api_server", lambda *_, **__: None)
        yield patch


@pytest.fixture
def cluster(ray_settings):
    """A head with a GPU of model B, and two nodes with one of model A."""
    from ray.cluster_utils import Cluster

    cluster = Cluster(shutdown_at_exit=True)
    try:
        cluster.by_gpu = {}
        for gpu in ("B0", "A0", "A1"):
            ray_settings.setenv("STAND_IN_GPU", gpu)
            # With its accelerators stated, a node does not look for a TPU, which is another metadata request.
            options = {"num_gpus": 1, "resources": {"TPU": 0}, "include_dashboard": False, "no_monitor": True}
            cluster.by_gpu[gpu] = cluster.add_node(node_ip_address="127.0.0.1", include_log_monitor=False, **options)
        yield cluster
    finally:
        cluster.shutdown()


def test_a_cluster_that_loses_a_worker_and_a_node_still_makes_a_table_for_each_model(cluster, tmp_path):
    from kdsl.tuning.cluster import cluster_devices

    package, log = build_text(SPEC, tmp_path / "package").folder, tmp_path / "log"
    unharmed = {"A", "B"}

    class Saboteur(driver.Listener):
        def progressed(self, job, device, tried, best):
            if tried == 2 and device.name in unharmed:
                unharmed.remove(device.name)
                timed = [line.split(maxsplit=3) for line in log.read_text().splitlines()]
                node, actor = next(line[1:3] for line in reversed(timed) if line[0] == device.name)
                if device.name == "B":
                    os.kill(int(actor), signal.SIGKILL)
                else:
                    cluster.remove_node(cluster.by_gpu[node], allow_graceful=False)

    jobs = [Job((tmp_path / "only-here.kspec",), package, "centre", label) for label in ("rows M=3", "rows M=4")]
    with cluster_devices(cluster.address, functools.partial(ReplaysForNode, TIMES, log)) as devices:
        driver.tune_jobs(jobs, devices, driver.Settings("exhaustive"), Saboteur())
    assert not unharmed
    found = map(tables.read_table, tables.table_paths(package))
    winners = {table.gpu: [entry.config["variant"] for entry in table.kernels["centre"]] for table in found}
    assert winners == {"A": ["row", "row"], "B": ["looped", "looped"]}
    with closing(Store(default_store())) as store:
        assert [(each.timed, each.failed) for each in store.summaries()] == [(2 * CANDIDATES, 0)] * 2
    timed_on_b = [line.split() for line in log.read_text().splitlines() if line.startswith("B")]
    assert len(timed_on_b) == 2 * CANDIDATES, "what was finished before the loss was timed again"
    assert len({actor for _, _, actor, *_ in timed_on_b}) == 2


@pytest.mark.parametrize("address", ["local", "", "127.0.0.1:{closed}"])
def test_an_address_with_no_cluster_is_refused_and_starts_none(ray_settings, monkeypatch, address):
    from kdsl.tuning.cluster import cluster_devices

    monkeypatch.delattr("ray.init")
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        devices = cluster_devices(address.format(closed=unused.getsockname()[1]))
        with pytest.raises(SpecError, match="there is no Ray cluster at"), devices:
            pass
