"""One side of a comparison: a commit or the working tree, answering from the cache or from a process of its own."""

import contextlib
import functools
import multiprocessing
import subprocess
import tempfile
import traceback
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path
from typing import Any, TypeVar

from tests.replay import worker
from tests.replay.records import cache_folder, cached, digest

_RECORDER = "tests/replay/recorder.py"
_T = TypeVar("_T")


class Failure(Exception):
    """A commit's compiler raised an error, or ended its process."""


def git(*arguments: str) -> str:
    return subprocess.run(["git", *arguments], capture_output=True, text=True, check=True).stdout.strip()


class Side(contextlib.ExitStack):
    def __init__(self, revision: str | None) -> None:
        super().__init__()
        self.name = revision or "the working tree"
        self._commit = revision and git("rev-parse", "--verify", f"{revision}^{{commit}}")
        self._tree = _checkout(self._commit) if self._commit else Path(git("rev-parse", "--show-toplevel"))
        self._recorder = self._tree / _RECORDER
        if not self._recorder.exists():  # the commit is older than replay, so the first recorder is the nearest
            first = git("log", "-1", "--diff-filter=A", "--format=%H", "--", f":/{_RECORDER}")
            self._recorder = _checkout(first) / _RECORDER

    def ask(self, question: Callable[..., _T], *arguments: Any) -> _T:
        """As `run`, but a commit's answer is kept."""
        if self._commit is None:
            return self.run(question, *arguments)
        key = digest(self._commit, question.__name__, arguments)
        return cached(key, lambda: self.run(question, *arguments))

    def run(self, question: Callable[..., _T], *arguments: Any) -> _T:
        """Calls a function of `worker`."""
        try:
            return self._process.submit(_answer, question, *arguments).result()
        except BrokenProcessPool:
            del self._process
            raise Failure("the compiler's process ended") from None

    @functools.cached_property
    def _process(self) -> ProcessPoolExecutor:
        scratch = self.enter_context(tempfile.TemporaryDirectory(prefix="kdsl-replay-"))
        context = multiprocessing.get_context("spawn")
        return self.enter_context(ProcessPoolExecutor(1, context, worker.start, (self._tree, self._recorder, scratch)))


def _answer(question: Callable[..., _T], *arguments: Any) -> _T:
    """kdsl's own exceptions cannot be unpickled in the main process, which has no kdsl of that commit."""
    try:
        return question(*arguments)
    except Exception as failure:
        while isinstance(failure.__cause__, Exception):  # Triton wraps an error once for each caller
            failure = failure.__cause__
        places = [f"{each.filename}:{each.lineno}" for each in traceback.extract_tb(failure.__traceback__)[-1:]]
        raise Failure(" ".join([*places, f"{type(failure).__name__}: {failure}".strip()])) from None


def _checkout(commit: str) -> Path:
    tree = cache_folder() / "trees" / commit
    if not tree.exists():
        tree.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=tree.parent) as staging:
            git("-C", git("rev-parse", "--show-toplevel"), "archive", "-o", f"{staging}/tree.tar", commit)
            subprocess.run(["tar", "-xf", "tree.tar", "--one-top-level"], cwd=staging, check=True)
            with contextlib.suppress(OSError):  # another process was first
                Path(staging, "tree").rename(tree)
    return tree
