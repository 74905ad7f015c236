"""A loss over a vocabulary, forward plus backward, and a patched Llama's training step."""

import copy
import functools
import importlib
import random
import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.contest import OURS, Call, Case, Contender, Contest, Inputs, WrongResult, difference, synchronize
from kdsl import kernels
from kdsl.integrations.losses import linear_loss

_LIGER = "Liger-Kernel"
# Its default `chunk_mem_const`, and the fastest that holds only a part of the logits.
_LIGER_SETTINGS = {f"{_LIGER}: chunk_mem_const={each}": each for each in (1, 8)}
_ROUNDS = 9
_LLAMA_3_2_1B = {
    "vocab_size": 128256, "hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16,
    "num_attention_heads": 32, "num_key_value_heads": 8, "tie_word_embeddings": True,
}  # fmt: skip


class _Steps(Contest):
    """Its peers read values on the host, which no CUDA graph can hold. So the host's clock times each step."""

    def __init__(self, device: str, contenders: Mapping[str, Contender]) -> None:
        super().__init__(device, {}, contenders)
        self._summary: list[str] = []

    def race(self) -> dict[str, float]:
        """They take turns in shuffled order, since the card slows as it nears its power limit."""
        steps = {name: contender({}) for name, contender in self.contenders.items()}
        samples, shuffler = {name: list[float]() for name in steps}, random.Random(0)
        for _ in range(_ROUNDS):
            for name in shuffler.sample(list(steps), len(steps)):
                samples[name].append(self._microseconds(steps[name]))
        times = {name: statistics.median(each) for name, each in samples.items()}
        for name, step in steps.items():
            self._summary.append(f"{name}, {times[name] / 1e3:.1f} ms and {self.peak_bytes(step) / 1e9:.2f} GB")
        return times

    def _microseconds(self, step: Call) -> float:
        start = time.perf_counter()
        step()
        synchronize(self.device)
        return (time.perf_counter() - start) * 1e6

    def note(self) -> str:
        return f"{'; '.join(self._summary)}."


def _plain_loss(x: Tensor, w: Tensor, label: Tensor) -> Tensor:
    return F.cross_entropy((x @ w.T).float(), label, reduction="sum")


def _liger_loss(chunk: int, *tensors: Tensor) -> Any:
    loss = importlib.import_module("liger_kernel.transformers.functional").liger_fused_linear_cross_entropy
    return loss(*tensors, reduction="sum", chunk_mem_const=chunk)


class LinearLoss(_Steps):
    def __init__(self, rows: int, vocabulary: int, width: int, device: str) -> None:
        torch.manual_seed(0)
        self._x = torch.randn(rows, width, device=device).bfloat16().requires_grad_()
        self._w = (torch.randn(vocabulary, width, device=device) * width**-0.5).bfloat16().requires_grad_()
        self._label = torch.randint(vocabulary, (rows,), device=device)
        losses: dict[str, Callable[..., Tensor]] = {
            OURS: functools.partial(linear_loss, kernels.cross_entropy),
            "`linear_cross_entropy`": lambda *tensors: kernels.linear_cross_entropy(*tensors).sum(),
            **{name: functools.partial(_liger_loss, chunk) for name, chunk in _LIGER_SETTINGS.items()},
            "torch.compile": torch.compile(_plain_loss),
        }
        super().__init__(device, {name: functools.partial(self._stepping, each) for name, each in losses.items()})

    def _stepping(self, loss: Callable[..., Tensor], _: Inputs) -> Call:
        return lambda: torch.autograd.grad(loss(self._x, self._w, self._label), (self._x, self._w))

    def check(self) -> None:
        if not (error := difference(self.run(OURS), self._stepping(_plain_loss, {})())) < 0.01:
            raise WrongResult(f"the gradients are off by {error:.3g}")


class TrainingStep(_Steps):
    """Forward, backward and AdamW, in bf16. Each contender trains a copy of one model on the same tokens."""

    def __init__(self, sizes: dict[str, Any], shape: tuple[int, int], steps: int, device: str) -> None:
        transformers = importlib.import_module("transformers")
        torch.manual_seed(0)
        with torch.device(device):
            self._model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes)).bfloat16().train()
        self._tokens, self._steps = torch.randint(sizes["vocab_size"], shape, device=device), steps
        changes: dict[str, Callable[[Any], Any]] = {
            OURS: _with_kdsl,
            **{name: functools.partial(_with_liger, chunk) for name, chunk in _LIGER_SETTINGS.items()},
            "Transformers": lambda model: model,
        }
        super().__init__(device, {name: functools.partial(self._trainer, each) for name, each in changes.items()})

    def _trainer(self, change: Callable[[Any], Any], _: Inputs) -> Call:
        forward = change(model := copy.deepcopy(self._model))
        optimiser = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)

        def step() -> Any:
            (loss := forward(input_ids=self._tokens, labels=self._tokens, use_cache=False).loss).backward()
            optimiser.step()
            optimiser.zero_grad()
            return loss.detach()

        return step

    def check(self) -> None:
        """Against the losses of the first peer."""
        names = list(self.contenders)[:2]
        trainers = (self.contenders[name]({}) for name in names)
        ours, theirs = (torch.stack([step() for _ in range(self._steps)]) for step in trainers)
        gap = float((ours - theirs).abs().max())
        story = f"Over {self._steps} steps the loss falls from {ours[0]:.3f} to {ours[-1]:.3f}"
        self._summary.append(f"{story}, and stays within {gap:.4f} of that with {names[1]}")
        if not difference([ours], [theirs]) < 0.01:
            raise WrongResult(self._summary[-1])


def _with_kdsl(model: Any) -> Any:
    return importlib.import_module("kdsl.integrations.transformers").patch(model, fused_loss=True)


def _with_liger(chunk: int, model: Any) -> Any:
    """Liger-Kernel changes Llama's module for the whole process, so the others' functions are put back each step."""
    modeling = vars(importlib.import_module("transformers.models.llama.modeling_llama"))
    own = dict(modeling)
    importlib.import_module("liger_kernel.transformers").apply_liger_kernel_to_llama(model=model)
    theirs = dict(modeling)
    modeling.update(own)
    model.register_forward_pre_hook(lambda *_: modeling.update(theirs))
    model.register_forward_hook(lambda *_: modeling.update(own))
    return functools.partial(model, chunk_mem_const=chunk)


def cases() -> Iterator[Case]:
    loss = functools.partial(LinearLoss, 8192, 128256, 4096)
    yield Case("Linear cross-entropy, 8192 × 128256 × 4096", "Loss over a vocabulary", (_LIGER,), loss)
    whole = functools.partial(TrainingStep, _LLAMA_3_2_1B, (4, 4096), 50)
    shallow = functools.partial(TrainingStep, _LLAMA_3_2_1B | {"num_hidden_layers": 1}, (4, 4096), 1)
    yield Case("Llama-3.2-1B, 4 × 4096 tokens", "Training step", (_LIGER,), whole, stand_in=shallow)
