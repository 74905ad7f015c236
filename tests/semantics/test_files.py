"""`use`, and several files at once."""

from pathlib import Path

import pytest

from kdsl.diagnostics import SpecError
from kdsl.semantics import Program, load_files
from kdsl.semantics.printing import show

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
        ({f"{n}": f'use "{n + 1}"' for n in range(40)}, "more than 32 deep"),
    ],
)
def test_fault_in_use(files: dict[str, str], message: str, tmp_path: Path) -> None:
    with pytest.raises(SpecError, match=message):
        load(tmp_path, files)


def test_two_files_cannot_name_one_kernel(tmp_path: Path) -> None:
    with pytest.raises(SpecError, match="two kernels named 'f'"):
        load(tmp_path, dict.fromkeys("ab", "def g(v) = v\n" + CALLER), roots=2)
