import pytest
import torch

from kdsl.diagnostics import SpecError
from kdsl.reference import evaluate, expect, frames, make_inputs
from kdsl.semantics import Case
from tests.reference.support import NAN, STOCK, kernel_of, stock_inputs
from tests.stock_models import MODELS


def sampled(name, arguments, points=256):
    """The sample's check, and results that pass it."""
    expectation, results = expect(STOCK.kernel(name), arguments, points), MODELS[name](**arguments)
    assert not expectation.is_complete
    assert expectation.mismatch(results) is None
    return expectation.mismatch, results


@pytest.mark.parametrize("corner", [(0, 0, 0), (0, 0, 299), (2, 99, 0), (2, 99, 299)])
def test_the_corners_are_always_checked(corner):
    check, results = sampled("softmax", {"x": torch.randn(3, 100, 300)})
    results["y"][corner] = 2
    assert check(results).startswith(f"y{list(corner)} is 2, but should be ")


def test_rejects_an_output_that_is_half_written():
    check, results = sampled("linear", stock_inputs("linear", M=300, N=300, K=8))
    results["y"][75:225] = 0
    assert check(results)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float8_e4m3fn, torch.float8_e5m2])
@pytest.mark.parametrize("nan", [NAN, -NAN])
def test_finds_one_nan_outside_the_sample(dtype, nan):
    x = torch.randn(200, 300).to(dtype)
    check = expect(kernel_of("<T: f32 | fp8>(x: T[M, N]) -> (y: T[M, N])", "y[m, n] = x[m, n]"), {"x": x}, 16).mismatch
    assert check({"y": x}) is None
    y = x.float()
    y[123, 45] = nan
    assert check({"y": y.to(dtype)}).startswith("y[123, 45] is nan")


def test_nan_is_required_where_it_is_right():
    x = torch.randn(100, 100)
    x[0, 5] = NAN
    check, results = sampled("softmax", {"x": x})
    assert check({"y": results["y"].nan_to_num()}).startswith("y[0, 0] is 0, but should be nan")


def test_checks_the_few_slots_that_a_scatter_writes_and_those_it_must_not():
    arguments = stock_inputs("kv_write", N=1, G=2, D=4, E=4, P=2000, S=16)
    arguments["slot"][0] = 12345
    arguments["kc"][500:600] = NAN
    check, results = sampled("kv_write", arguments)
    assert check(results | {"kc": arguments["kc"]}).startswith("kc[771, 9, ")
    results["vc"][-1] = 0
    assert check(results).startswith("vc[1999, ")


def test_rows_that_no_equation_writes_must_be_zero():
    arguments = stock_inputs("cross_entropy", M=5000, V=3)
    arguments["label"][1234] = -100
    check, results = sampled("cross_entropy", arguments, points=16)
    results["loss"][1234] = 1
    assert check(results).startswith("loss[1234] is 1, but should be 0;")


def test_a_sampled_element_gets_all_that_accumulates_in_it():
    kernel = kernel_of("(inout dw: f32[V, D], id: i64[N], dy: f32[N, D])", "dw[id[t], d] += dy[t, d]")
    arguments = {"dw": torch.randn(50, 40), "id": torch.randint(50, (999,)), "dy": torch.randn(999, 40)}
    check = expect(kernel, arguments, points=64).mismatch
    assert check({"dw": arguments["dw"].index_add(0, arguments["id"], arguments["dy"])}) is None
    assert check({"dw": arguments["dw"].index_add(0, arguments["id"][:500], arguments["dy"][:500])})


@pytest.mark.parametrize(
    ("shape", "line"),
    [
        ("N, N", "y[n, n] = x[0, n]"),
        ("M, N", "y[0, n] = sum(m: x[m, n])"),
        ("M * N", "y[m * N + n] = x[m, n]"),
        ("N, 2 * M", "y[n, 2 * m + 1] = x[m, n]"),
        ("M, N", "for m, n < minimum(m, N):\n        y[m, n] = x[m, n]"),
        ("M, N", "for m, n if x[m, n] > 0:\n        y[m, n] = x[m, n]"),
        ("M + N", "y[m + n] += x[m, n]"),
        ("M", "y[m] += x[m, n]"),
        ("M, N", "y[m, argmax(n: x[m, n])] = 1"),
    ],
)
def test_a_sample_follows_any_pattern_of_writes(shape, line):
    kernel = kernel_of(f"(x: f32[M, N]) -> (y: f32[{shape}])", line)
    arguments = make_inputs(kernel, Case("", {"M": 61, "N": 47}))
    expectation, y = expect(kernel, arguments, points=32), evaluate(kernel, arguments)["y"]
    assert not expectation.is_complete
    assert expectation.mismatch({"y": y}) is None
    assert expectation.mismatch({"y": y * 1.001})


def test_a_sample_reports_a_write_out_of_range():
    arguments = stock_inputs("kv_write", N=50, G=2, D=4, E=4, P=100, S=16)
    arguments["slot"][25] = 1600
    with pytest.raises(SpecError, match=r"is 100, outside 0\.\.100"):
        expect(STOCK.kernel("kv_write"), arguments, points=16)


def test_the_kernel_may_overwrite_its_arguments():
    arguments = stock_inputs("add_rms_norm", M=3, N=5)
    expectation = expect(STOCK.kernel("add_rms_norm"), arguments)
    for name, result in evaluate(STOCK.kernel("add_rms_norm"), arguments).items():
        arguments[name].copy_(result)
    assert expectation.mismatch(arguments) is None


def test_names_a_result_of_the_wrong_kind():
    check = expect(STOCK.kernel("softmax"), {"x": torch.ones(2, 3)}).mismatch
    assert check({}) == "y is missing"
    assert check({"y": torch.ones(3, 2)}) == "y is torch.float32 [3, 2], but should be torch.float32 [2, 3]"


@pytest.fixture
def loaded(monkeypatch):
    """The size of each read of an argument."""
    sizes, gather = [], frames.gather

    def counting(tensor, subscripts):
        values = gather(tensor, subscripts)
        sizes.append(values.numel())
        return values

    monkeypatch.setattr(frames, "gather", counting)
    return sizes


def test_a_nested_reducer_runs_once_for_each_value_of_its_axes(loaded):
    kernel = kernel_of("(x: f32[M, N]) -> (y: f32[N])", "y[n] = sum(m: x[m, n] / mean(n: x[m, n]))")
    x = torch.rand(512, 512)
    assert expect(kernel, {"x": x}, points=64).mismatch({"y": (x / x.mean(1, keepdim=True)).sum(0)}) is None
    assert sum(loaded) <= 512 * 512 + 64 * 512


def test_work_is_bounded_however_large_the_problem(loaded):
    x = torch.ones(1, 1).bfloat16().expand(2**17, 2**14)
    expectation = expect(STOCK.kernel("linear"), {"x": x, "w": x[:512]})
    assert expectation.points >= 128
    assert sum(loaded) < 2**21
