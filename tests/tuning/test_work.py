import pytest
import torch

from kdsl.tuning.work import operations_of
from tests.building import stock


def ones(*shape, dtype=torch.float16):
    return torch.ones(shape).to(dtype)


def operations(name, **inputs):
    return operations_of(stock().program.kernel(name), inputs)


@pytest.mark.parametrize(
    ("options", "pairs"),
    [({"causal": False}, 100), ({}, 55), ({"with_lse": True}, 55), ({"window": 2}, 19)],
)
def test_attention_counts_the_pairs_that_its_mask_leaves(options, pairs):
    q, k, v = ones(3, 4, 10, 8), ones(3, 2, 10, 8), ones(3, 2, 10, 16)
    assert operations("attention", q=q, k=k, v=v, **options) == 2 * 3 * 4 * pairs * (8 + 16)


def test_ragged_lengths_count():
    cu, x = torch.tensor([0, 3, 3, 8], dtype=torch.int32), ones(10, 2, 8)
    assert operations("varlen_attention", q=x, k=x, v=x, cu_q=cu, cu_k=cu) == 2 * 2 * (6 + 15) * (8 + 8)
    token = torch.zeros(10, dtype=torch.int32)
    assert operations("expert_linear", x=ones(2, 5), w=ones(3, 7, 5), starts=cu, token=token) == 2 * 8 * 7 * 5


def test_a_product_counts_once_and_a_norm_has_none():
    x, w = ones(3, 5, dtype=torch.int8), ones(4, 5, dtype=torch.int8)
    assert operations("scaled_linear", x=x, w=w, x_scale=torch.ones(3), w_scale=torch.ones(4)) == 2 * 3 * 4 * 5
    assert operations("gated_linear", x=ones(3, 5), w=ones(8, 5)) == 2 * 3 * 8 * 5
    assert operations("rms_norm", x=ones(3, 5), w=ones(5)) is None
