"""The stock attention kernels against their peers, on their workloads.

python -m benchmarks.attention [GROUP ...] [--vllm FOLDER] [--json FILE]
"""

import argparse
import json
import statistics
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path

import torch
import torch.nn.functional as F
import triton

import kdsl.kernels as kernels
from benchmarks import attention_peers as peers
from benchmarks.attention_peers import Inputs, Peer
from benchmarks.comparisons import keep_comparisons
from kdsl import reference
from kdsl.runtime import configs
from kdsl.semantics import Case, Kernel, load_files
from kdsl.tuning import timing
from kdsl.tuning.checking import fault_of
from kdsl.tuning.packages import built_kernel
from kdsl.tuning.trial import Trial

PACKAGE = Path(kernels.__file__).parent
_ROUNDS, _SECONDS = 15, 1.5
_PEERS: dict[str, Callable[[Inputs], Peer]] = {
    "cuDNN": peers.cudnn,
    "FlashAttention-2": peers.flash,
    "Flex": peers.flex,
    "varlen": peers.torch_varlen,
    "cuDNN, dense": peers.cudnn_unpaged,
}
# The workloads of each group, and its peers, of which the first is the one that it is judged by.
GROUPS = {
    "dense": (["attention llama3_8b_prompt", "attention llama3_8b_prefill"], ["cuDNN", "FlashAttention-2"]),
    "cap": (["attention capped"], ["Flex"]),
    "masks": (["attention windowed", "attention alibi", "document_attention llama3_8b_packed"], ["Flex"]),
    "varlen": (["varlen_attention llama3_8b_equal", "varlen_attention llama3_8b_mixed"], ["varlen"]),
    "prefill": (["paged_attention llama3_8b_prefill"], ["cuDNN, dense"]),
    "decode": (["paged_attention llama3_8b_alone", "paged_attention llama3_8b_decode"], ["vLLM", "copy"]),
    "others": (["attention bidirectional", "attention llama3_1b_prefill"], ["cuDNN"]),
    "mixed": (["paged_attention llama3_8b_mixed"], ["vLLM"]),
    "caches": (["paged_attention llama3_8b_fp8", "latent_decode deepseek_v3"], ["copy"]),
}


@dataclass(frozen=True)
class Result:
    group: str
    shape: str
    variant: str
    microseconds: dict[str, float]

    def against(self, peer: str, ours: str = "kdsl") -> float:
        return self.microseconds[peer] / self.microseconds[ours]


def measure(group: str, kernel: Kernel, case: Case, names: list[str]) -> Result:
    trial = Trial(kernel, built_kernel(PACKAGE, kernel.name), reference.make_inputs(kernel, case, "cuda"))
    config = trial.built.choose(trial.binding).config
    if (fault := fault_of(trial, config)) is not None:
        raise SystemExit(f"{kernel.name} {case.label} is wrong: {fault}")
    tensors = {name: each for name, each in trial.inputs.items() if isinstance(each, torch.Tensor)}
    sets = [dict(each) for each in timing.input_sets(trial.inputs, sum(each.nbytes for each in tensors.values()))]

    def ours(inputs: Inputs) -> torch.Tensor:
        result: torch.Tensor = getattr(kernels, kernel.name)(**inputs)
        return result

    recorder, expected = timing.Recorder(), ours(sets[0]).flatten()
    replays = {"kdsl": recorder.record(ours, sets)}
    if group == "dense":
        untuned = configs.default_config(trial.built.variants, trial.binding.known)
        portable = trial.built.prepare(trial.binding, untuned or config)
        replays["portable"] = recorder.record(lambda inputs: portable(*trial.arrange(inputs)[:2]), sets)
    for name in (name for name in names if name in _PEERS):
        peer = _PEERS[name](sets[0])
        results = [peer(each) for each in sets]
        if (results[0].flatten() - expected).norm() > 0.02 * expected.norm():
            raise SystemExit(f"{name} and kdsl disagree on {kernel.name} {case.label}")
        del results
        replays[name] = recorder.record(peer, sets)
    if "copy" in names:  # that moves as many bytes as the cache holds
        cached = sum(each.nbytes for name, each in tensors.items() if name in ("kc", "vc", "cache"))
        replays |= timing.copy_replays(recorder, cached, len(sets))
    times = timing.race(replays, _ROUNDS, _SECONDS)
    keep_comparisons(trial, times["kdsl"], {name: times.get(name) for name in _PEERS})
    copies = [times.pop(name) for name in list(times) if name.startswith("copy")]
    return Result(
        group, f"{kernel.name} {case.label}", str(config["variant"]), times | ({"copy": min(copies)} if copies else {})
    )


def errors() -> dict[str, tuple[float, float]]:
    """The largest and the root mean square, against f64."""
    q, k, v = (torch.randn(4, heads, 4096, 128, dtype=torch.bfloat16, device="cuda") for heads in (32, 8, 8))
    exact = F.scaled_dot_product_attention(
        q[:1, :8].double(), k[:1, :2].double(), v[:1, :2].double(), is_causal=True, enable_gqa=True
    )
    inputs = {"q": q, "k": k, "v": v, "causal": True}
    results = {"kdsl": kernels.attention(q, k, v), "FlashAttention-2": peers.flash(inputs)(inputs)}
    differences = {name: each[:1, :8] - exact for name, each in results.items()}
    return {name: (float(each.abs().max()), float(each.square().mean().sqrt())) for name, each in differences.items()}


def row(result: Result) -> str:
    ours = result.microseconds["kdsl"]
    others = (f"{name} {time:.1f} ({time / ours:.2f})" for name, time in result.microseconds.items() if name != "kdsl")
    return f"| {result.shape} | {result.variant} | {ours:.1f} | {', '.join(others)} |"


def summary(results: list[Result], peer: str, ours: str = "kdsl") -> str:
    ratios = [each.against(peer, ours) for each in results]
    mean = statistics.geometric_mean(ratios)
    return f"{results[0].group}, {ours} against {peer}: geometric mean {mean:.3f}, worst {min(ratios):.3f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("groups", nargs="*", help=f"from {', '.join(GROUPS)}; all by default")
    parser.add_argument("--vllm", type=Path, help="the folder vllm/v1/attention/ops of vLLM 0.35's wheel")
    parser.add_argument("--json", type=Path, help="also write every time to this file")
    arguments = parser.parse_args()
    if arguments.vllm:
        _PEERS["vLLM"] = peers.load_vllm(arguments.vllm)
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}, Triton {triton.__version__}")
    print(f"Largest and root mean square error against f64: {errors()}")
    print("| Workload | Variant | kdsl, µs | Others, µs (times kdsl's) |\n|---|---|---|---|")
    program = load_files(sorted(PACKAGE.glob("specs/*.kspec")))
    results, summaries = list[Result](), []
    for group in arguments.groups or GROUPS:
        workloads, names = GROUPS[group]
        for name, label in map(str.split, workloads):
            for case in (each for each in program.kernel(name).cases if each.label.split()[0] == label):
                results.append(measure(group, program.kernel(name), case, names))
                print(row(results[-1]), flush=True)
                torch.cuda.empty_cache()
        own = [each for each in results if each.group == group]
        summaries += [summary(own, name) for name in names[:1] if name in own[0].microseconds]
        summaries += [summary(own, "FlashAttention-2", "portable")] if group == "dense" else []
        if arguments.json:
            arguments.json.write_text(json.dumps(list(map(asdict, results)), indent=1))
    print("", *summaries, sep="\n")


if __name__ == "__main__":
    main()
