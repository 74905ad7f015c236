"""An MoE layer, and an MoE model's decode step with sampling. They need 75 GB."""

import functools
import importlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from benchmarks import decoder, plain_llama
from benchmarks.contest import OURS, Call, Case, Contest, Inputs, WrongResult
from examples import llama
from kdsl import kernels

_COMPILED, _VLLM = "torch.compile", "vLLM"
_TEMPERATURE, _TOP_K, _TOP_P = 0.7, 50, 0.9


class ExpertLayer(Contest):
    """From the router's matmul to the weighted sum."""

    def __init__(self, config: llama.Config, tokens: int, device: str) -> None:
        self._config, (self._layer,) = config, llama.random_model(replace(config, layers=1), device).layers
        x = torch.randn(tokens, config.width, generator=torch.Generator().manual_seed(0)).to(self._layer.down)
        compiled = torch.compile(plain_llama.feed_forward, fullgraph=True, dynamic=False)
        contenders = {OURS: self._running(llama.feed_forward), _COMPILED: self._running(compiled), _VLLM: self._vllm}
        super().__init__(device, {"x": x}, contenders)
        self.uncompared = (_COMPILED, _VLLM)  # their bf16 logits round differently, so some tokens get other experts

    def _running(self, function: Callable[..., Tensor]) -> Callable[[Inputs], Call]:
        return lambda inputs: functools.partial(function, self._config, self._layer, inputs["x"])

    def input_sets(self) -> Sequence[Inputs]:
        """Few tokens must choose other experts in each call, or those would stay in L2."""
        count = self._config.experts // self._config.choices // len(self.inputs["x"])
        return [{"x": self.inputs["x"].roll(shift, 1)} for shift in range(max(count, 2))]

    def _vllm(self, inputs: Inputs) -> Call:
        moe, layer, x = importlib.import_module("vllm.model_executor.layers.fused_moe"), self._layer, inputs["x"]

        def call() -> Any:
            gates, ids, *_ = moe.fused_topk(x, x @ layer.router.T, self._config.choices, renormalize=True)
            return moe.fused_experts(x, layer.gate_up, layer.down, gates, ids)

        return call

    def check(self) -> None:
        """By the median token, since a near tie may send one to another expert."""
        sets, weights = self.input_sets(), llama.Layer(*(each.float() for each in self._layer))
        exact = plain_llama.feed_forward(self._config, weights, torch.cat([each["x"] for each in sets]).float())
        for name, contender in self.contenders.items():
            got = torch.cat([contender(each)() for each in sets])
            errors = (got - exact).norm(dim=1) / exact.norm(dim=1)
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
        self._config, self._scenario = config, scenario
        sampler = llama.make_sampler(self._model, scenario.sequences, 0, _TEMPERATURE, _TOP_K, _TOP_P)
        ours, theirs = (lambda logits: kernels.sample(logits, *sampler)), torch.compile(_plain_sample, fullgraph=True)
        for name, contender in self.contenders.items():
            self.contenders[name] = functools.partial(self._drawing, contender, ours if name == OURS else theirs)
        # A step reads only the experts that some token has chosen.
        unread = (1 - config.choices / config.experts) ** scenario.sequences
        self.copied -= int(unread * sum(each.gate_up.nbytes + each.down.nbytes for each in self._model.layers))

    def check(self) -> None:
        """Of one layer. Through many, rounding sends a token to other experts, and every decoder's logits go astray."""
        if self._config.layers == 1:
            return super().check()
        (shallow := SampledStep(replace(self._config, layers=1), self._scenario, self.device)).warm_up()
        shallow.check()
        return self.measure_errors()

    @staticmethod
    def _drawing(contender: Callable[[Inputs], Call], draw: Callable[[Tensor], Tensor], inputs: Inputs) -> Call:
        forward = contender(inputs)

        def call() -> Any:
            draw(logits := forward())
            return logits

        return call


def cases() -> Iterator[Case]:
    for tokens in (1, 64, 4096):
        build = functools.partial(ExpertLayer, llama.MOE, tokens)
        yield Case(f"MoE layer, {tokens} tokens", "Qwen3-30B-A3B's MoE layer", (_COMPILED, _VLLM), build)
    for scenario in (decoder.Scenario(1, 1, 2048), decoder.Scenario(32, 1, 1024)):
        configs = llama.MOE, replace(llama.MOE, layers=1)
        whole, one_layer = (functools.partial(SampledStep, each, scenario) for each in configs)
        yield Case(f"MoE {scenario}", "Qwen3-30B-A3B's decode step", (_COMPILED,), whole, stand_in=one_layer)
