"""Derived gradients as a model uses them: through the generated kernels, in eager mode and compiled."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from kdsl.runtime.kernel import Kernel, registered
from tests.building import build_text

SPEC = """
kernel mix<T: float>(q: T[G * R, L, D], k: T[G, L, D], v: T[G, L, D], const with_lse = false) -> (
    o: T[G * R, L, D], lse: f32[G * R, L] if with_lse
):
    let s = sum(d: q[h, i, d] * k[h // R, j, d]) / sqrt(D)
    o[h, i, e] = attend(j <= i: s, v[h // R, j, e])
    lse[h, i] = logsumexp(j <= i: s)

kernel loss(z: f32[*M, V], label: i64[*M] in 0..V, heat: f32[]?, least: f32 = 1 / V) -> (y: f32[*M]):
    y[m] = least * (logsumexp(v: z[m, v] / (heat ?? 1)) - z[m, label[m]])

kernel lookup(table: f32[V, D], ids: i64[N] in 0..V, gain: f32[D], unused: f32[N]) -> (y: f32[N, D]):
    y[t, d] = table[ids[t], d] * gain[d] + detach(unused[t])

kernel total(x: f32[M, N], w: f32[N]) -> (y: f32[M]):
    y[m] = sum(n: x[m, n] + w[n] ** 2)

grad mix
grad loss
grad lookup
grad total -> (x)
"""


@pytest.fixture(scope="module")
def package(tmp_path_factory):
    return build_text(SPEC, tmp_path_factory.mktemp("derived") / "derived").module


@pytest.fixture
def ran():
    """The kernels that are called, each with its options."""
    calls = []
    with registered(lambda kernel, arguments: calls.append((kernel.name, *arguments[2])), Kernel.checks):
        yield calls


def leaves(device, *shapes):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator).to(device).requires_grad_() for shape in shapes]


def assert_same_gradients(found, wanted, inputs):
    torch.testing.assert_close(found, wanted, atol=1e-4, rtol=1e-4)
    weights = torch.linspace(-1, 2, found.numel(), device=found.device).view(found.shape)
    gradients = (torch.autograd.grad((each * weights).sum(), inputs) for each in (found, wanted))
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


def attention(q, k, v):
    return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)


def cross_entropy(z, label, heat):
    return ((z / heat).logsumexp(-1) - z.gather(-1, label[..., None])[..., 0]) / z.shape[-1]


def test_attention_trains_and_returns_only_what_was_asked_for(package, device, ran):
    q, k, v = inputs = leaves(device, (4, 19, 16), (2, 19, 16), (2, 19, 16))
    assert_same_gradients(package.mix(q, k, v), attention(q, k, v), inputs)
    assert ("mix", True) in ran
    assert [name for name, *_ in ran if "backward" in name] == [f"mix_backward_{x}" for x in ("delta", "dq_dk_dv")]


def test_a_loss_on_the_logsumexp_alone(package, device):
    q, k, v = leaves(device, (2, 9, 16), (2, 9, 16), (2, 9, 16))
    scores = (q @ k.mT / 4).masked_fill(torch.ones(9, 9, device=device).triu(1).bool(), -torch.inf)
    assert_same_gradients(package.mix(q, k, v, with_lse=True)[1], scores.logsumexp(-1), [q, k])


def test_only_the_gradients_that_are_needed_are_worked_out(package, device, ran):
    q, k, v = leaves(device, (2, 9, 16), (2, 9, 16), (2, 9, 16))
    assert_same_gradients(package.mix(q.detach(), k.detach(), v), attention(q, k, v), [v])
    assert ran[-1] == ("mix_backward_dq_dk_dv", False, False, False, True)


def test_nothing_is_saved_without_a_gradient(package, device, ran):
    (z,), label = leaves(device, (3, 11)), torch.tensor([1, 0, 7], device=device)
    with torch.no_grad():
        plain = package.loss(z, label)
    assert {*ran} == {("loss",)}
    assert torch.equal(package.loss(z, label), plain)
    assert ran[-1] == ("loss_forward",)


def test_an_input_whose_values_the_backward_does_not_read_is_not_kept(package, device):
    x, w = leaves(device, (3, 5), (5,))
    y = package.total(x, w.detach())
    assert y.grad_fn.saved_tensors == ()
    assert torch.equal(torch.autograd.grad(y.sum(), x)[0], torch.ones_like(x))
    with pytest.raises(RuntimeError, match=r"total has no backward for 'w'.*grad total -> "):
        package.total(x, w).sum().backward()


@pytest.mark.parametrize(
    "wrap",
    [
        lambda f: f,
        lambda f: torch.compile(f, fullgraph=True, dynamic=True, backend="aot_eager"),
        lambda f: lambda *args: checkpoint(f, *args, use_reentrant=False),
    ],
    ids=["eager", "compiled", "checkpointed"],
)
def test_leading_dimensions_a_default_and_a_scalar_in_a_tensor(package, device, wrap):
    z, heat = leaves(device, (2, 3, 11), ())
    label = torch.tensor([[1, 0, 7], [10, 3, 3]], device=device)
    found = wrap(lambda z, heat: package.loss(z * 2, label, heat.exp()))(z, heat)
    assert_same_gradients(found, cross_entropy(z * 2, label, heat.exp()), [z, heat])


def test_compiled_attention(package, device):
    inputs = leaves(device, (4, 9, 16), (2, 9, 16), (2, 9, 16))
    compiled = torch.compile(lambda *args: package.mix(*args), fullgraph=True, backend="aot_eager")
    assert_same_gradients(compiled(*inputs), attention(*inputs), inputs)


def test_torch_func(package, device):
    (z,), label = leaves(device, (3, 11)), torch.tensor([1, 0, 7], device=device)
    found = torch.func.grad(lambda z: package.loss(z, label).sum())(z.detach())
    torch.testing.assert_close(found, torch.autograd.grad(cross_entropy(z, label, 1).sum(), z)[0])


def test_a_second_derivative_is_refused(package, device):
    (z,), label = leaves(device, (3, 11)), torch.tensor([1, 0, 7], device=device)
    (first,) = torch.autograd.grad(package.loss(z, label).sum(), z, create_graph=True)
    with pytest.raises(RuntimeError, match="loss has gradients of the first order only"):
        first.square().sum().backward()


def test_a_gather_and_a_detached_input(package, device):
    table, gain, unused = leaves(device, (5, 7), (7,), (4,))
    ids = torch.tensor([3, 0, 3, 4], device=device)
    found, wanted = package.lookup(table, ids, gain, unused), table[ids] * gain + unused[:, None]
    assert_same_gradients(found, wanted, [table, gain])
    assert not torch.autograd.grad(package.lookup(table, ids, gain, unused).sum(), unused)[0].any()


def test_deterministic_mode_refuses_only_a_scatter(package, device):
    table, gain, unused = leaves(device, (5, 7), (7,), (4,))
    y = package.lookup(table, torch.tensor([3, 0, 3, 4], device=device), gain, unused).sum()
    q, k, v = inputs = leaves(device, (2, 9, 16), (2, 9, 16), (2, 9, 16))
    o = package.mix(q, k, v)
    torch.use_deterministic_algorithms(True)
    try:
        assert all(each.isfinite().all() for each in torch.autograd.grad(o.sum(), inputs))
        with pytest.raises(RuntimeError, match="the backward of lookup is not deterministic"):
            y.backward()
    finally:
        torch.use_deterministic_algorithms(False)


def test_a_product_whose_terms_are_all_one_value(device, tmp_path):
    text = "kernel power(x: f32[N], c: f32[]) -> (y: f32[N]):\n    y[n] = x[n] + prod(p <= n: c)\ngrad power -> (c)"
    (c,) = leaves(device, ())
    found = build_text(text, tmp_path / "power").module.power(torch.zeros(4, device=device), c)
    assert_same_gradients(found, c.expand(4).cumprod(0), [c])
