"""What a call costs the host at sizes that it has not seen: one kernel at a time, and in a model's `generate`."""

import copy
import gc
import os
import random
import statistics
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F

import kdsl
from benchmarks import results
from kdsl import kernels
from kdsl.runtime.controls import example_binding
from kdsl.runtime.kernel import Kernel, kernel_of
from kdsl.runtime.nominal import representatives
from kdsl.runtime.precompilation import Sweep

_SWEEP = range(1, 8193)
_TIMED = random.Random(0).sample(range(1, 2049), 293)
_LLAMA = {
    "vocab_size": 128256, "hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "head_dim": 64,
    "num_attention_heads": 32, "num_key_value_heads": 8, "max_position_embeddings": 131072,
    "tie_word_embeddings": True, "pad_token_id": 0, "eos_token_id": None,
}  # fmt: skip
_WARM_UP, _PROMPTS, _NEW_TOKENS = 37, (211, 503, 1100), 60


@dataclass(frozen=True)
class _Subject:
    label: str
    function: Callable[..., Any]
    peer: Callable[..., Any]
    size: str
    arguments: Callable[[int], tuple[torch.Tensor, ...]]


def _subjects() -> Iterator[_Subject]:
    x, w = (torch.randn(rows, 4096, dtype=torch.bfloat16, device="cuda") for rows in (_SWEEP[-1], 4096))

    def decoding(keys: int) -> tuple[torch.Tensor, ...]:
        k, v = x.flatten()[: 2 * 8 * keys * 128].view(2, 1, 8, keys, 128)
        return w[0].view(1, 32, 1, 128), k, v

    def attention(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
        return F.scaled_dot_product_attention(q, k, v, enable_gqa=True)

    yield _Subject("`rms_norm`", kernels.rms_norm, lambda a, b: F.rms_norm(a, b.shape, b), "M", lambda n: (x[:n], w[0]))
    yield _Subject("`linear`", kernels.linear, F.linear, "M", lambda n: (x[:n], w))
    yield _Subject("`attention`, one query", kernels.attention, attention, "J", decoding)


def _seconds(function: Callable[..., Any], *args: Any, **named: Any) -> float:
    start = time.perf_counter()
    function(*args, **named)
    return time.perf_counter() - start


def _host_times(function: Callable[..., Any], subject: _Subject) -> tuple[list[float], list[float]]:
    """Microseconds for the first call with each size, and for the second."""
    first, second = list[float](), list[float]()
    gc.collect()  # compiling has left a full collection due, which takes as long as ten thousand calls
    for args in map(subject.arguments, _TIMED):
        for times in (first, second):
            times.append(1e6 * _seconds(function, *args))
        torch.cuda.synchronize()
    return first, second


def count_binaries(kernel: Kernel, shapes: Iterable[Any]) -> int:
    bindings = (dispatcher.bind(views) for dispatcher, views in shapes)
    steps = ((each, step) for each in bindings for step in kernel.launches(each, kernel.choose(each).config).steps)
    return len({step.request.key(binding.gpu.target) for binding, step in steps})


def _host_row(subject: _Subject) -> dict[str, str]:
    function, example = subject.function, subject.arguments(100)
    kdsl.precompile(function, args=example, sizes={subject.size: _SWEEP})
    function(*subject.arguments(_SWEEP[-1]))  # which leaves the allocator with memory for every size
    new, warm = _host_times(function, subject)
    Kernel.choose_afresh()
    unprepared = _host_times(function, subject)[0]
    peer_new, peer_warm = _host_times(subject.peer, subject)
    kernel, sweep = kernel_of(function), Sweep({subject.size: representatives(_SWEEP)})
    medians = {"Warm": warm, "PyTorch, warm": peer_warm, "New size": new, "PyTorch, new size": peer_new}
    return {
        "Host µs a call": subject.label,
        **{name: f"{statistics.median(times):.1f}" for name, times in medians.items()},
        "New size, mean": f"{statistics.mean(new):.1f}",
        "New size, only compiled": f"{statistics.median(unprepared):.1f}",
        "Binaries": str(count_binaries(kernel, sweep.shapes_like(kernel, example_binding(function, example, {})))),
    }


def _generate_rows() -> Iterator[dict[str, str]]:
    import transformers

    from kdsl.integrations.transformers import patch

    with torch.device("cuda"):
        config = transformers.AutoConfig.for_model("llama", **_LLAMA)
        plain = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    models = {"Unpatched": plain, "Patched": patch(copy.deepcopy(plain))}

    def generate(model: Any, length: int) -> None:
        prompt = torch.randint(1, config.vocab_size, (1, length), device="cuda")
        model.generate(prompt, max_new_tokens=_NEW_TOKENS, do_sample=False).cpu()

    runs = [(_WARM_UP, ", the warm-up"), *((length, "") for length in _PROMPTS), (_PROMPTS[0], ", again")]
    for length, remark in runs:
        taken = {name: _seconds(generate, model, length) for name, model in models.items()}
        yield {
            f"Seconds for {_NEW_TOKENS} tokens": f"A prompt of {length}{remark}",
            **{name: f"{seconds:.2f}" for name, seconds in taken.items()},
            "Speed": f"{taken['Unpatched'] / taken['Patched']:.2f}",
        }


def run(out: Path) -> None:
    card = torch.cuda.get_device_name()
    with tempfile.TemporaryDirectory() as empty:
        os.environ["TRITON_CACHE_DIR"] = empty
        generating = list(_generate_rows())
        tables = [list(map(_host_row, _subjects())), generating]
    results.write(out, "calls", card, results.setting(card, {"Transformers": "transformers"}) | {"tables": tables})
