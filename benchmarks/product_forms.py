"""Products that no table covers: each variant's default of other specs, and `linear` between its tuned shapes.

python -m benchmarks.product_forms
"""

import argparse
import functools
from dataclasses import replace
from pathlib import Path

import torch
import triton

from benchmarks import products
from benchmarks.product_peers import Inputs
from kdsl import reference
from kdsl.runtime import configs
from kdsl.runtime.call import Call
from kdsl.runtime.configs import Config
from kdsl.semantics import load_files
from kdsl.tuning import timing
from kdsl.tuning.checking import fault_of
from kdsl.tuning.packages import built_kernel, temporary_package
from kdsl.tuning.trial import Trial

_ROWS = (100, 160, 272, 400, 600, 700, 1100)
_PRODUCT_VARIANTS = ("whole_rows", "kept", "product")
_ROUNDS = 11


def defaults(trial: Trial) -> list[Config]:
    """What an untuned call gets, then the other product variants' defaults."""
    variants, known = trial.built.variants, trial.binding.known
    first = trial.built.choose(trial.binding).config
    others = (configs.variant_default(each, known) for each in variants if each.name in _PRODUCT_VARIANTS)
    return [first, *(each for each in others if each and each["variant"] != first["variant"])]


def measure(trial: Trial) -> dict[str, float]:
    size = sum(value.nbytes for value in trial.inputs.values() if isinstance(value, torch.Tensor))
    sets, recorder, replays = timing.input_sets(trial.inputs, size), timing.Recorder(), {}

    def run(call: Call, inputs: Inputs) -> object:
        return call(*trial.arrange(inputs)[:2])

    for config in defaults(trial):
        if (fault := fault_of(trial, config)) is not None:
            raise SystemExit(f"{trial.kernel.name} is wrong with {config}: {fault}")
        call = trial.built.prepare(trial.built.bind(trial.arrange(sets[0])), config)
        replays[str(config["variant"])] = recorder.record(functools.partial(run, call), sets)
    return timing.race(replays, _ROUNDS)


def between_tuned_shapes() -> list[products.Result]:
    kernel, case = next(each for each in products.shapes(["linear"]) if each[1].label.startswith("llama3_8b_out"))
    return [products.measure(kernel, replace(case, values={**case.values, "M": rows}), False) for rows in _ROWS]


def main() -> None:
    argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter).parse_args()
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}, Triton {triton.__version__}")
    print("| Kernel | Shape | The default, µs | The others, µs |\n|" + "---|" * 4)
    program = load_files([Path(__file__).with_suffix(".kspec")])
    with temporary_package(program, program.kernels) as package:
        for kernel, case in ((each, case) for each in program.kernels for case in each.cases):
            inputs = reference.make_inputs(kernel, case, "cuda")
            times = measure(Trial(kernel, built_kernel(package, kernel.name), inputs))
            default, *others = (f"`{variant}` {time:.0f}" for variant, time in times.items())
            shape = " ".join(f"{name}={case.values[name]}" for name in kernel.sizes)
            print(f"| `{kernel.name}` | {shape} | {default} | {', '.join(others)} |", flush=True)
    for result in between_tuned_shapes():
        print(products.row(result))


if __name__ == "__main__":
    main()
