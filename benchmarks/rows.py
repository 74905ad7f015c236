"""The stock map and reduce kernels against their peers and a copy, on every workload of 16 rows or more.

python -m benchmarks.rows [KERNEL ...] [--json FILE]
"""

import argparse
import functools
import json
import statistics
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
import triton

import kdsl.kernels as kernels
from benchmarks.comparisons import keep_comparisons
from benchmarks.peers import PEERS, Inputs, Peer, Peers
from kdsl import reference
from kdsl.semantics import Case, Kernel, load_files
from kdsl.tuning import timing
from kdsl.tuning.checking import fault_of
from kdsl.tuning.packages import built_kernel
from kdsl.tuning.results import describe_failure
from kdsl.tuning.trial import Trial
from kdsl.tuning.work import work_of

PACKAGE = Path(kernels.__file__).parent
_OVERLAPPED = {"triton.enable_pdl": True}
COMPILE_MODES = {
    "default": {},
    "overlapped": _OVERLAPPED,
    "max-autotune": {"max_autotune": True, "coordinate_descent_tuning": True, **_OVERLAPPED},
}
_PEER_PREFIXES = {"PyTorch": "pytorch", "torch.compile": "compile", "Liger": "liger"}
_FEWEST_ROWS = 16
_LARGE_INPUT = 64 * 10**6
_ROUNDS = 15


@dataclass(frozen=True)
class Result:
    kernel: str
    shape: str
    bytes_read: int
    microseconds: dict[str, float]
    skipped: dict[str, str]
    extra_bytes: int  # allocated beyond the outputs and partial sums

    def best(self, prefix: str) -> float | None:
        return min((time for name, time in self.microseconds.items() if name.startswith(prefix)), default=None)

    @property
    def against_peers(self) -> float:
        return min(filter(None, map(self.best, _PEER_PREFIXES.values()))) / self.microseconds["kdsl"]

    @property
    def against_copy(self) -> float:
        return (self.best("copy") or 0) / self.microseconds["kdsl"]


def shapes(names: list[str]) -> list[tuple[Kernel, Case]]:
    program = load_files(sorted(PACKAGE.glob("specs/*.kspec")))
    chosen = map(program.kernel, names or PEERS)
    return [(each, case) for each in chosen for case in each.cases if int(case.values[each.sizes[0]]) >= _FEWEST_ROWS]


def contenders(peers: Peers, modes: tuple[str, ...]) -> dict[str, Peer]:
    torch._dynamo.reset()
    found = {"pytorch": peers.pytorch} | ({"liger": peers.liger} if peers.liger else {})
    for function, names in peers.formulas:
        for mode in modes:
            compiled = torch.compile(function, dynamic=False, fullgraph=True, options=dict(COMPILE_MODES[mode]))
            found[f"compile {function.__name__} {mode}"] = functools.partial(_call_with, compiled, names)
    return found


def _call_with(function: Callable[..., Any], names: tuple[str, ...], inputs: Inputs) -> Any:
    return function(*(inputs[name] for name in names))


def measure(kernel: Kernel, case: Case, modes: tuple[str, ...]) -> Result:
    trial = Trial(kernel, built_kernel(PACKAGE, kernel.name), reference.make_inputs(kernel, case, "cuda"))
    config = trial.built.choose(trial.binding).config
    if (fault := fault_of(trial, config)) is not None:
        raise SystemExit(f"{kernel.name} {case.label} is wrong: {fault}")
    peers, work = PEERS[kernel.name], work_of(kernel, case, trial.binding)
    inouts = [tensor.name for tensor in kernel.inputs if tensor.role == "inout"]

    def ours(inputs: Inputs) -> Any:
        result = getattr(kernels, kernel.name)(**{name: inputs[name] for name in trial.inputs})
        return [inputs[name] for name in inouts] if inouts else result

    def fresh() -> Inputs:
        inputs = {**trial.inputs, **{name: trial.inputs[name].clone() for name in inouts}}
        return inputs | peers.prepare(inputs)

    sets = [{**inputs, **peers.prepare(dict(inputs))} for inputs in timing.input_sets(trial.inputs, work.read)]
    recorder, expected = timing.Recorder(), _first_rows(ours(fresh()))
    replays = {"kdsl": recorder.record(ours, sets), **timing.copy_replays(recorder, work.moved, len(sets))}
    skipped = {}
    for name, peer in contenders(peers, modes).items():
        try:
            got = _first_rows(peer(fresh()))
        except (RuntimeError, ValueError) as failure:
            skipped[name] = describe_failure(failure)
            continue
        if (got - expected).norm() > 0.03 * expected.norm():
            raise SystemExit(f"{name} and kdsl disagree on {kernel.name} {case.label}")
        replays[name] = recorder.record(peer, sets)
    program = trial.built.launches(trial.binding, config)
    owned = [each for name, each in program.layouts.items() if name not in trial.binding.supplied]
    allowed = sum(each.count * each.dtype.itemsize for each in owned)
    extra = _bytes_requested(lambda: ours(sets[0])) - allowed
    shape = " × ".join(map(str, trial.inputs[kernel.inputs[0].name].shape))
    result = Result(kernel.name, shape, work.read, timing.race(replays, _ROUNDS), skipped, extra)
    fastest = {name: result.best(prefix) for name, prefix in _PEER_PREFIXES.items()}
    keep_comparisons(trial, result.microseconds["kdsl"], fastest)
    return result


def _first_rows(result: Any) -> torch.Tensor:
    """The start of each result, to see that a peer computes the same thing."""
    if isinstance(result, list) and result[0].dim() == 3 and len(result) == 2:  # Liger's rope, as two halves
        result = torch.cat([half[:64] for half in result], 1)
    tensors = [result] if isinstance(result, torch.Tensor) else result
    return torch.cat([tensor.flatten()[: 2**17].float() for tensor in tensors])


def _bytes_requested(function: Callable[[], object]) -> int:
    before = torch.cuda.memory_stats()["requested_bytes.all.allocated"]
    function()
    return int(torch.cuda.memory_stats()["requested_bytes.all.allocated"] - before)


def host_microseconds() -> dict[str, float]:
    """Without graphs, on a shape so small that the GPU is never what a call waits for."""
    x, w = (
        torch.randn(16, 4096, dtype=torch.bfloat16, device="cuda"),
        torch.randn(4096, dtype=torch.bfloat16, device="cuda"),
    )
    calls = {"kdsl": lambda: kernels.rms_norm(x, w, 1e-6), "F.rms_norm": lambda: F.rms_norm(x, (4096,), w, 1e-6)}
    samples: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(_ROUNDS):
        for name, call in calls.items():
            call()
            torch.cuda.synchronize()
            start = time.perf_counter()
            for _ in range(1000):
                call()
            samples[name].append((time.perf_counter() - start) * 1000)
    return {name: statistics.median(times) for name, times in samples.items()}


def row(result: Result) -> str:
    times = (result.best(name) for name in ("kdsl", "pytorch", "compile", "liger", "copy"))
    of_copy = f"{result.against_copy:.0%}" + " \\*" * (result.bytes_read >= _LARGE_INPUT)
    cells = [
        f"`{result.kernel}`",
        result.shape,
        *("" if t is None else f"{t:.2f}" if t < 100 else f"{t:.0f}" for t in times),
    ]
    return f"| {' | '.join(cells)} | {result.against_peers:.2f} | {of_copy} |"


def summary(results: list[Result]) -> list[str]:
    large = [each for each in results if each.bytes_read >= _LARGE_INPUT]
    slow, short = (
        (f"{e.kernel} {e.shape}" for e in results if e.against_peers < 0.95),
        (f"{e.kernel} {e.shape}" for e in large if e.against_copy < 0.95),
    )
    ratios = [each.against_peers for each in results]
    mean = statistics.geometric_mean(ratios)
    return [
        f"Against the fastest peer, on {len(results)} shapes: geometric mean {mean:.3f}, worst {min(ratios):.3f}",
        f"Below 0.95 of the fastest peer: {', '.join(slow) or 'none'}",
        f"Below 95% of a copy, of {len(large)} large shapes: {', '.join(short) or 'none'}",
        f"Most bytes allocated beyond outputs and partial sums: {max(each.extra_bytes for each in results)}",
        *(
            f"{each.kernel} {each.shape}: {name} could not run: {why}"
            for each in results
            for name, why in each.skipped.items()
        ),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("kernels", nargs="*", help=f"from {', '.join(PEERS)}; all by default")
    parser.add_argument("--json", type=Path, help="also write every time to this file")
    parser.add_argument("--quick", action="store_true", help="leave out torch.compile's max-autotune mode")
    arguments = parser.parse_args()
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}, Triton {triton.__version__}")
    host = host_microseconds()
    print(
        "| Kernel | Shape | kdsl | PyTorch | torch.compile | Liger | Copy | × fastest peer | Of copy |\n|" + "---|" * 9
    )
    results = []
    for kernel, case in shapes(arguments.kernels):
        results.append(measure(kernel, case, tuple(COMPILE_MODES)[: -1 if arguments.quick else None]))
        print(row(results[-1]), flush=True)
        torch.cuda.empty_cache()
        if arguments.json:
            arguments.json.write_text(json.dumps({"host": host, "shapes": list(map(asdict, results))}, indent=1))
    print("", *summary(results), sep="\n")
    print(f"Host µs for a warm call: kdsl {host['kdsl']:.2f}, F.rms_norm {host['F.rms_norm']:.2f}")


if __name__ == "__main__":
    main()
