"""A shape to sweep, and the file that keeps what was measured on it."""

import functools
import json
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from benchmarks.kernel_contest import ROOT, STOCK, package_of, resized, stock_program
from kdsl import runtime
from kdsl.gradients import with_gradients
from kdsl.runtime.configs import Config
from kdsl.semantics import Case, Kernel
from kdsl.semantics.kernel import Value
from kdsl.tuning.jobs import program_of
from kdsl.tuning.packages import built_kernel


@dataclass(frozen=True)
class Subject:
    kernel: str
    values: Mapping[str, Value] = field(default_factory=dict)  # in place of the workload's
    workload: str = ""  # the start of its label; the first that matches gives the fills and the other values
    spec: str = ""  # from the repository's root, unless the kernel is a stock one
    peers: str = ""  # "module:name" of a mapping from names to `Contender`s

    def __str__(self) -> str:
        return " ".join(filter(None, [self.kernel, self.workload, *(f"{k}={v}" for k, v in self.values.items())]))

    def load(self) -> tuple[Kernel, Case, runtime.Kernel]:
        kernel, built = _kernel(self.spec, self.kernel)
        case = next(each for each in kernel.cases if each.label.startswith(self.workload))
        return kernel, resized(case, **self.values), built


@functools.cache
def _kernel(spec: str, name: str) -> tuple[Kernel, runtime.Kernel]:
    program = program_of((ROOT / spec,)) if spec else with_gradients(stock_program(), [name])
    return program.kernel(name), built_kernel(package_of(ROOT / spec) if spec else STOCK, name)


@dataclass
class Swept:
    subject: Subject
    card: str
    triton: str
    times: list[tuple[Config, float]] = field(default_factory=list)  # microseconds
    peers: dict[str, float] = field(default_factory=dict)
    faults: list[tuple[Config, str]] = field(default_factory=list)

    def line(self) -> str:
        """JSON, with each variant's knobs named once."""
        tables: dict[str, list[list[Value]]] = {}
        for config, taken in self.times:
            tables.setdefault(" ".join(config), []).append([*config.values(), round(taken, 2)])
        return json.dumps(asdict(self) | {"times": tables}, separators=(",", ":"))


def read(paths: Iterable[Path]) -> Iterator[Swept]:
    for line in (line for path in paths for line in path.read_text(encoding="utf-8").splitlines()):
        fields: dict[str, Any] = json.loads(line)
        rows = ((names.split(), row) for names, table in fields["times"].items() for row in table)
        times = [(dict(zip(names, row, strict=False)), row[-1]) for names, row in rows]
        fields.update(subject=Subject(**fields["subject"]), times=times)
        yield Swept(**fields)
