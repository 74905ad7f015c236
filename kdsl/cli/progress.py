"""A progress bar while tuning, and each winner against its default."""

import math
from collections.abc import Sequence
from contextlib import AbstractContextManager
from pathlib import Path

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from kdsl.cli.display import console, error_console, print_json, show_config
from kdsl.cli.extras import require_extra
from kdsl.runtime.internals import gpu
from kdsl.tuning import driver
from kdsl.tuning.devices import Device, local_devices, visible_gpus
from kdsl.tuning.jobs import Job
from kdsl.tuning.results import Verdict
from kdsl.tuning.tuner import Tuned

_SHOWN_FAULTS = 3


def tune_with_progress(
    jobs: Sequence[Job], settings: driver.Settings, ray_address: str | None = None, as_json: bool = False
) -> None:
    """With `as_json`, what is for people goes to standard error."""
    shown = error_console if as_json else console
    columns = BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), TextColumn("{task.description}", markup=False)
    bar = Progress(*columns, console=shown, transient=True, disable=not shown.is_terminal)
    listener = _Printer(bar)
    try:
        with bar, _devices(ray_address) as devices:
            driver.tune_jobs(jobs, devices, settings, listener)
    finally:
        for path, name in listener.tables.items():
            shown.print(f"Wrote {path} for {name}.", soft_wrap=True)
        if as_json:
            print_json(tuned=listener.records)


def _devices(ray_address: str | None) -> AbstractContextManager[Sequence[Device]]:
    if ray_address is None:
        return local_devices(visible_gpus())
    require_extra("ray", "--ray", "ray")
    from kdsl.tuning.cluster import cluster_devices

    return cluster_devices(ray_address)


class _Printer(driver.Listener):
    def __init__(self, bar: Progress) -> None:
        self._bar, self._task = bar, bar.add_task("starting", total=None)
        self.tables: dict[Path, str] = {}
        self.records: list[dict[str, object]] = []

    def planned(self, shapes: int) -> None:
        self._bar.update(self._task, total=shapes)

    def progressed(self, job: Job, device: gpu.Device, tried: int, best: float) -> None:
        self._bar.update(self._task, description=f"{job}: {tried} tried" + f", best {best:.2f} µs" * (best < math.inf))

    def finished(self, job: Job, device: gpu.Device, tuned: Tuned, table: Path) -> None:
        self._bar.advance(self._task)
        self.tables[table] = device.name
        self.records.append(_record(job, device, tuned, table))
        best, default = tuned.entry.microseconds, tuned.default_microseconds
        against = "the default was not timed" if default is None else f"{default / best:.2f} × the default's speed"
        recalled = f", {tuned.recalled} from the store" if tuned.recalled else ""
        effort = f"{tuned.measured} tried in {tuned.seconds:.1f} s{recalled}"
        lines = [f"{job}: {best:.2f} µs, {against} ({effort})", f"  {show_config(tuned.entry.config)}"]
        faults = [(config, result) for config, result in tuned.rejected if result.verdict != Verdict.TOO_LARGE]
        lines += [f"  rejected {show_config(config)}: {result}" for config, result in faults[:_SHOWN_FAULTS]]
        lines += [f"  and {len(faults) - _SHOWN_FAULTS} more"] * (len(faults) > _SHOWN_FAULTS)
        self._bar.console.print("\n".join(lines), soft_wrap=True)


def _record(job: Job, device: gpu.Device, tuned: Tuned, table: Path) -> dict[str, object]:
    return {
        "kernel": job.kernel,
        "workload": job.label,
        "gpu": device.name,
        "table": str(table),
        "config": tuned.entry.config,
        "microseconds": tuned.entry.microseconds,
        "default_microseconds": tuned.default_microseconds,
        "measured": tuned.measured,
        "recalled": tuned.recalled,
        "seconds": round(tuned.seconds, 2),
        "rejected": [{"config": config, "verdict": r.verdict, "detail": r.detail} for config, r in tuned.rejected],
    }
