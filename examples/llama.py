"""A Llama 3 decoder, dense or MoE, that runs on generated kernels from token to token. Its weights are random.

python -m examples.llama [--moe]
"""

from __future__ import annotations

import argparse
import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

import torch
from torch import Tensor

import kdsl
from kdsl import kernels
from kdsl.integrations.moe import mix_experts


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
    experts: int = 0  # none in a dense model
    choices: int = 0  # of experts, for each token


TINY = Config(vocabulary=96, width=64, hidden=80, layers=2, heads=4, kv_heads=2, head_size=16, positions=64)
# Qwen3-30B-A3B's sizes, without its norms of queries and keys.
MOE = Config(vocabulary=151936, width=2048, hidden=768, layers=48, kv_heads=4, experts=128, choices=8)
TINY_MOE = replace(TINY, hidden=32, experts=4, choices=2)


class Layer(NamedTuple):
    attention_norm: Tensor
    qkv: Tensor
    out: Tensor
    mlp_norm: Tensor
    gate_up: Tensor  # these two have one matrix for each expert, if there are any
    down: Tensor
    router: Tensor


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

    def matrix(*shape: int) -> Tensor:
        return normal(*shape, deviation=shape[-1] ** -0.5)

    def norm() -> Tensor:
        return normal(config.width, mean=1, deviation=0.1)

    width, hidden, size = config.width, config.hidden, config.head_size
    experts = [config.experts] if config.experts else []
    layers = [
        Layer(
            norm(),
            matrix((config.heads + 2 * config.kv_heads) * size, width),
            matrix(width, config.heads * size),
            norm(),
            matrix(*experts, 2 * hidden, width),
            matrix(*experts, width, hidden),
            matrix(config.experts, width),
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
    residual = _own_kernels().take_rows(model.embedding, batch.tokens)
    x = kernels.rms_norm(residual, model.layers[0].attention_norm, config.eps)
    next_norms = [*(layer.attention_norm for layer in model.layers[1:]), model.norm]
    for layer, (keys, values), next_norm in zip(model.layers, cache, next_norms, strict=True):
        x = _attention(model, layer, x, batch, keys, values)
        kernels.add_rms_norm(x, residual, layer.mlp_norm, config.eps)
        x = feed_forward(config, layer, x)
        kernels.add_rms_norm(x, residual, next_norm, config.eps)
    last = x if len(x) == len(batch.last) else _own_kernels().take_rows(x, batch.last)
    logits: Tensor = kernels.linear(last, model.head)
    return logits


@functools.cache
def _own_kernels() -> ModuleType:
    return kdsl.load(*sorted((Path(__file__).parent / "llama_specs").glob("*.kspec")))


def feed_forward(config: Config, layer: Layer, x: Tensor) -> Tensor:
    if config.experts:
        ids, gates = kernels.softmax_routing(kernels.linear(x, layer.router), config.choices)
        return mix_experts(x, ids, gates, layer.gate_up, layer.down)
    out: Tensor = kernels.linear(kernels.gated_linear(x, layer.gate_up), layer.down)
    return out


def _attention(model: Model, layer: Layer, x: Tensor, batch: Batch, keys: Tensor, values: Tensor) -> Tensor:
    heads, kv_heads = model.config.heads, model.config.kv_heads
    qkv = kernels.linear(x, layer.qkv).view(len(x), heads + 2 * kv_heads, -1)
    q, k, v = qkv.split([heads, kv_heads, kv_heads], 1)
    # One launch, where the stock `rope` and `kv_write` would take two.
    _own_kernels().rotate_and_store(q, k, v, batch.positions, model.rotations, keys, values, batch.slots)
    mixed = kernels.paged_attention(q, keys, values, batch.starts, batch.lengths, batch.table)
    out: Tensor = kernels.linear(mixed.flatten(1), layer.out)
    return out


class Sampler(NamedTuple):
    """`kernels.sample`'s arguments. All but the seed have a value for each sequence."""

    seed: Tensor
    temperature: Tensor
    top_k: Tensor
    top_p: Tensor


def make_sampler(
    model: Model, sequences: int, seed: int = 0, temperature: float = 0, top_k: int = 0, top_p: float = 1
) -> Sampler:
    """A temperature of 0 is greedy, and a `top_k` of 0 keeps every token."""
    settings = ((temperature, torch.float32), (top_k, torch.int32), (top_p, torch.float32))
    tensors = (model.head.new_full((sequences,), value, dtype=dtype) for value, dtype in settings)
    return Sampler(torch.tensor([seed], device=model.head.device), *tensors)


def step(model: Model, batch: Batch, cache: Tensor, sampler: Sampler, following: Batch) -> Tensor:
    """Draws each sequence's next token, and makes `following` the batch that decodes it.

    That may be `batch` itself, so each replay of a CUDA graph of this function gives one more token.
    """
    chosen: Tensor = kernels.sample(forward(model, batch, cache), *sampler)
    updated = following.tokens, following.positions, following.slots, following.lengths
    _own_kernels().advance(chosen, following.table, *updated, sampler.seed, model.config.page_size)
    return chosen


def generate(
    model: Model, prompts: Sequence[Sequence[int]], count: int, sampler: Sampler | None = None
) -> list[list[int]]:
    """One step for all the prompts, then one for each further token. The host waits only at the end."""
    sampler = sampler or make_sampler(model, len(prompts))
    pages = -(-(max(map(len, prompts)) + count) // model.config.page_size)
    table, cache = torch.arange(len(prompts) * pages).view(-1, pages), empty_cache(model, len(prompts) * pages)
    prefill = make_batch(model, prompts, [0] * len(prompts), table)
    decode = make_batch(model, [each[-1:] for each in prompts], [len(each) - 1 for each in prompts], table)
    chosen = [step(model, decode if at else prefill, cache, sampler, decode) for at in range(count)]
    return torch.stack(chosen, 1).tolist()


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m examples.llama")
    parser.add_argument("--moe", action="store_true", help="with 128 experts, which take 61 GB on a GPU")
    whole, tiny = (MOE, TINY_MOE) if parser.parse_args().moe else (Config(), TINY)
    llama = random_model(whole, "cuda") if torch.cuda.is_available() else random_model(tiny, "cpu")
    drawing = make_sampler(llama, 2, temperature=0.7, top_k=50, top_p=0.9)
    print(*generate(llama, [[1, 2, 3, 4, 5], [6, 7]], 8, drawing), sep="\n")
