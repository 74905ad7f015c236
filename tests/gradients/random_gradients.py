"""Random programs with a `grad` line. `python -m tests.gradients.random_gradients SEED COUNT` checks many."""

import re
import sys
import traceback
from dataclasses import replace

from kdsl import reference
from kdsl.diagnostics import SpecError
from kdsl.gradients import with_gradients
from kdsl.semantics import load_text
from tests.gradients.chains import NO_GRADIENT, disagreement
from tests.random_programs.inputs import _arguments, case_of
from tests.random_programs.strategies import SCHEDULES, numbered

_NARROW = re.compile(r"\b(b?f16|half|fp8|e4m3|e5m2)\b")
_REFUSALS = ("an inout", "no floating input", "has a gradient in", "has no derivative")


def in_f32(program):
    """With nothing rounded, a small mistake cannot hide in the tolerance. A bitcast needs its widths as they are."""
    if "bitcast" in program.text:
        return program
    values = {
        name: _NARROW.sub("f32", each) if isinstance(each, str) else each for name, each in program.values.items()
    }
    return replace(program, text=_NARROW.sub("f32", program.text).replace("tf32(", "("), values=values)


def fault_of(program):
    """The derived kernels get junk wherever the forward does not read."""
    program = replace(program, layouts={}, poison=[], spoils=False)
    try:
        loaded = with_gradients(load_text(f"{program.text}\ngrad random\n"))
    except SpecError as refusal:
        return NO_GRADIENT if any(each in str(refusal) for each in _REFUSALS) else f"{refusal}\n{refusal.__cause__}"
    kernel = loaded.kernel("random")
    clean = reference.make_inputs(kernel, case_of(program, kernel), seed=program.seed)
    with_junk = _arguments(program, kernel, "cpu")[0]
    return disagreement(loaded, "random", clean, {name: _like(each, clean[name]) for name, each in with_junk.items()})


def _like(value, clean):
    return value.reshape(clean.shape) if hasattr(value, "shape") else value


def main(seed, count):
    outcomes = []
    for number in range(count):
        program = in_f32(numbered(seed, number, SCHEDULES[number % len(SCHEDULES)]))
        try:
            outcomes.append(fault_of(program))
        except Exception:
            outcomes.append(traceback.format_exc(-3))
        if outcomes[-1] not in (None, NO_GRADIENT):
            print(f"# number {number}\n{program.saved(outcomes[-1])}")
    agreed, refused = outcomes.count(None), outcomes.count(NO_GRADIENT)
    print(f"{agreed} agree, {refused} have no gradient, {count - agreed - refused} failed")
    return agreed + refused < count


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
