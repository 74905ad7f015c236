"""A patched Llama's training step."""

import copy
import functools
import importlib
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch

from benchmarks.contest import OURS, Call, Case, Contest, Inputs, WrongResult, difference, synchronize

_LIGER = "Liger-Kernel"
_LLAMA_3_2_1B = {
    "vocab_size": 128256, "hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16,
    "num_attention_heads": 32, "num_key_value_heads": 8, "tie_word_embeddings": True,
}  # fmt: skip


class TrainingStep(Contest):
    """Forward, backward and AdamW, in bf16. Each contender trains a copy of one model on the same tokens."""

    def __init__(self, sizes: dict[str, Any], shape: tuple[int, int], steps: int, device: str) -> None:
        transformers = importlib.import_module("transformers")
        torch.manual_seed(0)
        self._model = (
            transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes)).to(device, torch.bfloat16).train()
        )
        self._tokens, self._steps = torch.randint(sizes["vocab_size"], shape, device=device), steps
        changes = {OURS: _with_kdsl, "Transformers": lambda model: model, _LIGER: _with_liger}
        super().__init__(device, {}, {name: functools.partial(self._trainer, each) for name, each in changes.items()})

    def _trainer(self, change: Callable[[Any], Any], _: Inputs) -> Call:
        model = change(copy.deepcopy(self._model))
        optimiser = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)

        def step() -> Any:
            (loss := model(input_ids=self._tokens, labels=self._tokens, use_cache=False).loss).backward()
            optimiser.step()
            optimiser.zero_grad()
            return loss.detach()

        return step

    def check(self) -> None:
        """Trains each in turn, and notes its time and memory on the way. CUDA graphs cannot hold such a step."""
        losses, self._times, self._peaks = {}, {}, {}
        for name, contender in self.contenders.items():
            step, results, times = contender({}), [], []
            for _ in range(self._steps):
                start = time.perf_counter()
                results.append(step())
                synchronize(self.device)
                times.append((time.perf_counter() - start) * 1e6)
            losses[name], self._times[name] = torch.stack(results), statistics.median(times)
            self._peaks[name] = self.peak_bytes(step)
        if not all(difference([losses[OURS]], [each]) < 0.01 for each in losses.values()):
            raise WrongResult(f"the last losses are { {name: float(each[-1]) for name, each in losses.items()} }")

    def race(self) -> dict[str, float]:
        return self._times

    def figures(self) -> dict[str, str]:
        ours, *theirs = self._peaks.values()
        return {"Peak MiB": f"{ours / 2**20:.0f} / {min(theirs, default=0) / 2**20:.0f}"}


def _with_kdsl(model: Any) -> Any:
    return importlib.import_module("kdsl.integrations.transformers").patch(model, fused_loss=True)


def _with_liger(model: Any) -> Any:
    """Liger-Kernel changes Llama's module for the whole process, so the others' functions are put back each step."""
    modeling = vars(importlib.import_module("transformers.models.llama.modeling_llama"))
    own = dict(modeling)
    importlib.import_module("liger_kernel.transformers").apply_liger_kernel_to_llama(model=model)
    theirs = dict(modeling)
    modeling.update(own)
    model.register_forward_pre_hook(lambda *_: modeling.update(theirs))
    model.register_forward_hook(lambda *_: modeling.update(own))
    return model


def cases() -> Iterator[Case]:
    training, shallow = (
        functools.partial(TrainingStep, _LLAMA_3_2_1B | {"num_hidden_layers": layers}, (4, 4096), 50)
        for layers in (16, 1)
    )
    yield Case("Llama-3.2-1B, 4 × 4096 tokens", "Training step", (_LIGER,), training, stand_in=shallow)
