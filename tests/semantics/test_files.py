"""`use`, and several files at once."""

import os
from pathlib import Path

import pytest

from kdsl.diagnostics import SpecError
from kdsl.semantics import Program, load_files
from kdsl.semantics.printing import show
from tests.syntax.faults import KERNEL

CALLER = "kernel f(x: f32[N]) -> (y: f32[N]):\n    y[i] = g(x[i])\n"


def load(folder: Path, files: dict[str, str], roots: int = 1) -> Program:
    for name, text in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text)
    return load_files([folder / name for name in list(files)[:roots]])


def test_use_is_relative_to_the_file_and_brings_only_its_defs(tmp_path: Path) -> None:
    files = {
        "main": 'use "lib/a"\nuse "lib/../lib/a"\ndef h(v) = 0\n' + CALLER,
        "lib/a": 'use "b"\ndef g(v) = h(v)\n' + CALLER,
        "lib/b": "def h(v) = exp(v)",
    }
    program = load(tmp_path, files)
    (kernel,) = program.kernels
    assert show(kernel.equations[0].value) == "exp(x[i])"
    assert len(program.sources) == 3


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"main": 'use "a"', "a": 'use "main"'}, "uses this file in turn"),
        ({"main": 'use "a"\nuse "b"\n' + CALLER, "a": "def g(v) = 1", "b": "def g(v) = 2"}, "in two used files"),
        ({"main": 'use "a"', "a": "def g(v) = w"}, "a:1:12"),
        ({"main": 'use "."'}, "cannot read"),
        ({"main": 'use "a\0"\n' + "# text\n" * 20}, "cannot read"),  # or the file would count as binary
        ({f"{n}": f'use "{n + 1}"' for n in range(40)}, "more than 32 deep"),
    ],
)
def test_fault_in_use(files: dict[str, str], message: str, tmp_path: Path) -> None:
    with pytest.raises(SpecError, match=message):
        load(tmp_path, files)


def test_a_pipe_is_not_waited_for(tmp_path: Path) -> None:
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(SpecError, match="not an ordinary file"):
        load(tmp_path, {"main": 'use "pipe"'})


def test_one_run_reports_the_faults_of_every_file_and_item(tmp_path: Path) -> None:
    files = {
        "a": "def g(v) = (v\ndef h(v) = v\nkernel f(x f32[N]):\n    x[i] = 1\n\ntune f:\n  warps = 1 2",
        "b": CALLER + "workload f w:\n    N = 1\n" + KERNEL.replace(" f(", " k(") + "workload k w:\n    n = 1",
        "c": KERNEL.replace("x: f32[N]", "x: f23[N], s: f33"),
    }
    with pytest.raises(SpecError) as caught:
        load(tmp_path, files, roots=3)
    places = [str(fault.span).rpartition("/")[2] for fault in caught.value.diagnostics]
    assert places == ["a:1:12", "a:3:12", "a:7:13", "b:2:12", "b:8:5", "c:1:13", "c:1:24"]
    assert caught.value.diagnostics[4].hint == "did you mean 'N'?"


def test_two_files_cannot_name_one_kernel(tmp_path: Path) -> None:
    with pytest.raises(SpecError, match="two kernels named 'f'"):
        load(tmp_path, dict.fromkeys("ab", "def g(v) = v\n" + CALLER), roots=2)


@pytest.mark.parametrize("on_disk", ["d\u00e9fs/\u00e0", "de\u0301fs/a\u0300"])
@pytest.mark.parametrize("written", ["d\u00e9fs/\u00e0", "de\u0301fs/a\u0300"])
def test_use_finds_a_file_however_its_accents_are_stored(tmp_path: Path, written: str, on_disk: str) -> None:
    (kernel,) = load(tmp_path, {"main": f'use "{written}"\n' + CALLER, on_disk: "def g(v) = exp(v)"}).kernels
    assert show(kernel.equations[0].value) == "exp(x[i])"


def test_a_faulty_def_is_reported_once_and_hides_no_other_fault(tmp_path: Path) -> None:
    other = KERNEL.replace(" f(", " h(").replace("x[i]", "exq(x[i])")
    with pytest.raises(SpecError) as caught:
        load(tmp_path, {"main": "def g(v) = w\n" + CALLER + other})
    assert [fault.span.text for fault in caught.value.diagnostics] == ["w", "exq"]


def test_the_nearest_of_thousands_of_names_is_suggested(tmp_path: Path) -> None:
    defs = "".join(f"def a{number}(v) = v\n" for number in range(1000)) + "def zeta(v) = v\n"
    with pytest.raises(SpecError, match="did you mean 'zeta'"):
        load(tmp_path, {"main": defs + CALLER.replace("g(", "zetta(")})
