"""What a call accepts, and what it says about the rest."""

import re

import numpy as np
import pytest
import torch

from tests.building import stock

SPEC = """
kernel heads(x: f32[T, (H + 2 * G) * D], w: f32[D], g: f32[G]) -> (y: i32[3]):
    y[i] = H if i == 0 else G if i == 1 else D

kernel groups(x: f32[K], s: f32[K / Z], t: f32[cdiv(K, 4)]?) -> (y: i32[]):
    y = Z

kernel later(x: f32[N], b: f32[N]?, count: i32, scale: f32 = N ** -0.5, up: bool = true) -> (y: f32[N]):
    y[n] = (x[n] + (b[n] ?? 0)) * scale + (count if up else -count)
"""


def ones(*shape, dtype=torch.float32):
    return torch.ones(shape, dtype=dtype)


def half(*shape):
    return ones(*shape, dtype=torch.float16)


BAD_CALLS = [
    (
        lambda k: k.rms_norm(ones(2, 8), ones(9)),
        ValueError,
        "rms_norm: 'w' has shape [9], expected [N] with N = 8 from 'x'",
    ),
    (lambda k: k.rms_norm(ones(2, 8), ones(1, 8)), ValueError, "'w' has shape [1, 8], expected [N]"),
    (lambda k: k.rms_norm(ones(), ones(1)), ValueError, "'x' has shape [], expected [*M, N]"),
    (
        lambda k: k.rms_norm(ones(2, 8).double(), ones(8)),
        TypeError,
        "'x' has dtype torch.float64, expected torch.float32 or",
    ),
    (
        lambda k: k.linear(ones(2, 8), half(3, 8)),
        TypeError,
        "'w' has dtype torch.float16, expected torch.float32, like 'x'",
    ),
    (lambda k: k.rms_norm(ones(2, 8), None), TypeError, "'w' must be a tensor, got NoneType"),
    (lambda k: k.rms_norm(np.ones((2, 8)), ones(8)), TypeError, "'x' must be a tensor, got ndarray"),
    (lambda k: k.rms_norm(ones(2, 8).to_sparse(), ones(8)), TypeError, "'x' must be an ordinary strided tensor"),
    (lambda k: k.rms_norm(ones(2, 8), ones(8).to("meta")), ValueError, "'w' is on meta, expected cpu, like 'x'"),
    (lambda k: k.rms_norm(ones(2, 8), ones(8), eps="tiny"), TypeError, "'eps' must be a float, got str"),
    (lambda k: k.rms_norm(ones(2, 8), ones(8), eps=ones()), TypeError, "'eps' must be a float, got Tensor"),
    (lambda k: k.rms_norm(ones(2, 8), ones(8), gemma="yes"), TypeError, "'gemma' must be True or False, got 'yes'"),
    (lambda k: k.rms_norm(ones(2, 8), ones(8), gemma=0), TypeError, "'gemma' must be True or False, got 0"),
    (lambda k: k.rms_norm(ones(2, 8), ones(8), gemma=[]), TypeError, "'gemma' must be True or False, got []"),
    (lambda k: k.rms_norm(ones(2, 8), ones(8), y=ones(8, 2)), ValueError, "'y' has shape [8, 2], expected [2, 8]"),
    (lambda k: k.rms_norm(ones(2, 8), ones(8), y=half(2, 8)), TypeError, "'y' has dtype torch.float16"),
    (lambda k: k.act_and_mul(ones(2, 7)), ValueError, "no whole N makes 2 * N equal 7"),
    (lambda k: k.act_and_mul(ones(2, 8), act="relu"), ValueError, "'act' must be one of 'silu', 'gelu', 'gelu_tanh'"),
    (lambda k: k.group_quant(ones(2, 100)), ValueError, "100 is not a multiple of 128"),
    (lambda k: k.group_quant(ones(2, 8), group=0), ValueError, "group = 0"),
    (lambda k: k.group_quant(ones(2, 8), 4, torch.float16), ValueError, "'Q' must be one of 'e4m3', 'i8'"),
    (lambda k: k.cross_entropy(ones(2, 3, 5), ones(3, 2).long()), ValueError, "*M is [2, 3] in 'logits'"),
    (lambda k: k.cross_entropy(ones(2, 5), ones(2).long(), 2**63), ValueError, "'ignore' must fit in 64 bits"),
    (
        lambda k: k.rope(ones(2, 1, 4), ones(2).long(), ones(5, 6)),
        ValueError,
        "requires 2 * R <= D (D = 4 from 'x', R = 3",
    ),
    (lambda k: k.attention(*[half(1, 1, 2, 4)] * 3, window=2**31), ValueError, "'window' must fit in 32 bits"),
    (lambda k: k.attention(*[half(1, 1, 2, 4)] * 3, lse=ones(1, 1, 2)), ValueError, "exists only if with_lse"),
]


@pytest.mark.parametrize(("call", "kind", "message"), BAD_CALLS)
def test_a_bad_call_names_the_argument(call, kind, message):
    stock().module.rms_norm(ones(2, 8), ones(8))  # a warm entry must not let its near misses through
    with pytest.raises(kind, match=re.escape(message)):
        call(stock().module)


@pytest.mark.gpu
def test_tensors_on_two_devices():
    with pytest.raises(ValueError, match="'w' is on cpu, expected cuda:0, like 'x'"):
        stock().module.rms_norm(ones(2, 8).cuda(), ones(8))


def test_sizes_are_solved_one_at_a_time(build):
    kernels = build(SPEC).module
    assert kernels.heads(ones(1, 48), ones(4), ones(2)).tolist() == [8, 2, 4]
    assert kernels.groups(ones(12), ones(4)).item() == 3


def test_a_size_that_empty_tensors_leave_open_is_one(build):
    kernels = build(SPEC).module
    assert kernels.heads(ones(1, 0), ones(0), ones(2)).tolist() == [1, 2, 0]
    assert kernels.groups(ones(0), ones(0)).item() == 1


@pytest.mark.parametrize("lengths", [(12, 5), (12, 0), (12, 4, 2)])
def test_sizes_that_do_not_divide(build, lengths):
    with pytest.raises(ValueError, match=f"'{'st'[len(lengths) - 2]}' has shape"):
        build(SPEC).module.groups(*map(ones, lengths))


def test_scalars_are_read_on_every_call(build, device):
    later, x = build(SPEC).module.later, ones(4).to(device)
    assert later(x, count=1)[0] == 1.5
    assert later(x, count=16)[0] == 16.5
    assert later(x, x, np.int64(3), 2, up=False)[0] == 1
    with pytest.raises(TypeError, match="'count' must be an int, got NoneType"):
        later(x)


@pytest.mark.parametrize("shape", [(8,), (1, 8), (2, 3, 8), (2, 0, 3, 8)])
def test_leading_dimensions_come_back(shape, device):
    x = torch.randn(shape, device=device)
    torch.testing.assert_close(stock().module.softmax(x), torch.softmax(x, -1))


def test_leading_dimensions_need_not_fold(device):
    x = torch.randn(4, 5, 6, 7, device=device)[1:, :4:2].permute(2, 0, 1, 3)
    y = torch.empty(2, 3, 6, 7, device=device).permute(2, 1, 0, 3)
    torch.testing.assert_close(stock().module.softmax(x, y=y), torch.softmax(x, -1))


def test_a_type_option_takes_a_name_or_a_dtype():
    for choice in ("i8", torch.int8):
        y, scale = stock().module.group_quant(ones(1, 4), 4, choice)
        assert y.tolist() == [[127] * 4]
        assert scale.shape == (1, 1)


def test_an_absent_output_is_left_out():
    q = half(1, 1, 2, 4)
    assert isinstance(stock().module.attention(q, q, q), torch.Tensor)
    assert len(stock().module.attention(q, q, q, with_lse=True)) == 2


def test_a_tensor_without_memory_is_refused():
    freed = ones(3, 19)[1:]
    freed.untyped_storage().resize_(0)
    with pytest.raises(TypeError, match="softmax: 'x' has no memory of its own"):
        stock().module.softmax(freed)


def test_a_warm_call_notices_a_tensor_that_only_looks_the_same():
    numbers = torch.ones(2, 8, dtype=torch.complex64)
    stock().module.softmax(numbers.imag)
    with pytest.raises(TypeError, match="lazily negated"):
        stock().module.softmax(numbers.conj().imag)
    for freed in (ones(2, 8), ones(3, 8)[1:]):  # the second's address is then its offset, which looks aligned
        stock().module.softmax(freed)
        freed.untyped_storage().resize_(0)
        with pytest.raises(TypeError, match="no memory of its own"):
            stock().module.softmax(freed)
