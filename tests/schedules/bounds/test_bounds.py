"""A subscript out of range where it is evaluated, or broken offsets, is an error. One never evaluated is not."""

import re
import subprocess
import sys
from dataclasses import replace

import pytest
import torch

from kdsl import reference
from kdsl.reference.promises import broken_promise
from kdsl.runtime import configs
from kdsl.runtime.internals.compiler import compile_request
from kdsl.runtime.internals.gpu import typical
from kdsl.runtime.targets import TARGETS
from kdsl.schedules import plan_kernel
from kdsl.schedules.contract.hopper.model import HopperGemm
from tests.building import ROOT, on, stock
from tests.schedules.exercising import watched
from tests.schedules.watching import MemoryFault

TEXT = (ROOT / "tests/schedules/bounds/bounds.kspec").read_text(encoding="utf-8")
OWN = re.findall(r"^kernel (\w+)", TEXT, re.MULTILINE)
STOCK = ["cross_entropy", "rope", "kv_write", "expert_linear", "varlen_attention", "paged_attention", "latent_decode"]
SIZES = {"picked_by_block": {"M": 48}, "masked_pages": {"I": 2}, "decode": {"C": 11}, "normalised_where_live": {"N": 9}}


def i32(*values):
    return torch.tensor(values, dtype=torch.int32)


def made_up(built, name, case=0):
    kernel = built.program.kernel(name)
    small = reference.small_cases(kernel, case + 1)[case]
    return reference.make_inputs(kernel, replace(small, values={**small.values, **SIZES.get(name, {})}))


def defaults(trial):
    found = (configs.variant_default(variant, trial.binding.known) for variant in trial.built.variants)
    return list(filter(None, found))


def spoiled(inputs, seed):
    """With one entry of one integer tensor changed, mostly to something out of range."""
    generator = torch.Generator().manual_seed(seed)
    names = [name for name, each in inputs.items() if torch.is_tensor(each) and not each.is_floating_point()]
    names = [name for name in names if inputs[name].dtype != torch.bool and inputs[name].numel()]
    tensor = inputs[name := names[seed % len(names)]].clone()
    near = int(tensor.max()) + 1
    values = [near, -1, near + 40, -2, 200 if tensor.dtype == torch.uint8 else 1000]
    value = values[seed // len(names) % len(values)]
    tensor.view(-1)[torch.randint(tensor.numel(), (), generator=generator)] = (
        abs(value) if tensor.dtype == torch.uint8 else value
    )
    return {**inputs, name: tensor}


@pytest.mark.parametrize("name", [each for each in OWN + STOCK if each != "shifted"])
@pytest.mark.sampled(3)
def test_a_call_fails_just_where_the_reference_finds_a_broken_promise(build, name):
    built, failures = stock() if name in STOCK else build(TEXT), 0
    kernel = built.program.kernel(name)
    for seed in range(12):
        inputs = spoiled(made_up(built, name, seed % 2), seed)
        fault = broken_promise(kernel, inputs)
        if fault is not None and "unique" in fault:
            continue
        trial = built.trial(name, inputs)
        config = defaults(trial)[seed % len(defaults(trial))]
        with watched("cpu"):
            if fault is None:
                assert trial.mismatch(config) is None
            else:
                failures += 1
                with pytest.raises(ValueError, match=f"{name}: .*(out of range|must start at 0)"):
                    trial.run(config)
    assert failures


@pytest.mark.parametrize("name", OWN)
@pytest.mark.sampled(3)
def test_checks_pass_and_compile(build, name, device):
    inputs = made_up(build(TEXT), name)
    assert build(TEXT).check(name, on(device, inputs))
    assert any(
        "assertfail" in each.asm["ptx"] or "trap" in each.asm["ptx"] for each in build(TEXT).compile(name, inputs)
    )


@pytest.mark.parametrize("label", [5, -1, 2**32 + 1])
def test_a_label_out_of_range(label):
    with pytest.raises(ValueError, match=r"logits\[m, label\[m\]\] is out of range; check the values of 'label'"):
        stock().module.cross_entropy(torch.zeros(2, 5), torch.tensor([0, label]))
    assert stock().module.cross_entropy(torch.zeros(1, 5), torch.tensor([label]), ignore=label).item() == 0


def test_a_scalar_in_a_subscript(build):
    x = torch.arange(8.0)
    assert build(TEXT).module.shifted(x, 3).tolist() == [3, 4, 5, 6, 7]
    for by in (4, -1):
        with pytest.raises(ValueError, match="'by'"):
            build(TEXT).module.shifted(x, by)


def test_a_failed_call_leaves_the_callers_tensors_as_they_were():
    x = torch.randn(3, 2, 8)
    before = x.clone()
    with pytest.raises(ValueError, match="'pos'"):
        stock().module.rope(x, torch.tensor([0, 1, 4]), torch.randn(4, 8))
    assert torch.equal(x, before)


@pytest.mark.parametrize("cu", [(0, 4, 12), (0, 6, 4), (1, 4, 8), (0, -4, 8), (0, 2**31 - 1, 8)])
@pytest.mark.parametrize("name", ["varlen_attention", "expert_linear"])
def test_broken_offsets_touch_nothing_outside_even_if_the_check_comes_too_late(monkeypatch, name, cu):
    q = torch.ones(8, 1, 16, dtype=torch.float16)
    inputs = {"q": q, "k": q, "v": q, "cu_q": i32(*cu), "cu_k": i32(0, 4, 8)}
    if name == "expert_linear":
        inputs = {"x": q[:, 0], "w": torch.ones(2, 16, 16).half(), "starts": i32(*cu), "token": i32(*range(8))}
    trial = stock().trial(name, inputs)
    for config in defaults(trial):
        with pytest.raises(ValueError, match=r"'(cu_q|starts)' must start at 0"):
            trial.run(config)
    monkeypatch.setattr("kdsl.runtime.internals.interpreter._Builder.create_assert", lambda *_: None)
    for config in defaults(trial):
        try:
            with watched("cpu"):
                trial.run(config)
        except MemoryFault as fault:
            assert "stored twice" in str(fault)  # segments overlap, but none leaves its tensor


def test_pages_that_a_window_has_left_behind_may_be_anything(device):
    q, cache = torch.ones(2, 1, 16).half(), torch.ones(3, 4, 1, 16).half()

    def call(table, length=11, cu=(0, 2, 2)):
        inputs = {"q": q, "kc": cache, "vc": cache, "cu_q": i32(*cu), "lens": i32(length, 2**31 - 1), "table": table}
        return stock().module.paged_attention(**on(device, inputs), window=6)

    # The queries are at 9 and 10, so they see the keys from 4 on. The second sequence has no queries.
    assert call(i32([-7, 1, 2, 99], [99] * 4)).eq(1).all()
    if device == "cpu":
        with pytest.raises(ValueError, match="'table'"):
            call(i32([-7, 1, 2, 99], [99] * 4), length=10)
        with pytest.raises(ValueError, match="'lens'"):
            call(i32([0, 1, 2, 0], [99] * 4), length=2**31 - 1)


def test_a_subscript_of_sizes_alone_is_checked_between_the_corners(build):
    built = build("kernel f(x: f32[N]) -> (y: f32[N]):\n    y[i] = x[i * (N - 1 - i)]\n")
    assert built.module.f(torch.arange(5.0)).tolist() == [0, 3, 4, 3, 0]
    with pytest.raises(ValueError, match=r"subscript of x\["):
        built.module.f(torch.arange(6.0))
    assert all(launch.once for variant in plan_kernel(built.program.kernel("f")).variants for launch in variant.checks)


def test_stock_kernels_check_with_no_further_launch():
    """But for the Hopper GEMM, whose persistent grid has no programs to spare."""
    for name in STOCK:
        variants = plan_kernel(stock().program.kernel(name)).variants
        assert not any(each.checks for each in variants if not isinstance(each.main.body, HopperGemm)), name


def test_what_cannot_miss_costs_nothing(build):
    built = build("""
        kernel f(x: f32[M, 2 * R], book: f32[K, R], codes: u8[M]) -> (z: f32[M, 2 * R], near: f32[M, R], y: f32[M]):
            z[m, d] = x[m, d + R if d < R else d - R]
            near[m, r] = book[argmax(k: book[k, 0] * x[m, 0]), r]
            y[m] = book[codes[m] & 3, 0]
    """)
    inputs = {"x": torch.randn(3, 4), "book": torch.randn(4, 2), "codes": torch.tensor([0, 7, 255], dtype=torch.uint8)}
    assert not any("assertfail" in each.asm["ptx"] for each in built.compile("f", inputs))
    with pytest.raises(ValueError, match="'codes'"):
        built.module.f(**{**inputs, "book": torch.randn(3, 2)})


@pytest.mark.parametrize("name", ["best_of_prefix", "nearest", "last_kept"])
def test_a_reducer_in_a_subscript_is_not_worked_out_again(build, name):
    assert not any(variant.checks for variant in plan_kernel(build(TEXT).program.kernel(name)).variants)


@pytest.mark.parametrize("size", [9, 2**32 + 1, 2**40, 2**63 - 1])
def test_a_length_does_not_wrap_into_range(build, size):
    inputs = {"x": torch.ones(8), "start": torch.tensor([0]), "size": torch.tensor([size])}
    trial = build(TEXT).trial("spans", inputs)
    for config in defaults(trial):
        with watched("cpu"), pytest.raises(ValueError, match="'start' and 'size'"):
            trial.run(config)


def test_a_check_in_a_loop_compiles_for_amd(build):
    gpu, trial = typical(TARGETS["gfx942"]), build(TEXT).trial("bag", made_up(build(TEXT), "bag"))
    config = {**defaults(trial)[-1], "stages": 3}
    (step,) = trial.built.launches(replace(trial.binding, gpu=gpu), config).steps
    assert "num_stages = 1" in compile_request(step.request, gpu.target).asm["ttir"]


def launches_that_only_check(trial):
    steps = trial.built.launches(trial.binding, defaults(trial)[0]).steps
    return sum(step.launch in trial.built.variants[0].checks for step in steps)


def test_a_great_many_subscripts_are_checked_in_a_launch_of_their_own(build):
    built = build("""
        kernel f(x: f16[M, K], codes: i16[N, K], book: f16[C]) -> (y: f32[M, N]):
            y[m, n] = sum(k: x[m, k] * book[codes[n, k]])
    """)

    def trial(rows):
        codes = torch.zeros(rows, 512, dtype=torch.int16)
        codes[0, 5] = 3
        return built.trial("f", {"x": torch.ones(1, 512).half(), "codes": codes, "book": torch.ones(3).half()})

    assert [launches_that_only_check(trial(rows)) for rows in (512, 513)] == [0, 1]
    for rows in (512, 513):
        with pytest.raises(ValueError, match="'codes'"):
            trial(rows).run(defaults(trial(rows))[0])


def test_a_clamped_subscript_is_checked_only_if_the_table_is_too_short(build):
    built = build("""
        kernel f(q: f16[I, D], at: i32[I], bias: f32[R], const far = 4) -> (o: f32[I, D]):
            let distance = minimum(maximum(at[i] - at[j], -far), far)
            o[i, e] = attend(j: sum(d: q[i, d] * q[j, d]) + bias[distance + far], q[j, e])
    """)
    enough, short = ({"q": torch.ones(3, 16).half(), "at": i32(0, 1, 9), "bias": torch.ones(n)} for n in (9, 8))
    assert [launches_that_only_check(built.trial("f", each)) for each in (enough, short)] == [0, 1]
    assert built.module.f(**enough).eq(1).all()
    assert built.module.f(**{**short, "at": i32(0, 1, 3)}).eq(1).all()
    with pytest.raises(ValueError, match="'at'"):
        built.module.f(**short)


FAILING = {
    "cross_entropy": (
        "bad = torch.zeros(4, dtype=torch.int64, device='cuda')",
        "torch.zeros(4, 5, device='cuda'), bad",
    ),
    "varlen_attention": (
        "q = torch.ones(256, 4, 64).half().cuda(); cu = torch.tensor([0, 99, 256]).int().cuda(); bad = cu + 0",
        "q, q, q, bad, cu",
    ),
}


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "variant"), [("cross_entropy", "row"), ("varlen_attention", "stream"), ("varlen_attention", "hopper")]
)
def test_a_replayed_graph_stops_the_gpu(name, variant):
    if variant == "hopper" and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs Hopper")
    setup, arguments = FAILING[name]
    script = f"""
import torch, kdsl
from kdsl.kernels import {name} as f
{setup}
kdsl.pin(f, {{"variant": "{variant}"}})
f({arguments})
graph = torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    f({arguments})
graph.replay(); torch.cuda.synchronize(); print("good data ran", flush=True)
bad[1] = 300
graph.replay(); torch.cuda.synchronize()
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=200)
    assert "good data ran" in done.stdout and done.returncode and "CUDA error" in done.stderr, done.stderr
    assert name != "cross_entropy" or "check the values of 'label'" in done.stderr + done.stdout
