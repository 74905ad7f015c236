"""Time and peak memory of `kdsl build`, for the stock library and for renamed copies of it. Needs no GPU."""

import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks import results

_SPECS = Path(__file__).parent.parent / "specs"


def write_copies(count: int, folder: Path, joined: bool) -> None:
    """Each copy has its own kernels, defs and sizes, so no two share a subexpression. `joined` copies share files."""
    texts = {path.name: path.read_text(encoding="utf-8") for path in sorted(_SPECS.glob("*.kspec"))}
    names = set(re.findall(r"^(?:kernel|def) (\w+)", "".join(texts.values()), re.M))
    for copy in range(count):
        inner = folder / str(0 if joined else copy)
        inner.mkdir(exist_ok=True)
        for file, text in texts.items():
            renamed = re.sub(rf"\b({'|'.join(names)}|[A-Z])\b(?!\.kspec)", rf"\1_{copy}", text)
            with (inner / file).open("a", encoding="utf-8") as out:
                out.write(re.sub(r"^kspec .*", "", renamed, flags=re.M))


def measure(specs: Path, package: Path) -> tuple[float, float, float]:
    """Wall seconds, CPU seconds of all the build's processes, and the peak MiB of the largest."""
    start = time.perf_counter()
    command = [sys.executable, "-m", "kdsl", "build", str(specs), "-o", str(package)]
    _, status, usage = os.wait4(subprocess.Popen(command, stdout=subprocess.DEVNULL).pid, 0)
    if status:
        sys.exit("the build failed")
    return time.perf_counter() - start, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024


def run(out: Path) -> None:
    table = []
    rows = (("The stock library", 1, False), ("Three copies", 3, False), ("Three, in the same files", 3, True))
    for label, count, joined in rows:
        with tempfile.TemporaryDirectory() as specs, tempfile.TemporaryDirectory() as package:
            write_copies(count, Path(specs), joined)
            wall, cpu, memory = measure(Path(specs), Path(package, "built"))
        figures = {"Seconds": f"{wall:.1f}", "CPU seconds": f"{cpu:.1f}", "Peak MiB": f"{memory:.0f}"}
        table.append({"Specs": label, **figures})
    results.write(out, "build", results.CPU, results.setting(results.CPU) | {"tables": [table]})
