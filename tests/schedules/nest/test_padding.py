"""A loop nest visits the rows past a sequence's length, but reads none of them."""

from unittest import mock

import pytest
import torch

from kdsl.runtime import configs
from tests.schedules import watching
from tests.schedules.exercising import watched


@pytest.mark.parametrize("domain", ["t < lens[b]", "t if lens[b] > t"])
@pytest.mark.parametrize("name", ["row", "looped"])
def test_rows_of_padding_are_not_read(build, domain, name):
    built = build(f"""
        kernel f(x: f32[B, L, D], lens: i32[B]) -> (y: f32[B, L]):
            for b, {domain}:
                y[b, t] = logsumexp(d: x[b, t, d])
    """)
    x, read, load = torch.randn(2, 5, 24), set(), watching._Watcher.load
    trial = built.trial("f", {"x": x, "lens": torch.tensor([3, 1]).int()})
    config = configs.variant_default(configs.variant_of({"variant": name}, trial.built.variants), trial.binding.known)

    def noted(watcher, pointers, mask):
        read.update(watcher.addresses[watcher.touched("load", pointers, mask)].tolist())
        load(watcher, pointers, mask)

    with mock.patch.object(watching._Watcher, "load", noted), watched("cpu"):
        assert trial.mismatch(config) is None
    assert [[row.data_ptr() in read for row in rows] for rows in x] == [[True] * 3 + [False] * 2, [True] + [False] * 4]
