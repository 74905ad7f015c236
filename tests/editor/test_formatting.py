import random
from pathlib import Path

import pytest

from kdsl.diagnostics import SpecError
from kdsl.editor import formatting
from kdsl.editor.formatting import format_text
from kdsl.semantics import load_text
from kdsl.syntax import make_source, parse, tree
from kdsl.syntax.parser import tokens
from tests.building import ROOT
from tests.random_programs.strategies import SCHEDULES, numbered

UNTIDY = """\


  # Caf\u00e9, as typed   \t
kspec   1
def f ( x,y )=-x**-2+( y if not(x<-1)else~y )
def g(x)=x
# about k
kernel k < T:half|fp8,I : int >( x:T [ * M,N ] ?,ids :I[N]unique in -1 .. N,#which
 const a in{1,2}=1,p:f32[N] in 0. .. 1.,
  # not yet
  )->(y:T[*M,N]if a==1):

\t"Keeps  its # text."
\tfor m,n<N if n>=0:#all
# let old = 1
\t\ty [m,n]+=( x[m,n]??0 )*T . max-sum(k in 0..n:
\t\t\tp[k])



\t\t# ends the for
\t# ends the kernel
# about the workload
workload k 8b.v-2:
  order   x=(1,0)
  order=3
  with x
grad k(dy)->(x)=b(dy,x)
   # the end

"""
TIDY = """\
# Caf\u00e9, as typed
kspec 1
def f(x, y) = -x ** -2 + (y if not (x < -1) else ~y)
def g(x) = x

# about k
kernel k<T: half | fp8, I: int>(
    x: T[*M, N]?, ids: I[N] unique in -1..N,  #which
    const a in {1, 2} = 1, p: f32[N] in 0. .. 1.,
    # not yet
) -> (y: T[*M, N] if a == 1):
    "Keeps  its # text."
    for m, n < N if n >= 0:  #all
        # let old = 1
        y[m, n] += (x[m, n] ?? 0) * T.max - sum(
            k in 0..n:
            p[k]
        )

        # ends the for
    # ends the kernel

# about the workload
workload k 8b.v-2:
    order x = (1, 0)
    order = 3
    with x

grad k(dy) -> (x) = b(dy, x)
# the end
"""


def shape(value):
    """A syntax tree without its places."""
    if isinstance(value, tree.Node):
        return type(value), [shape(each) for name, each in vars(value).items() if name not in ("span", "literal")]
    return list(map(shape, value)) if isinstance(value, tuple) else value


def syntax(text):
    return shape(parse(make_source(Path("a.kspec"), text)).items)


def scrambled(text, rng):
    """With other spaces and indents, and with comments and line breaks wherever they may go. Also the comments."""
    pieces, comments, indents, brackets, indent = [], [], [""], 0, ""

    def line_end():
        comments.append(f"#{len(comments)} 'a' \"(b")
        return rng.choice(["", "  ", f"\n\n{' ' * rng.randrange(12)}"]) + comments[-1] + "\n"

    for token in tokens(make_source(Path("a.kspec"), text)):
        if token.type == "_INDENT":
            indents.append(indents[-1] + " " * rng.randint(1, 6))
        elif token.type == "_DEDENT":
            indents.pop()
        elif token.type == "_NL":
            pieces.append(line_end() if rng.random() < 0.3 else "\n" * rng.randint(1, 3))
            indent = ""
        else:
            pieces += [indent or indents[-1], token]
            brackets += (token in ("(", "[", "{")) - (token in (")", "]", "}"))
            indent = rng.choice([" ", "\t", "   "])
            if brackets and rng.random() < 0.04:
                pieces.append(rng.choice([line_end, lambda: "\n"])())
    return "".join(pieces), comments


def test_the_style():
    assert format_text(UNTIDY) == TIDY
    assert format_text(TIDY) == TIDY


def test_long_lines_are_broken_inside_their_brackets():
    parameters = ", ".join(f"tensor_{n}: f32[N, N]" for n in range(8))
    terms = " + ".join(f"tensor_{n}[i, j] * 2" for n in range(8))
    text = f"kernel k({parameters}) -> (y: f32[N]):\n    y[i] = 3 * sum(j: {terms})  # {'long ' * 30}end\n"
    assert format_text(text).splitlines() == [
        "kernel k(",
        "    " + ", ".join(f"tensor_{n}: f32[N, N]" for n in range(5)) + ",",
        "    tensor_5: f32[N, N], tensor_6: f32[N, N], tensor_7: f32[N, N]",
        ") -> (y: f32[N]):",
        "    y[i] = 3 * sum(",
        "        j:",
        "        " + " + ".join(f"tensor_{n}[i, j] * 2" for n in range(5)),
        "        + tensor_5[i, j] * 2 + tensor_6[i, j] * 2 + tensor_7[i, j] * 2",
        f"    )  # {'long ' * 30}end",
    ]


@pytest.mark.parametrize("name", ["attention", "norms", "cache"])
def test_spacing_does_not_depend_on_the_authors(name):
    text = (ROOT / f"specs/{name}.kspec").read_text(encoding="utf-8")
    assert format_text(text.replace("    ", "\t").replace("[", " [ ").replace("\n", "  \n")) == format_text(text)


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_random_programs_keep_their_meaning_and_comments(schedule):
    for number in range(8):
        text = numbered(27, number, schedule).text
        untidy, comments = scrambled(text, random.Random(number))
        tidy = format_text(untidy)
        assert format_text(tidy) == tidy
        assert syntax(tidy) == syntax(text)
        assert [line[line.index("#") :] for line in tidy.splitlines() if "#" in line] == comments
        before, after = ([each.expressions for each in load_text(t).kernels[0].equations] for t in (text, tidy))
        assert before == after


def test_strings_comments_and_names_keep_their_characters():
    doc = '"""\u212b e\u0301 \U0001f600\n\n  kept   \n\t"""'
    text = f"kernel e\u0301(x:f32[N])->(y:f32[N]):#\u2126\u2028 e\u0301\n {doc} #!\n y[i]=x[i]"
    tidy = f"kernel e\u0301(x: f32[N]) -> (y: f32[N]):  #\u2126\u2028 e\u0301\n    {doc}  #!\n    y[i] = x[i]\n"
    assert format_text(text) == tidy


@pytest.mark.parametrize(("text", "tidy"), [("", ""), (" \n\n", ""), ("  # a\n\n\n#b", "# a\n\n#b\n")])
def test_a_file_with_no_items(text, tidy):
    assert format_text(text) == tidy


def test_a_fault_of_the_formatter_is_refused(monkeypatch):
    monkeypatch.setattr(formatting, "_lines_above", lambda *_: [])
    with pytest.raises(SpecError, match="would change the meaning"):
        format_text(TIDY)
