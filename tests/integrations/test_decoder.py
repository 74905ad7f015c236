"""The example decoder, at a tiny size."""

from dataclasses import replace

import pytest
import torch

import kdsl
from benchmarks import plain_llama
from examples import llama


def exact_logits(model, tokens):
    """Of one whole sequence, with no cache from an earlier step."""
    shape = (1, model.config.kv_heads, len(tokens), model.config.head_size)
    cache = [(model.head.new_empty(shape), model.head.new_empty(shape)) for _ in model.layers]
    return plain_llama.forward(model, torch.tensor([tokens], device=model.head.device), cache, torch.float32)[0]


def test_a_mix_of_prefill_and_decode_matches_plain_pytorch(device):
    model, table = llama.random_model(llama.TINY, device), torch.tensor([[3, 0], [1, 2]])
    first, second, cache = list(range(1, 18)), [40, 41, 42, 43, 44], llama.empty_cache(model, 4).fill_(torch.nan)
    with kdsl.checked():
        llama.forward(model, llama.make_batch(model, [first[:16], second[:2]], [0, 0], table), cache)
        got = llama.forward(model, llama.make_batch(model, [first[16:], second[2:]], [16, 2], table), cache)
    wanted = torch.stack([exact_logits(model, each) for each in (first, second)])
    torch.testing.assert_close(got.float(), wanted, rtol=0, atol=0.1)


@pytest.mark.parametrize("config", [llama.TINY, replace(llama.TINY_MOE, layers=1, page_size=4)])
def test_generation_takes_the_best_token_each_time(config):
    model, prompt = llama.random_model(config, "cpu"), [1, 2, 3]
    (chosen,) = llama.generate(model, [prompt], 3)
    for count, token in enumerate(chosen):
        logits = exact_logits(model, prompt + chosen[:count])
        assert logits[token] > logits.max() - 0.1


def test_sampling_draws_among_the_best_tokens_with_a_new_seed_each_step():
    model, prompts = llama.random_model(replace(llama.TINY, layers=1), "cpu"), [[1, 2]] * 3
    sampler = llama.make_sampler(model, 3, seed=5, temperature=50, top_k=4)
    drawn = llama.generate(model, prompts, 2, sampler)
    assert sampler.seed.item() == 7
    assert len(set(map(tuple, drawn))) > 1
    for first, second in drawn:
        for token, logits in ((first, exact_logits(model, [1, 2])), (second, exact_logits(model, [1, 2, first]))):
            assert logits[token] > logits.topk(4).values[-1] - 0.1


@pytest.mark.gpu
def test_each_replay_of_a_cuda_graph_decodes_one_more_token():
    model, table = llama.random_model(llama.TINY_MOE, "cuda"), torch.tensor([[0]])
    wanted = llama.generate(model, [[1]], 5, llama.make_sampler(model, 1, temperature=1))
    batch, cache = llama.make_batch(model, [[1]], [0], table), llama.empty_cache(model, 1)
    sampler, graph = llama.make_sampler(model, 1, temperature=1), torch.cuda.CUDAGraph()
    got = llama.step(model, batch, cache, sampler, batch).tolist()
    with torch.cuda.graph(graph):
        chosen = llama.step(model, batch, cache, sampler, batch)
    for _ in range(4):
        graph.replay()
        got += chosen.tolist()
    assert [got] == wanted
