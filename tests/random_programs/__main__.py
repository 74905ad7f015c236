"""Checks many random programs, and saves those that fail."""

import argparse
import math
import signal
import sys
import time
from collections import Counter
from pathlib import Path

from kdsl.runtime.targets import TARGETS
from tests.random_programs.checking import check
from tests.random_programs.program import Program
from tests.random_programs.strategies import FAMILIES, numbered, shrunk
from tests.random_programs.workers import check_all


def parse():
    parser = argparse.ArgumentParser(prog="python -m tests.random_programs", description=__doc__)
    add = parser.add_argument
    add("files", nargs="*", type=Path, help="saved programs to check again, in place of new ones")
    add("--count", type=int, default=100)
    add("--seed", type=int, default=0)
    add("--first", type=int, default=0, help="the number of the first program")
    add("--device", choices=("cpu", "cuda", *TARGETS), default="cpu", help="a target is only compiled for")
    add("--schedules", nargs="+", choices=(*FAMILIES, "scan"), default=FAMILIES, help="each gets programs in turn")
    add("--jobs", type=int, default=1, help="processes")
    add("--seconds", type=float, default=math.inf, help="when to stop")
    add("--patience", type=float, default=120, help="the seconds that one program may take")
    add("--out", type=Path, default=Path("build/random_programs"), help="where failing programs go")
    add("--shrink", action="store_true", help="afterwards, also save the simplest form of each that failed")
    return parser.parse_args()


def report(results):
    crossed = Counter(outcome.crossed for _, outcome in results if outcome.crossed)
    if conditions := Counter(condition for condition, _ in crossed.elements()):
        print(f"\n{'below':>6}{'above':>6}  programs next to a threshold, by its condition")
        for condition, _ in conditions.most_common():
            print(f"{crossed[condition, 0]:6}{crossed[condition, 1]:6}  {condition[:80]}")
    poisoned, refused = sum(bool(each.poison) for each, _ in results), sum(each.is_refused for _, each in results)
    print(f"\n{poisoned} programs had NaN or infinity in their inputs, and {refused} had a wrong subscript or offset")
    print(f"{sum(outcome.seconds for _, outcome in results) / max(len(results), 1):.2f} s of one core a program")
    print(f"\n{'schedule':10}{'meant':>8}{'as meant':>10}{'landed':>8}{'failed':>8}  configurations by variant")
    for schedule in (*FAMILIES, "scan", "none"):
        meant = [outcome for program, outcome in results if program.meant_for == schedule]
        landed = [outcome for _, outcome in results if outcome.schedule == schedule]
        variants = Counter(config["variant"] for outcome in landed for config in outcome.configs)
        if meant or landed:
            counts = f"{len(meant):8}{sum(each.schedule == schedule for each in meant):10}{len(landed):8}"
            listed = ", ".join(f"{name} {count}" for name, count in variants.most_common())
            print(f"{schedule:10}{counts}{sum(each.fault is not None for each in landed):8}  {listed}")
    print(f"{len(results)} programs, {sum(outcome.fault is not None for _, outcome in results)} failed", flush=True)


def save(path, outcome):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(outcome.program.saved(f"{outcome.configs[-1:]}\n{outcome.fault}"), encoding="utf-8")


def stop(*_):
    """So that there is still a tally. `timeout` sends its signal twice, and the second must not cut the tally short."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    sys.exit(1)


def main():
    options, start = parse(), time.monotonic()
    device, large, numbers = options.device, options.device != "cpu", {}

    def jobs():
        for path in options.files:
            yield path.stem, Program.read(path.read_text(encoding="utf-8"))
        for number in () if options.files else range(options.first, options.first + options.count):
            numbers[label := f"{device}-{options.seed}-{number}"] = number
            yield label, numbered(options.seed, number, options.schedules[number % len(options.schedules)], large)

    results, failed = [], []
    signal.signal(signal.SIGTERM, stop)
    try:
        for label, program, outcome in check_all(
            jobs(), device, options.jobs, start + options.seconds, options.patience
        ):
            results.append((program, outcome))
            verdict = "ok" if outcome.fault is None else f"FAILED: {outcome.fault.splitlines()[0]}"
            variants = " ".join(config["variant"] for config in outcome.configs)
            if outcome.fault is not None:
                save(options.out / f"{label}.kspec", outcome)
                failed.append((label, program.meant_for))
            progress = f"{time.monotonic() - start:6.0f} s {len(results):5} done {len(failed):3} failed"
            print(f"{progress}  {label}  {outcome.schedule} ({variants})  {verdict}", flush=True)
    finally:
        report(results)
    for label, schedule in failed if options.shrink and numbers else ():
        simplest = shrunk(options.seed, numbers[label], schedule, lambda each: check(each, device).fault, large)
        if simplest is not None:
            save(options.out / f"{label}-shrunk.kspec", check(simplest, device))
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
