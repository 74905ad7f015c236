"""The sampler's distribution, the routers' gradients, and the experts of one token."""

import pytest
import torch

from kdsl.integrations.moe import mix_experts
from tests.building import on, stock
from tests.schedules.select.support import INF, NAN, results
from tests.stock_models import MODELS

DRAWS, SPACING = 1024, 20  # the tokens lie in two of the sampler's groups
LOGITS = torch.tensor([0.5, 2.0, -1.0, 1.0, -INF, 1.0, 0.0, 3.0, -0.5])
# Settings, and the tokens that they keep.
REQUESTS = [
    ({}, [0, 1, 2, 3, 5, 6, 7, 8]),
    ({"temperature": 2.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0}, [0, 1, 2, 3, 5, 6, 7, 8]),
    ({"top_k": 3}, [1, 3, 5, 7]),  # the third has an equal
    ({"top_p": 0.7}, [1, 7]),
    ({"temperature": 3.0, "top_k": 5, "top_p": 0.85}, [1, 3, 5, 7]),
    ({"temperature": 2.0, "min_p": 0.25}, [0, 1, 3, 5, 7]),
]


def requests(count, **settings):
    types = {name: torch.int32 if name == "top_k" else torch.float32 for name in settings}
    return {name: torch.full((count,), value, dtype=types[name]) for name, value in settings.items()}


@pytest.mark.parametrize(("settings", "kept"), REQUESTS)
@pytest.mark.sampled(4)
def test_tokens_are_drawn_with_their_probabilities(device, settings, kept):
    logits = torch.full((DRAWS, SPACING * len(LOGITS)), -INF)
    logits[:, ::SPACING] = LOGITS
    inputs = {"logits": logits, "seed": torch.tensor(7), **requests(DRAWS, **settings)}
    (got,) = results(stock(), "sample", device, inputs, ["row"]).values()
    assert got["token"].unique().tolist() == [SPACING * each for each in kept]
    counts = (got["token"] // SPACING).bincount()
    expected = (LOGITS[kept] / settings.get("temperature", 1)).softmax(0) * DRAWS
    chi_square = ((counts[kept] - expected) ** 2 / expected).sum()
    assert torch.special.gammaincc(torch.tensor((len(kept) - 1) / 2), chi_square / 2) > 1e-3


def test_every_method_draws_the_same_tokens_from_a_long_row(device):
    logits = 3 * torch.randn(4, 2103, generator=torch.Generator().manual_seed(0)).bfloat16()
    inputs = {"logits": logits, "seed": torch.tensor(2**40 + 3), "temperature": torch.tensor([0.7, 0.0, 5.0, 9.0])}
    inputs |= {"top_k": torch.tensor([50, 50, 0, 2000]).int(), "top_p": torch.tensor([0.9, 0.9, 0.5, 1.0])}
    wanted = MODELS["sample"](**inputs)["token"]
    assert wanted[1] == logits[1].argmax()
    for variant, got in results(stock(), "sample", device, inputs, ["row", "filtered", "radix"]).items():
        assert torch.equal(got["token"], wanted), variant


def test_a_row_with_no_distribution_still_gives_a_token(device):
    logits = torch.tensor([[0, INF, 1, INF], [-INF] * 4, [0, 1, NAN, 2]])
    inputs = {"logits": logits, "seed": torch.tensor(0), **requests(3, top_k=2, top_p=0.9, min_p=0.1)}
    assert stock().module.sample(**on(device, inputs)).tolist() == [1, 0, 2]


def test_one_token_gets_from_its_experts_what_it_would_in_a_batch(device):
    generator = torch.Generator().manual_seed(0)
    shapes = {"x": (2, 40), "gate": (2, 3), "gate_up": (5, 2 * 12, 40), "down": (5, 40, 12), "down_bias": (5, 40)}
    inputs = {name: torch.randn(shape, generator=generator) / 4 for name, shape in shapes.items()}
    inputs = on(device, inputs | {"ids": torch.tensor([[4, 7, 0], [1, 4, 2]])})  # 7 is no expert's
    first = {name: inputs[name][:1] for name in ("x", "ids", "gate")}
    torch.testing.assert_close(mix_experts(**inputs | first), mix_experts(**inputs)[:1], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("normalise", [True, False])
@pytest.mark.parametrize("name", ["softmax_routing", "sigmoid_routing", "grouped_routing"])
def test_a_router_trains(device, name, normalise):
    logits, upstream = (torch.randn(5, size, generator=torch.Generator().manual_seed(size)) for size in (24, 3))
    ours, theirs = logits.to(device, copy=True).requires_grad_(), logits.clone().requires_grad_()
    _, gates = getattr(stock().module, name)(ours, K=3, normalise=normalise)
    gates.backward(upstream.to(device))
    MODELS[name](theirs, K=3, normalise=normalise)["gates"].backward(upstream)
    torch.testing.assert_close(ours.grad.cpu(), theirs.grad)
