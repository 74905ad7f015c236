"""What variants share is printed once, and importing it gives what was put in."""

import random
from dataclasses import replace

import pytest

from kdsl import runtime
from kdsl.package.estimates import _built
from kdsl.package.printing import Call, statement
from kdsl.package.sharing import with_shared_pieces

LONG = "fit(cdiv(columns, 16) * 16, 2048 if stride1.x == 1 else 64)"


def variant(name, terms, legal, values=(1, 2)):
    knob = Call("runtime.Knob", ("tile.n", values, f"2 * {LONG}"))
    own = Call("runtime.Knob", (name, (1,), "1"))
    fields = {"name": name, "digest": "", "preferred": "True", "launches": [], "knobs": [knob, own]}
    return Call("runtime.Variant", (), fields | {"terms": terms, "legal": legal})


def printed(variants):
    """The text, which is first checked to give them back."""
    statements, names = with_shared_pieces(variants, reserved=[])
    text = "\n".join(statement(f"{name} = ", value) for name, value in statements)
    exec(text, scope := {"runtime": runtime})
    for name, wanted in zip(names, map(_built, variants), strict=True):
        got = scope[name.text]
        assert repr(replace(got, terms=sorted(got.terms))) == repr(replace(wanted, terms=sorted(wanted.terms)))
    return text


def test_a_knob_a_term_and_a_bracket_are_each_printed_once():
    shared = ("launch.steps", f"cdiv(depth, {LONG})")
    text = printed([variant(name, [("own", name), shared], [f"{LONG} < {len(name)}"]) for name in ("row", "split")])
    assert [text.count(each) for each in (LONG, '"tile.n"', "launch.steps")] == [1, 1, 1]
    assert "TILE_N_KNOB = " in text and "FIT = " in text


def test_values_that_are_only_equal_stay_apart():
    printed([variant("numbers", [], [], (0, 1)), variant("truths", [], [], (False, True))])


@pytest.mark.parametrize("seed", range(20))
def test_any_text_comes_back(seed):
    draw, texts = random.Random(seed), [LONG, "'{a}'", "größe", '"\\"', "(", ")", "}", "x if y else z"]
    for _ in range(16):
        texts.append(draw.choice(["({})", "min({})", "{}"]).format(" + ".join(draw.choices(texts, k=3))))
    terms = [[(name, draw.choice(texts[-6:])) for name in draw.sample("abcde", 3)] for _ in range(3)]
    text = printed([variant(f"v{at}", own, draw.choices(texts, k=4)) for at, own in enumerate(terms)])
    assert max(map(len, text.splitlines())) <= 120
