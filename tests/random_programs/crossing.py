"""Moves one of a program's sizes next to a threshold in its kernel's formulas."""

import math
import re
from dataclasses import replace

from kdsl.reference.cases import changed
from kdsl.runtime import configs
from kdsl.tuning.thresholds import Calls
from tests.random_programs.configurations import LARGE_TILES
from tests.random_programs.inputs import case_of

# The elements of all tensors, the points of a domain, and the programs of all launches.
_MOST_INTERPRETED, _MOST_COMPILED = (2**20, 2**22, 96), (2**24, 2**25, 2**20)


def crossings(program, kernel, built, device, rng):
    """Yields (program, condition, side) in a random order. High thresholds tend to come first, since no other
    program is near them."""
    if not program.crosses:
        return
    calls, case = Calls(kernel, built, device), case_of(program, kernel)
    variants = [each for each in built.variants if device.target is not None or each.is_portable]
    found = {(each.name, each.sides): each for variant in variants for each in calls.thresholds(variant, case)}
    elements, points, programs = _MOST_INTERPRETED if device.target is None else _MOST_COMPILED
    points = max(points, 4 * calls.points(case))
    for each in sorted(found.values(), key=lambda each: rng.expovariate(math.log2(abs(each.sides[1]) + 2) ** 2)):
        side = rng.randrange(2)
        moved = changed(kernel, case, {each.name: each.sides[side]})
        is_small = moved is not None and calls.elements(moved) <= elements and calls.points(moved) <= points
        if is_small and _programs(calls, moved) <= programs:
            yield replace(program, values=dict(moved.values), crosses=False), _form(each.condition), side


def _programs(calls, case):
    binding = calls.binding(case)
    config = configs.default_config(
        calls.built.variants, binding.known | (LARGE_TILES if calls.device.target is None else {})
    )
    return sum(step.programs for step in calls.built.launches(binding, config).steps)


def _form(condition):
    """Just the limit, so that like conditions are counted together."""
    for pattern, form in ((r"^.* <= fit\(.*", "... fits in one tile"), (r"^.* ([<>]=? [^()]*)$", r"... \1")):
        condition = re.sub(pattern, form, condition)
    return re.sub(r"\b[A-Z]\b", "...", condition)
