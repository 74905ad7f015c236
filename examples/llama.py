"""A Llama 3 decoder whose every layer runs on generated kernels, over a paged cache. Its weights are random.

python -m examples.llama
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

import torch
from torch import Tensor

import kdsl
from kdsl import kernels


@dataclass(frozen=True)
class Config:
    """Llama-3-8B."""

    vocabulary: int = 128256
    width: int = 4096
    hidden: int = 14336
    layers: int = 32
    heads: int = 32
    kv_heads: int = 8
    head_size: int = 128
    positions: int = 8192
    rope_base: float = 500000.0
    eps: float = 1e-5
    page_size: int = 16


TINY = Config(vocabulary=96, width=64, hidden=80, layers=2, heads=4, kv_heads=2, head_size=16, positions=64)


class Layer(NamedTuple):
    attention_norm: Tensor
    qkv: Tensor
    out: Tensor
    mlp_norm: Tensor
    gate_up: Tensor
    down: Tensor


@dataclass(frozen=True)
class Model:
    config: Config
    embedding: Tensor
    layers: list[Layer]
    norm: Tensor
    head: Tensor
    rotations: Tensor  # for each position, cosines and then sines


def random_model(config: Config, device: str) -> Model:
    generator = torch.Generator(device).manual_seed(0)

    def normal(*shape: int, mean: float = 0, deviation: float) -> Tensor:
        return torch.empty(shape, dtype=torch.bfloat16, device=device).normal_(mean, deviation, generator=generator)

    def matrix(outputs: int, inputs: int) -> Tensor:
        return normal(outputs, inputs, deviation=inputs**-0.5)

    def norm() -> Tensor:
        return normal(config.width, mean=1, deviation=0.1)

    width, hidden, size = config.width, config.hidden, config.head_size
    layers = [
        Layer(
            norm(),
            matrix((config.heads + 2 * config.kv_heads) * size, width),
            matrix(width, config.heads * size),
            norm(),
            matrix(2 * hidden, width),
            matrix(width, hidden),
        )
        for _ in range(config.layers)
    ]
    angles = torch.outer(torch.arange(config.positions), config.rope_base ** (-torch.arange(0, size, 2) / size))
    rotations = torch.cat([angles.cos(), angles.sin()], 1).to(device)
    embedding = normal(config.vocabulary, width, deviation=1)
    return Model(config, embedding, layers, norm(), matrix(config.vocabulary, width), rotations)


def empty_cache(model: Model, pages: int) -> Tensor:
    """[layer, keys or values, page, slot, head, feature]"""
    config = model.config
    return model.head.new_empty(config.layers, 2, pages, config.page_size, config.kv_heads, config.head_size)


@dataclass(frozen=True)
class Batch:
    """Any mix of prefill and decode. Nothing in it is read on the host, so a CUDA graph can replay new contents."""

    tokens: Tensor
    positions: Tensor
    slots: Tensor  # where in the cache each token goes
    starts: Tensor  # where each sequence's tokens start, and then their count
    lengths: Tensor  # of each sequence, with these tokens
    table: Tensor  # the pages of each sequence
    last: Tensor  # each sequence's last token


def make_batch(model: Model, tokens: Sequence[Sequence[int]], cached: Sequence[int], table: Tensor) -> Batch:
    """From each sequence's new tokens, and the number that it has in the cache already."""
    page_size, counts = model.config.page_size, torch.tensor([len(each) for each in tokens])
    positions = torch.cat([torch.arange(old, old + len(new)) for old, new in zip(cached, tokens, strict=True)])
    pages = table.cpu()[torch.repeat_interleave(counts), positions // page_size].long()
    starts = torch.tensor([0, *counts.cumsum(0)])
    fields = (
        torch.tensor([*itertools.chain(*tokens)]),
        positions,
        pages * page_size + positions % page_size,
        starts.int(),
        (torch.tensor(cached) + counts).int(),
        table.int(),
        starts[1:] - 1,
    )
    return Batch(*(each.to(model.head.device) for each in fields))


def forward(model: Model, batch: Batch, cache: Tensor) -> Tensor:
    """Adds the batch to the cache, and gives the logits that follow each sequence."""
    config = model.config
    residual = model.embedding[batch.tokens]
    x = kernels.rms_norm(residual, model.layers[0].attention_norm, config.eps)
    next_norms = [*(layer.attention_norm for layer in model.layers[1:]), model.norm]
    for layer, (keys, values), next_norm in zip(model.layers, cache, next_norms, strict=True):
        x = _attention(model, layer, x, batch, keys, values)
        kernels.add_rms_norm(x, residual, layer.mlp_norm, config.eps)
        x = kernels.linear(kernels.gated_linear(x, layer.gate_up), layer.down)
        kernels.add_rms_norm(x, residual, next_norm, config.eps)
    logits: Tensor = kernels.linear(x if len(x) == len(batch.last) else x[batch.last], model.head)
    return logits


@functools.cache
def _own_kernels() -> ModuleType:
    """One launch where the stock `rope` and `kv_write` would take two."""
    return kdsl.load(Path(__file__).parent / "llama_specs/rotate_and_store.kspec")


def _attention(model: Model, layer: Layer, x: Tensor, batch: Batch, keys: Tensor, values: Tensor) -> Tensor:
    heads, kv_heads = model.config.heads, model.config.kv_heads
    qkv = kernels.linear(x, layer.qkv).view(len(x), heads + 2 * kv_heads, -1)
    q, k, v = qkv.split([heads, kv_heads, kv_heads], 1)
    _own_kernels().rotate_and_store(q, k, v, batch.positions, model.rotations, keys, values, batch.slots)
    mixed = kernels.paged_attention(q, keys, values, batch.starts, batch.lengths, batch.table)
    out: Tensor = kernels.linear(mixed.flatten(1), layer.out)
    return out


def generate(model: Model, prompts: Sequence[Sequence[int]], count: int) -> list[list[int]]:
    """Greedily: one step for all the prompts, then one for each further token."""
    pages = -(-(max(map(len, prompts)) + count) // model.config.page_size)
    table, cache = torch.arange(len(prompts) * pages).view(-1, pages), empty_cache(model, len(prompts) * pages)
    tokens, cached, chosen = prompts, [0] * len(prompts), []
    for _ in range(count):
        chosen.append(forward(model, make_batch(model, tokens, cached, table), cache).argmax(-1))
        cached = [old + len(new) for old, new in zip(cached, tokens, strict=True)]
        tokens = chosen[-1][:, None].tolist()
    return torch.stack(chosen, 1).tolist()


if __name__ == "__main__":
    llama = random_model(Config(), "cuda") if torch.cuda.is_available() else random_model(TINY, "cpu")
    print(*generate(llama, [[1, 2, 3, 4, 5], [6, 7]], 8), sep="\n")
