"""The commands and their flags. Each imports its own module, so that `build` loads neither torch nor triton."""

import gc
import io
import os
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
StorePath = Annotated[Path | None, typer.Option("--store", help="The measurement store, if not the usual one.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON instead.")]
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
def build(
    specs: Specs,
    output: Output = _GENERATED,
    kernel: Names = None,
    standalone: Annotated[
        bool, typer.Option("--standalone", help="Include the runtime, so that the package runs without kdsl.")
    ] = False,
    backup: Annotated[
        bool, typer.Option("--backup", help="Set edited files of the package aside, and do not stop at them.")
    ] = False,
) -> None:
    """Write a Python package of Triton kernels. Needs no GPU."""
    from kdsl.cli.build import run

    run(specs, kernel, output, standalone, backup)
    gc.freeze()  # or the interpreter would go through all that the build made, as it exits


@app.command()
def check(
    specs: Specs,
    kernel: Names = None,
    quick: Annotated[bool, typer.Option("--quick", help="Only small shapes, for use while you edit.")] = False,
) -> None:
    """Compare every variant with the reference, on the GPU if there is one."""
    from kdsl.cli.check import run

    run(specs, kernel, quick)


@app.command()
def fmt(
    specs: Specs,
    check: Annotated[bool, typer.Option("--check", help="Change nothing, and fail if a file would change.")] = False,
) -> None:
    """Lay spec files out in the one style, in place."""
    from kdsl.cli.fmt import run

    run(specs, check)


@app.command()
def explain(
    specs: Specs,
    output: Output = _GENERATED,
    kernel: Names = None,
    details: Annotated[
        bool,
        typer.Option("--details", help="Also show each shape's knobs, each variant's loops and the tuned entries."),
    ] = False,
    dump: Annotated[
        str | None, typer.Option(metavar="STAGE", help="Show what this stage of the compiler leaves, such as lower.")
    ] = None,
    json: AsJson = False,
) -> None:
    """Show the plan that each workload gets, its estimate and any warning."""
    from kdsl.cli import dump as dumping
    from kdsl.cli.explain import run

    if dump is None:
        run(specs, kernel, output, details, json)
    elif json:
        raise typer.BadParameter("a dump is text, so it cannot go with --json", param_hint="--dump")
    else:
        dumping.run(specs, kernel, dump)


@app.command()
def grad(specs: Specs, kernel: Names = None) -> None:
    """Print the backward that each `grad NAME` line derives, as a spec."""
    from kdsl.cli.grad import run

    run(specs, kernel)


@app.command("compile")
def compile_for_targets(
    specs: Specs,
    kernel: Names = None,
    target: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Such as sm90 or gfx942. May be repeated. All by default.")
    ] = None,
    workload: Annotated[str | None, typer.Option(metavar="LABEL", help="Only the shapes with these words.")] = None,
    space: Annotated[bool, typer.Option("--space", help="Every configuration, and keep their figures.")] = False,
    sample: Annotated[int | None, typer.Option(min=1, metavar="N", help="Like --space, but only N of each.")] = None,
    assembly: Annotated[Path | None, typer.Option(metavar="FOLDER", help="Write the PTX or AMDGCN here.")] = None,
    store: StorePath = None,
    json: AsJson = False,
) -> None:
    """Compile each workload's default for other GPUs, and show what it takes of them. Needs no GPU."""
    from kdsl.tuning.child import start_server

    start_server()
    from kdsl.cli.compile import Request, run

    run(specs, kernel, Request(target, workload, space, assembly, store, sample), json)


@app.command()
def tune(
    specs: Specs,
    output: Output = _GENERATED,
    kernel: Names = None,
    budget: Annotated[
        float | None, typer.Option(min=0, metavar="SECONDS", help="The most search for each shape.")
    ] = None,
    first_budget: Annotated[
        float | None, typer.Option(min=0, metavar="SECONDS", help="The same for a kernel's first shape, if it differs.")
    ] = None,
    exhaustive: Annotated[bool, typer.Option("--exhaustive", help="Try every configuration, for comparison.")] = False,
    random: Annotated[bool, typer.Option("--random", help="Try configurations at random, for comparison.")] = False,
    store: StorePath = None,
    ray: Annotated[str | None, typer.Option(metavar="ADDRESS", help="Use the GPUs of this Ray cluster.")] = None,
    json: AsJson = False,
) -> None:
    """Find the fastest configuration for each workload on every visible GPU, and keep it in the package."""
    if exhaustive and random:
        raise typer.BadParameter("give --exhaustive or --random, not both")
    from kdsl.tuning.child import start_server

    if ray is None:
        start_server()
    from kdsl.cli.tune import run
    from kdsl.tuning.driver import Settings
    from kdsl.tuning.store import default_store

    strategy = "exhaustive" if exhaustive else "random" if random else "model"
    run(specs, kernel, output, Settings(strategy, budget, first_budget, store or default_store()), ray, json)


@app.command()
def bench(
    specs: Specs,
    output: Output = _GENERATED,
    kernel: Names = None,
    against: Annotated[
        str | None,
        typer.Option(metavar="MODULE:FUNCTION", help="Check and time beside this PyTorch code, eager and compiled."),
    ] = None,
    store: StorePath = None,
    json: AsJson = False,
) -> None:
    """Time each workload on this GPU, with the package's tuned table if it has one."""
    from kdsl.cli import against as comparing
    from kdsl.cli.bench import run

    if against is None:
        run(specs, kernel, output, store, json)
    else:
        comparing.run(specs, kernel, output, against, json)


@app.command()
def report(
    package: Annotated[Path, typer.Argument(help="A generated package's folder.")] = _GENERATED,
    output: Annotated[Path, typer.Option("--output", "-o", help="The page to write.")] = Path("report.html"),
    kernel: Names = None,
    store: StorePath = None,
) -> None:
    """Write one HTML page of what tune, bench and compile have measured. Needs no GPU."""
    from kdsl.cli.report import run

    run(package, kernel, output, store)


@app.command()
def lsp() -> None:
    """Run the language server on standard input and output. Editors start this."""
    from kdsl.cli.extras import require_extra

    require_extra("pygls", "kdsl lsp", "lsp")
    from kdsl.editor.server import serve

    serve()


store_app = typer.Typer(help="Look after the measurements that tuning has kept.", no_args_is_help=True)
app.add_typer(store_app, name="store")


@store_app.command("list")
def list_store(store: StorePath = None) -> None:
    """Count the measurements, races and compiles of each kernel and GPU."""
    from kdsl.cli.store import show

    show(store)


@store_app.command("merge")
def merge_stores(sources: Annotated[list[Path], typer.Argument(help="Other stores.")], store: StorePath = None) -> None:
    """Take in other stores' measurements. Where both have one, the newer stays."""
    from kdsl.cli.store import merge

    merge(sources, store)


@store_app.command("prune")
def prune_store(
    kernel: Names = None,
    older_than: Annotated[float | None, typer.Option(min=0, metavar="DAYS", help="Only those this old.")] = None,
    failures: Annotated[bool, typer.Option("--failures", help="Only failures, so that they are tried again.")] = False,
    store: StorePath = None,
) -> None:
    """Remove the measurements that meet every condition given."""
    from kdsl.cli.store import prune

    prune(kernel, older_than, failures, store)


def main() -> None:
    os.environ.pop("TRITON_INTERPRET", None)  # Triton could compile nothing, and CPU calls do not need it
    if isinstance(sys.stdout, io.TextIOWrapper):  # a path or a name may be beyond the terminal's encoding
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="kdsl")
    except SpecError as failure:
        print(failure, file=sys.stderr)
        sys.exit(1)
