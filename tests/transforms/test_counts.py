"""A count of a domain's points needs no loop over its last index, where only limits bound that."""

import pytest
import torch

from kdsl.semantics.expr import reducers_in
from kdsl.semantics.kernel import expressions_of
from kdsl.transforms.normalise import for_the_kernel
from kdsl.transforms.rewriter import Rewriter

SPEC = """
kernel seen(x: f32[I, J], const causal = true) -> (count: i32[I]):
    count[i] = sum(j < J if j <= i + J - I or not causal: 1)

kernel tokens(x: f32[N], cu: i32[B + 1] splits N, keep: bool[B]) -> (count: i32[]):
    count[] = sum(b < B, t in cu[b]..cu[b + 1] if keep[b]: 1)
"""


@pytest.mark.parametrize(("name", "left"), [("seen", []), ("tokens", ["b"])])
def test_the_loops_that_are_left(build, name, left):
    kernel = build(SPEC).program.kernel(name)
    reducers = reducers_in(*expressions_of(for_the_kernel(kernel.equations, Rewriter(kernel))))
    assert [index.name for each in reducers for index in each.indices] == left


def test_the_counts(build, device):
    module, x = build(SPEC).module, torch.zeros(5, 3, device=device)
    assert module.seen(x).tolist() == [0, 0, 1, 2, 3]
    assert module.seen(x, causal=False).tolist() == [3] * 5
    cu, keep = torch.tensor([0, 2, 2, 3, 5], dtype=torch.int32), torch.tensor([True, True, False, True])
    assert module.tokens(x[:, 0], cu.to(device), keep.to(device)).item() == 4
