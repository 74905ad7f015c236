"""Checks the error that a spec gives. A `$` in the spec marks where the caret belongs."""

import pytest

from kdsl.diagnostics import SpecError
from kdsl.semantics import load_text

HEAD = "kernel f(x: f32[N]) -> (y: f32[N]):\n"
KERNEL = HEAD + "    y[i] = x[i]\n"


def assert_fault(marked: str, message: str, hint: str = "") -> None:
    with pytest.raises(SpecError) as caught:
        load_text(marked.replace("$", ""))
    fault = caught.value.diagnostics[0]
    assert message in fault.message
    assert fault.hint and hint in fault.hint
    before = marked[: marked.index("$")]
    assert fault.span is not None
    assert (fault.span.line, fault.span.column) == (before.count("\n") + 1, len(before) - before.rfind("\n"))
