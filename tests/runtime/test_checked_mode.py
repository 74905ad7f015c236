import re

import pytest
import torch

import kdsl
from kdsl import kernels, reference
from kdsl.reference.promises import broken_promise
from tests.building import on, stock


def i32(*values):
    return torch.tensor(values, dtype=torch.int32)


def paged(**changes):
    """Two sequences in four pages of 4. The table's unused entries are not pages."""
    q, cache = torch.ones(3, 2, 8, dtype=torch.float16), torch.ones(4, 4, 1, 8, dtype=torch.float16)
    inputs = {"cu_q": i32(0, 2, 3), "lens": i32(7, 3), "table": i32([2, 0], [1, -1])}
    return "paged_attention", {"q": q, "kc": cache, "vc": cache, **inputs, **changes}


def written(*slots):
    new, (kc, vc) = torch.ones(len(slots), 1, 8, dtype=torch.float16), torch.zeros(2, 2, 4, 1, 8, dtype=torch.float16)
    return "kv_write", {"k": new, "v": new, "kc": kc, "vc": vc, "slot": torch.tensor(slots)}


def loss(*labels):
    return "cross_entropy", {"logits": torch.zeros(len(labels), 5), "label": torch.tensor(labels)}


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (paged(cu_q=i32(1, 2, 3)), "paged_attention: 'cu_q' promises to split N = 3, but cu_q[0] is 1, not 0"),
        (paged(cu_q=i32(0, 2, 1)), "cu_q[2] is 1, below cu_q[1] = 2"),
        (paged(cu_q=i32(0, 2, 4)), "split N = 3, but cu_q[2] is 4"),
        (paged(lens=i32(7, 5)), "is -1, outside 0..4, at b = 1, j = 4, where table[1, 1] is -1"),
        (paged(lens=i32(2**30, 3)), "of 'table' is 2, outside 0..2, at b = 0, j = 8, where lens[0] is 1073741824"),
        (written(3, -1, 5, -1, 3), "'slot' promises unique entries, but slot[0] and slot[4] are both 3"),
        (written(3, 8), "is 2, outside 0..2, at t = 1, where slot[1] is 8"),
        (loss(0, -100, 5), "the subscript label[m] of 'logits' is 5, outside 0..5, at m = 2, where label[2] is 5"),
    ],
)
def test_a_broken_promise_names_the_position_and_writes_nothing(call, message, device):
    name, inputs = call[0], on(device, call[1])
    before = {key: value.clone() for key, value in inputs.items()}
    with kdsl.checked(), pytest.raises(ValueError, match=re.escape(message)):
        getattr(kernels, name)(**inputs)
    torch.testing.assert_close(inputs, before)


@pytest.mark.parametrize(
    "call",
    [
        paged(),
        paged(table=i32([99, 0], [1, 1]), window=2),  # the window has left the first page
        paged(cu_q=i32(0, 3, 3), lens=i32(7, 99)),  # the second sequence has no queries
        written(-1, 7, -1),
        loss(4, -100),
    ],
)
def test_entries_that_are_never_used_may_hold_anything(call):
    name, inputs = call
    assert broken_promise(stock().program.kernel(name), inputs) is None


@pytest.mark.parametrize("kernel", stock().program.kernels, ids=lambda kernel: kernel.name)
def test_valid_inputs_pass(kernel):
    for case in reference.small_cases(kernel):
        assert broken_promise(kernel, reference.make_inputs(kernel, case)) is None


def test_warm_and_compiled_calls_are_checked_but_only_inside_the_block(build):
    shift = build("kernel shift(x: f32[N], by: i32) -> (y: f32[N]):\n    y[n] = x[n + by]\n").module.shift
    x = torch.ones(3)
    for function in (shift, torch.compile(lambda x, by: shift(x, by), backend="eager", fullgraph=True)):
        function(x, 0)
        with kdsl.checked():
            assert function(x, 0).equal(x)
            with pytest.raises(ValueError, match=r"outside 0\.\.3, at n = 2, where by is 1"):
                function(x, 1)
        with pytest.raises(ValueError, match=r"out of range; check the values of 'by'$"):
            function(x, 1)


@pytest.mark.gpu
def test_a_capture_is_refused():
    x = torch.ones(2, 8, device="cuda")
    with kdsl.checked(), torch.cuda.graph(torch.cuda.CUDAGraph()):
        doubled = 2 * x
        with pytest.raises(RuntimeError, match="no CUDA graph can capture it"):
            kernels.softmax(doubled)
