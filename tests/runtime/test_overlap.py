import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from kdsl.runtime import overlap
from kdsl.runtime.layout import Layout
from tests.building import stock

dimensions = st.lists(st.tuples(st.integers(0, 4), st.integers(0, 9)), max_size=3)
layouts = st.builds(
    lambda dtype, pairs: Layout(dtype, tuple(n for n, _ in pairs), tuple(step for _, step in pairs)),
    st.sampled_from([torch.int8, torch.float32]),
    dimensions,
)


def bytes_of(layout, start=0):
    size = layout.dtype.itemsize
    points = itertools.product(*map(range, layout.shape))
    offsets = (sum(i * step for i, step in zip(point, layout.strides, strict=True)) for point in points)
    return [start + offset * size + byte for offset in offsets for byte in range(size)]


@settings(derandomize=True, max_examples=300, database=None, deadline=None)
@given(layouts, layouts, st.integers(-40, 40))
def test_against_enumeration(a, b, distance):
    assert overlap.overlap(a, b, distance) == bool(set(bytes_of(a)) & set(bytes_of(b, distance)))
    assert overlap.overlaps_itself(a) == (len(set(bytes_of(a))) < len(bytes_of(a)))


@settings(derandomize=True, max_examples=200, database=None, deadline=None)
@given(layouts, layouts)
def test_room_beside_is_never_an_overlap(a, b):
    period, low, high = overlap.room_beside(a, b)
    apart = (distance for distance in range(-40, 41) if low <= distance % period <= high)
    assert not any(set(bytes_of(a)) & set(bytes_of(b, distance)) for distance in apart)


def test_there_is_room_for_keys_beside_queries():
    q, k = (Layout(torch.bfloat16, (100, heads, 128), (48 * 128, 128, 1)) for heads in (32, 8))
    assert overlap.room_beside(q, k) == (48 * 256, 32 * 256, 40 * 256)


@pytest.mark.parametrize(("features", "meets"), [(128, False), (127, True), (256 * 4000 + 129, True)])
def test_halves_of_a_large_cache(features, meets):
    half = Layout(torch.bfloat16, (100_000, 16, 8, 128), (8 * 16 * 256, 256, 16 * 256, 1))
    assert overlap.overlap(half, half, 2 * features) == meets


def test_halves_of_one_buffer_are_fine_until_they_meet(device):
    both, w = torch.ones(3, 16, device=device), torch.ones(8, device=device)
    stock().module.add_rms_norm(both[:, :8], both[:, 8:], w, 0.0)
    torch.testing.assert_close(both[0].cpu(), torch.tensor([1.0] * 8 + [2.0] * 8))
    before = both.clone()
    with pytest.raises(ValueError, match="'x' is written, but shares memory with 'residual'"):
        stock().module.add_rms_norm(both[:, :8], both[:, 4:12], w, 0.0)
    assert both.equal(before)


def test_an_output_may_not_be_its_input():
    x = torch.ones(2, 8)
    stock().module.softmax(x, y=x.clone())
    with pytest.raises(ValueError, match="'y' is written, but shares memory with 'x'"):
        stock().module.softmax(x, y=x)


def test_a_broadcast_may_be_read_but_not_written():
    row = torch.zeros(1, 4).expand(3, 4)
    assert stock().module.softmax(row).eq(0.25).all()
    with pytest.raises(ValueError, match="'y' is written, but its elements overlap"):
        stock().module.softmax(torch.ones(3, 4), y=row)
