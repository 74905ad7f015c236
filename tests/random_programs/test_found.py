"""Every variant of the kernels that once failed."""

import re

import pytest
import torch

from tests.building import ROOT
from tests.schedules.exercising import exercise

TEXT = (ROOT / "tests/random_programs/found.kspec").read_text(encoding="utf-8")


@pytest.mark.parametrize("name", re.findall(r"^kernel (\w+)", TEXT, re.MULTILINE))
def test_it_is_right(build, device, name):
    exercise(build(TEXT), name, device, cases=1, compiled=0)


def test_a_bound_that_no_element_reads_does_not_set_a_loop_going_for_ever(build, device):
    x, keep = torch.ones(2, 5, device=device), torch.tensor([[True] * 5, [False] * 5], device=device)
    ends = torch.tensor([5, 2**30], device=device)
    for results in build(TEXT).results("unread_bound", {"x": x, "keep": keep, "ends": ends}):
        assert results["y"].tolist() == [[0.25] * 5, [0] * 5]
