import pytest

from tests.syntax.faults import HEAD, KERNEL, assert_fault

FAULTS = [
    ("$kspec 2\n" + KERNEL, "unknown language version 2", "kspec 1"),
    ("# Later syntax.\n\n$kspec 2\nscan f:\n    y[:n] = 1", "unknown language version 2", "newer kdsl"),
    (KERNEL + "$kspec 1\n", "must come first", "top"),
    ("$kernal f(x: f32[N]):\n    x[i] = 1", "did not expect 'kernal'", "did you mean 'kernel'"),
    ("$import torch", "did not expect 'import'", "a file holds"),
    ("kernel f(x: f32[N]) -> (y: f32[N])$\n    y[i] = 1", "the end of the line", "':'"),
    ("kernel f(x: f32[N] $w: f32[N]):\n    x[i] = 1", "did not expect 'w'", "','"),
    ("kernel f(x$):\n    x[i] = 1", "did not expect ')'", "':'"),
    (HEAD + "$y[i] = 1", "expected an indented block", "indent"),
    (HEAD.rstrip() + "$", "expected an indented block", "indent"),
    (KERNEL + "      $y[i] = 1", "unexpected indent", "':'"),
    (KERNEL + "\t$y[i] = 1", "unexpected indent", "tabs"),
    (KERNEL + "  $y[i] = 1", "matches no enclosing block", "line it up"),
    (HEAD + "    y[i] = exp$(x[i]\n", "'(' is never closed", "add ')'"),
    (HEAD + "    let a = exp$(x[i]\n    y[i] = a", "'(' is never closed", "line 3"),
    (HEAD + "    y[i] = exp(x[i$)", "did not expect ')'", "']'"),
    (HEAD + "    y[i] = x[i]$)", "did not expect ')'", "the end of the line"),
    (HEAD + "    y[i] = x[i] +$\n", "the end of the line", "an expression"),
    (HEAD + "    y[i] = 2 $x[i]", "did not expect 'x'", "an operator"),
    (HEAD + "    y[i] = x[i] if i > 0$\n", "the end of the line", "'else'"),
    (HEAD + '    $"Never ends\n    y[i] = 1', "string is never closed", '"'),
    (HEAD + "    $\u201cCurly\u201d\n    y[i] = 1", "left double quotation mark", "straight quote"),
    ('use "a.kspec$\u201d\n', "right double quotation mark", "straight quote"),
    (HEAD + "    y[i] = x$\uff3bi]", "fullwidth left square bracket", "a plain ["),
    (HEAD + "    y[i] = $\u0445[i]", "unknown tensor", "is cyrillic small letter ha"),
    (HEAD + "    y[i] = x[i] $\u2212 1", "minus sign", "plain minus"),
    (HEAD + "    y[i] =$\u00a0x[i]", "no-break space", "plain space"),
    (HEAD + "    y[i] = x[i]$\u200b", "zero width space", "remove it"),
    (HEAD + "    y[i] = x[i]$\u00b2", "superscript two", "**"),
    (HEAD + "    y[i] = -$\u221e", "infinity", "use inf"),
    ("$```kspec\n" + KERNEL, "grave accent", "Markdown"),
    ("$\x1b[31m" + KERNEL, "a control character", "colour code"),
    ("$// a comment\n" + KERNEL, "did not expect '//'", "starts with #"),
    (HEAD + "    y[i] = x[i] $@ x[i]", "'@'", "sum(k:"),
    (HEAD + "    y[i] = 1 if $!x[i] else 0", "'!'", "'not'"),
    (HEAD + "    y[i] = i > 0 &$& i < 3", "did not expect '&'", "'and'"),
    (HEAD + "    y[i] = i > 0 |$| i < 3", "did not expect '|'", "'or'"),
    (HEAD + "    y[i] = x[i]$[0]", "did not expect '['", "one pair"),
    (HEAD + "    y[i] = x[$:]", "did not expect ':'", "no slices"),
    (HEAD + "    y[i] $-= 1", "did not expect '-'", "= or +="),
    (HEAD + "    if $N > 1:\n        y[i] = 1", "did not expect 'N'", "a if c else b"),
    (HEAD + "    for i in range(N)$:\n        y[i] = 1", "did not expect ':'", "lo..hi"),
    (HEAD + "    y[i] = $9223372036854775808", "does not fit in 64 bits", "float"),
    (HEAD + "    y[i] = exp($x[i] if i > 0)", "has no 'else'", "a if c else b"),
    (HEAD + "    y[i] = sum($k in 0..N)", "has no body", "sum(k in 0..N: ...)"),
    (HEAD + "    y[i] = sum($k if k > 0, j: 1)", "one 'if'", "'and'"),
    (HEAD + "    y[i] = sum($k < N if N > 1 else 2: 1)", "takes no 'else'", "bracket"),
    (HEAD + "    y[i] = sum($0 <= k < N: 1)", "expected an index", "i in lo..hi"),
]


@pytest.mark.parametrize(("spec", "message", "hint"), FAULTS, ids=[fault[1] for fault in FAULTS])
def test_fault(spec: str, message: str, hint: str) -> None:
    assert_fault(spec, message, hint)
