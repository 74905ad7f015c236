"""The example decoder, at a tiny size."""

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


def test_generation_takes_the_best_token_each_time():
    model, prompt = llama.random_model(llama.TINY, "cpu"), [1, 2, 3]
    (chosen,) = llama.generate(model, [prompt], 3)
    for count, token in enumerate(chosen):
        logits = exact_logits(model, prompt + chosen[:count])
        assert logits[token] > logits.max() - 0.1
