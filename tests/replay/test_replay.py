"""Replay on a copy of the project, with one change planted for each kernel."""

import inspect
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from kdsl import runtime
from tests.building import ROOT

SPEC = """
kernel {name}(x: f32[M, N]) -> (y: f32[M, N]):
    let {local} = x[m, n] * {factor}  # {local}
    y[m, n] = {local} + sum(n: x[m, n])

workload {name} usual:
    M = 64
    N = 256
"""
KERNELS = ("binary", "grid", "argument", "renamed", "unchanged")
# Appended to the runtime, so only the working tree's own compiler has it.
PLANTED = """
import dataclasses

def planted(kernel, binding, config, plain=Kernel.launches):
    program = plain(kernel, binding, config)
    last = program.steps[-1]
    if kernel.name == "grid":
        last = dataclasses.replace(last, programs=last.programs + 1)
    if kernel.name == "argument":
        args = list(last.request.args)
        args[args.index(256)] = 512
        last = dataclasses.replace(last, request=dataclasses.replace(last.request, args=tuple(args)))
    return dataclasses.replace(program, steps=(*program.steps[:-1], last))

Kernel.launches = planted
"""


def write_specs(project, **changes):
    specs = (SPEC.format(**{"name": name, "local": "scaled", "factor": 3} | changes.get(name, {})) for name in KERNELS)
    (project / "specs/planted.kspec").write_text("".join(specs))


@pytest.fixture(scope="module")
def replay(tmp_path_factory):
    project, cache = tmp_path_factory.mktemp("project"), tmp_path_factory.mktemp("cache")
    for folder in ("kdsl", "templates", "tests/replay", "tests/random_programs"):
        shutil.copytree(ROOT / folder, project / folder)
    shutil.copy(ROOT / "pyproject.toml", project)
    (project / "specs").mkdir()
    write_specs(project)
    for command in ("init", "add .", "-c user.name=test -c user.email=test -c commit.gpgsign=false commit -m Start"):
        subprocess.run(["git", *command.split()], cwd=project, check=True, capture_output=True)
    write_specs(project, binary={"factor": 5}, renamed={"local": "tripled"})
    with (project / Path(inspect.getfile(runtime.Kernel)).relative_to(ROOT)).open("a") as file:
        file.write(PLANTED)

    def replay(arguments):
        command = [sys.executable, "-m", "tests.replay", *arguments.split()]
        environment = os.environ | {"XDG_CACHE_HOME": str(cache)}
        return subprocess.run(command, cwd=project, env=environment, capture_output=True, text=True)

    return replay


def test_planted_changes_are_listed_and_renames_are_not(replay, tmp_path):
    done = replay(f"HEAD --variants row --random 0 --assembly {tmp_path}")
    listed = re.findall(r"^(\w+) (\w+) row: \w+ (.*), in 1 call$", done.stdout, re.MULTILINE)
    kinds = {"binary": "binary: same opcodes, other operands", "grid": "grid", "argument": "arguments"}
    assert listed == [(name, target, kind) for name, kind in kinds.items() for target in ("sm90", "gfx942")], done
    assert "3 kernels differ and 0 failed" in done.stdout
    assert "4 binaries compared" in done.stdout  # the renamed kernel's too
    assert done.returncode == 1
    old, new = (next(tmp_path.glob(f"*sm90*.{side}.s")).read_text() for side in ("old", "new"))
    assert (", 3" in old, ", 5" in old, ", 5" in new) == (True, False, True)


def test_it_passes_if_nothing_differs(replay):
    done = replay("HEAD --kernels renamed unchanged --variants row --targets sm90")
    assert (done.returncode, done.stdout.count("\n")) == (0, 1), done


def test_a_selection_of_nothing_is_an_error(replay):
    done = replay("HEAD HEAD --kernels misspelt")
    assert (done.returncode, done.stderr) == (2, "error: no kernel or variant has such a name\n")
