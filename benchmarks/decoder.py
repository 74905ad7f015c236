"""A step of the example Llama-3-8B decoder against plain PyTorch under torch.compile. It needs 48 GB."""

import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend

from benchmarks import plain_llama
from benchmarks.contest import OURS, Call, Case, Contest, Inputs, WrongResult, difference
from examples import llama

_PEER = "torch.compile"
_BACKENDS = {"FlashAttention-2": SDPBackend.FLASH_ATTENTION, "cuDNN": SDPBackend.CUDNN_ATTENTION}
_LARGEST_ERROR = 0.15  # of the peer's logits


@dataclass(frozen=True)
class Scenario:
    sequences: int
    tokens: int  # new in each sequence: all of it, or one
    length: int

    def __str__(self) -> str:
        return f"decode, {self.sequences} × {self.length}" if self.tokens == 1 else f"prefill, {self.length}"


_SCENARIOS = (Scenario(1, 1, 2048), Scenario(32, 1, 2048), Scenario(1, 4096, 4096))


class Step(Contest):
    """One step of each decoder, over caches with the same random contents. The pages are shuffled."""

    def __init__(self, config: llama.Config, scenario: Scenario, device: str) -> None:
        super().__init__(device, {}, {OURS: lambda _: self._ours})
        torch.manual_seed(0)
        table = torch.randperm(scenario.sequences * scenario.length // config.page_size).view(scenario.sequences, -1)
        tokens = torch.randint(config.vocabulary, (scenario.sequences, scenario.tokens))
        cached = [scenario.length - scenario.tokens] * scenario.sequences
        self._model, self._tokens = llama.random_model(config, device), tokens.to(device)
        self._batch = llama.make_batch(self._model, tokens.tolist(), cached, table)
        self._paged = llama.empty_cache(self._model, table.numel()).normal_()
        self._dense = [(self._unpaged(keys), self._unpaged(values)) for keys, values in self._paged]
        self._read = sum(each.nbytes for each in (self._paged, self._model.head, *itertools.chain(*self._model.layers)))
        is_decode = scenario.tokens == 1
        for name, packed in itertools.product(_BACKENDS, (False, True) if is_decode else (False,)):
            peer = functools.partial(self._compiled, _BACKENDS[name], packed)
            self.contenders[f"{_PEER}: {name}{', packed GQA' * packed}"] = peer
        self.uncompared, self.copied = list(self.contenders), self._read * is_decode

    def _unpaged(self, pages: Tensor) -> Tensor:
        return pages[self._batch.table].flatten(1, 2).transpose(1, 2).contiguous()

    def _ours(self) -> Tensor:
        return llama.forward(self._model, self._batch, self._paged)

    def _compiled(self, backend: SDPBackend, packed: bool, _: Inputs) -> Call:
        """One compile serves every layer. The graph that replays them removes the cost of calling each."""
        compiler = functools.partial(torch.compile, fullgraph=True, dynamic=False)
        layer = functools.partial(compiler(plain_llama.layer_forward), backend=backend, packed=packed)
        parts = layer, compiler(plain_llama.head_forward)
        return functools.partial(plain_llama.forward, self._model, self._tokens, self._dense, parts=parts)

    def measure_errors(self) -> None:
        exact = plain_llama.forward(self._model, self._tokens, self._dense, torch.float32)
        self._errors = {name: difference(self.run(name), [exact]) for name in self.contenders}

    def check(self) -> None:
        """Both round to bf16 at every step, in different places, so each is judged by its distance from f32."""
        self.measure_errors()
        ours, *theirs = self._errors.values()
        if not theirs or not all(ours / 2 <= each < _LARGEST_ERROR for each in theirs):
            raise WrongResult(f"the logits' errors are {self._errors}; not run: {self.not_run}")

    def figures(self) -> dict[str, str]:
        """Pairs of kdsl's and the least of the peer's."""
        held = self._read + self._model.embedding.nbytes + self._model.rotations.nbytes
        peak, *peaks = (held + self.peak_bytes(each(self.inputs)) for each in self.contenders.values())
        error, *errors = self._errors.values()
        return {
            "Peak MiB": f"{peak / 2**20:.0f} / {min(peaks) / 2**20:.0f}",
            "Logit error": f"{error:.1%} / {min(errors):.1%}",
        }


def cases() -> Iterator[Case]:
    config = llama.Config()
    for scenario in _SCENARIOS:
        whole, one_layer = (functools.partial(Step, each, scenario) for each in (config, replace(config, layers=1)))
        label = f"Llama-3-8B {scenario}"
        yield Case(label, label, (_PEER,), whole, stand_in=one_layer)
