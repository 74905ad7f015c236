"""Gradients that go to the points which a sort or a long top-k has picked."""

import pytest
import torch

from kdsl.gradients import with_gradients
from kdsl.semantics import load_text
from kdsl.transforms.selection import selections_in
from tests.gradients.test_in_use import assert_same_gradients, leaves

SPEC = """
kernel long_top(z: f32[M, N], const K = 20) -> (y: f32[M, K]):
    y[m, r] = maximum(top(n: z[m, n], r), 0)

kernel expert_choice(z: f32[M, N], const K = 17) -> (y: f32[N, K]):
    y[n, r] = top(m: exp(z[m, n] - logsumexp(n: z[m, n])), r)

kernel sparsemax(z: f32[M, N]) -> (y: f32[M, N]):
    y[m, n] = maximum(z[m, n] - max(k < N: (sum(r <= k: top(n: z[m, n], r)) - 1) / (k + 1)), 0)

kernel ranking(z: f32[M, N]) -> (y: f32[M]):
    let ranked[r] = z[m, argtop(n: sin(9 * z[m, n]), r)]
    y[m] = sum(i < N: logsumexp(j in i..N: ranked[j]) - ranked[i])

kernel after_the_best(z: f32[M, N]) -> (y: f32[M]):
    let best = argtop(n: z[m, n], 0)
    y[m] = sum(j in best..best + 2: z[m, j % N] ** 2)

grad long_top
grad expert_choice
grad sparsemax
grad ranking
grad after_the_best
"""


def sparsemax(z):
    totals = z.sort(descending=True).values.cumsum(1)
    return (z - ((totals - 1) / torch.arange(1, z.shape[1] + 1, device=z.device)).amax(1, keepdim=True)).relu()


def ranking(z):
    ranked = z.gather(1, (9 * z).sin().argsort(descending=True))
    return (ranked.flip(1).logcumsumexp(1).flip(1) - ranked).sum(1)


def after_the_best(z):
    best = z.argmax(1, keepdim=True)
    return z.gather(1, torch.cat([best, (best + 1) % z.shape[1]], 1)).square().sum(1)


MODELS = {
    "long_top": lambda z: z.topk(20).values.relu(),
    "expert_choice": lambda z: z.softmax(1).T.topk(17).values,
    "sparsemax": sparsemax,
    "ranking": ranking,
    "after_the_best": after_the_best,
}


@pytest.mark.parametrize("name", MODELS)
def test_they_are_pytorchs(build, device, name):
    (z,) = leaves(device, (19, 23))
    assert_same_gradients(getattr(build(SPEC).module, name)(z), MODELS[name](z), [z])


def test_the_backward_selects_nothing_again_and_is_deterministic_where_picks_cannot_collide():
    program = with_gradients(load_text(SPEC))
    assert not any(selections_in(program.kernel(f"{name}_backward").equations) for name in MODELS)
    may_collide = [name for name in MODELS if any(step.scatters for step in program.kernel(name).derived.steps)]
    assert may_collide == ["expert_choice", "after_the_best"]
