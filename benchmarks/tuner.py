"""How close the tuner comes to exhaustive search, and how well its table serves other shapes, from cold caches.

A stock space has tens of thousands of configurations, so these are narrowed until every one can be timed.
"""

import os
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import torch

from benchmarks import results
from benchmarks.subjects import Subject, caption
from kdsl.runtime.configs import Config
from kdsl.runtime.internals import gpu
from kdsl.tuning import driver
from kdsl.tuning.child import start_server
from kdsl.tuning.devices import local_devices, visible_gpus
from kdsl.tuning.jobs import Job
from kdsl.tuning.results import Verdict
from kdsl.tuning.space import key_of
from kdsl.tuning.store import Store
from kdsl.tuning.tuner import Tuned, Tuner, Workshop

_COMPARED = 2  # shapes that are also searched exhaustively: a first one, and a further one
_UNSEEN_BUDGET, _EXHAUSTIVE_LIMIT = 6, 120  # seconds for a shape


@dataclass(frozen=True)
class Family:
    kernel: str
    common: str
    tuned: tuple[str, ...]
    unseen: tuple[str, ...]
    narrowed: str  # a tune block that leaves few enough configurations to time them all


_FAMILIES = (
    Family(
        "rms_norm",
        "T = bf16; W = bf16; N = 4096",
        ("M = 2048", "M = 256", "M = 16384"),
        ("M = 100", "M = 700", "M = 6000"),
        "variant in {row, looped}; tile.m in {1, 2, 4}; tile.n in {1024, 2048, 4096}; warps in {2, 4, 8, 16}; "
        "stages in {1, 3}; cache in {default, stream}",
    ),
    Family(
        "linear",
        "T = bf16; N = 4096; K = 4096",
        ("M = 2048", "M = 256", "M = 16"),
        ("M = 40", "M = 400", "M = 1500"),
        "tile.m in {16, 64, 128, 256}; tile.n in {64, 128, 256}; tile.k in {64, 128}; split.k in {1, 2}; "
        "warps in {4, 8}; swap in {no}; pieces in {1, 2}; stages in {3, 4, 5}; group in {8}; overlap in {late}",
    ),
    Family(
        "attention",
        "T = bf16; G = 8; R = 4; D = 128; E = 128; J = I",
        ("B = 4; I = 2048", "B = 16; I = 512", "B = 2; I = 4096"),
        ("B = 12; I = 768", "B = 3; I = 1536", "B = 2; I = 3000"),
        "split.j in {1}; group in {8, 64}; overlap in {late}",
    ),
)


@dataclass
class Searched(driver.Listener):
    """What `kdsl tune` made of a subject's shapes."""

    subject: Subject
    device: gpu.Device | None = None
    tuned: dict[Job, Tuned] = field(default_factory=dict)
    seconds: dict[str, float] = field(default_factory=dict)  # by shape

    def finished(self, job: Job, device: gpu.Device, tuned: Tuned, table: Path) -> None:
        self.device, self.tuned[job] = device, tuned

    def choice(self, shape: str) -> Config:
        """The configuration that a call gets."""
        return self.subject.built.choose(self.subject.binding(self.subject.cases[shape], self.device)).config


@contextmanager
def cold_caches() -> Iterator[Path]:
    """A folder for the caches and the store. This process must not have started a worker yet."""
    with tempfile.TemporaryDirectory(prefix="kdsl-") as room:
        os.environ |= {"TRITON_CACHE_DIR": f"{room}/triton", "HELION_CACHE_DIR": f"{room}/helion", "KDSL_HOME": room}
        start_server()
        yield Path(room)


def search(subject: Subject, shapes: tuple[str, ...], settings: driver.Settings) -> Searched:
    searched, started = Searched(subject), time.monotonic()
    with local_devices(visible_gpus()[:1]) as devices:
        driver.tune_jobs(list(map(subject.job, shapes)), devices, settings, searched)
    searched.seconds = {shape: searched.tuned[subject.job(shape)].seconds for shape in shapes}
    # Starting the workers is charged to the first shape.
    searched.seconds[shapes[0]] += time.monotonic() - started - sum(searched.seconds.values())
    return searched


def _challenge(searched: Searched, shape: str, workshop: Workshop, strategy: str, budget: float) -> tuple[float, Tuned]:
    """Searches the shape further, resuming from the store. Gives the table's share of the winner's speed, and that."""
    chosen, known = searched.choice(shape), [tuned.entry for tuned in searched.tuned.values()]
    tuned = Tuner(searched.subject.job(shape), workshop, strategy, known, lambda *_: None).tune(budget)
    share = 1.0 if chosen == tuned.entry.config else 0.0
    if not share and workshop.executor.measure(chosen, float("inf")).verdict == Verdict.TIMED:
        ours, best = workshop.executor.race([chosen, tuned.entry.config])
        share = best / ours
    return share, tuned


def _unseen_row(family: Family, searched: Searched, workshop: Workshop) -> dict[str, str]:
    shares = [_challenge(searched, shape, workshop, "model", _UNSEEN_BUDGET)[0] for shape in family.unseen]
    return {
        "Kernel": f"`{family.kernel}`",
        "Tuned": ", ".join(map(caption, family.tuned)),
        "Left out": ", ".join(map(caption, family.unseen)),
        "Of the tuned speed": ", ".join(f"{share:.0%}" for share in shares),
    }


def _exhaustive_row(searched: Searched, shape: str, workshop: Workshop) -> dict[str, str]:
    subject, (share, best) = searched.subject, _challenge(searched, shape, workshop, "exhaustive", _EXHAUSTIVE_LIMIT)
    space = subject.space(subject.binding(subject.cases[shape], searched.device))
    size, timed = len({*map(key_of, space), *map(key_of, space.defaults)}), best.measured + best.recalled
    return {
        "Kernel": f"`{subject.kernel.name}`",
        "Shape": caption(shape),
        "Configurations": str(size),
        "Tried": str(searched.tuned[subject.job(shape)].measured),
        "Seconds": f"{searched.seconds[shape]:.1f}",
        "Of the exhaustive best's speed": f"{share:.0%}" + f", among {timed}" * (timed < size),
    }


def run(out: Path) -> None:
    with cold_caches() as room:
        settings, searches = driver.Settings(store=room / "store"), {}
        for family in _FAMILIES:
            shapes = family.tuned + family.unseen
            subject = Subject(room / family.kernel, family.kernel, family.common, shapes, family.narrowed)
            searches[family] = search(subject, family.tuned, settings)
        with local_devices(visible_gpus()[:1]) as (device,), closing(Store(settings.store)) as store:
            workshop = Workshop(device.executor, device.pool, store)
            # First, since exhaustive search would compile what their searches need.
            unseen = [_unseen_row(family, searched, workshop) for family, searched in searches.items()]
            exhaustive = [
                _exhaustive_row(searched, shape, workshop)
                for family, searched in searches.items()
                for shape in family.tuned[:_COMPARED]
            ]
    card = torch.cuda.get_device_name()
    results.write(out, "tuner", card, results.setting(card) | {"tables": [exhaustive, unseen]})
