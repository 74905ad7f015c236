"""An MoE layer, an MoE model's decode step with sampling, and a patched Llama's training step. They need 75 GB."""

import copy
import functools
import importlib
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from benchmarks import decoder, plain_llama
from benchmarks.contest import OURS, Call, Case, Contest, Inputs, WrongResult, difference, synchronize
from examples import llama
from kdsl import kernels

_COMPILED, _VLLM, _LIGER = "torch.compile", "vLLM", "Liger-Kernel"
_TEMPERATURE, _TOP_K, _TOP_P = 0.7, 50, 0.9
_LLAMA_3_2_1B = {
    "vocab_size": 128256, "hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16,
    "num_attention_heads": 32, "num_key_value_heads": 8, "tie_word_embeddings": True,
}  # fmt: skip


class ExpertLayer(Contest):
    """From the router's matmul to the weighted sum."""

    def __init__(self, config: llama.Config, tokens: int, device: str) -> None:
        self._config, (self._layer,) = config, llama.random_model(replace(config, layers=1), device).layers
        self._x = torch.randn(tokens, config.width, generator=torch.Generator().manual_seed(0)).to(self._layer.down)
        compiled = torch.compile(plain_llama.feed_forward, fullgraph=True, dynamic=False)
        contenders = {OURS: self._running(llama.feed_forward), _COMPILED: self._running(compiled), _VLLM: self._vllm}
        super().__init__(device, {}, contenders)
        self.uncompared = (_COMPILED, _VLLM)  # their bf16 logits round differently, so some tokens get other experts

    def _running(self, function: Callable[..., Tensor]) -> Callable[[Inputs], Call]:
        return lambda _: functools.partial(function, self._config, self._layer, self._x)

    def _vllm(self, _: Inputs) -> Call:
        moe, layer, x = importlib.import_module("vllm.model_executor.layers.fused_moe"), self._layer, self._x

        def call() -> Any:
            gates, ids, *_ = moe.fused_topk(x, x @ layer.router.T, self._config.choices, renormalize=True)
            return moe.fused_experts(x, layer.gate_up, layer.down, gates, ids)

        return call

    def check(self) -> None:
        exact = plain_llama.feed_forward(
            self._config, llama.Layer(*(each.float() for each in self._layer)), self._x.float()
        )
        for name in self.contenders:
            errors = (self.run(name)[0] - exact).norm(dim=1) / exact.norm(dim=1)
            if not errors.median() < 0.02:
                raise WrongResult(f"half of {name}'s tokens are off by {errors.median():.3g} or more")


def _plain_sample(logits: Tensor) -> Tensor:
    best, ids = (logits.float() / _TEMPERATURE).topk(min(_TOP_K, logits.shape[1]))
    weights = best.softmax(-1)
    weights = weights * (weights.cumsum(-1) - weights < _TOP_P)
    return ids.gather(1, (weights / torch.empty_like(weights).exponential_()).argmax(-1, keepdim=True))


class SampledStep(decoder.Step):
    """Each decoder also draws its tokens, but is checked by its logits."""

    def __init__(self, config: llama.Config, scenario: decoder.Scenario, device: str) -> None:
        super().__init__(config, scenario, device)
        sampler = llama.make_sampler(self._model, scenario.sequences, 0, _TEMPERATURE, _TOP_K, _TOP_P)
        ours, theirs = (lambda logits: kernels.sample(logits, *sampler)), torch.compile(_plain_sample, fullgraph=True)
        for name, contender in self.contenders.items():
            self.contenders[name] = functools.partial(self._drawing, contender, ours if name == OURS else theirs)
        # A step reads only the experts that some token has chosen.
        unread = (1 - config.choices / config.experts) ** scenario.sequences
        self.copied -= int(unread * sum(each.gate_up.nbytes + each.down.nbytes for each in self._model.layers))

    @staticmethod
    def _drawing(contender: Callable[[Inputs], Call], draw: Callable[[Tensor], Tensor], inputs: Inputs) -> Call:
        forward = contender(inputs)

        def call() -> Any:
            draw(logits := forward())
            return logits

        return call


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
    for tokens in (1, 64, 4096):
        build = functools.partial(ExpertLayer, llama.MOE, tokens)
        yield Case(f"MoE layer, {tokens} tokens", "Qwen3-30B-A3B's MoE layer", (_COMPILED, _VLLM), build)
    for scenario in (decoder.Scenario(1, 1, 2048), decoder.Scenario(32, 1, 1024)):
        configs = llama.MOE, replace(llama.MOE, layers=1)
        whole, one_layer = (functools.partial(SampledStep, each, scenario) for each in configs)
        yield Case(f"MoE {scenario}", "Qwen3-30B-A3B's decode step", (_COMPILED,), whole, stand_in=one_layer)
    training, shallow = (
        functools.partial(TrainingStep, _LLAMA_3_2_1B | {"num_hidden_layers": layers}, (4, 4096), 50)
        for layers in (16, 1)
    )
    yield Case("Llama-3.2-1B, 4 × 4096 tokens", "Training step", (_LIGER,), training, stand_in=shallow)
