"""A seeded slice of the random programs, and the command that runs many."""

import re
import subprocess
import sys
from dataclasses import replace

import pytest

from kdsl.schedules import plan_kernel
from kdsl.semantics import load_text
from tests.building import ROOT
from tests.random_programs.checking import check
from tests.random_programs.program import Program
from tests.random_programs.strategies import SCHEDULES, numbered, shrunk

SEED = 4


def assert_passes(program, device):
    outcome = check(program, device)
    assert outcome.fault is None, program.saved(f"{outcome.configs[-1:]}\n{outcome.fault}")
    return outcome


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_programs_are_right_and_mostly_land_where_they_are_meant_to(device, schedule):
    outcomes = [assert_passes(numbered(SEED, number, schedule, device == "cuda"), device) for number in range(8)]
    assert sum(schedule in each.offered for each in outcomes) >= 6


@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.sampled(2)
def test_a_program_compiles(schedule):
    assert_passes(numbered(SEED, 0, schedule, large=True), "sm90")


def test_a_failing_program_shrinks():
    first = next(number for number in range(99) if re.search("attend.* if ", numbered(SEED, number, "stream").text))
    simplest = shrunk(SEED, first, "stream", lambda program: "attend" in program.text)
    assert "attend" in simplest.text
    assert len(simplest.text) < len(numbered(SEED, first, "stream").text)
    assert plan_kernel(load_text(simplest.text).kernel("random")).schedule == "stream"


def test_the_command_saves_a_program_that_fails_and_goes_on(tmp_path):
    right = numbered(SEED, 0, "map")
    wrong = replace(right, text=right.text.replace("kernel", "colonel"))
    for name, program in {"wrong": wrong, "right": right}.items():
        (tmp_path / f"{name}.kspec").write_text(program.saved(), encoding="utf-8")
    arguments = [tmp_path / "wrong.kspec", tmp_path / "right.kspec", "--out", tmp_path / "failed"]
    done = subprocess.run([sys.executable, "-m", "tests.random_programs", *arguments], cwd=ROOT, capture_output=True)
    assert (done.returncode, done.stdout.splitlines()[-1]) == (1, b"2 programs, 1 failed")
    assert [Program.read(each.read_text(encoding="utf-8")) for each in (tmp_path / "failed").iterdir()] == [wrong]
