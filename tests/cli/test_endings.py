"""However a command is ended, none of its processes is left."""

import contextlib
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

# Each worker says that it is busy, and never finishes.
BUILD = """
import os, time
from kdsl.cli import main
from kdsl.package import package
os.sched_getaffinity = lambda _: range(3)
package.render_module = lambda *_: print("busy", flush=True) or time.sleep(600)
main()
"""
# As `compile` and `tune` do, a child of the fork server runs a program of its own.
CHILD = """
from kdsl.tuning.child import Child
import subprocess, functools
Child(functools.partial(subprocess.Popen, ["sh", "-c", "echo busy; sleep 600"])).call(600, "wait")
"""
# As the fork server while it imports, and as the tuner of `kdsl.autotune()`.
WATCHERS = """
import subprocess, sys
busy = "print('busy', flush=True); time.sleep(600)"
code = {"orphan": f"with ending_if_orphaned(): {busy}", "pipe": f"end_when_closed(0); {busy}"}[sys.argv[1]]
child = subprocess.Popen([sys.executable, "-c", f"import time; from kdsl.processes import *\\n{code}"], stdin=-1)
child.wait()
"""


def in_session(leader):
    found = []
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError):
            state, _, _, session, *_ = stat.read_text().rpartition(")")[2].split()
            found += [int(stat.parent.name)] if int(session) == leader and state != "Z" else []
    return found


def left_after(ending, *arguments):
    command = [sys.executable, "-c", *arguments]
    with subprocess.Popen(command, stdout=subprocess.PIPE, start_new_session=True) as process:
        try:
            assert process.stdout.read(4) == b"busy"
            assert len(in_session(process.pid)) > 1
            process.send_signal(ending)
            patience = time.monotonic() + 60
            while in_session(process.pid) and time.monotonic() < patience:
                time.sleep(0.02)
            return in_session(process.pid)
        finally:
            for each in in_session(process.pid):
                os.kill(each, signal.SIGKILL)


@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGKILL])
def test_a_build_leaves_no_worker(tmp_path, ending):
    text = "".join(f"kernel k{n}(x: f32[N]) -> (y: f32[N]):\n    y[n] = x[n]\n" for n in range(12))
    (tmp_path / "k.kspec").write_text(text)
    assert left_after(ending, BUILD, "build", tmp_path, "-o", tmp_path / "out") == []


def test_a_pool_leaves_neither_its_server_nor_what_a_child_started():
    assert left_after(signal.SIGKILL, CHILD) == []


@pytest.mark.parametrize("watched", ["orphan", "pipe"])
def test_a_plain_subprocess_ends_with_its_parent(watched):
    assert left_after(signal.SIGKILL, WATCHERS, watched) == []
