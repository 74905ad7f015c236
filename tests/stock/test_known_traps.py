"""Small inputs of the kinds that break hand-written kernels, in every variant."""

import itertools
import math
from contextlib import contextmanager

import pytest
import torch

from kdsl.runtime import Kernel, configs
from kdsl.runtime.internals import gpu
from tests.building import on, stock
from tests.schedules.contract.support import COPIED, configuration, on_hopper


def outputs(name, output, device, **inputs):
    results = stock().results(name, on(device, inputs))
    assert results
    return [each[output].float().cpu() for each in results]


def i32(*values):
    return torch.tensor(values, dtype=torch.int32)


def test_padding_stays_out_of_a_mean(device):
    for y in outputs("layer_norm", "y", device, x=torch.tensor([[9.0, 10.0, 11.0]])):
        torch.testing.assert_close(y, torch.tensor([[-1.2247, 0, 1.2247]]), atol=1e-4, rtol=0)


@pytest.mark.parametrize("width", [1, 255, 257])
def test_the_grid_reaches_the_last_element(device, width):
    y = torch.full((3, width), math.nan, device=device)
    assert stock().module.act_and_mul(torch.ones(3, 2 * width, device=device), y=y) is y
    torch.testing.assert_close(y.cpu(), torch.sigmoid(torch.ones(3, width)))


def test_a_first_tile_of_minus_infinity(device):
    logits = torch.full((1, 256), -math.inf)
    logits[0, 200] = 10
    trial = stock().trial("cross_entropy", on(device, {"logits": logits, "label": torch.tensor([200])}))
    tried = set()
    for variant, tile in itertools.product(trial.built.variants, (16, 32, 64, 128, 256, 512)):
        settings = {knob.name: tile for knob in variant.knobs if knob.name == "tile.v"}
        if config := configs.nearest_legal(variant, settings, trial.binding.known):
            tried.add(config.get("tile.v"))
            assert trial.run(config)["loss"].tolist() == [0]
    assert tried >= {16, 128, 512}


def test_an_ignored_row_may_hold_anything(device):
    logits = torch.tensor([[0.0, 0.0], [math.nan, math.inf]])
    for loss in outputs("cross_entropy", "loss", device, logits=logits, label=torch.tensor([1, -100])):
        torch.testing.assert_close(loss, torch.tensor([math.log(2), 0]))


@pytest.mark.parametrize("window", [None, 4])
def test_dead_cache_slots_are_never_seen(device, window):
    cache = torch.full((3, 16, 1, 8), math.nan, dtype=torch.bfloat16)
    for position in range(21 - (window or 21), 21):
        cache[(2, 0)[position // 16], position % 16] = 1
    q, table = torch.ones(1, 2, 8, dtype=torch.bfloat16), i32([2, 0])
    inputs = {"q": q, "kc": cache, "vc": cache, "cu_q": i32(0, 1), "lens": i32(21), "table": table, "window": window}
    for o in outputs("paged_attention", "o", device, **inputs):
        assert o.eq(1).all()


def test_rows_past_the_last_sequence_are_zero(device):
    ones, offsets = torch.ones(12, 1, 4, dtype=torch.float16), i32(0, 4, 9)
    for o in outputs("varlen_attention", "o", device, q=ones, k=ones, v=ones, cu_q=offsets, cu_k=offsets):
        assert o[:, 0, 0].tolist() == [1] * 9 + [0] * 3


def test_more_queries_than_keys(device):
    q, k = torch.zeros(1, 1, 3, 4, dtype=torch.float16), torch.zeros(1, 1, 2, 4, dtype=torch.float16)
    v = torch.tensor([1.0, 3.0], dtype=torch.float16).view(1, 1, 2, 1)
    for o in outputs("attention", "o", device, q=q, k=k, v=v):
        assert o.flatten().tolist() == [0, 1, 2]


def test_nothing_to_do(device):
    x = torch.empty(0, 64, device=device, requires_grad=True)
    w = torch.ones(64, device=device, requires_grad=True)
    y = stock().module.rms_norm(x, w)
    assert y.shape == (0, 64)
    y.sum().backward()
    assert x.grad.shape == (0, 64)
    assert w.grad.eq(0).all()
    for y in outputs("linear", "y", device, x=torch.empty(3, 0), w=torch.empty(5, 0)):
        assert y.equal(torch.zeros(3, 5))
    q, none = torch.ones(1, 1, 3, 4, dtype=torch.float16), torch.empty(1, 1, 0, 4, dtype=torch.float16)
    for o in outputs("attention", "o", device, q=q, k=none, v=none):
        assert o.equal(torch.zeros(1, 1, 3, 4))


def test_rounding_happens_where_the_spec_says(device):
    x, w = torch.tensor([[1, 2, 3, 4]], dtype=torch.bfloat16), torch.full((4,), 1.3, dtype=torch.bfloat16)
    for y in outputs("rms_norm", "y", device, x=x, w=w):
        torch.testing.assert_close(y, torch.tensor([[0.474609, 0.949219, 1.421875, 1.898438]]), atol=1e-6, rtol=0)


def test_quantisation_rounds_as_pytorch_does(device):
    x = torch.randn(16, 1024, generator=torch.Generator().manual_seed(0)).bfloat16()
    for result in stock().results("group_quant", on(device, {"x": x})):
        wanted = (x.float().view(16, 8, 128) / result["scale"].cpu()[..., None]).to(torch.float8_e4m3fn)
        assert result["y"].float().cpu().equal(wanted.float().view(16, 1024))


def test_a_backward_overwrites_nothing(device):
    h, w, upstream = (torch.randn(shape, device=device) for shape in ((3, 9), (9,), (3, 9)))
    before = [each.clone() for each in (h, w, upstream)]
    y = h.requires_grad_() + stock().module.rms_norm(h, w.requires_grad_())
    first, second = (torch.autograd.grad(y, (h, w), upstream, retain_graph=True) for _ in range(2))
    assert all(a.equal(b) for a, b in zip((*first, *before), (*second, h, w, upstream), strict=True))


def test_rows_that_tma_cannot_step_over(device):
    ones = torch.ones(40, 33, dtype=torch.float16, device=device)
    trial = stock().trial("linear", {"x": ones, "w": ones})
    assert trial.run(configuration(trial, COPIED))["y"].unique().tolist() == [33]
    _, compiled = on_hopper(trial, COPIED)
    assert "descriptor_load" not in compiled.asm["ttir"]


def test_a_scalar_from_a_compiled_graph_does_not_widen_the_kernel(monkeypatch):
    seen = []
    monkeypatch.setattr(Kernel, "observers", [lambda kernel, binding, arguments: seen.append(arguments)])
    Kernel.choose_afresh()
    x, w, rms_norm = torch.ones(2, 8), torch.ones(8), stock().module.rms_norm
    y = torch.compile(lambda eps: rms_norm(x, w, eps), backend="eager", fullgraph=True, dynamic=True)(3.0)
    assert y.dtype == torch.float32 and y.unique().tolist() == [0.5]
    (eps,) = seen[0][1]
    compiled = stock().compile("rms_norm", {"x": x, "w": w, "eps": eps})
    assert compiled and not any("f64" in each.asm["ttir"] for each in compiled)


def test_a_call_moves_to_its_tensors_gpu_and_back(monkeypatch):
    """With pretended GPUs, so that it runs where there are fewer than two."""
    current, launched = [0], []

    @contextmanager
    def device(index):
        current.append(index)
        yield
        current.pop()

    monkeypatch.setattr(torch.cuda, "device", device)
    monkeypatch.setattr(gpu, "current_index", lambda: current[-1])
    monkeypatch.setattr(gpu, "current_stream", lambda index: launched.append((index, current[-1])))
    inputs = {"x": torch.zeros(1, 2)}
    trial = stock().trial("softmax", inputs)
    call = trial.built.prepare(trial.binding, trial.built.choose(trial.binding).config)
    call._shared.index = 1
    assert call(*trial.arrange(inputs)[:2]).tolist() == [[0.5, 0.5]]
    assert (launched, current) == ([(1, 1)], [0])


def test_tensors_on_two_gpus_are_both_named():
    def pretended(index, *shape):
        kind = type("Elsewhere", (torch.Tensor,), {"device": torch.device("cuda", index)})
        return torch.ones(shape).as_subclass(kind)

    with pytest.raises(ValueError, match="'w' is on cuda:0, expected cuda:1, like 'x'"):
        stock().module.rms_norm(pretended(1, 2, 8), pretended(0, 8))


@pytest.mark.gpu
def test_rows_past_two_to_the_31_elements():
    x = torch.zeros(2**19 + 3, 4096, dtype=torch.float16, device="cuda")
    x[-1] = torch.arange(4096)
    y = stock().module.softmax(x)
    torch.testing.assert_close(y[-2:], torch.softmax(x[-2:], -1))


def test_large_logits_keep_the_digits_of_their_loss(device):
    logits, label = torch.full((1, 4), 1e8), torch.tensor([1])
    for loss in outputs("cross_entropy", "loss", device, logits=logits, label=label):
        torch.testing.assert_close(loss, torch.tensor([math.log(4)]))
    for gradient in outputs(
        "cross_entropy_backward", "dlogits", device, dloss=torch.ones(1), logits=logits, label=label
    ):
        torch.testing.assert_close(gradient, torch.tensor([[0.25, -0.75, 0.25, 0.25]]))


@pytest.mark.parametrize("loss", ["-x[m, 0] + lse", "-(x[m, 0] - lse)", "lse - 0.5 * x[m, 0] - mean(n: x[m, n]) / 2"])
def test_so_does_any_difference_from_a_logsumexp(build, loss, device):
    built = build(f"kernel f(x: f32[M, N]) -> (y: f32[M]):\n    let lse = logsumexp(n: x[m, n])\n    y[m] = {loss}\n")
    for result in built.results("f", on(device, {"x": torch.full((1, 4), 1e8)})):
        torch.testing.assert_close(result["y"].cpu(), torch.tensor([math.log(4)]))
