import json
import sys

import pytest

from kdsl.cli import main

SPEC = """\
use "lib/defs.kspec"

kernel double(x: f32[N]) -> (y: f32[N]):
    y[n] = grow(x[n])

kernel peak(x: f32[M, N]) -> (y: f32[M]):
    y[m] = max(n: x[m, n])

workload peak wide:
    M in {4, 512}
    N = 3000
"""


@pytest.fixture
def kdsl(tmp_path, monkeypatch, capsys):
    """Runs a command line in a folder that holds mine.kspec. Returns the exit status and all that was printed."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "lib").mkdir()
    (tmp_path / "lib/defs.kspec").write_text("def grow(x) = x * 2\n")
    (tmp_path / "mine.kspec").write_text(SPEC)

    def run(line):
        monkeypatch.setattr(sys, "argv", ["kdsl", *line.split()])
        with pytest.raises(SystemExit) as ended:
            main()
        return ended.value.code, "".join(capsys.readouterr())

    return run


@pytest.fixture
def kdsl_json(kdsl, monkeypatch, capsys):
    """Runs a command with --json. Returns the exit status, and its standard output parsed."""

    def run(line):
        monkeypatch.setattr(sys, "argv", ["kdsl", *line.split(), "--json"])
        with pytest.raises(SystemExit) as ended:
            main()
        printed = json.loads(capsys.readouterr().out)
        assert printed["format"] == 1
        return ended.value.code, printed

    return run
