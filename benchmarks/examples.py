"""The kernels in examples/ against torch.compile of the same formulas.

python -m benchmarks.examples [KERNEL ...] [--tune SECONDS] [--json FILE]
"""

import argparse
import functools
import json
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
import triton

import kdsl
from examples import formulas
from kdsl import reference
from kdsl.package import render_package, write_package
from kdsl.semantics import Case, Kernel, load_files
from kdsl.tuning import timing
from kdsl.tuning.packages import import_package
from kdsl.tuning.results import describe_failure

SPECS = sorted(Path(formulas.__file__).parent.glob("*.kspec"))
_PEER = "torch.compile"
_ROUNDS = 11


def results(kernel: Kernel, function: Callable[..., Any], inputs: Mapping[str, Any]) -> list[torch.Tensor]:
    """A call's outputs, then the copies of the inouts that it updated."""
    inouts = {each.name: inputs[each.name].clone() for each in kernel.inputs if each.role == "inout"}
    outputs = function(**{**inputs, **inouts})
    return [*([outputs] if isinstance(outputs, torch.Tensor) else outputs or ()), *inouts.values()]


def difference(ours: list[torch.Tensor], theirs: list[torch.Tensor]) -> float:
    """The worst result's relative error, or for integers the share of them that differ."""
    errors = []
    for a, b in zip(ours, theirs, strict=True):
        if (a.shape, a.dtype) != (b.shape, b.dtype):
            raise ValueError(f"{a.dtype}{list(a.shape)} against {b.dtype}{list(b.shape)}")
        exact = not a.is_floating_point()
        errors.append((a != b).float().mean() if exact else (a.float() - b.float()).norm() / b.float().norm())
    return float(torch.stack(errors).max())


def peer(name: str, inputs: Mapping[str, Any]) -> Callable[..., Any]:
    torch._dynamo.reset()
    compiled = torch.compile(getattr(formulas, name), dynamic=False, fullgraph=True)
    if name == "image_text_attention":  # the block mask is not timed
        return functools.partial(compiled, mask=formulas.image_text_mask(inputs["image"], inputs["window"]))
    return functools.partial(compiled)


def measure(kernel: Kernel, case: Case, packages: Mapping[str, Path]) -> dict[str, Any]:
    inputs = reference.make_inputs(kernel, case, "cuda")
    ours = {label: getattr(import_package(folder), kernel.name) for label, folder in packages.items()}
    theirs = peer(kernel.name, inputs)
    expected = results(kernel, theirs, inputs)
    for label, function in ours.items():
        if not (error := difference(results(kernel, function, inputs), expected)) < 0.02:
            raise ValueError(f"{label} and {_PEER} differ by {error:.3g}")
    size = sum(value.nbytes for value in inputs.values() if isinstance(value, torch.Tensor))
    sets, recorder = timing.input_sets(inputs, size), timing.Recorder()
    replays = {
        label: recorder.record(functools.partial(_call, function), sets)
        for label, function in (ours | {_PEER: theirs}).items()
    }
    configs = {label: dict(kdsl.which(function, **inputs).config) for label, function in ours.items()}
    return {"microseconds": timing.race(replays, _ROUNDS), "configs": configs}


def _call(function: Callable[..., Any], inputs: Mapping[str, Any]) -> Any:
    return function(**inputs)


def tune(kernels: tuple[Kernel, ...], folder: Path, seconds: float) -> None:
    """A kernel that cannot be tuned keeps its default."""
    command = [sys.executable, "-m", "kdsl", "tune", *map(str, SPECS), "-o", str(folder), "--budget", str(seconds)]
    subprocess.run([*command, *(f"--kernel={each.name}" for each in kernels)], stdout=sys.stderr, check=False)


def row(result: Mapping[str, Any]) -> str:
    if "failure" in result:
        cells = [f"failed: {result['failure']}", "", "", ""]
    else:
        times = result["microseconds"]
        cells = [f"{times[label]:.1f}" if label in times else "" for label in ("untuned", "tuned", _PEER)]
        cells.append(f"{times[_PEER] / times.get('tuned', times['untuned']):.2f}")
    return f"| `{result['kernel']}` | {result['workload']} | {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("kernels", nargs="*", help="all by default")
    parser.add_argument("--tune", type=float, metavar="SECONDS", help="first search this long for each shape")
    parser.add_argument("--json", type=Path, help="also write the times and configurations to this file")
    arguments = parser.parse_args()
    program = load_files(SPECS)
    kernels = tuple(map(program.kernel, arguments.kernels)) or program.kernels
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}, Triton {triton.__version__}")
    found = []
    with tempfile.TemporaryDirectory() as folder:
        packages = {"untuned": Path(folder, "untuned")}
        write_package(render_package(program, kernels), packages["untuned"])
        if arguments.tune is not None:
            packages["tuned"] = Path(folder, "tuned")
            write_package(render_package(program, kernels), packages["tuned"])
            tune(kernels, packages["tuned"], arguments.tune)
        print(f"| Kernel | Workload | Untuned, µs | Tuned, µs | {_PEER}, µs | × {_PEER} |\n|" + "---|" * 6)
        for kernel, case in ((each, case) for each in kernels for case in each.cases):
            try:
                outcome = measure(kernel, case, packages)
            except Exception as failure:
                traceback.print_exc(limit=-4)
                outcome = {"failure": describe_failure(failure)}
            found.append({"kernel": kernel.name, "workload": case.label, **outcome})
            print(row(found[-1]), flush=True)
            if arguments.json:
                arguments.json.write_text(json.dumps(found, indent=1))
            torch.cuda.empty_cache()
    sys.exit(any("failure" in each for each in found))


if __name__ == "__main__":
    main()
