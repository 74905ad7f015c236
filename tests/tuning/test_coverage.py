"""`kdsl check` with no GPU, on faults that only some sizes, tiles and scalars show."""

import re
import textwrap
from dataclasses import replace

import pytest
import torch
import typer

from kdsl import reference
from kdsl.cli import check
from kdsl.runtime.internals import gpu
from kdsl.tuning.packages import built_kernel
from kdsl.tuning.thresholds import Calls

SCORES = """
    kernel f(q: f32[I, D], k: f32[J, D], v: f32[J, E]) -> (o: f32[I, E]):
        o[i, e] = attend(j: sum(d: q[i, d] * k[j, d]) / sqrt(D), v[j, e])
"""
PRODUCT = """
    kernel f(x: f32[M, K], w: f32[N, K]) -> (y: f32[M, N]):
        y[m, n] = sum(k: x[m, k] * w[n, k])
"""
TOTAL = """
    kernel f(x: f32[N], const total = true) -> (y: f32[N], z: f32[] if total):
        y[n] = x[n]
        z = sum(n: x[n])
"""
DOUBLE = """
    kernel f(x: f32[M, N]) -> (y: f32[M, N]):
        y[m, n] = 2 * x[m, n]
"""


@pytest.fixture
def checked(tmp_path, monkeypatch, capsys):
    """Whether a spec passes, and what was printed. `plant` gets the built kernel, and returns the one to check."""

    def run(text, plant=lambda built: built):
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
        monkeypatch.setattr(check, "built_kernel", lambda folder, name: plant(built_kernel(folder, name)))
        (spec := tmp_path / "checked.kspec").write_text(textwrap.dedent(text), encoding="utf-8")
        try:
            check.run([spec], ["f"])
        except typer.Exit:
            return False, capsys.readouterr().out
        return True, capsys.readouterr().out

    return run


def passing(variant, size, wrong):
    """The variant, with its launches told that a size is something else."""
    launches = (
        replace(each, values=tuple(wrong if v == size else v for v in each.values)) for each in variant.launches
    )
    return replace(variant, launches=tuple(launches))


def with_variants(change):
    def plant(built):
        built.variants = change(*built.variants)
        return built

    return plant


def test_a_fault_past_the_size_at_which_another_variant_takes_over(checked):
    def change(*variants):
        assert "1024" in variants[-1].applies
        return tuple(passing(each, "D", "min(D, 1024)") for each in variants)

    passed, printed = checked(SCORES, with_variants(change))
    faults = [line for line in printed.splitlines() if "; " in line and "=" in line]
    assert not passed
    assert min(int(re.search(r"\bD=(\d+)", line)[1]) for line in faults) == 1025


def test_a_fault_in_a_later_tile_of_a_variant_that_only_large_sizes_get(checked):
    def change(product, *_):
        late = replace(passing(product, "N", "min(N, 2 * tile.n)"), name="late", applies="K * 3 > 2000")
        return product, late

    passed, printed = checked(PRODUCT, with_variants(change))
    assert not passed
    assert "K=667" in printed and "; late " in printed and "; product " not in printed


def test_it_says_what_it_could_not_run(checked):
    def change(product, *_):
        return product, replace(product, name="never", applies="K * K == 2", preferred="M > 3000000")

    passed, printed = checked(PRODUCT, with_variants(change))
    assert passed
    assert "not run: never, since no call was found for which K * K == 2" in printed
    assert "not run: product at M=3000001, since its tensors would have" in printed


def test_a_hopper_variant_is_compiled_and_said_not_to_have_run(checked):
    passed, printed = checked("""
        kernel f(x: e4m3[M, K], w: e4m3[N, K]) -> (y: bf16[M, N]):
            y[m, n] = sum(k: x[m, k] * w[n, k])
    """)
    assert passed
    assert "not run: hopper, since it needs a Hopper GPU and has no interpreter; it compiles" in printed


@pytest.mark.parametrize("declared", ["window: i32 = 1024", "const window = 1024"])
def test_a_window_masks(checked, build, declared):
    text = f"kernel f(x: f32[M, N], {declared}) -> (y: f32[M]):\n    y[m] = sum(n if n < window: x[m, n])\n"
    wrong = build(text.replace("n < window", "n < window + (window < 1024)"))
    assert not checked(text, lambda _: built_kernel(wrong.folder, "f"))[0]


def test_a_scalar_keeps_its_default_if_no_other_value_is_legal(checked):
    passed, printed = checked("""
        kernel f(x: f32[N], ids: i32[M] in -1..N, skip: i32 = -1) -> (y: f32[M]):
            y[m] = x[ids[m] * (m > 0) + skip + 1 - (m == 0) * 100 * (skip + 1)] if ids[m] >= 0 or m == 0 else 0
    """)
    assert passed
    assert "not run: skip away from its default" in printed


@pytest.mark.parametrize(("slope", "is_right"), [("t", True), ("t * t", False)])
def test_a_gradient_that_is_right_only_at_the_default(checked, slope, is_right):
    passed, printed = checked(f"""
        kernel f(x: f32[N], t: f32 = 1) -> (y: f32[N]):
            y[n] = x[n] * t
        kernel b(dy: f32[N], t: f32 = 1) -> (dx: f32[N]):
            dx[n] = dy[n] * {slope}
        grad f(dy) -> (x) = b(dy, t)
    """)
    assert (passed, "the gradient of x" in printed) == (is_right, not is_right)


def test_the_sides_of_a_threshold_are_sizes_that_the_kernel_accepts(build):
    built = build("kernel f(x: f32[N], s: f32[N / 48]) -> (y: f32[N]):\n    y[n] = x[n] * s[n // 48]\n")
    kernel, function = built.program.kernel("f"), built_kernel(built.folder, "f")
    variant = replace(function.variants[0], applies="limit.length < 1000", terms=(("limit.length", "2 * N"),))
    calls = Calls(kernel, function, gpu.describe(torch.device("cpu")))
    found = calls.thresholds(replace(variant, launches=()), reference.small_cases(kernel)[0])
    assert [(each.name, each.sides) for each in found] == [("N", (480, 528))]


@pytest.mark.parametrize(("text", "variant"), [(TOTAL, "tiled"), (DOUBLE, "flat")], ids=["tiled", "flat"])
def test_a_variant_is_run_only_on_the_calls_that_it_serves(checked, text, variant):
    """One leaves out an output that is not wanted, and the other takes its tensors to be contiguous."""
    passed, printed = checked(text)
    assert passed, printed
    assert variant in printed.partition("f: ")[2].partition(" on ")[0]
