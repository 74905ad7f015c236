"""A mask that compares a row's scores with one of them must keep that one, however the scores are rounded."""

import pytest
import torch

TOP_KEYS = """
    kernel f<T: float>(q: T[L, D], k: T[L, D], v: T[L, D]) -> (o: T[L, D]):
        let s = sum(d: q[i, d] * k[j, d]) / sqrt(D)
        o[i, e] = attend(j <= i if s >= top(j <= i: s, 1): s, v[j, e])

    grad f -> (v)
"""
AUTOENCODER = """
    kernel f(x: f32[M, D], w: f32[F, D], decoder: f32[F, D]) -> (y: f32[M, D]):
        let z = sum(k: x[m, k] * w[u, k])
        y[m, d] = sum(u if z >= top(u: z, 2): z * decoder[u, d])

    grad f
"""


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_the_backward_sees_the_keys_that_the_forward_kept(build, device, dtype):
    torch.manual_seed(0)
    q, k = torch.randn(2, 33, 64, dtype=dtype, device=device)
    v = torch.eye(33, 64, dtype=dtype, device=device, requires_grad=True)
    weights = build(TOP_KEYS).module.f(q, k, v)
    weights.backward(v.detach())
    assert (weights > 0).sum() == 2 * 33 - 1
    assert torch.equal(v.grad[:, :33].T > 0, weights[:, :33] > 0)


def test_a_top_k_mask_between_two_matmuls(build, device):
    def plain(x, w, decoder):
        z = x @ w.T
        return (z * (z >= z.topk(3).values[:, -1:])) @ decoder

    def with_gradients(function, *inputs):
        y = function(*inputs)
        return y, *torch.autograd.grad(y.square().sum(), inputs)

    torch.manual_seed(0)
    inputs = [torch.randn(rows, 40, device=device, requires_grad=True) for rows in (19, 37, 37)]
    found, expected = (with_gradients(each, *inputs) for each in (build(AUTOENCODER).module.f, plain))
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=0.1)
    build(AUTOENCODER).check("f", dict(zip(("x", "w", "decoder"), map(torch.detach, inputs), strict=True)))
