"""Derived backward kernels, evaluated by the reference, against PyTorch's autograd through the reference."""

import functools
import re
from dataclasses import replace
from pathlib import Path

import pytest
from typer.testing import CliRunner

from kdsl import reference
from kdsl.analysis.contraction import is_matmul
from kdsl.cli.app import app
from kdsl.diagnostics import SpecError
from kdsl.semantics import load_text
from kdsl.semantics.expr import reducers_in
from kdsl.semantics.kernel import expressions_of
from tests.gradients.chains import derived, disagreement
from tests.gradients.random_gradients import NO_GRADIENT, fault_of, in_f32
from tests.random_programs.strategies import SCHEDULES, numbered

CONSTRUCTS = (Path(__file__).parent / "constructs.kspec").read_text(encoding="utf-8")
NAMES = re.findall(r"^kernel (\w+)", CONSTRUCTS, re.MULTILINE)
SPEC = CONSTRUCTS + "".join(f"grad {name}\n" for name in NAMES)


@functools.cache
def constructs():
    return derived(SPEC)


@pytest.mark.parametrize("name", NAMES)
def test_every_construct(name):
    kernel = constructs().kernel(name)
    for case in reference.small_cases(kernel, None if kernel.options else 2):
        assert disagreement(constructs(), name, reference.make_inputs(kernel, case)) is None, case.label


def test_a_relative_bias_over_several_blocks():
    kernel = constructs().kernel("biases")
    for case in reference.small_cases(kernel, 2):
        case = replace(case, values=case.values | {"B": 2, "H": 1, "I": 70, "J": 131, "D": 3})
        assert disagreement(constructs(), "biases", reference.make_inputs(kernel, case)) is None, case.label


def test_scores_that_are_read_both_ways_round_share_their_gemms():
    steps = map(constructs().kernel, (each.kernel for each in constructs().kernel("contrastive").derived.steps))
    sums = (each for step in steps for each in reducers_in(*expressions_of(step.equations)))
    assert sum(map(is_matmul, sums)) == 3


def test_only_subscripts_that_may_collide_stay_scatters():
    forwards = map(constructs().kernel, NAMES)
    scattering = {each.name for each in forwards if any(step.scatters for step in each.derived.steps)}
    assert scattering == {"gathered", "biases"}


@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.sampled(2)
def test_random_programs(schedule):
    programs = [in_f32(numbered(2, number, schedule)) for number in range(6)]
    faults = {each.saved(): fault_of(each) for each in programs}
    assert {text: fault for text, fault in faults.items() if fault not in (None, NO_GRADIENT)} == {}
    assert None in faults.values()


def test_the_printed_backward_is_the_one_that_is_built(tmp_path):
    (tmp_path / "all.kspec").write_text(SPEC, encoding="utf-8")
    names = ("choices", "gated_delta")
    done = CliRunner().invoke(app, ["grad", str(tmp_path / "all.kspec"), *(f"--kernel={each}" for each in names)])
    built = [each for each in constructs().kernels if each.derived_from in names]
    printed = load_text(done.stdout).kernels
    assert [(each.name, [x.value for x in each.equations]) for each in printed] == [
        (each.name, [x.value for x in each.equations]) for each in built
    ]


def test_the_backward_inherits_the_workloads():
    workloads = "workload choices big:\n    M = 8\n    K = 16\n    N in {32, 64}\n    both = false\n    with bias\n"
    program = derived(CONSTRUCTS + "grad choices\n" + workloads)
    kernels = [each for each in program.kernels if each.derived_from]
    assert len(kernels) > 2
    for kernel in kernels:
        assert [case.label for case in kernel.cases] == ["big N=32", "big N=64"]
        arguments = reference.make_inputs(kernel, kernel.cases[0])
        assert arguments["bias"] is not None and arguments.get("dz") is None
        assert reference.evaluate(kernel, arguments)


def test_derived_names_give_way_to_the_specs_own():
    program = derived(
        "kernel f(x: f32[N], dx: f32[N], t: f32, dy: i32) -> (y: f32[N]):\n"
        "    y[n] = sin(x[n] * dx[n] * t) ** 2 * dy\n"
        "kernel f_backward(x: f32[N]) -> (y: f32[N]):\n    y[n] = x[n]\n"
        "grad f\n"
    )
    kernel = program.kernel("f")
    assert kernel.gradient_kernels == ["f_backward_2"]
    assert disagreement(program, "f", reference.make_inputs(kernel, reference.small_cases(kernel)[0])) is None


@pytest.mark.parametrize(
    ("signature", "body", "line", "message", "where"),
    [
        ("(inout x: f32[N])", "x[n] = 2 * x[n]", "grad f", "a kernel with an inout", "grad f"),
        ("(x: i32[N]) -> (y: f32[N])", "y[n] = x[n]", "grad f", "has no floating input", "grad f"),
        ("(x: f32[N]) -> (y: f32[N])", "y[n] = floor(x[n])", "grad f", "no output of 'f' has a gradient", "grad f"),
        ("(x: f32[N]) -> (y: f32[N])", "y[n] = x[n]", "grad f -> (z)", "'z' is not a floating tensor", "z"),
        ("(x: f32[N]) -> (y: f32[N])", "y[n] = x[n]", "grad f\ngrad f", "already has a derived gradient", "grad f"),
        ("(x: f16[N]) -> (y: f32[N])", "y[n] = 2 * bitcast(x[n], bf16)", "grad f", "has no derivative", "bitcast"),
        ("(x: f32[N]) -> (y: f32[N])", "y[n] = x[n] if given(x) else 0", "", "'x' is not an optional argument", "x"),
        ("(a: f32?, x: f32[N]?) -> (y: f32[N])", "y[n] = x[n] if given(a) else 0", "", "optional 'x' is used", "x[n]"),
    ],
)
def test_errors_name_their_place(signature, body, line, message, where):
    with pytest.raises(SpecError, match=message) as caught:
        derived(f"kernel f{signature}:\n    {body}\n{line}\n")
    assert caught.value.diagnostics[0].span.text.startswith(where)


@pytest.mark.parametrize(("name", "count"), [("packed_gates", 3), ("normed_pairs", 2), ("overlapping_slices", 1)])
def test_each_disjoint_slice_of_an_input_has_an_equation(name, count):
    steps = map(constructs().kernel, (each.kernel for each in constructs().kernel(name).derived.steps))
    assert sum(each.target.name == "dx" for step in steps for each in step.equations) == count
