"""The commands and their flags. Each imports its own module, so that `build` loads neither torch nor triton."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from kdsl import __version__
from kdsl.diagnostics import SpecError

app = typer.Typer(
    help="Compile .kspec files to tuned Triton kernels.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)

Specs = Annotated[list[Path], typer.Argument(help="Spec files, or folders of them.", show_default=False)]
Names = Annotated[list[str] | None, typer.Option("--kernel", metavar="NAME", help="Only this kernel. May be repeated.")]
Output = Annotated[Path, typer.Option("--output", "-o", help="The generated package's folder.")]
_GENERATED = Path("generated")


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"kdsl {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    pass


@app.command()
def build(specs: Specs, output: Output = _GENERATED, kernel: Names = None) -> None:
    """Write a Python package of Triton kernels. Needs no GPU."""
    from kdsl.cli.build import run

    run(specs, kernel, output)


@app.command()
def check(specs: Specs, kernel: Names = None) -> None:
    """Compare every variant with the reference, on the GPU if there is one."""
    from kdsl.cli.check import run

    run(specs, kernel)


@app.command()
def explain(specs: Specs, output: Output = _GENERATED, kernel: Names = None) -> None:
    """Show each kernel's schedule, loops, knobs and tuned configurations."""
    from kdsl.cli.explain import run

    run(specs, kernel, output)


@app.command()
def tune(specs: Specs, output: Output = _GENERATED, kernel: Names = None) -> None:
    """Find the fastest configuration for each workload on this GPU, and keep it in the package."""
    from kdsl.cli.tune import run

    run(specs, kernel, output)


@app.command()
def bench(specs: Specs, output: Output = _GENERATED, kernel: Names = None) -> None:
    """Time each workload on this GPU, with the package's tuned table if it has one."""
    from kdsl.cli.bench import run

    run(specs, kernel, output)


def main() -> None:
    try:
        app(prog_name="kdsl")
    except SpecError as failure:
        print(failure, file=sys.stderr)
        sys.exit(1)
