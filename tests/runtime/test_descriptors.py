"""A launch's boxes become descriptors, which are remembered but never stale."""

import torch

from kdsl.runtime.internals.descriptors import Box, _expansion, as_passed


def box(pointer, rows):
    return Box(pointer, torch.float16, (rows, 64), (64, 1), 0, (16, 64))


def arguments(rows):
    return 7, None, box(0, rows), None, None, box(1, 512), None


def test_each_box_follows_its_address_and_view_and_keeps_its_place():
    encoded = []

    def expander(_box):
        return lambda address, view: encoded.append(address) or (address, view[1][0])

    expand = _expansion(arguments(1), expander)
    for x, w, rows in ((16, 32, 5), (16, 32, 6), (48, 32, 6), (16, 64, 5), (16, 32, 5)):
        fixed, views = as_passed(arguments(rows))
        assert (*fixed, *expand((x, w), views)) == (7, None, x, rows, None, None, w, 512, None)
    assert encoded == [16, 32, 16, 48, 16, 64]
