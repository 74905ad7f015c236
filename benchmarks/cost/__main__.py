"""Sweeps shapes on a GPU, fits the cost model's coefficients to sweeps, or reports how well its estimates pick."""

import argparse
import pkgutil
from pathlib import Path

from benchmarks.cost import fit, subjects, sweep


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.cost", description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    sweeping = commands.add_parser("sweep")
    sweeping.add_argument("module", help="one with SUBJECTS and EFFORT, such as benchmarks.cost.gemm")
    sweeping.add_argument("out", type=Path)
    sweeping.add_argument("--seconds", type=float, default=300)
    sweeping.add_argument("--cores", type=int)
    fitting, reporting = commands.add_parser("fit"), commands.add_parser("report")
    for each in (fitting, reporting):
        each.add_argument("sweeps", type=Path, nargs="+")
    fitting.add_argument("--only", nargs="+", default=[""], metavar="PREFIX", help="of the coefficients' names")
    arguments = parser.parse_args()
    if arguments.command == "sweep":
        module = pkgutil.resolve_name(arguments.module)
        sweep.sweep(module.SUBJECTS, arguments.out, arguments.seconds, module.EFFORT, arguments.cores)
        return
    shapes = list(map(fit.Shape.of, subjects.read(arguments.sweeps)))
    coefficients = fit.fit(shapes, tuple(arguments.only)) if arguments.command == "fit" else {}
    if coefficients:
        fit.store(coefficients)
    print(*fit.report(shapes, coefficients), sep="\n")


if __name__ == "__main__":
    main()
