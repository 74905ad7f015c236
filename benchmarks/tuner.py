"""How well and how fast the tuner does, from cold caches.

python -m benchmarks.tuner sizes                          # the size of each space; needs no GPU
python -m benchmarks.tuner search norm product attention  # the search against exhaustive search
python -m benchmarks.tuner unseen norm product attention  # the table on shapes that were left out
python -m benchmarks.tuner search unseen attention        # both, which share the first search
python -m benchmarks.tuner helion                         # attention, against Helion's autotuner

A stock space has tens of thousands of configurations, so all but the last use narrowed ones, unless given --whole.
"""

import argparse
import functools
import json
import os
import statistics
import tempfile
import time
import traceback
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
import triton
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks.subjects import Subject, caption
from kdsl import reference
from kdsl.runtime.configs import Config
from kdsl.runtime.internals import gpu
from kdsl.tuning import driver, timing
from kdsl.tuning.child import start_server
from kdsl.tuning.devices import Device, local_devices, visible_gpus
from kdsl.tuning.jobs import Job
from kdsl.tuning.results import Verdict, describe_failure
from kdsl.tuning.space import key_of
from kdsl.tuning.store import Store
from kdsl.tuning.trial import Trial
from kdsl.tuning.tuner import Tuned, Tuner, Workshop
from kdsl.tuning.work import operations_of

_Contender = Callable[[Any], Any]
_PARTS = ("sizes", "search", "unseen", "helion")
_COMPARED = 2  # shapes that are also searched exhaustively: a first one, and a further one
_CONTEST = 60  # seconds for each tuner
_UNMASKED = "T = bf16; G = 32; R = 1; D = 128; E = 128; J = I; causal = false", "B = 4; I = 4096"


@dataclass(frozen=True)
class Family:
    kernel: str
    common: str
    tuned: tuple[str, ...]
    unseen: tuple[str, ...]
    narrowed: str  # a tune block that leaves few enough configurations to time them all


FAMILIES = {
    "norm": Family(
        "rms_norm",
        "T = bf16; W = bf16; N = 4096",
        ("M = 2048", "M = 256", "M = 16384"),
        ("M = 100", "M = 700", "M = 6000"),
        "variant in {row, looped}; tile.m in {1, 2, 4}; tile.n in {1024, 2048, 4096}; warps in {2, 4, 8, 16}; "
        "stages in {1, 3}; cache in {default, stream}",
    ),
    "product": Family(
        "linear",
        "T = bf16; N = 4096; K = 4096",
        ("M = 2048", "M = 256", "M = 16"),
        ("M = 40", "M = 400", "M = 1500"),
        "tile.m in {16, 64, 128, 256}; tile.n in {64, 128, 256}; tile.k in {64, 128}; split.k in {1, 2}; "
        "warps in {4, 8}; swap in {no}; pieces in {1, 2}; stages in {3, 4, 5}; group in {8}; overlap in {late}",
    ),
    "attention": Family(
        "attention",
        "T = bf16; G = 8; R = 4; D = 128; E = 128; J = I",
        ("B = 4; I = 2048", "B = 16; I = 512", "B = 2; I = 4096"),
        ("B = 12; I = 768", "B = 3; I = 1536", "B = 2; I = 3000"),
        "split.j in {1}; group in {8, 64}; overlap in {late}",
    ),
}


@dataclass
class Searched(driver.Listener):
    """What `kdsl tune` made of a subject's shapes."""

    subject: Subject
    device: gpu.Device | None = None
    tuned: dict[Job, Tuned] = field(default_factory=dict)

    def finished(self, job: Job, device: gpu.Device, tuned: Tuned, table: Path) -> None:
        self.device, self.tuned[job] = device, tuned

    def choice(self, shape: str) -> tuple[Config, str]:
        """What a call gets, and from where."""
        chosen = self.subject.built.choose(self.subject.binding(self.subject.cases[shape], self.device))
        return chosen.config, chosen.source


class Record:
    """Prints each figure as it comes and keeps the file current, so that a run that is cut short still tells."""

    def __init__(self, path: Path | None) -> None:
        self._path, self.rows = path, list[dict[str, Any]]()

    def add(self, **row: Any) -> None:
        self.rows.append(row)
        shown = (f"{k}={v:.3f}" if isinstance(v, float) else f"{k}={v}" for k, v in row.items() if "config" not in k)
        print(*shown, sep="  ", flush=True)
        if self._path is not None:
            self._path.write_text(json.dumps(self.rows, indent=1))


def search(subject: Subject, shapes: tuple[str, ...], settings: driver.Settings, record: Record) -> Searched:
    searched, started = Searched(subject), time.monotonic()
    with local_devices(visible_gpus()[:1]) as devices:
        driver.tune_jobs(list(map(subject.job, shapes)), devices, settings, searched)
    # Starting the workers is charged to the first shape.
    overhead = time.monotonic() - started - sum(each.seconds for each in searched.tuned.values())
    for shape in shapes:
        tuned = searched.tuned[subject.job(shape)]
        record.add(
            part="tune",
            kernel=subject.kernel.name,
            shape=caption(shape),
            seconds=tuned.seconds + overhead * (shape == shapes[0]),
            tried=tuned.measured,
            microseconds=tuned.entry.microseconds,
            default_microseconds=tuned.default_microseconds,
            config=tuned.entry.config,
        )
    return searched


def challenge(searched: Searched, shape: str, workshop: Workshop, strategy: str, budget: float) -> dict[str, Any]:
    """Searches the shape further, then races the winner with what the table gives. It resumes from the store."""
    subject, (chosen, source) = searched.subject, searched.choice(shape)
    known = [tuned.entry for tuned in searched.tuned.values()]
    tuned = Tuner(subject.job(shape), workshop, strategy, known, lambda *_: None).tune(budget)
    share = 1.0 if chosen == tuned.entry.config else 0.0
    if not share and workshop.executor.measure(chosen, float("inf")).verdict == Verdict.TIMED:
        ours, best = workshop.executor.race([chosen, tuned.entry.config])
        share = best / ours
    return {
        "kernel": subject.kernel.name,
        "shape": caption(shape),
        "share_of_best_speed": share,
        "source": source,
        "tried": tuned.measured + tuned.recalled,
        "rejected": len(tuned.rejected),
        "seconds": tuned.seconds,
        "config": chosen,
        "best_config": tuned.entry.config,
    }


def space_size(subject: Subject, shape: str, device: gpu.Device | None = None) -> int:
    space = subject.space(subject.binding(subject.cases[shape], device))
    return len({*map(key_of, space), *map(key_of, space.defaults)})


def follow_up(
    searches: dict[Family, Searched], device: Device, store: Path, arguments: argparse.Namespace, record: Record
) -> None:
    with closing(Store(store)) as opened:
        workshop = Workshop(device.executor, device.pool, opened)
        # First, since exhaustive search would compile what their searches need.
        for family, searched in searches.items() if "unseen" in arguments.words else ():
            for shape in family.unseen:
                found = challenge(searched, shape, workshop, "model", arguments.unseen_budget)
                record.add(part="unseen", budget=arguments.unseen_budget, **found)
        for family, searched in searches.items() if "search" in arguments.words else ():
            for shape in family.tuned[:_COMPARED]:
                found = challenge(searched, shape, workshop, "exhaustive", arguments.limit)
                size = space_size(searched.subject, shape, searched.device)
                record.add(part="exhaustive", space=size, complete=found["tried"] >= size, **found)
    if shares := [row["share_of_best_speed"] for row in record.rows if row["part"] == "unseen"]:
        record.add(part="unseen mean", shapes=len(shares), share_of_best_speed=statistics.mean(shares))


def against_helion(folder: Path, record: Record) -> None:
    common, shape = _UNMASKED
    subject = Subject(folder, "attention", common, [shape])
    settings = driver.Settings(budget=_CONTEST - 10, store=folder / "store")  # the rest is for starting and the final
    config = search(subject, (shape,), settings, record).choice(shape)[0]
    trial = Trial(subject.kernel, subject.built, reference.make_inputs(subject.kernel, subject.cases[shape], "cuda"))
    sets = timing.input_sets(trial.inputs, 3 * trial.inputs["q"].nbytes)
    ours = subject.built.prepare(trial.binding, config)
    contenders: dict[str, _Contender] = {"kdsl": lambda inputs: ours(*trial.arrange(inputs)[:2]), "cudnn": _cudnn}
    try:
        contenders |= _helion_contenders(trial.inputs, record)
    except Exception as failure:
        _record_failure(record, "helion", failure)
    expected, recorder, replays = contenders["kdsl"](trial.inputs).float(), timing.Recorder(), {}  # tuning checked it
    for name, function in contenders.items():
        try:
            if not (function(trial.inputs).view(expected.shape) - expected).norm() <= 0.03 * expected.norm():
                raise ValueError("its result differs from kdsl's")
            replays[name] = recorder.record(function, sets)
        except Exception as failure:
            _record_failure(record, name, failure)
    times = timing.race(replays, 9)
    operations = operations_of(subject.kernel, trial.inputs) or 0
    record.add(part="helion", **{f"{name}_tflops": operations / taken / 1e6 for name, taken in times.items()})


def _helion_contenders(inputs: Any, record: Record) -> dict[str, _Contender]:
    """Helion's default, and its winner if its search finds one."""
    from benchmarks.helion_attention import attention_kernel, settings  # so that the other parts need no Helion

    def arguments(inputs: Any) -> tuple[torch.Tensor, ...]:
        return tuple(inputs[name].flatten(0, 1) for name in "qkv")

    def call(config: Any, inputs: Any) -> Any:
        return bound.compile_config(config)(*arguments(inputs))  # Helion keeps what it has compiled

    record.add(part="helion settings", **settings(_CONTEST))
    bound = attention_kernel(_CONTEST).bind(arguments(inputs))
    configs, started = {"helion_default": bound.config_spec.default_config()}, time.monotonic()
    try:
        configs["helion_tuned"] = bound.autotune(arguments(inputs))
    except Exception as failure:
        _record_failure(record, "helion_tuned", failure)
    seconds, shown = time.monotonic() - started, {f"{name}_config": repr(each) for name, each in configs.items()}
    record.add(part="helion search", seconds=seconds, succeeded="helion_tuned" in configs, **shown)
    return {name: functools.partial(call, config) for name, config in configs.items()}


def _record_failure(record: Record, contender: str, failure: Exception) -> None:
    traceback.print_exception(failure)
    record.add(part="failure", contender=contender, reason=describe_failure(failure))


def _cudnn(inputs: Any) -> torch.Tensor:
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        return F.scaled_dot_product_attention(inputs["q"], inputs["k"], inputs["v"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("words", nargs="+", choices=[*_PARTS, *FAMILIES], help="parts, and kernels (all by default)")
    parser.add_argument("--first-budget", type=float, default=driver.FIRST_BUDGET, help="as for kdsl tune")
    parser.add_argument("--budget", type=float, default=driver.FURTHER_BUDGET, help="for each further shape")
    parser.add_argument("--unseen-budget", type=float, default=8, help="for the search of each left-out shape")
    parser.add_argument("--limit", type=float, default=120, help="seconds after which exhaustive search is cut short")
    parser.add_argument("--whole", action="store_true", help="search the stock spaces, not the narrowed ones")
    parser.add_argument("--json", type=Path, help="also write the figures to this file")
    parser.add_argument("--store", type=Path, help="a new file, to keep the measurements in for kdsl report")
    arguments = parser.parse_args()
    if (parts := set(_PARTS).intersection(arguments.words)) != {"sizes"} and not (parts and visible_gpus()):
        parser.error("these parts need a GPU" if parts else f"name a part: {', '.join(_PARTS)}")
    if arguments.store is not None and arguments.store.exists():
        parser.error(f"{arguments.store} exists, and a search that resumes from it would not be cold")
    record = Record(arguments.json)
    with tempfile.TemporaryDirectory(prefix="kdsl-") as room:
        os.environ |= {"TRITON_CACHE_DIR": f"{room}/triton", "HELION_CACHE_DIR": f"{room}/helion", "KDSL_HOME": room}
        start_server()
        store = arguments.store or Path(room, "store")
        settings, searches = driver.Settings("model", arguments.budget, arguments.first_budget, store), {}
        print(f"PyTorch {torch.__version__}, Triton {triton.__version__}, {len(os.sched_getaffinity(0))} cores")
        for name in [each for each in FAMILIES if each in arguments.words] or FAMILIES if parts != {"helion"} else ():
            family = FAMILIES[name]
            tuning = "" if arguments.whole else family.narrowed
            subject = Subject(Path(room, name), family.kernel, family.common, family.tuned + family.unseen, tuning)
            for shape in family.tuned[:_COMPARED] if "sizes" in parts else ():
                record.add(part="sizes", kernel=family.kernel, shape=caption(shape), space=space_size(subject, shape))
            if parts & {"search", "unseen"}:
                shapes = family.tuned if "unseen" in parts else family.tuned[:_COMPARED]
                searches[family] = search(subject, shapes, settings, record)
        if searches:
            with local_devices(visible_gpus()[:1]) as (device,):
                follow_up(searches, device, store, arguments, record)
        if "helion" in parts:
            against_helion(Path(room, "helion"), record)


if __name__ == "__main__":
    main()
