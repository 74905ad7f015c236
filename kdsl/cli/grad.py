"""`kdsl grad`."""

from pathlib import Path

from kdsl.cli import specs
from kdsl.diagnostics import error
from kdsl.gradients.program import derived_text


def run(paths: list[Path], names: list[str] | None) -> None:
    program, kernels = specs.load(paths, names)
    forwards = dict.fromkeys(each.derived_from or each.name for each in kernels)
    chosen = [each for each in map(program.kernel, forwards) if each.derived is not None]
    if not chosen:
        name = kernels[0].name
        raise error("no kernel here has a derived gradient", None, f"add this line to its spec: grad {name}")
    print(derived_text(program, chosen), end="")
