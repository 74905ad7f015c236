"""A size that was not seen before goes through traces, which must give just what the usual code does."""

import math
import random

import pytest
import torch

import kdsl
from kdsl import kernels
from kdsl.runtime import call, dispatch
from kdsl.runtime.controls import example_binding
from kdsl.runtime.kernel import kernel_of
from kdsl.runtime.nominal import nominal_call, nominal_count
from tests.runtime.hopper import as_on_an_h100, empty

SIZES = [1, 2, 16, 17, 31, 64, 100, 128, 129, 197, 500, 512, 1000, 1024, 1040]
CALLS = {
    "rms_norm": lambda a, b: {"x": empty(a % 3 + 1, a, b), "w": empty(b), "eps": 1e-5},
    "softmax": lambda a, b: {"x": empty(b, a).T if a % 2 else empty(a, b + 3)[:, :b]},
    "act_and_mul": lambda a, b: {"x": empty(a, 3, 2 * b)[:, :2]},
    "linear": lambda a, b: {"x": empty(a, 1024), "w": empty(b, 1024), "y": empty(a, 2 * b)[:, b:]},
    "sigmoid_attention": lambda a, b: (
        {"q": empty(1, a, 4, 64).transpose(1, 2)} | dict.fromkeys("kv", empty(1, 2, b, 64))
    ),
}


def drawn(name, count, seed=0):
    draw = random.Random(seed)
    return [CALLS[name](draw.choice(SIZES), draw.choice(SIZES)) for _ in range(count)]


@pytest.mark.parametrize("name", CALLS)
def test_traces_launch_what_the_usual_code_does(name):
    function = getattr(kernels, name)
    kernel = kernel_of(function)
    with as_on_an_h100() as launched:
        for named in drawn(name, 25):
            result = function(**named)
            traced, launched[:] = launched[:], []
            usual = kernel.prepare(example_binding(function, (), named), kdsl.which(function, **named).config)
            wanted = usual(*kernel.arrange(named)[:2])
            assert traced == launched and traced
            assert (result.shape, result.stride(), result.dtype) == (wanted.shape, wanted.stride(), wanted.dtype)
            launched.clear()


def test_sizes_that_were_taken_for_constants_may_still_change():
    shapes = [(rows, 64) for rows in (1, 3, 40)] + [(40, 72), (3, 70), (41, 64)]
    for x in (torch.randn(shape) for shape in shapes):
        torch.testing.assert_close(kernels.softmax(x), x.softmax(-1))


def test_the_order_of_calls_does_not_matter():
    calls, outcomes = list(enumerate(drawn("linear", 12))), []
    for order in (calls, calls[::-1]):
        with as_on_an_h100() as launched:
            outcomes.append({})
            for number, named in order:
                kernels.linear(**named)
                outcomes[-1][number], launched[:] = launched[:], []
    assert outcomes[0] == outcomes[1]


def test_a_new_size_of_a_known_class_runs_none_of_the_usual_code(monkeypatch):
    with as_on_an_h100() as launched:
        kernels.sigmoid_attention(**CALLS["sigmoid_attention"](1, 1001))
        monkeypatch.setattr(dispatch.Dispatcher, "bind", None)
        launched.clear()
        kernels.sigmoid_attention(**CALLS["sigmoid_attention"](1, 1003))
    assert pytest.approx(-math.log(1003)) in launched[0][2]  # the default bias


@pytest.mark.parametrize(
    ("shape", "message"),
    [((5, 7), r"no whole N makes 2 \* N equal 7"), ((), r"'x' has shape \[\], expected \[\*M, 2 \* N\]")],
)
def test_a_wrong_size_is_explained_after_right_ones(shape, message):
    kernels.act_and_mul(torch.ones(5, 8))
    with pytest.raises(ValueError, match=message):
        kernels.act_and_mul(torch.ones(shape))


def test_overlap_and_freed_storage_are_noticed_at_a_new_size():
    x, w = torch.ones(9, 8), torch.ones(8)
    kernels.rms_norm(x[:4], w, y=torch.ones(4, 8))
    with pytest.raises(ValueError, match="its elements overlap"):
        kernels.rms_norm(x[:3], w, y=torch.ones(8).expand(3, 8))
    with pytest.raises(ValueError, match="shares memory with 'x'"):
        kernels.rms_norm(x[:5], w, y=x[4:])
    part, y = x[2:], torch.ones(7, 8)
    x.untyped_storage().resize_(0)
    with pytest.raises(TypeError, match="no memory of its own"):
        kernels.rms_norm(part, w, y=y)


def test_a_size_that_appears_twice_in_a_dimension(build, monkeypatch):
    halves = build("kernel halves(x: f32[N + N + 1]) -> (y: f32[N]):\n    y[n] = x[2 * n] + x[N + n]\n").module.halves
    for half in (3, 4, 61, 63):
        x = torch.arange(2.0 * half + 1)
        if half == 63:
            monkeypatch.setattr(dispatch.Dispatcher, "bind", None)
        assert halves(x).equal(x[:-1:2] + x[half:-1])


def test_a_configuration_that_only_the_nominal_call_allows_is_passed_over(build):
    spec = "kernel twice(x: f32[M, 8]) -> (y: f32[M, 8]):\n    y[m, n] = 2 * x[m, n]\n"
    twice = build(spec + "tune twice:\n    require M % 2 == 0 or warps == 2\n    warps in {2, 4}\n").module.twice
    with as_on_an_h100() as launched:
        for rows in (40000, 39999, 39998):
            twice(torch.empty(rows, 8))
        assert kdsl.which(twice, torch.empty(39999, 8)).config["warps"] == 2
    assert launched[1][0][3] == 2 and launched[0][0][3] == launched[2][0][3]


def test_nominal_sizes_keep_tile_counts_alignment_and_contiguity():
    assert [nominal_count(each) for each in (0, 15, 17, 257, 8191)] == [0, 15, 18, 288, 8192]
    signature = kernel_of(kernels.linear).signature
    for depth, wanted in ((197, 207), (4104, 4600), (11008, 11008), (4112, 4608)):
        nominal = nominal_call(signature, example_binding(kernels.linear, (empty(3, 11, depth), empty(8, depth)), {}))
        assert (nominal.layouts["x"].shape, nominal.layouts["x"].strides) == ((36, wanted), (wanted, 1))


@pytest.mark.gpu
def test_partial_results_that_share_an_allocation():
    q, k = (torch.randn(1, 8, length, 128, dtype=torch.float16, device="cuda") for length in (1, 5000))
    for keys in (k[:, :, :4001], k[:, :, :4003], k):
        wanted = torch.nn.functional.scaled_dot_product_attention(q, keys, keys)
        torch.testing.assert_close(kernels.attention(q, keys, keys), wanted, rtol=0.01, atol=0.002)


@pytest.mark.gpu
def test_descriptors_follow_the_sizes():
    w = torch.randn(1024, 512, dtype=torch.bfloat16, device="cuda")
    x = torch.randn(4100, 512, dtype=torch.bfloat16, device="cuda")
    for rows in (4001, 4003, 3999, 4096, 4001):
        torch.testing.assert_close(kernels.linear(x[:rows], w), x[:rows] @ w.T, rtol=0.02, atol=0.2)


@pytest.mark.parametrize("width", [20, 197])
def test_one_row_is_configured_like_several_under_batch_invariance(width):
    with as_on_an_h100(), kdsl.batch_invariant():
        first, *others = (kdsl.which(kernels.linear, empty(rows, 256), empty(width, 256)) for rows in (1, 2, 300))
    assert all(each == first for each in others)


@pytest.mark.gpu
def test_a_check_of_sizes_alone_runs_once_for_each_size_outside_a_capture(build, monkeypatch):
    gather = build("kernel f(x: f32[N]) -> (y: f32[N]):\n    y[i] = x[i * (N - 1 - i)]\n").module.f
    x, checks, real = torch.arange(8.0, device="cuda"), [], call._launchers

    def noting(steps, device):
        pairs = zip(steps, real(steps, device), strict=True)
        return [checks_too(own) if step.launch.once else own for step, own in pairs]

    def checks_too(launch):
        return lambda *args: checks.append(launch(*args))

    monkeypatch.setattr(call, "_launchers", noting)
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        gather(x[:5])
    for length, count in ((5, 2), (5, 2), (4, 3), (5, 3)):
        assert gather(x[:length]).tolist() == [i * (length - 1 - i) for i in range(length)]
        assert len(checks) == count
