"""The example Llama-3-8B decoder against plain PyTorch under torch.compile, both replayed as CUDA graphs.

python -m benchmarks.decoder [--tune SECONDS] [--profile] [--json FILE]
"""

import argparse
import contextlib
import functools
import itertools
import json
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path

import torch
import triton
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

import kdsl
from benchmarks import plain_llama
from examples import llama
from kdsl.tuning import timing

_ROUNDS = 7
_MIB = 2**20


@dataclass(frozen=True)
class Scenario:
    sequences: int
    tokens: int  # new in each sequence: all of it, or one
    length: int

    def __str__(self) -> str:
        return f"decode {self.sequences} × {self.length}" if self.tokens == 1 else f"prefill {self.length}"


SCENARIOS = (Scenario(1, 1, 2048), Scenario(32, 1, 2048), Scenario(1, 4096, 4096))


@dataclass(frozen=True)
class Result:
    scenario: str
    microseconds: dict[str, float]
    peak_bytes: dict[str, int]  # weights, cache and all that a step allocates
    errors: dict[str, float]  # of the logits, relative to those of f32
    backend: str
    bytes_read: int


class Contest:
    """One step of each decoder, over caches with the same random contents. The pages are shuffled."""

    def __init__(self, model: llama.Model, scenario: Scenario) -> None:
        config, device = model.config, model.head.device
        torch.manual_seed(0)
        table = torch.randperm(scenario.sequences * scenario.length // config.page_size).view(scenario.sequences, -1)
        tokens = torch.randint(config.vocabulary, (scenario.sequences, scenario.tokens))
        cached = [scenario.length - scenario.tokens] * scenario.sequences
        self.model, self.tokens = model, tokens.to(device)
        self.batch = llama.make_batch(model, tokens.tolist(), cached, table)
        self.paged = llama.empty_cache(model, table.numel()).normal_()
        self.dense = [(self._unpaged(keys), self._unpaged(values)) for keys, values in self.paged]

    def _unpaged(self, pages: Tensor) -> Tensor:
        return pages[self.batch.table].flatten(1, 2).transpose(1, 2).contiguous()

    def ours(self) -> Tensor:
        return llama.forward(self.model, self.batch, self.paged)

    def exact(self) -> Tensor:
        return plain_llama.forward(self.model, self.tokens, self.dense, torch.float32)

    def compiled(self, attend: plain_llama.Attention, backend: str = "inductor") -> Callable[[], Tensor]:
        """One compile serves every layer. The graph that replays them removes the cost of calling each."""
        torch._dynamo.reset()
        compiler = functools.partial(torch.compile, backend=backend, fullgraph=True, dynamic=False)
        parts = (
            functools.partial(compiler(plain_llama.layer_forward), attend=attend),
            compiler(plain_llama.head_forward),
        )
        return functools.partial(plain_llama.forward, self.model, self.tokens, self.dense, parts=parts)


def errors_of(logits: dict[str, Tensor], exact: Tensor) -> dict[str, float]:
    return {name: float((each.float() - exact).norm() / exact.norm()) for name, each in logits.items()}


def logits_match(errors: dict[str, float]) -> bool:
    """Both round to bf16 at every step, in different places, so each is judged by its distance from f32."""
    return errors["kdsl"] <= 2 * errors["compile"] < 0.3


def fastest_attention(contest: Contest) -> tuple[SDPBackend, plain_llama.Attention]:
    config, (sequences, tokens) = contest.model.config, contest.tokens.shape
    q = contest.paged.new_empty(sequences, tokens, config.heads, config.head_size).normal_().transpose(1, 2)
    forms = [plain_llama.attention, *[plain_llama.packed_attention] * (tokens == 1)]
    recorder, replays = timing.Recorder(), {}

    def run(attend: plain_llama.Attention, cache: tuple[Tensor, Tensor]) -> None:
        attend(q, *cache)

    for backend, attend in itertools.product((SDPBackend.FLASH_ATTENTION, SDPBackend.CUDNN_ATTENTION), forms):
        with contextlib.suppress(RuntimeError), sdpa_kernel(backend):  # it may not take these shapes
            replays[backend, attend] = recorder.record(functools.partial(run, attend), contest.dense)
    times = timing.race(replays, 3)
    return min(times, key=times.__getitem__)


def capture(step: Callable[[], Tensor]) -> tuple[timing.Replay, Tensor, int]:
    """The graph, the logits that it writes, and the most that a step holds beyond the weights and the cache."""
    step()  # compiling allocates too
    torch.cuda.synchronize()
    logits: list[Tensor] = []

    def run(_: object) -> None:
        logits.clear()
        logits.append(step())

    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    replay = timing.Recorder().record(run, [None])
    return replay, logits[0], torch.cuda.max_memory_allocated() - before


def measure(model: llama.Model, scenario: Scenario, profile: bool) -> Result:
    contest = Contest(model, scenario)
    (backend, attend), captured = fastest_attention(contest), {"kdsl": capture(contest.ours)}
    with sdpa_kernel(backend):
        captured["compile"] = capture(contest.compiled(attend))
    microseconds = timing.race({name: each[0] for name, each in captured.items()}, _ROUNDS)
    errors = errors_of({name: each[1] for name, each in captured.items()}, contest.exact())
    if profile:
        for name, (replay, _, _) in captured.items():
            print_profile(f"{name}, {scenario}", replay)
    read = contest.paged.nbytes + model.head.nbytes + sum(each.nbytes for layer in model.layers for each in layer)
    held = read + model.embedding.nbytes + model.rotations.nbytes
    peaks = {name: held + each[2] for name, each in captured.items()}
    return Result(str(scenario), microseconds, peaks, errors, backend.name, read)


def print_profile(title: str, replay: timing.Replay) -> None:
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        replay.graph.replay()
        torch.cuda.synchronize()
    print(f"{title}: µs in all, launches, kernel. Overlapped launches count their wait.")
    for event in sorted(profiler.key_averages(), key=lambda each: -each.device_time_total)[:12]:
        print(f"{event.device_time_total:10.0f} {event.count:5} {event.key[:80]}")


def copy_bandwidth() -> float:
    """Bytes read and written in a microsecond."""
    return 2**30 / min(timing.race(timing.copy_replays(timing.Recorder(), 2**30, 2), 3).values())


def row(result: Result, bandwidth: float) -> str:
    ours, theirs = result.microseconds["kdsl"], result.microseconds["compile"]
    cells = [
        result.scenario,
        f"{ours / 1000:.2f}",
        f"{theirs / 1000:.2f} ({result.backend.removesuffix('_ATTENTION').lower()})",
        f"{theirs / ours:.3f}",
        f"{result.bytes_read / ours / bandwidth:.0%}" if result.scenario.startswith("decode") else "",
        " / ".join(f"{each / _MIB:.0f}" for each in result.peak_bytes.values()),
        " / ".join(f"{each:.2%}" for each in result.errors.values()),
    ]
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tune", type=float, metavar="SECONDS", help="first tune each untuned shape for this long")
    parser.add_argument("--profile", action="store_true", help="also list the kernels that take the most time")
    parser.add_argument("--json", type=Path, help="also write every figure to this file")
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        raise SystemExit("this benchmark needs a GPU with 48 GB of memory")
    model = llama.random_model(llama.Config(), "cuda")
    if arguments.tune:
        with kdsl.autotune(arguments.tune):
            for scenario in SCENARIOS:
                Contest(model, scenario).ours()
    bandwidth = copy_bandwidth()
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}, Triton {triton.__version__}")
    print(f"A copy moves {bandwidth / 1e6:.2f} TB/s. Pairs are kdsl / torch.compile.")
    print("| Step | kdsl, ms | torch.compile, ms | Speed-up | Of a copy's bandwidth | Peak MiB | Logit error |")
    print("|" + "---|" * 7)
    results = []
    for scenario in SCENARIOS:
        results.append(measure(model, scenario, arguments.profile))
        print(row(results[-1], bandwidth), flush=True)
        torch.cuda.empty_cache()
        if arguments.json:
            figures = {"copy_bytes_per_microsecond": bandwidth, "steps": list(map(asdict, results))}
            arguments.json.write_text(json.dumps(figures, indent=1))
    if wrong := [each.scenario for each in results if not logits_match(each.errors)]:
        raise SystemExit(f"the logits do not match for {', '.join(wrong)}")


if __name__ == "__main__":
    main()
