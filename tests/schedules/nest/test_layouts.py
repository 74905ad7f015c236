"""Odd, short and ragged rows get wide accesses and even shares of the work, and still the right results."""

import textwrap
from dataclasses import replace

import pytest
import torch

import kdsl
from kdsl import reference, semantics
from kdsl.gradients import with_gradients
from kdsl.package.estimates import estimate_workloads
from kdsl.runtime import configs
from kdsl.schedules import plan_kernel
from kdsl.semantics.expr import reducers_in
from kdsl.tuning.checking import fault_of
from tests.building import H100, ROOT, on
from tests.schedules import watching
from tests.schedules.exercising import watched
from tests.schedules.nest.structure import access_widths, default_launches

LAYOUTS = (ROOT / "tests/schedules/nest/layouts.kspec").read_text(encoding="utf-8")


def inputs_of(built, name, device, **values):
    kernel = built.program.kernel(name)
    case = reference.small_cases(kernel, 1)[0]
    return on(device, reference.make_inputs(kernel, replace(case, values={**case.values, **values})))


def check(built, name, inputs, device, variant, **knobs):
    """Against the reference. Returns the launches' constants. A knob's `.` is written `_`."""
    trial = built.trial(name, inputs)
    pinned = {"variant": variant} | {knob.replace("_", ".", 1): value for knob, value in knobs.items()}
    config = configs.with_defaults(configs.variant_of(pinned, trial.built.variants), pinned, trial.binding.known)
    with watched(device):
        assert fault_of(trial, config) is None
    steps = trial.built.launches(trial.binding, config).steps
    return [dict(zip(step.launch.function.arg_names, step.request.args, strict=True)) for step in steps]


PEELED = [("looped", {"tile_n": 512, "tile_m": 2}), ("split", {"tile_n": 512, "split_n": 2})]


@pytest.mark.parametrize(("variant", "knobs"), PEELED)
@pytest.mark.parametrize(("name", "width"), [("softmax", 1531), ("add_and_normalise", 1534)])
def test_peeled_rows(build, device, name, width, variant, knobs):
    """The last tile of a row holds from none to all of the lanes that its shift adds."""
    built = build(LAYOUTS)
    launches = check(built, name, inputs_of(built, name, device, M=5, N=width), device, variant, **knobs)
    assert 8 in [each.get("PEEL") for each in launches]


@pytest.mark.parametrize(("start", "stride"), [(1, 521), (0, 524)])
def test_rows_are_not_peeled_if_the_tensors_miss_the_boundary_by_different_amounts(build, device, start, stride):
    x = torch.randn(3 * stride + 1, dtype=torch.float16, device=device).as_strided((3, 521), (stride, 1), start)
    (launch,) = check(build(LAYOUTS), "softmax", {"x": x}, device, "looped", tile_n=512)
    assert launch["PEEL"] == 1


def test_under_batch_invariance_a_rows_sums_do_not_depend_on_its_shift(build, device):
    kernel = build("kernel f(x: f32[M, N]) -> (y: f32[M]):\n    y[m] = sum(n: x[m, n])").module.f
    x = torch.randn(1, 20001, generator=torch.Generator().manual_seed(1)).repeat(4, 1).to(device)
    assert len(kernel(x).unique()) > 1
    with kdsl.batch_invariant():
        assert kernel(x).tolist() == kernel(x[:1]).tolist() * 4


def test_the_end_of_a_vector_is_peeled(build, device):
    built = build(LAYOUTS)
    (launch,) = check(built, "halve", inputs_of(built, "halve", device, N=1027), device, "tiled", tile_n=512)
    assert launch["PEEL"] == 4


@pytest.mark.parametrize(("width", "used"), [(640, 640), (576, 640), (600, 768), (193, 256), (129, 192)])
def test_a_held_row_leaves_out_the_rest_of_its_tile(build, device, width, used):
    built = build(LAYOUTS)
    (launch,) = check(built, "softmax", inputs_of(built, "softmax", device, M=2, N=width), device, "row")
    assert launch["USED_N"] == used


@pytest.mark.parametrize("variant", ["grouped_flat", "split_flat", "split", "looped"])
def test_group_norm_with_channels_last(build, device, variant):
    built = build(LAYOUTS)
    inputs = inputs_of(built, "group_norm", device, B=2, P=21, G=3, C=10)
    check(built, "group_norm", inputs, device, variant, tile_p=4, split_p=4)


def test_groups_within_one_dimension_are_added_up_by_columns(build, device):
    built = build(LAYOUTS)
    inputs = inputs_of(built, "folded_group_norm", device, B=2, H=3, W=5, R=5)
    check(built, "folded_group_norm", inputs, device, "grouped_flat", tile_j=2, split_j=2)


@pytest.mark.parametrize("variant", ["grouped_flat", "split_flat", "row_flat", "looped_flat"])
def test_a_reducer_runs_through_adjacent_dimensions_as_one(build, device, variant):
    built = build(LAYOUTS)
    inputs = inputs_of(built, "batch_norm", device, B=3, C=2, H=5, W=7)
    check(built, "batch_norm", inputs, device, variant, tile_h_w=16, split_h_w=2)
    trial = built.trial("batch_norm", inputs | {"x": inputs["x"].mT})
    assert not configs.applies(configs.variant_of({"variant": variant}, trial.built.variants), trial.binding.known)


@pytest.mark.parametrize(("name", "loads"), [("pack", 2), ("pack_words", 1)])
def test_a_group_that_is_packed_is_loaded_once(build, device, name, loads):
    built = build(LAYOUTS)
    check(built, name, inputs_of(built, name, device, M=3, G=5), device, "row")
    row = next(each for each in plan_kernel(built.program.kernel(name)).variants if each.name == "row")
    assert len(row.main.fusion.loads) == loads


@pytest.mark.parametrize("variant", ["split", "looped"])
def test_a_variance_in_one_pass_does_not_cancel(build, device, variant):
    x = 1e4 + torch.randn(37, 45, generator=torch.Generator().manual_seed(0))
    x[0, 0], keep = -1e4, torch.arange(37 * 45).view(37, 45) % 3 > 0
    keep[5] = False
    trial = build(LAYOUTS).trial("variance", on(device, {"x": x, "keep": keep}))
    pinned = {"variant": variant, "tile.m": 16, "tile.n": 16, "split.m": 2, "split.n": 2}
    config = configs.with_defaults(configs.variant_of(pinned, trial.built.variants), pinned, trial.binding.known)
    found = trial.run(config)
    rows = torch.stack([row[kept].double().var(correction=0) for row, kept in zip(x, keep, strict=True) if kept.any()])
    torch.testing.assert_close(found["rows"].cpu()[keep.any(1)], rows.float(), rtol=2e-3, atol=0)
    torch.testing.assert_close(found["columns"].cpu(), x.double().var(0, correction=0).float(), rtol=2e-3, atol=0)
    assert found["rows"][5] == 0


def test_a_map_is_flat_only_over_contiguous_dimensions(build, device):
    built = build(LAYOUTS)
    inputs = inputs_of(built, "to_channels_last", device, B=2, C=5, H=3, W=7)
    check(built, "to_channels_last", inputs, device, "flat")
    cropped = inputs | {"x": torch.cat([inputs["x"]] * 2, 3)[..., :7]}
    assert built.check("to_channels_last", cropped) == ["tiled"]


@pytest.mark.parametrize(("name", "variant"), [("packed_softmax", "tokens"), ("packed_norm", "tokens_row")])
@pytest.mark.parametrize("offsets", [[0], [0, 11], [0, 0, 3, 3, 4, 9, 9]])
def test_each_token_finds_its_segment(build, device, name, variant, offsets):
    built = build(LAYOUTS)
    inputs = inputs_of(built, name, device, N=11, B=len(offsets) - 1)
    inputs["cu"] = torch.tensor(offsets).to(inputs["cu"])
    check(built, name, inputs, device, variant, tile_t=4)


@pytest.mark.parametrize(
    ("name", "variant"), [("padded_norm", "row"), ("padded_norm", "looped"), ("padded_scale", "tiled")]
)
def test_an_empty_tile_loads_nothing(build, device, name, variant, monkeypatch):
    built = build(LAYOUTS)
    inputs = inputs_of(built, name, device, M=9, N=5) | {"rows": torch.tensor(3, dtype=torch.int32, device=device)}
    touched = []
    monkeypatch.setattr(watching._Watcher, "load", lambda _, pointers, mask: touched.append(int(mask.data.sum())))
    check(built, name, inputs, device, variant, tile_m=2)
    if device == "cpu":  # beside the bound, only the three live rows are loaded
        assert sum(each for each in touched if each > 1) == 3 * 5 * (2 if variant == "looped" else 1)


@pytest.mark.parametrize(("variant", "size"), [("looped", 3), ("blocked", 1), ("blocked", 5)])
def test_few_taps_are_unrolled(build, device, variant, size):
    built = build(LAYOUTS)
    (launch,) = check(built, "blur", inputs_of(built, "blur", device, C=2, H=6, W=5, K=size), device, variant)
    assert launch["UNROLL_I" if variant == "blocked" else "UNROLL_J"] == size


def test_resampled_rows_may_start_below_zero(build, device):
    built = build("""
        kernel f(x: f32[*M, L], w: f32[L]?, const pad = 2) -> (y: f32[*M, L + pad]):
            for t in -pad..L:
                y[m, t + pad] = x[m, abs(t) // 2] * (w[abs(t) // 2] ?? 1)
    """)
    built.check("f", {"x": torch.randn(2, 3, 9, device=device).transpose(0, 1), "w": None, "pad": 3})


def test_a_clamped_window_of_an_empty_row_loads_nothing(build, device):
    built = build(LAYOUTS)
    for length in (0, 5):
        check(built, "pool", inputs_of(built, "pool", device, C=3, L=length), device, "looped")


@pytest.mark.parametrize("variant", ["split", "grouped"])
def test_a_gradient_shares_the_pass_of_its_sums(build, device, variant):
    built = build(LAYOUTS)
    inputs = inputs_of(built, "gated_backward", device, B=3, C=2, L=21)
    launches = check(built, "gated_backward", inputs, device, variant, tile_t=8, split_t=2)
    assert sum("dy_ptr" in each for each in launches) == (2 if variant == "split" else 1)


def test_a_backward_that_wants_no_sums_is_a_plain_map(build, device):
    built = build("""
        kernel f(dy: f32[M, N], x: f32[M, N], w: f32[N], const want = true) -> (dx: f32[M, N], dw: f32[N] if want):
            dx[m, n] = dy[m, n] * w[n]
            dw[n] = sum(m: dy[m, n] * x[m, n])
    """)
    inputs = inputs_of(built, "f", device, M=5, N=7)
    chosen = {want: kdsl.which(built.module.f, **inputs | {"want": want}).config["variant"] for want in (False, True)}
    assert chosen[False] == "tiled" != chosen[True]
    check(built, "f", inputs | {"want": False}, device, "tiled")


WIDE = """
kernel rows(x: bf16[M, N]) -> (y: bf16[M, N]):
    y[m, n] = x[m, n] / sum(n: x[m, n])
workload rows vocabulary:
    M = 1024
    N = 50257

kernel heads(x: bf16[N, H, D]) -> (y: bf16[H, N, D]):
    y[h, n, d] = x[n, h, d]
workload heads of_72:
    N = 4096
    H = 16
    D = 72

kernel channels(x: bf16[B, C, H, W], scale: bf16[C]) -> (y: bf16[B, C, H, W]):
    y[b, c, h, w] = x[b, c, h, w] * scale[c]
workload channels of_49:
    B = 256
    C = 2048
    H = 7
    W = 7

kernel planes(x: bf16[B, H, W]) -> (y: bf16[B, H, W]):
    y[b, h, w] = x[b, h, w] - mean(h, w: x[b, h, w])
workload planes of_28_by_28:
    B = 8192
    H = 28
    W = 28
"""


@pytest.mark.parametrize("name", ["rows", "heads", "channels", "planes"])
def test_wide_accesses(build, name):
    loads, stores = access_widths(default_launches(build(WIDE), name)[1].steps[-1])
    assert (max(loads), max(stores)) == (16, 16)


CLIFFS = {
    "rows, columns and a total": """
        kernel f(g: f32[M, N]) -> (y: f32[M, N]):
            let u = g[m, n] * rsqrt(mean(n: g[m, n] ** 2) * mean(m: g[m, n] ** 2))
            y[m, n] = u / sqrt(mean(m, n: u * u))
        workload f usual:
            M = 4096
            N = 2048
    """,
    "long sums in a short one": """
        kernel f(x: f32[B, P]) -> (loss: f32[]):
            loss = mean(b: sqrt(sum(p: x[b, p] ** 2)))
        workload f usual:
            B = 4
            P = 4000000
    """,
}


@pytest.mark.parametrize("name", CLIFFS)
def test_nested_sums_are_shared_among_programs(name):
    plan = plan_kernel(semantics.load_text(textwrap.dedent(CLIFFS[name])).kernel("f"))
    assert next(estimate_workloads(plan, plan.kernel.cases, H100)).microseconds < 200


def test_a_convolution_under_an_activation_is_not_worked_out_for_each_tap_of_its_backward():
    program = semantics.load_text(
        "kernel f(x: f32[C, L], w: f32[C, K]) -> (y: f32[C, L - K + 1]):\n"
        "    y[c, t] = tanh(sum(k: x[c, t + k] * w[c, k]))\n"
        "grad f"
    )
    kernels = [each for each in with_gradients(program, ["f"]).kernels if "backward" in each.name]
    reducers = reducers_in(*(equation.value for each in kernels for equation in each.equations))
    assert len(reducers) == 2 and not any(reducers_in(each.body) for each in reducers)
