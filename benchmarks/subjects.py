"""A stock kernel with workloads of a benchmark's own, in a package that no table has touched."""

import re
import shutil
from collections.abc import Iterable
from pathlib import Path

from kdsl.package import render_package, write_package
from kdsl.runtime.binding import Binding
from kdsl.runtime.internals import gpu
from kdsl.runtime.targets import TARGETS
from kdsl.semantics import Case, load_files
from kdsl.tuning.jobs import Job
from kdsl.tuning.offline import case_binding
from kdsl.tuning.packages import built_kernel
from kdsl.tuning.space import Space

_SPECS = Path(__file__).parent.parent / "specs"


class Subject:
    def __init__(self, folder: Path, name: str, common: str, shapes: Iterable[str], tuning: str = "") -> None:
        """`common` and each shape are lines of a workload, with semicolons between them. `tuning` is a tune block's."""
        self.package, specs = folder / "package", shutil.copytree(_SPECS, folder / "specs")
        self.spec = load_files(sorted(specs.glob("*.kspec"))).kernel(name).span.source.path
        labels = {f"shape{number}": shape for number, shape in enumerate(shapes)}
        blocks = [f"workload {name} {label}:; {shape}; {common}" for label, shape in labels.items()]
        text = self.spec.read_text(encoding="utf-8")
        if tuning:
            text = re.sub(rf"^tune {name}:\n( .*\n)+", "", text, flags=re.MULTILINE)
            blocks.append(f"tune {name}:; {tuning}")
        blocks = [each.replace("; ", "\n    ") for each in blocks]
        self.spec.write_text("\n\n".join([text, *blocks, ""]), encoding="utf-8")
        self.program = load_files([self.spec])
        self.kernel = self.program.kernel(name)
        write_package(render_package(self.program, (self.kernel,)), self.package)
        self.built = built_kernel(self.package, name)
        self.cases = {labels[case.label]: case for case in self.kernel.cases if case.label in labels}

    def job(self, shape: str) -> Job:
        return Job((self.spec,), self.package, self.kernel.name, self.cases[shape].label)

    def binding(self, case: Case, device: gpu.Device | None = None) -> Binding:
        return case_binding(self.kernel, self.built, case, device or gpu.typical(TARGETS["sm90"]))

    def space(self, binding: Binding) -> Space:
        return Space(self.built.variants, binding.known, binding.gpu)


def caption(shape: str) -> str:
    return shape.replace(" = ", "=").replace(";", "")
