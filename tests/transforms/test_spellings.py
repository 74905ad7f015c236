"""Spellings of one meaning get one plan, and the right results."""

import random

import pytest

from kdsl import reference
from kdsl.semantics import load_text
from tests.random_programs.inputs import case_of
from tests.random_programs.respelling import respelled
from tests.random_programs.strategies import SCHEDULES, numbered
from tests.transforms.outlines import outline
from tests.transforms.spellings import FAMILIES

SEED = 22


@pytest.mark.sampled(4)
@pytest.mark.parametrize("name", FAMILIES)
def test_the_spellings_of_a_real_kernel_get_one_plan(name):
    family = FAMILIES[name]
    first, *others = (load_text(family.spec(body)).kernel("f") for body in family.bodies)
    wanted = outline(first, first.cases[0]).roughly()
    for kernel, body in zip(others, family.bodies[1:], strict=True):
        assert outline(kernel, kernel.cases[0]) == wanted, body


@pytest.mark.sampled(19)
@pytest.mark.parametrize(("name", "at"), [(name, at) for name in FAMILIES for at in range(len(FAMILIES[name].bodies))])
def test_a_spelling_gives_what_it_says(build, device, name, at):
    built = build(FAMILIES[name].spec(FAMILIES[name].bodies[at]))
    kernel = built.program.kernel("f")
    built.check("f", reference.make_inputs(kernel, reference.small_cases(kernel, 1)[0], device))


@pytest.mark.sampled(7)
@pytest.mark.parametrize("number", range(60))
def test_a_respelled_random_program_gets_the_same_plan(number):
    program = numbered(SEED, number, SCHEDULES[number % len(SCHEDULES)], large=True)
    kernel = load_text(program.text).kernel("random")
    case = case_of(program, kernel)
    assert outline(respelled(kernel, random.Random(number)), case) == outline(kernel, case).roughly(), program.text


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_respelling_keeps_the_meaning(schedule):
    program = numbered(SEED, 1, schedule)
    kernel = load_text(program.text).kernel("random")
    other = respelled(kernel, random.Random(0))
    assert other.equations != kernel.equations
    inputs = reference.make_inputs(kernel, case_of(program, kernel))
    assert reference.expect(kernel, inputs).mismatch(reference.evaluate(other, inputs)) is None
