"""Lists the kernels whose binaries, grids or arguments differ between two commits, and exits with 1 if any do."""

import argparse
import os
import re
import signal
import subprocess
import sys
from collections import defaultdict
from collections.abc import Iterator
from fnmatch import fnmatchcase
from pathlib import Path

from tests.replay import worker
from tests.replay.commits import Failure, Side
from tests.replay.comparison import Comparison, Difference, Subject
from tests.replay.records import Source, digest

_RANDOM_PROGRAMS = 40
_LONGEST_DETAILS = 240


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m tests.replay", description=__doc__)
    add = parser.add_argument
    add("old", help="a commit")
    add("new", nargs="?", help="a commit; the working tree by default")
    add("-k", "--kernels", nargs="+", metavar="NAME", help="names, or patterns such as '*attention'")
    add("-v", "--variants", nargs="+", metavar="NAME")
    add("-t", "--targets", nargs="+", metavar="NAME", default=["sm90", "gfx942"])
    add("-s", "--specs", nargs="+", metavar="PATH", type=Path, help="files or folders, in place of the stock specs")
    add("-r", "--random", type=int, metavar="N", help=f"random programs: {_RANDOM_PROGRAMS}, or 0 with -k, -s or -q")
    add("--seed", type=int, default=0, help="of the random programs, whose kernels are all named 'random'")
    add("-q", "--quick", action="store_true", help="compile one configuration of each variant")
    add("--host", action="store_true", help="compile nothing: compare configurations, grids and arguments")
    add("--each", action="store_true", help="print every call that differs, not one for each kind of difference")
    add("--assembly", type=Path, metavar="FOLDER", help="save both listings of each binary that differs")
    add("--warm", action="store_true", help="only compile the old commit into the cache")
    options = parser.parse_args()
    if options.random is None:
        options.random = 0 if options.kernels or options.specs or options.quick else _RANDOM_PROGRAMS
    if missing := [path for path in options.specs or () if not path.exists()]:
        parser.error(f"there is no file or folder {missing[0]}")
    return options


def sources(options: argparse.Namespace) -> Iterator[Source]:
    if not options.specs:
        yield Source()
    for given in options.specs or ():
        for path in sorted(given.rglob("*.kspec")) if given.is_dir() else [given]:
            yield Source(str(path), path.resolve(), digest(texts_reached(path)))
    for number in range(options.random):
        from tests.random_programs.strategies import SCHEDULES, numbered  # slow to import

        program = numbered(options.seed, number, SCHEDULES[number % len(SCHEDULES)], large=True)
        yield Source(f"program {options.seed}-{number}", text=program.saved())


def texts_reached(spec: Path) -> list[bytes]:
    files = [spec.resolve()]
    for file in files:
        used = ((file.parent / os.fsdecode(name)).resolve() for name in re.findall(rb'use +"(.+?)"', file.read_bytes()))
        files += [each for each in used if each.is_file() and each not in files]
    return [file.read_bytes() for file in files]


def report(title: str, differences: list[Difference], prints_each: bool) -> None:
    groups = defaultdict(list)
    for each in differences:
        groups[each.variant, each.kind].append(each)
    for (variant, kind), group in groups.items():
        print(f"{title} {variant}: {kind}, in {len(group)} call{'s' * (len(group) > 1)}")
        for each in group if prints_each else group[:1]:
            print(f"    {each.label}: {each.details[: None if prints_each else _LONGEST_DETAILS]}", flush=True)


def kernel_names(source: Source, sides: list[Side], patterns: list[str] | None) -> list[str]:
    names = dict.fromkeys(name for side in sides for name in side.ask(worker.kernel_names, source))
    return [name for name in names if any(fnmatchcase(name, each) for each in patterns or "*")]


def replay(options: argparse.Namespace, old: Side, new: Side) -> int:
    depth = "none" if options.host else "quick" if options.quick else "all"
    comparison = Comparison(old, new, options.variants, depth, options.assembly)
    differing, failed = set(), set()
    for source in sources(options):
        try:
            names = kernel_names(source, [old] if options.warm else [old, new], options.kernels)
        except Failure as failure:
            print(f"{source.name}: not compared: {failure}", flush=True)
            failed.add(source.name)
            continue
        for name in names:
            title = name if source == Source() else f"{source.name} {name}"
            for target in options.targets:
                subject: Subject = source, name, target
                try:
                    if options.warm:
                        comparison.warm(subject)
                    elif found := list(comparison.differences(subject)):
                        report(f"{title} {target}", found, options.each)
                        differing.add(title)
                except Failure as failure:
                    print(f"{title} {target}: not compared: {failure}", flush=True)
                    failed.add(title)
    if options.warm:
        return bool(failed)
    if not (comparison.counts or differing or failed):
        raise Failure("no kernel or variant has such a name")
    counts = ", ".join(f"{count} {name}" for name, count in comparison.counts.items())
    print(f"{len(differing)} kernels differ and {len(failed)} failed, from {old.name} to {new.name}: {counts}")
    return bool(differing or failed)


def main() -> int:
    options = parse()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(2))  # so that both sides' processes and files go too
    try:
        with Side(options.old) as old, Side(options.new) as new:
            return replay(options, old, new)
    except (Failure, subprocess.CalledProcessError) as failure:
        print(f"error: {failure}\n{getattr(failure, 'stderr', '')}".strip(), file=sys.stderr)
        return 2


if __name__ == "__main__":
    sys.exit(main())
