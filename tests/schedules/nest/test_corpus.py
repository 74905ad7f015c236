"""Whole files of kernels: every variant against the reference, interpreted and compiled."""

import functools
import re

import pytest

from kdsl import reference
from tests.building import ROOT, on
from tests.schedules.exercising import compile_first_case, exercise, watched, with_sizes

FILES = {
    "awkward": "tests/schedules/nest/awkward.kspec",
    "everyday": "tests/semantics/everyday.kspec",
    "rows": "tests/schedules/nest/rows.kspec",
}


@functools.cache
def text_of(file):
    return (ROOT / FILES[file]).read_text(encoding="utf-8")


def names_in(file):
    return re.findall(r"^kernel (\w+)", text_of(file), re.MULTILINE)


@pytest.mark.parametrize("name", names_in("awkward"))
@pytest.mark.sampled(5)
def test_awkward_kernel(build, device, name):
    exercise(build(text_of("awkward")), name, device, cases=None)


@pytest.mark.parametrize("name", names_in("everyday"))
@pytest.mark.sampled(5)
def test_everyday_kernel(build, device, name):
    exercise(build(text_of("everyday")), name, device, cases=1)


@pytest.mark.parametrize("name", names_in("rows"))
@pytest.mark.sampled(2)
def test_row_kernel(build, device, name):
    exercise(build(text_of("rows")), name, device, cases=1)


@pytest.mark.parametrize(
    ("file", "name"), [(file, name) for file in ("awkward", "everyday") for name in names_in(file)]
)
@pytest.mark.sampled(11)
def test_it_compiles(build, file, name):
    launches_nothing = name == "range_of_negative_length"
    assert bool(compile_first_case(build(text_of(file)), name)) != launches_nothing


@pytest.mark.parametrize("size", [0, 1])
@pytest.mark.parametrize("name", ["rebinds_grid", "negative_bounds", "truth_values", "normalises_itself", "mixed"])
@pytest.mark.sampled(3)
def test_empty_and_single_sizes(build, device, name, size):
    """Triton turns a size of 1 into a constant, so that compiles differently."""
    built = build(text_of("awkward"))
    kernel = built.program.kernel(name)
    cases = with_sizes(reference.small_cases(kernel, 1)[0], kernel, size)
    assert cases
    for case in cases:
        inputs = on(device, reference.make_inputs(kernel, case))
        with watched(device):
            built.check(name, inputs)
    if size and device == "cpu":
        built.compile(name, inputs)
