"""The stock matrix products against their peers, on every workload.

python -m benchmarks.products [KERNEL ...] [--json FILE] [--untuned]
"""

import argparse
import itertools
import json
import statistics
from dataclasses import asdict, dataclass
from pathlib import Path

import torch
import triton

import kdsl.kernels as kernels
from benchmarks.comparisons import keep_comparisons
from benchmarks.product_peers import PEERS, Inputs
from kdsl import reference
from kdsl.runtime import configs
from kdsl.semantics import Case, Kernel, load_files
from kdsl.tuning import timing
from kdsl.tuning.checking import fault_of
from kdsl.tuning.packages import built_kernel
from kdsl.tuning.results import describe_failure
from kdsl.tuning.trial import Trial
from kdsl.tuning.work import work_of

PACKAGE = Path(kernels.__file__).parent
_ROUNDS = 11


@dataclass(frozen=True)
class Result:
    kernel: str
    shape: str
    microseconds: dict[str, float]
    skipped: dict[str, str]

    def speedup(self, ours: str = "kdsl") -> float | None:
        peer = self.microseconds.get(next(iter(PEERS[self.kernel].calls)))
        return peer / self.microseconds[ours] if peer and ours in self.microseconds else None


def shapes(names: list[str]) -> list[tuple[Kernel, Case]]:
    program = load_files([PACKAGE / "specs" / "linear.kspec"])
    return [(kernel, case) for kernel in map(program.kernel, names or PEERS) for case in kernel.cases]


def measure(kernel: Kernel, case: Case, untuned: bool) -> Result:
    trial = Trial(kernel, built_kernel(PACKAGE, kernel.name), reference.make_inputs(kernel, case, "cuda"))
    if (fault := fault_of(trial, trial.built.choose(trial.binding).config)) is not None:
        raise SystemExit(f"{kernel.name} {case.label} is wrong: {fault}")
    peers, function = PEERS[kernel.name], getattr(kernels, kernel.name)

    def ours(inputs: Inputs) -> torch.Tensor:
        result: torch.Tensor = function(**{name: inputs[name] for name in trial.inputs})
        return result

    copies = timing.input_sets(trial.inputs, work_of(kernel, case, trial.binding).read)
    sets = [{**inputs, **peers.prepare(inputs)} for inputs in copies]
    recorder, expected = timing.Recorder(), ours(sets[0]).float()
    replays, skipped = {"kdsl": recorder.record(ours, sets)}, {}
    if untuned and (default := configs.default_config(trial.built.variants, trial.binding.known)) is not None:
        call = trial.built.prepare(trial.built.bind(trial.arrange(sets[0])), default)
        replays["untuned"] = recorder.record(lambda inputs: call(*trial.arrange(inputs)[:2]), sets)
    for name, peer in peers.calls.items():
        try:
            error = (peer(sets[0]).float() - expected).norm()
        except (RuntimeError, ValueError) as failure:
            skipped[name] = describe_failure(failure)
            continue
        if name not in peers.limits and not error <= 0.02 * expected.norm():
            raise SystemExit(f"{name} and kdsl disagree on {kernel.name} {case.label}")
        replays[name] = recorder.record(peer, sets)
    sizes = (f"{name}={value}" for name, value in case.values.items() if name in kernel.sizes)
    shape = " ".join([*sizes, *(name for name, value in case.values.items() if value is True)])
    times = timing.race(replays, _ROUNDS)
    keep_comparisons(trial, times["kdsl"], {name: times.get(name) for name in peers.calls})
    return Result(kernel.name, shape, times, skipped)


def row(result: Result) -> str:
    peers = (f"{name} {time:.1f}" for name, time in result.microseconds.items() if name not in ("kdsl", "untuned"))
    ratios = ("" if ratio is None else f"{ratio:.2f}" for ratio in map(result.speedup, ("kdsl", "untuned")))
    cells = (f"`{result.kernel}`", result.shape, f"{result.microseconds['kdsl']:.1f}", "; ".join(peers), *ratios)
    return f"| {' | '.join(cells)} |"


def summary(results: list[Result]) -> list[str]:
    lines = []
    for name, own in itertools.groupby(results, key=lambda each: each.kernel):
        if ratios := [ratio for each in own if (ratio := each.speedup())]:
            lines.append(f"{name}: geometric mean {statistics.geometric_mean(ratios):.3f}, worst {min(ratios):.3f}")
    return lines + [
        f"{e.kernel} {e.shape}: {name} could not run: {why}" for e in results for name, why in e.skipped.items()
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("kernels", nargs="*", help=f"from {', '.join(PEERS)}; all by default")
    parser.add_argument("--json", type=Path, help="also write every time to this file")
    parser.add_argument("--untuned", action="store_true", help="also time the configuration that needs no table")
    arguments = parser.parse_args()
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}, Triton {triton.__version__}")
    print("| Kernel | Shape | kdsl, µs | Peers, µs | × first peer | Untuned |\n|" + "---|" * 6)
    results = []
    for kernel, case in shapes(arguments.kernels):
        results.append(measure(kernel, case, arguments.untuned))
        print(row(results[-1]), flush=True)
        torch.cuda.empty_cache()
        if arguments.json:
            arguments.json.write_text(json.dumps(list(map(asdict, results)), indent=1))
    print("", *summary(results), sep="\n")


if __name__ == "__main__":
    main()
