"""`kdsl bench --against`: is a kernel right, and is it faster, beside the user's own PyTorch?"""

import statistics
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from pathlib import Path

import torch
import typer

from kdsl import reference, runtime
from kdsl.cli import specs
from kdsl.cli.bench import ROUNDS, SECONDS, tuned_package
from kdsl.cli.display import console, print_json, table
from kdsl.cli.peer import Inputs, Peer, compare, find_function, peer_of
from kdsl.cli.prerequisites import with_workloads
from kdsl.cost.roofline import traffic_of
from kdsl.diagnostics import error
from kdsl.reference.cases import changed
from kdsl.runtime.configs import Config
from kdsl.semantics import Case, Kernel, static
from kdsl.semantics.expr import Index, Size
from kdsl.transforms.selection import selections_in
from kdsl.tuning import timing
from kdsl.tuning.executor import Stopwatch
from kdsl.tuning.packages import built_kernel
from kdsl.tuning.results import describe_failure
from kdsl.tuning.trial import Trial, copy_inputs

_PEERS = ("eager", "compiled")


@dataclass
class _Outcome:
    kernel: str
    workload: str
    fault: str | None = None
    largest_difference: float | None = None
    microseconds: dict[str, float] = field(default_factory=dict)  # of kdsl, and of each of the peers that ran
    notes: list[str] = field(default_factory=list)


def run(paths: list[Path], names: list[str] | None, output: Path, against: str, as_json: bool) -> None:
    program, kernels = specs.load(paths, names)
    function, kernel = find_function(against), _only_kernel(kernels, against)
    peer, card = peer_of(function, kernel), _card()
    cases = with_workloads((kernel,), "bench")[0].cases if card else _small_cases(kernel)
    with tuned_package(program, (kernel,), output) as folder, torch.no_grad():
        built = built_kernel(folder, kernel.name)
        outcomes = [_outcome(kernel, built, case, peer, card is not None) for case in cases]
    if as_json:
        print_json(gpu=card, compared=list(map(asdict, outcomes)))
    else:
        _show(outcomes, card)
    if any(each.fault for each in outcomes):
        raise typer.Exit(1)


def _card() -> str | None:
    return torch.cuda.get_device_name() if torch.cuda.is_available() else None


def _small_cases(kernel: Kernel) -> Sequence[Case]:
    """With rows no shorter than the ranks that are selected from them, as `torch.topk` demands."""
    cases = []
    for case in reference.small_cases(kernel):
        least: dict[str, int] = {}
        for selection in selections_in(kernel.equations):
            row, rank = selection.index.hi, selection.rank
            ranks = rank.hi if isinstance(rank, Index) else rank + 1
            if isinstance(row, Size) and ranks.is_static and ranks.is_integer:
                wanted = static.evaluate(ranks, case.values, case.given)
                least[row.name] = max(wanted, least.get(row.name, int(case.values[row.name])))
        cases.append((least and changed(kernel, case, least)) or case)
    return cases


def _only_kernel(kernels: tuple[Kernel, ...], against: str) -> Kernel:
    kernels = tuple(each for each in kernels if not each.derived_from) or kernels
    function = against.rpartition(":")[2]
    named = [each for each in kernels if each.name == function]
    if len(kernels) > 1 and not named:
        hint = f"pick one with --kernel: {', '.join(each.name for each in kernels)}"
        raise error(f"--against takes one kernel, and none is named '{function}'", None, hint)
    return (named or kernels)[0]


def _outcome(kernel: Kernel, built: runtime.Kernel, case: Case, peer: Peer, has_gpu: bool) -> _Outcome:
    outcome = _Outcome(kernel.name, case.label)
    trial = Trial(kernel, built, reference.make_inputs(kernel, case, "cuda" if has_gpu else "cpu"))
    config, used = built.settle(trial.binding).config, copy_inputs(trial.inputs)
    own = trial.run(config)
    try:
        returned = peer(used)
    except Exception as failure:  # the user's code, which may raise anything
        outcome.fault = f"yours, given {', '.join(peer.by_position + peer.by_name)}, raised {describe_failure(failure)}"
        return outcome
    outcome.largest_difference, outcome.fault = compare(kernel, own, returned, used)
    if has_gpu:
        del own, returned, used
        _time(trial, config, case, peer, outcome)
        torch.cuda.empty_cache()
    return outcome


def _time(trial: Trial, config: Config, case: Case, peer: Peer, outcome: _Outcome) -> None:
    work = traffic_of(trial.kernel, case)
    stopwatch, sets = Stopwatch(trial, work), timing.input_sets(trial.inputs, work.read)
    replays = {"kdsl": stopwatch.replay(config)}
    torch.compiler.reset()  # or it would give up compiling after a few shapes
    compiled = replace(peer, function=torch.compile(peer.function, dynamic=False))
    for name, function in zip(_PEERS, (peer, compiled), strict=True):
        try:
            function(sets[0])
            if _waits_for_the_gpu(partial(function, sets[0])):
                outcome.microseconds[name] = _launched(function, sets)
                outcome.notes.append(f"{name} waits for the GPU, so no CUDA graph holds it; its time has its launches")
            else:
                replays[name] = stopwatch.recorder.record(function, sets)
        except Exception as failure:  # torch.compile refuses much, and that is no reason to drop the other times
            outcome.notes.append(f"{name} was not timed: {describe_failure(failure)}")
    outcome.microseconds |= timing.race(replays, ROUNDS, SECONDS)


def _waits_for_the_gpu(call: Callable[[], object]) -> bool:
    torch.cuda.set_sync_debug_mode("error")
    try:
        call()
    except RuntimeError:
        return True
    finally:
        torch.cuda.set_sync_debug_mode("default")
    return False


def _launched(function: Peer, sets: Sequence[Inputs]) -> float:
    return statistics.median(timing.one_call(partial(function, sets[n % len(sets)])) for n in range(ROUNDS))


def _show(outcomes: list[_Outcome], card: str | None) -> None:
    timed = [">kdsl µs", *(f">{name} µs" for name in _PEERS), *(f">against {name}" for name in _PEERS)]
    rows = table(outcomes[0].kernel, "agrees", ">largest difference", *(timed if card else ()))
    for each in outcomes:
        difference = "" if each.largest_difference is None else f"{each.largest_difference:.2g}"
        rows.add_row(each.workload, "NO" if each.fault else "yes", difference, *(_figures(each) if card else ()))
    console.print(rows)
    for each in outcomes:
        for remark in filter(None, (each.fault, *each.notes)):
            console.print(f"{each.workload}: {remark}", soft_wrap=True)
    untimed = "Compared on small shapes in Triton's interpreter. Timing needs a GPU, and PyTorch finds none."
    console.print(f"On {card}. Above 1×, kdsl is faster." if card else untimed, soft_wrap=True)


def _figures(outcome: _Outcome) -> list[str]:
    times = outcome.microseconds
    speed_ups = [f"{times[name] / times['kdsl']:.2f}×" if name in times else "" for name in _PEERS]
    return [*(f"{times[name]:.2f}" if name in times else "" for name in ("kdsl", *_PEERS)), *speed_ups]
