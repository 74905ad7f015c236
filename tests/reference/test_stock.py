"""The reference against plain PyTorch, on the stock kernels."""

import pytest
import torch

from kdsl.reference import evaluate, expect, make_inputs, small_cases
from kdsl.reference.binding import Binding
from tests.reference.support import INF, NAN, STOCK, stock_inputs
from tests.stock_models import MODELS, assert_close

each_kernel = pytest.mark.parametrize("kernel", STOCK.kernels, ids=lambda kernel: kernel.name)


def test_every_stock_kernel_has_a_model():
    assert MODELS.keys() == {kernel.name for kernel in STOCK.kernels}


@each_kernel
def test_agrees_with_the_model_and_accepts_it(kernel):
    for case in small_cases(kernel):
        arguments = make_inputs(kernel, case)
        wanted = MODELS[kernel.name](**arguments)
        assert_close(evaluate(kernel, arguments), wanted)
        whole = expect(kernel, arguments)
        assert whole.is_complete
        assert whole.mismatch(wanted) is None
        assert expect(kernel, arguments, points=2).mismatch(wanted) is None
        assert whole.mismatch({name: (-each.float()).to(each.dtype) for name, each in wanted.items()})


@each_kernel
@pytest.mark.sampled(2)
def test_chunks_do_not_change_the_result(kernel, monkeypatch):
    arguments = make_inputs(kernel, small_cases(kernel)[1])
    wanted = evaluate(kernel, arguments)
    monkeypatch.setattr(Binding, "chunk", max(7, *(each.numel() // 2 for each in wanted.values())) * 5 // 4)
    assert_close(evaluate(kernel, arguments), wanted)
    assert expect(kernel, arguments, points=2).mismatch(wanted) is None


def stock(name, **arguments):
    return evaluate(STOCK.kernel(name), arguments)


def ints(*values):
    return torch.tensor(values, dtype=torch.int32)


def test_rounds_where_the_spec_casts():
    x, w = torch.tensor([1, 2, 3, 4]).bfloat16(), torch.full((4,), 1.3).bfloat16()
    assert stock("rms_norm", x=x, w=w)["y"].tolist() == pytest.approx([0.474609, 0.949219, 1.421875, 1.898438], 2e-6)


def test_logits_of_minus_infinity():
    logits = torch.full((1, 256), -INF)
    logits[0, 200] = 10
    assert stock("cross_entropy", logits=logits, label=torch.tensor([200]))["loss"].tolist() == [0]


def test_an_ignored_label_is_never_a_subscript():
    loss = stock("cross_entropy", logits=torch.zeros(2, 4), label=torch.tensor([-100, 1]))["loss"]
    assert loss.tolist() == pytest.approx([0, 1.3862944])


@pytest.mark.parametrize("window", [None, 4])
def test_dead_cache_slots_may_hold_nan(window):
    cache = torch.full((3, 16, 1, 2), NAN).half()
    for j in range(21 - (window or 21), 21):
        cache[(2, 0)[j // 16], j % 16] = 1
    q, table = torch.ones(1, 1, 2).half(), ints(2, 0, 10**9)[None]
    arguments = {
        "q": q,
        "kc": cache,
        "vc": cache,
        "cu_q": ints(0, 1),
        "lens": ints(21),
        "table": table,
        "window": window,
    }
    assert stock("paged_attention", **arguments)["o"].tolist() == [[[1, 1]]]
    expectation = expect(STOCK.kernel("paged_attention"), arguments)
    assert expectation.mismatch(MODELS["paged_attention"](**arguments)) is None
    assert expectation.mismatch({"o": q * NAN})


def test_more_queries_than_keys():
    q, k, v = torch.zeros(1, 1, 3, 2).half(), torch.zeros(1, 1, 2, 2).half(), torch.tensor([[[[1], [3]]]]).half()
    results = stock("attention", q=q, k=k, v=v, with_lse=True)
    assert results["o"].flatten().tolist() == [0, 1, 2]
    assert results["lse"].flatten().tolist() == pytest.approx([-INF, 0, 0.6931472])


@pytest.mark.parametrize(
    ("name", "sizes"),
    [
        ("rms_norm", {"M": 0, "N": 64}),
        ("rms_norm_backward", {"M": 0, "N": 5}),
        ("linear", {"M": 3, "N": 5, "K": 0}),
        ("int4_linear", {"M": 3, "N": 5, "K": 0, "Z": 4}),
        ("attention", {"B": 1, "G": 1, "R": 2, "I": 3, "J": 0, "D": 4, "E": 4}),
    ],
)
def test_nothing_to_do(name, sizes):
    arguments = stock_inputs(name, **sizes)
    results = evaluate(STOCK.kernel(name), arguments)
    assert not any(each.any() for each in results.values())
    assert_close(results, MODELS[name](**arguments))
    assert expect(STOCK.kernel(name), arguments, points=2).mismatch(results) is None


@pytest.mark.parametrize("leading", [(), (2, 3), (2, 1, 3)])
def test_leading_dimensions_and_strides(leading):
    x, residual = (torch.randn(10, *reversed(leading)).permute(*range(len(leading), -1, -1))[..., ::2] for _ in "xr")
    arguments = {"x": x, "residual": residual, "w": torch.ones(1).expand(5)}
    before = x.clone()
    wanted = MODELS["add_rms_norm"](**arguments)
    assert_close(stock("add_rms_norm", **arguments), wanted)
    assert_close(stock("softmax", x=x), MODELS["softmax"](x))
    assert expect(STOCK.kernel("add_rms_norm"), arguments, points=2).mismatch(wanted) is None
    assert torch.equal(x, before)


def test_assert_close_notices_a_wrong_value():
    with pytest.raises(AssertionError, match="y: "):
        assert_close({"y": torch.tensor([1.0, 2.125]).bfloat16()}, {"y": torch.tensor([1.0, 2.0]).bfloat16()})
