"""Specs that must be accepted, and what they must mean."""

import functools
import itertools
import math
import random
import re
from pathlib import Path
from typing import Any

import pytest

from kdsl.diagnostics import SpecError
from kdsl.semantics import Case, Kernel, Program, load_files, load_text
from kdsl.semantics.dtypes import ValueType
from kdsl.semantics.expr import Tensor
from kdsl.semantics.kernel import Gradient
from kdsl.semantics.static import evaluate
from kdsl.semantics.workloads import size_fault
from tests.semantics.brute_force import Elements, Machine

EVERYDAY = Path(__file__).with_name("everyday.kspec")


@functools.cache
def everyday() -> Program:
    return load_files([EVERYDAY])


def made_up(tensor: Tensor, machine: Machine, rng: random.Random) -> Elements:
    """Values that keep the tensor's promises."""
    elements = list(itertools.product(*map(range, machine.shape(tensor))))
    drawn = range(*(machine.value(end, {}) for end in tensor.drawn_from)) if tensor.drawn_from else range(1, 100)
    values = rng.sample(drawn, len(elements)) if tensor.unique else rng.choices(drawn, k=len(elements))
    if tensor.splits is not None:
        values = sorted([0, *rng.choices(range(machine.value(tensor.splits, {}) + 1), k=len(elements) - 1)])
    return dict(zip(elements, values, strict=True))


@pytest.mark.parametrize("name", re.findall(r"^kernel (\w+)", EVERYDAY.read_text(), re.MULTILINE))
def test_an_everyday_kernel_loads_and_its_writes_do_not_collide(name: str) -> None:
    kernel, rng, runs = everyday().kernel(name), random.Random(0), 0
    for _ in range(200):
        values: dict[str, Any] = {size: rng.randint(1, 4) for size in kernel.sizes}
        values |= {each.name: each.choices[0] for each in kernel.type_variables}
        values |= {each.name: rng.choice(each.choices or (each.default,)) for each in kernel.options}
        values |= {each.name: evaluate(each.default, values) for each in kernel.scalars if each.default}
        if runs < 3 and size_fault(kernel, Case("", values)) is None:
            memory = {tensor.name: made_up(tensor, Machine(values, {}), rng) for tensor in kernel.inputs}
            runs += any(Machine(values, memory).run(kernel).values())
    assert runs == 3


def result(statements: str, defs: str = "", **arguments: Any) -> list[Any]:
    """y, for x = [1, 2, 3]."""
    lines = "".join(f"\n    {line}" for line in statements.split("; "))
    head = "kernel f(x: i32[N], w: i32[N]?, c: i32?, const act in {abs, sqrt} = abs, const Q in {i8, e4m3} = i8)"
    kernel = load_text(f"{defs}\n{head} -> (y: f32[N]):{lines}").kernels[0]
    lists = {name: value for name, value in {"x": [1, 2, 3], **arguments}.items() if isinstance(value, list)}
    memory = {name: {(at,): each for at, each in enumerate(value)} for name, value in lists.items()}
    written = Machine({"N": 3, "act": "abs", "Q": "i8", **arguments}, memory).run(kernel)["y"]
    return [written.get((at,), 0) for at in range(3)]


@pytest.mark.parametrize(
    ("statements", "expected"),
    [
        ("let z = x[i]; y[i] = z + 10 * sum(i: z)", [61, 62, 63]),
        ("let z = x[k]; y[i] = sum(k <= i: z) + 10 * sum(k in i..N: z)", [61, 53, 36]),
        ("let z = x[i]; for i in 1..N:;     y[i] = z", [0, 2, 3]),
        ("let z[t] = x[t] * x[t]; y[i] = z[i] - z[N - 1 - i] + z[0]", [-7, 1, 9]),
        ("let z[t] = x[t] - sum(t: x[t]); y[i] = sum(j: z[i] * z[j])", [60, 48, 36]),
        ("let z[t] = sum(i: x[i] * x[t]); y[i] = z[i]", [6, 12, 18]),
        ("let z[t] = sum(i <= t: x[i]); y[i] = z[i] + 10 * sum(i: z[i])", [101, 103, 106]),
        ("let z[i, j] = x[i] - 10 * x[j]; y[i] = sum(j < 1: z[j, i])", [-9, -19, -29]),
        ("let u = x[t]; let z[t] = u + x[i]; y[i] = z[0]", [2, 3, 4]),
        ("let z[t] = x[t] % N; let u[t] = z[z[t]]; y[i] = u[i]", [2, 0, 1]),
        ("let z[t] = x[t] if 0 <= t < N else 0; y[i] = z[i - 1] + z[i + 1] + (w[i] ?? 0)", [2, 4, 2]),
        ("let z[t] = w[t]; y[i] = z[i] ?? 7", [7, 7, 7]),
        ("for i in 1..N:;     let z[i] = x[i];     y[i] = z[i - 1]", [0, 1, 2]),
        ("y[i] = late; let late = x[i]", [1, 2, 3]),
        ("y[i] = sum(j < i: sum(i: x[i] * (j + 1)))", [0, 6, 18]),
        ("y[i] = sum(i < i: x[i])", [0, 1, 3]),
        ("y[i] = sum(j < N, k < j: x[i])", [3, 6, 9]),
        ("y[i] = mean(k if k > i: x[k])", [2.5, 3, 0]),
        ("y[i] = max(k < i: x[k])", [-math.inf, 1, 2]),
        ("y[i] = f32(max(k < i: x[k])) + 1", [-math.inf, 2, 3]),
        ("y[i] = argmax(k < i: 1)", [-1, 0, 0]),
        ("y[i] = sum(k: x[k] > i)", [3, 2, 1]),
        ("y[i] = (i - 2) // 2 * 10 + (i - 2) % 2", [-10, -9, 0]),
        ("y[i] = x[i] / 2", [0.5, 1, 1.5]),
        ("y[i] = 2 ** -i + -2 ** i", [0, -1.5, -3.75]),
        ("y[i] = 1 if i else-i-1", [-1, 1, 1]),
        ("y[i] = (i or 7) + (i and 10)", [7, 11, 12]),
        ("let seen = x[i] % 2 and i > 0 or i == 1; y[i] = 5 if seen else 0", [0, 5, 5]),
        ("y[i] = 0 < i < 2", [0, 1, 0]),
        ("y[i] = i + 1 < N and x[i + 1] > 2", [0, 1, 0]),
        ("y[i] = i == 0 or x[i - 1] > 1", [1, 0, 1]),
        ("for i if x[i] % 2:;     y[i] = 7", [7, 0, 7]),
        ("y[i // 2] += x[i]; y[0] += 10", [13, 3, 0]),
        ("let abs = abs(1 - x[i] * 2); y[i] = abs", [1, 3, 5]),
    ],
)
def test_value(statements: str, expected: list[float]) -> None:
    assert result(statements) == expected


def test_a_fallback_is_taken_if_any_optional_on_its_left_is_absent() -> None:
    through = ("let z = plus(w[i], c); y[i] = z ?? -1", "def plus(a, b) = a + b")
    assert result(*through, w=[1, 2, 3], c=10) == [11, 12, 13]
    assert result(*through, w=[1, 2, 3]) == result(*through, c=10) == [-1] * 3


def test_uses_on_the_left_of_an_inner_fallback_do_not_count() -> None:
    assert result("y[i] = (w[i] ?? 5) + c ?? -1", c=10) == [15] * 3
    assert result("y[i] = (w[i] ?? c) ?? -1", w=[1, 2, 3]) == [-1] * 3
    assert result("y[i] = w[i] ?? c ?? -1", w=[1, 2, 3]) == [1, 2, 3]


@pytest.mark.parametrize(("size", "equation"), [("B", "sum(t in cu[b]..cu[b + 1]: x[t])"), ("B + 1", "cu[b]")])
def test_offsets_give_way_to_the_segments_that_they_bound(size: str, equation: str) -> None:
    text = f"kernel f(x: f32[N], cu: i32[B + 1] splits N) -> (y: f32[{size}]):\n    y[b] = {equation}\n"
    (kernel,) = load_text(text).kernels
    assert [index.hi for index in kernel.equations[0].indices] == list(kernel.outputs[0].shape)


@pytest.mark.parametrize(
    "text",
    [
        "kernel f(cu: i32[B + 1]) -> (y: f32[B]):\n    y[b] = cu[b]",
        "kernel f(cu: i32[B + 1] splits 9) -> (y: f32[B + 2]):\n    y[b] = cu[b]",
        "kernel f(n: i32[B], cu: i32[B + 1] splits 9) -> (y: f32[]):\n    y = 1\nworkload f w:\n B = 1\n cu[b] = n[b]",
    ],
)
def test_nothing_else_gives_way(text: str) -> None:
    with pytest.raises(SpecError, match="index 'b' runs over"):
        load_text(text)


def test_an_optional_bound() -> None:
    assert result("y[i] = sum(k < c ?? N: x[k])", c=2) == [3] * 3
    assert result("y[i] = sum(k < c: x[k]) ?? -1") == [-1] * 3


def test_a_def_does_not_capture_the_indices_of_its_arguments() -> None:
    assert result("for k < 3:;     y[k] = thrice(x[k])", "def thrice(v) = sum(k < 3: v)") == [3, 6, 9]


def test_a_def_shadows_a_built_in() -> None:
    assert result("y[i] = exp(x[i]) + act(0)", "def exp(v) = -v\ndef abs(v) = 10") == [9, 8, 7]


def test_a_def_takes_functions_and_types() -> None:
    defs = "def pick(f, T, v) = (f(v) if f != abs else 0) + T.max"
    assert result("y[i] = pick(act, Q, x[i] ** 2)", defs, act="sqrt", Q="e4m3") == [449, 450, 451]
    assert result("y[i] = pick(abs, u8, x[i])", defs) == [255] * 3


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("y[i] = 2 ** i", ValueType.INT),
        ("y[i] = 2 ** (i - 1)", ValueType.F32),
        ("y[i] = 2 ** n", ValueType.F32),
        ("y[i] = 2 ** n\n    require n >= 0", ValueType.INT),
        ("y[i] = small[i] + 1", ValueType.INT),
        ("y[i] = small[i] + big[i]", ValueType.I64),
        ("y[i] = small[i] / 1", ValueType.F32),
        ("y[i] = mean(k: small[k])", ValueType.F32),
    ],
)
def test_type(line: str, expected: ValueType) -> None:
    kernel = load_text(f"kernel f(small: u8[N], big: i64[N], const n = 1) -> (y: i32[N]):\n    {line}").kernels[0]
    assert kernel.equations[0].value.types == {expected}


@pytest.mark.parametrize(
    ("line", "allowed", "refused"),
    [
        ("y[i] = x[2 * i + 1]", {"M": 2, "N": 4}, {"M": 2, "N": 3}),
        ("y[i] = x[0]", {"M": 0, "N": 0}, {"M": 1, "N": 0}),
        ("y[i] = x[i % N]", {"M": 5, "N": 2}, {"M": 5, "N": 0}),
        ("y[i] = sum(j < i: x[j])", {"M": 4, "N": 3}, {"M": 5, "N": 3}),
        ("y[i] = sum(j < i: x[3])", {"M": 1, "N": 1}, {"M": 2, "N": 1}),
        ("y[i] = x[i + 9] if step > 1 else 0", {"step": 1}, {"step": 2}),
        ("for i < N: y[i * step] = x[i]", {"step": 1}, {"step": 0}),
        ("y[i] = 0\n    for j < 1 if step > 1:\n        require N > 9", {"step": 1}, {"step": 2}),
    ],
)
def test_a_call_is_refused_by_its_sizes(line: str, allowed: dict[str, int], refused: dict[str, int]) -> None:
    kernel = load_text(f"kernel f(x: f32[N], w: f32[M], const step = 1) -> (y: f32[M]):\n    {line}").kernels[0]
    assert size_fault(kernel, Case("", {"M": 4, "N": 4, "step": 1} | allowed)) is None
    assert size_fault(kernel, Case("", {"M": 4, "N": 4, "step": 1} | refused)) is not None


def with_blocks(blocks: str) -> Kernel:
    head = "kernel f<T: float, W: float>(x: T[M, N], w: W[N]?, cu: i32[M], cap: f32?, const shift = -1)"
    return load_text(f"{head} -> (y: T[M, N + shift]):\n    y[m, 0] = cu[m]\n{blocks}").kernels[0]


def test_a_workload_is_every_combination_of_its_lines() -> None:
    lines = ["T = bf16", "W = T", "part = 0.5", "N in {4, 8}", "M in {1, N * part}", "cap = 3", "with w"]
    lines += ["order x = (1, 0)", "cu[m] = m * N + cap"]
    cases = with_blocks("\n    ".join(["workload f big:", *lines])).cases
    assert [case.label for case in cases] == ["big N=4 M=1", "big N=4 M=2", "big N=8 M=1", "big N=8 M=4"]
    last = cases[-1]
    assert last.values == {"T": "bf16", "W": "bf16", "shift": -1, "part": 0.5, "N": 8, "M": 4, "cap": 3.0}
    assert (last.given, last.orders) == ({"w", "cap"}, {"x": (1, 0)})
    (fill,) = last.fills
    assert Machine(last.values, {}).value(fill.value, {fill.indices[0]: 2}) == 19


def test_a_tune_block_narrows_knobs() -> None:
    lines = ["tile.m in {1, 4}", "variant in {row, looped}", "order = m", "require variant != row or tile.m * N < 9"]
    tuning = with_blocks("\n    ".join(["tune f:", *lines, "require cache == evict or T == f32"])).tuning
    assert {knob.name: knob.values for knob in tuning.knobs} == {
        "tile.m": (1, 4),
        "variant": ("row", "looped"),
        "order": ("m",),
    }
    rule = tuning.requirements[0].condition
    assert evaluate(rule, {"variant": "looped", "tile.m": 4, "N": 4})
    assert not evaluate(rule, {"variant": "row", "tile.m": 4, "N": 4})


def test_a_grad_may_leave_out_the_last_outputs() -> None:
    assert everyday().kernel("norm").gradients == (Gradient(("dy",), ("x",), "norm_backward", ("dy", "y", "r")),)


def test_a_let_with_subscripts_infers_the_ranges_of_its_own_reducers():
    lines = "let a[i, j] = sum(k: x[i, k] * x[j, k])", "y[i, j] = sum(k: a[i, k] * x[k, j])"
    kernel = load_text("\n    ".join(("kernel f(x: i32[M, N]) -> (y: i32[M, N]):", *lines))).kernels[0]
    written = Machine({"M": 1, "N": 2}, {"x": {(0, 0): 1, (0, 1): 2}}).run(kernel)["y"]
    assert written == {(0, 0): 5, (0, 1): 10}
