"""Every measurement and failure, in SQLite. Each is committed as it comes, and processes may share the file."""

from __future__ import annotations

import json
import math
import sqlite3
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import astuple, dataclass
from pathlib import Path

from kdsl.diagnostics import error
from kdsl.runtime import tables
from kdsl.runtime.configs import Config
from kdsl.tuning.results import Result, Verdict

STORE_FORMAT = 1
_APPLICATION = int.from_bytes(b"kdsl")
_PATIENCE = 60.0  # seconds to wait for another process's write
_RESULT = "verdict, microseconds, detail"
_OF_PROBLEM = "(kernel, gpu, triton, call) = (?, ?, ?, ?)"
_SCHEMA = """
CREATE TABLE measurements (
    kernel TEXT NOT NULL, gpu TEXT NOT NULL, triton TEXT NOT NULL, call TEXT NOT NULL,
    code TEXT NOT NULL, config TEXT NOT NULL,
    verdict TEXT NOT NULL, microseconds REAL, detail TEXT NOT NULL, measured REAL NOT NULL,
    PRIMARY KEY (kernel, gpu, triton, call, code, config)
) WITHOUT ROWID
"""


@dataclass(frozen=True)
class Problem:
    """What a measurement is of, apart from the candidate."""

    kernel: str
    gpu: str
    triton: str
    call: str  # JSON: the options, types, sizes and layouts, and a digest of any data that sets the work


@dataclass(frozen=True)
class Summary:
    kernel: str
    gpu: str
    triton: str
    shapes: int
    timed: int
    failed: int
    newest: float


def default_store() -> Path:
    return tables.home() / "measurements.sqlite"


class Store:
    def __init__(self, path: Path, create: bool = True) -> None:
        self.path = path
        if not create and not path.is_file():
            raise error(f"there is no store at {path}", None, "kdsl tune makes one")
        with self._explained():
            path.parent.mkdir(parents=True, exist_ok=True)
            self._db = sqlite3.connect(path, timeout=_PATIENCE, isolation_level=None)
            self._check_format()
            self._db.execute("PRAGMA synchronous = NORMAL")  # still safe against a killed process

    def close(self) -> None:
        self._db.close()

    def find(self, problem: Problem, code: str, config: Config) -> Result | None:
        query = f"SELECT {_RESULT} FROM measurements WHERE {_OF_PROBLEM} AND (code, config) = (?, ?)"
        with self._explained():
            row = self._db.execute(query, (*astuple(problem), code, _canonical(config))).fetchone()
        return None if row is None else _result(*row)

    def measured(self, problem: Problem) -> list[tuple[str, Config, Result]]:
        """Each with the code that it was measured on."""
        query = f"SELECT code, config, {_RESULT} FROM measurements WHERE {_OF_PROBLEM} ORDER BY measured"
        with self._explained():
            rows = self._db.execute(query, astuple(problem)).fetchall()
        return [(code, json.loads(config), _result(*rest)) for code, config, *rest in rows]

    def add(self, problem: Problem, code: str, config: Config, result: Result) -> None:
        microseconds = result.microseconds if result.verdict == Verdict.TIMED else None
        row = (*astuple(problem), code, _canonical(config), result.verdict, microseconds, result.detail, time.time())
        with self._explained():
            self._db.execute("INSERT OR REPLACE INTO measurements VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?)", row)

    def summaries(self) -> list[Summary]:
        query = """
            SELECT kernel, gpu, triton, COUNT(DISTINCT call),
                COUNT(microseconds), COUNT(*) - COUNT(microseconds), MAX(measured)
            FROM measurements GROUP BY kernel, gpu, triton ORDER BY kernel, gpu, triton
        """
        with self._explained():
            return [Summary(*row) for row in self._db.execute(query)]

    def merge(self, other: Path) -> int:
        """Where both have a measurement, the newer stays. Returns how many were taken."""
        with closing(Store(other, create=False)) as source, source._explained():
            rows = source._db.execute("SELECT * FROM measurements").fetchall()
        upsert = """
            INSERT INTO measurements VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?) ON CONFLICT DO UPDATE
            SET (verdict, microseconds, detail, measured)
                = (excluded.verdict, excluded.microseconds, excluded.detail, excluded.measured)
            WHERE excluded.measured > measured
        """
        with self._explained(), self._transaction():
            return self._db.executemany(upsert, rows).rowcount

    def prune(self, kernel: str | None, before: float | None, failures_only: bool) -> int:
        """Removes what meets every condition that is given. Returns how many."""
        query = """
            DELETE FROM measurements
            WHERE (:kernel IS NULL OR kernel = :kernel) AND (:before IS NULL OR measured < :before)
            AND (NOT :failures OR microseconds IS NULL)
        """
        with self._explained():
            count = self._db.execute(query, {"kernel": kernel, "before": before, "failures": failures_only}).rowcount
            self._db.execute("VACUUM")
        return count

    def _check_format(self) -> None:
        if self._header() == (0, 0, 0):
            with self._transaction():
                if self._header() == (0, 0, 0):  # unless another process got here first
                    self._db.execute(_SCHEMA)
                    self._db.execute(f"PRAGMA application_id = {_APPLICATION}")
                    self._db.execute(f"PRAGMA user_version = {STORE_FORMAT}")
        application, version, _ = self._header()
        if application != _APPLICATION:
            raise error(f"{self.path} is a database, but not a kdsl store", None, "check the path")
        if version != STORE_FORMAT:
            raise error(f"{self.path} has store format {version}", None, "it needs a newer kdsl")

    def _header(self) -> tuple[int, int, int]:
        query = """
            SELECT application_id, user_version, (SELECT COUNT(*) FROM sqlite_master)
            FROM pragma_application_id, pragma_user_version
        """
        application, version, objects = self._db.execute(query).fetchone()
        return application, version, objects

    @contextmanager
    def _transaction(self) -> Iterator[None]:
        self._db.execute("BEGIN IMMEDIATE")
        with self._db:
            yield

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.Error, OSError) as failure:
            hint = "check the path; tuned tables do not depend on a store, so a damaged one can be removed"
            raise error(f"cannot use the store {self.path}: {failure}", None, hint) from None


def _canonical(config: Config) -> str:
    return json.dumps(dict(config), sort_keys=True)


def _result(verdict: str, microseconds: float | None, detail: str) -> Result:
    return Result(Verdict(verdict), math.inf if microseconds is None else microseconds, detail)
