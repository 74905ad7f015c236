"""What `state` lines mean, and the errors of those that mean nothing."""

import pytest

from kdsl.diagnostics import SpecError
from kdsl.semantics import load_text
from kdsl.semantics.states import recurrences_in

SIGNATURE = "kernel k(x: f32[B, L], w: f32[B, B], n: i32[B]) -> (y: f32[B, L]):"


def checked(*lines):
    return load_text("\n    ".join([SIGNATURE, *lines]) + "\n").kernels[0]


def states(*lines):
    found = recurrences_in(checked(*lines, "y[b, t] = s[b, t]").equations)
    return [[(s.name, s.element.name, s.time.name, s.direction) for s in each.states] for each in found]


def test_time_direction_and_type_are_inferred():
    assert states("state s[b, t] = s[b, t - 1] + x[b, t]") == [[("s", "f32", "t", 1)]]
    assert states("state s[b, t] = s[b, 1 + t] + (x[b, t] > 0)") == [[("s", "i64", "t", -1)]]
    assert states("state s[b, t] = s[b - 1, t] + 1 from x[0, t]") == [[("s", "f32", "b", 1)]]
    assert states("state s[b, t] = s[b - 1, t - 1] if b > 0 else x[b, t]") == [[("s", "f32", "t", 1)]]


def test_states_that_need_each_other_step_together_in_order():
    lines = (
        "state s[b, t] = 2 * c[b, t]",
        "state c[b, t] = s[b, t - 1] + m[b, t]",
        "state m[b, t] = m[b, t + 1] + x[b, t]",
    )
    assert states(*lines) == [[("m", "f32", "t", -1)], [("c", "f32", "t", 1), ("s", "f32", "t", 1)]]


def test_state_and_from_are_still_names():
    lines = "state s[t] = s[t - 1] + from[t] from from[0]", "state[t] = s[t]\n"
    text = "\n    ".join(["kernel k(inout state: f32[N], from: f32[N]):", *lines])
    assert {each.target.name for each in load_text(text).kernels[0].equations} == {"s", "state"}


@pytest.mark.parametrize(
    ("lines", "message", "at"),
    [
        (["state s[b, t] = s[b, t] + x[b, t]"], "reads its own current step", "s[b, t]"),
        (["state s[b, t] = s[b, t - 1] + s[b, t - 2]"], "not one step away along t", "s[b, t - 2]"),
        (["state s[b, t] = s[b, t - 1] + s[b, t + 1]"], "the step before and the step after", "s[b, t + 1]"),
        (["let p = s[b, 0]", "state s[b, t] = s[b, t - 1] + p"], "not one step away", "s[b, 0]"),
        (["state s[b, t] = sum(t: s[b, t - 1])"], "at another 't'", "s[b, t - 1]"),
        (["state s[b, t] = c[b, t] + s[b, t - 1]", "state c[b, t] = s[b, t]"], "need each other", "state s"),
        (["state s[b, t] = s[b, t - 1] from x[b, t]"], "start of 's' uses 't'", "state s"),
        (["state s[b, t] = s[b, t - 1] from s[b, 0]"], "start of 's' reads 's'", "s[b, 0]"),
        (["state s[b, t + 1] = s[b, t]"], "plain index names", "t + 1"),
        (["state s = 1"], "needs an index", "s"),
        (["state s[b, t] = s[t - 1]"], "takes 2 subscripts, not 1", "s"),
        (["state s[b, t] = s[b, t - 1]", "s[b, t] = 1"], "no equation can write it", "s"),
        (["state s[b, t] = s[b, t - 1]", "state s[b, t] = s[b, t - 1]"], "already defined", "s"),
        (["for t, b <= t:", "    state s[b, t] = s[b, t - 1]"], "the range of 'b' varies", "state s"),
        (["for b, t < s[b, 0]:", "    state s[b, t] = s[b, t - 1]"], "cannot depend on state", "s"),
        (["for b, t < n[b]:", "    state s[b, t] = s[0, t - 1]"], "at another 'b'", "s[0, t - 1]"),
        (["state s[b, t] = s[b + 1, t - 1]"], "passes the end", "s[b + 1, t - 1]"),
        (["state s[b, t] = s[b, t - 1]", "state c[b, t] = s[b, t - 2]"], "below the state's range", "s[b, t - 2]"),
    ],
)
def test_an_illegal_state_is_located(lines, message, at):
    with pytest.raises(SpecError, match=message) as caught:
        checked(*lines, "y[b, t] = s[b, t]")
    assert caught.value.diagnostics[0].span.text.startswith(at)


@pytest.mark.parametrize(
    "lines", [["y[b, t] = y[b, t - 1] + x[b, t]"], ["let s[t] = s[t - 1] + x[b, t]", "y[b, t] = s[t]"]]
)
def test_a_recurrence_without_a_state_is_shown_one(lines):
    with pytest.raises(SpecError) as caught:
        checked(*lines)
    assert "state s[t] = s[t - 1]" in caught.value.diagnostics[0].hint
