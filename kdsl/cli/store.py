"""`kdsl store`."""

import time
from contextlib import closing
from pathlib import Path

from kdsl.cli.display import console, table
from kdsl.diagnostics import count, error
from kdsl.tuning.store import Counts, Store

_DAY = 86400


def show(path: Path | None) -> None:
    with closing(Store(path, create=False)) as store:
        rows = table("kernel", "GPU", "Triton", ">shapes", ">timed", ">failed", ">raced", ">compiled", "newest")
        for each in store.summaries():
            counts = map(str, (each.shapes, each.timed, each.failed, each.raced, each.compiled))
            rows.add_row(each.kernel, each.gpu, each.triton, *counts, f"{each.newest:%Y-%m-%d}")
        console.print(store.path, soft_wrap=True)
        console.print(rows)


def merge(sources: list[Path], path: Path | None) -> None:
    with closing(Store(path)) as store:
        for source in sources:
            console.print(f"Took {_in_words(store.merge(source))} from {source}.", soft_wrap=True)


def prune(kernels: list[str] | None, older_than: float | None, failures: bool, path: Path | None) -> None:
    if not kernels and older_than is None and not failures:
        raise error("say what to remove", None, "give --kernel, --older-than or --failures; together they narrow it")
    before = None if older_than is None else time.time() - older_than * _DAY
    with closing(Store(path, create=False)) as store:
        console.print(f"Removed {_in_words(store.prune(kernels, before, failures))}.")


def _in_words(counts: Counts) -> str:
    kinds = {"measurement": counts.measurements, "race": counts.comparisons, "compile": counts.footprints}
    return ", ".join(count(number, kind) for kind, number in kinds.items() if number) or "nothing"
