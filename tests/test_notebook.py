"""In a real IPython."""

import pytest
import torch
from IPython.core.completer import provisionalcompleter
from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

from tests.test_docs import blocks

CELL = """\
%%kspec
def grow(x) = x * 2

kernel double(x: f32[N], bias: f32[N]?, scale: f32 = 1.0) -> (y: f32[N]):
    "Twice the input."
    y[n] = grow(x[n]) * scale + (bias[n] ?? 0)

kernel lambda(x: f32[N]) -> (y: f32[]):
    y = sum(n: x[n])
"""


@pytest.fixture
def shell(tmp_path, monkeypatch):
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    settings = Config(HistoryManager={"enabled": False}, IPCompleter={"use_jedi": False})
    shell = InteractiveShell(config=settings)
    shell.run_cell("%load_ext kdsl\nimport kdsl, torch").raise_error()
    yield shell
    shell.cleanup()


def test_a_cell_defines_its_kernels_and_an_edit_replaces_them(shell):
    shell.run_cell(CELL).raise_error()
    shell.run_cell("x = torch.ones(3); first = double(x); total = lambda_(x)").raise_error()
    shell.run_cell(CELL.replace("* 2", "* 3")).raise_error()
    found = shell.user_ns
    assert (found["first"].tolist(), found["total"], found["double"](torch.ones(1))) == ([2, 2, 2], 3, 3)
    assert "grow" not in found


def test_an_error_has_its_caret_and_no_traceback(shell, capsys):
    shell.run_cell(CELL)
    before = shell.user_ns["double"]
    assert not shell.run_cell(CELL.replace("sum(n: x[n])", "sum(n: z[n])")).success
    assert capsys.readouterr().out.splitlines() == [
        "error: unknown tensor 'z'",
        "  <cell>:9:16",
        "9 |     y = sum(n: z[n])",
        "  |                ^",
        "help: add it to the signature",
    ]
    assert shell.user_ns["double"] is before
    assert not shell.run_cell(CELL.replace("%%kspec", "%%kspec mine")).success
    assert "takes no arguments" in capsys.readouterr().out


def test_the_manuals_cell(shell):
    shell.run_cell(blocks("docs/editors.md", "ipython")[0]).raise_error()
    assert shell.user_ns["centre"](torch.tensor([[1.0, 3.0]])).tolist() == [[-1, 1]]


def test_a_warning_is_shown(shell, capsys):
    shell.run_cell(CELL + "tune double:\n    tiles = 4\n").raise_error()
    assert "warning: " in capsys.readouterr().err


def test_help_and_completion(shell, capsys):
    shell.run_cell(CELL)
    shell.run_cell("help(kdsl); help(double)").raise_error()
    printed = capsys.readouterr().out
    for expected in ("loads(text: str, /)", "batch_invariant()", "Twice the input.", "bias: f32[N], optional"):
        assert expected in printed
    with provisionalcompleter():
        for typed, wanted in (("kdsl.pre", "precompile"), ("double(x, sc", "scale="), ("%%ksp", "%%kspec")):
            assert any(each.text.endswith(wanted) for each in shell.Completer.completions(typed, len(typed)))
