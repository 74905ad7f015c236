"""log1p and its kin, bitcast, the reducers that are shorthands, and the integer types, against PyTorch."""

import math
import re
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from kdsl import reference
from kdsl.reference.derivatives import differentiate
from kdsl.runtime.internals.compiler import compile_request
from kdsl.runtime.internals.gpu import typical
from kdsl.runtime.targets import TARGETS
from kdsl.schedules.planner import plan_kernel
from kdsl.semantics import load_text
from kdsl.tuning.space import Space
from tests.building import on
from tests.schedules.exercising import compile_first_case, exercise

CORPUS = Path(__file__).with_name("additions.kspec").read_text(encoding="utf-8")
NAMES = re.findall(r"^kernel (\w+)", CORPUS, re.MULTILINE)
INF, NAN = math.inf, math.nan


@pytest.fixture
def results(build, device):
    """The reference's and then each variant's."""

    def results(text, **inputs):
        built = build(text)
        (kernel,) = built.program.kernels
        found = built.results(kernel.name, on(device, inputs))
        return [reference.evaluate(kernel, inputs), *(on("cpu", each) for each in found)]

    return results


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.sampled(2)
def test_every_variant(build, device, name):
    exercise(build(CORPUS), name, device)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.sampled(7)
def test_it_compiles(build, name):
    assert compile_first_case(build(CORPUS), name)


@pytest.mark.parametrize(
    ("name", "schedule"),
    [("over_a_product", "contract"), ("beside_attention", "stream"), ("bits_in_a_product", "contract")],
)
def test_products_stay_on_the_tensor_cores(name, schedule):
    plan = plan_kernel(load_text(CORPUS).kernel(name))
    assert (plan.schedule, plan.warnings) == (schedule, ())


SPELLINGS = {
    "log1p(x[n])": torch.log1p,
    "log(1 + x[n])": torch.log1p,
    "log(x[n] + 1.0)": torch.log1p,
    "log(more(x[n]))": torch.log1p,
    "log(one - x[n])": lambda x: torch.log1p(-x),
    "log2(1 + x[n])": lambda x: torch.log1p(x) / math.log(2),
    "log(1 + exp(x[n] - 18))": lambda x: torch.log1p((x - 18).exp()),
    "log(1 + x[n] * x[n] + exp(x[n] - 30))": lambda x: torch.log1p(x * x + (x - 30).exp()),
    "log(1 - exp(-abs(x[n])))": lambda x: torch.log(-torch.expm1(-x.abs())),
    "log(1 - exp(x[n] - 18))": lambda x: torch.log1p(-(x - 18).exp()),
    "log(1 - one * (x[n] > 0) + 1e-10)": lambda x: torch.where(x > 0, math.log(1e-10), x * 0 + 1e-10),
    "expm1(x[n])": torch.expm1,
    "exp(x[n]) - 1": torch.expm1,
    "-1 + exp(x[n])": torch.expm1,
    "1 - exp(x[n])": lambda x: -torch.expm1(x),
    "more(-exp(x[n]))": lambda x: -torch.expm1(x),
}


def test_small_arguments_keep_their_digits(results):
    lines = "".join(f"    y[{at}, n] = {each}\n" for at, each in enumerate(SPELLINGS))
    text = f"def more(a) = a + 1\nkernel f(x: f32[N]) -> (y: f32[{len(SPELLINGS)}, N]):\n    let one = 1.0\n{lines}"
    x = torch.tensor([1e-9, -1e-9, 3e-5, -0.5, 0.75])
    wanted = torch.stack([function(x.double()) for function in SPELLINGS.values()])
    for result in results(text, x=x):
        torch.testing.assert_close(result["y"].double(), wanted, rtol=1e-5, atol=0)


def test_round_isnan_and_pi(results):
    text = "kernel f(x: f32[N]) -> (r: f32[N], bad: bool[N], y: f32[N]):\n    r[n] = round(x[n])\n"
    x = torch.tensor([0.5, 1.5, 2.5, -2.5, -0.6, 3e10, INF, NAN])
    for result in results(text + "    bad[n] = isnan(x[n] - x[n])\n    y[n] = pi * x[n]", x=x):
        wanted = {"r": x.round(), "bad": ~x.isfinite(), "y": math.pi * x}
        torch.testing.assert_close(result, wanted, equal_nan=True)


def test_reducers_with_ties_nan_and_no_points(results):
    text = """
        kernel f(x: f32[M, N], c: i32[M, N], len: i32[M]) -> (
            at: i32[M], low: i32[M], p: f32[M], some: bool[M], every: bool[M]
        ):
            at[m] = argmin(n < len[m]: x[m, n])
            low[m] = argmin(n < len[m]: c[m, n])
            p[m] = prod(n < len[m]: x[m, n])
            some[m] = any(n < len[m]: x[m, n] < 0)
            every[m] = all(n < len[m]: c[m, n])
    """
    x = torch.tensor([[2, -3, -3, NAN], [1, NAN, -5, NAN], [4, 0.5, 2, 3], [NAN] * 4])
    c = torch.tensor([[5, -(2**31), -(2**31), 0], [1, 0, 2, 0], [2**31 - 1] * 4, [0] * 4]).int()
    for result in results(text, x=x, c=c, len=torch.tensor([3, 4, 4, 0]).int()):
        torch.testing.assert_close(result.pop("p"), torch.tensor([18, NAN, 12, 1]), equal_nan=True)
        assert {name: each.tolist() for name, each in result.items()} == {
            "at": [1, 1, 1, -1],
            "low": [1, 1, 0, -1],
            "some": [True, True, False, False],
            "every": [True, False, True, True],
        }


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_bitcast_reads_every_bit_pattern(results, dtype):
    text = "kernel f<T: half>(x: T[N], u: u16[N]) -> (bits: u16[N], y: f32[N]):\n"
    text += "    bits[n] = bitcast(x[n], u16)\n    y[n] = bitcast(u[n], T)"
    u = torch.arange(0, 2**16, 31).to(torch.uint16)
    for result in results(text, x=u.view(dtype), u=u):
        assert result["bits"].tolist() == u.tolist()
        torch.testing.assert_close(result["y"], u.view(dtype).float(), rtol=0, atol=0, equal_nan=True)


def test_floats_saturate_every_integer_type(results):
    types = {"i16": torch.int16, "u16": torch.uint16, "i32": torch.int32, "u32": torch.uint32, "i64": torch.int64}
    text = f"kernel f(x: f32[N]) -> ({', '.join(f'y_{each}: {each}[N]' for each in types)}):\n"
    x = torch.tensor([-INF, -1e30, 2.5, 1e30, INF, NAN])
    for result in results(text + "".join(f"    y_{each}[n] = x[n]\n" for each in types), x=x):
        for name, limits in zip(types, map(torch.iinfo, types.values()), strict=True):
            assert result[f"y_{name}"].tolist() == [limits.min, limits.min, 2, limits.max, limits.max, 0]


def test_a_division_in_a_bound_must_be_exact(build):
    f = build("""
        kernel f(x: f32[N], const group = 4) -> (y: f32[]):
            y = sum(g < N / group: x[g * group]) if group > 0 else -1
    """).module.f
    assert [f(torch.arange(12.0), group=each).item() for each in (4, 6, 0)] == [12, 6, -1]
    with pytest.raises(ValueError, match="N must be a multiple of group"):
        f(torch.arange(10.0))


@pytest.mark.parametrize("name", ["pi", "int", "any", "round", "isnan", "bitcast", "prod", "u32", "i16"])
@pytest.mark.parametrize(
    "text",
    [
        "kernel f(x: f32[N]) -> (y: f32[N]):\n    y[$] = x[$] + abs($)",
        "kernel f(x: f32[N]) -> (y: f32[N]):\n    y[n] = x[n] + sum($ <= n: $ > 0)",
        "kernel f(x: f32[$]) -> (y: f32[$]):\n    y[n] = x[n] + n * $ / 3",
        "kernel f(x: f32[N], const $ = 1) -> (y: f32[N]):\n    y[n] = x[n] + n * $",
        "kernel f(x: f32[N]) -> (y: f32[N]):\n    let $ = n\n    y[n] = x[n] + $",
        "def $(a, b) = a + b\nkernel f(x: f32[N], const g in {$} = $) -> (y: f32[N]):\n    y[n] = g(x[n], n)",
    ],
    ids=["index", "bound index", "size", "option", "let", "def"],
)
def test_names_of_the_spec_hide_built_ins(text, name):
    (kernel,) = load_text(text.replace("$", name)).kernels
    assert reference.evaluate(kernel, {"x": torch.ones(3)})["y"].tolist() == [1, 2, 3]


def test_derivatives_of_the_reference():
    text = "kernel f(x: f32[N]) -> (y: f32[]):\n    y = prod(n: log(1 + x[n])) + sum(n: exp(x[n]) - 1 + round(x[n]))"
    x = torch.tensor([0.0, 0.5, 2.0])
    leaf = x.double().requires_grad_()
    (wanted,) = torch.autograd.grad(leaf.log1p().prod() + leaf.expm1().sum(), leaf)
    found = differentiate(load_text(text).kernels[0], {"x": x}, {"y": torch.ones(())}, ["x"])
    torch.testing.assert_close(found["x"], wanted)


@pytest.mark.parametrize("name", ["functions", "widths"])
def test_it_compiles_for_amd(build, name):
    built = build(CORPUS)
    kernel = built.program.kernel(name)
    trial = built.trial(name, reference.make_inputs(kernel, reference.small_cases(kernel, 1)[0]))
    gpu = typical(TARGETS["gfx942"])
    binding = replace(trial.binding, gpu=gpu)
    (step,) = trial.built.launches(binding, Space(trial.built.variants, binding.known, gpu).default).steps
    assert compile_request(step.request, gpu.target).asm["amdgcn"]
