"""Every measurement and failure, in SQLite. Each is committed as it comes, and processes may share the file."""

import json
import math
import sqlite3
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import asdict, astuple, dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

from kdsl.diagnostics import error
from kdsl.runtime import places
from kdsl.runtime.configs import Config
from kdsl.tuning.results import Footprint, Result, Verdict

STORE_FORMAT = 1
_APPLICATION = int.from_bytes(b"kdsl")
_PATIENCE = 60.0  # seconds to wait for another process's write
_RESULT = "verdict, microseconds, detail"
_OF_PROBLEM = "(kernel, gpu, triton, call) = (?, ?, ?, ?)"
_PROBLEM = "kernel TEXT NOT NULL, gpu TEXT NOT NULL, triton TEXT NOT NULL, call TEXT NOT NULL"
_CANDIDATE = "code TEXT NOT NULL, config TEXT NOT NULL"
# For each table, the rest of its key, and what it holds. Each also has a problem first, and `measured` last.
_TABLES = {
    "measurements": (_CANDIDATE, "verdict TEXT NOT NULL, microseconds REAL, detail TEXT NOT NULL"),
    "comparisons": ("rival TEXT NOT NULL", "microseconds REAL NOT NULL, ours REAL NOT NULL"),
    "footprints": (_CANDIDATE, "footprint TEXT NOT NULL"),
}
DEFAULT, ROOFLINE = "default", "roofline"  # the rivals that are not peers


@dataclass(frozen=True)
class Problem:
    """What a measurement is of, apart from the candidate."""

    kernel: str
    gpu: str
    triton: str
    call: str  # JSON: the options, types, sizes and layouts, and a digest of any data that sets the work


@dataclass(frozen=True)
class Comparison:
    """A rival's time and the tuned kernel's, from one race. Times from two races cannot be compared."""

    rival: str
    microseconds: float
    ours: float

    @property
    def slowness(self) -> float:
        return self.microseconds / self.ours


@dataclass(frozen=True)
class Summary:
    kernel: str
    gpu: str
    triton: str
    shapes: int
    timed: int
    failed: int
    raced: int
    compiled: int
    newest: datetime


@dataclass(frozen=True)
class Counts:
    """Rows of each table."""

    measurements: int = 0
    comparisons: int = 0
    footprints: int = 0


def default_store() -> Path:
    return places.home() / "measurements.sqlite"


class Store:
    def __init__(self, path: Path | None, create: bool = True, read_only: bool = False) -> None:
        self.path = path = path or default_store()
        if not create and not path.is_file():
            raise error(f"there is no store at {path}", None, "kdsl tune makes one")
        with self._explained():
            path.parent.mkdir(parents=True, exist_ok=True)
            address = f"{path.absolute().as_uri()}?mode={'ro' if read_only else 'rwc'}"
            self._db = sqlite3.connect(address, timeout=_PATIENCE, isolation_level=None, uri=True)
            self._check_format(create)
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
            return [_measurement(*row) for row in rows]

    def add(self, problem: Problem, code: str, config: Config, result: Result) -> None:
        microseconds = result.microseconds if result.verdict == Verdict.TIMED else None
        self._put("measurements", problem, [(code, _canonical(config), result.verdict, microseconds, result.detail)])

    def add_comparison(self, problem: Problem, *comparisons: Comparison) -> None:
        self._put("comparisons", problem, list(map(astuple, comparisons)))

    def add_footprints(self, problem: Problem, compiled: list[tuple[str, Config, Footprint]]) -> None:
        rows = [(code, _canonical(config), json.dumps(asdict(footprint))) for code, config, footprint in compiled]
        self._put("footprints", problem, rows)

    def measurements_of(self, kernel: str) -> list[tuple[Problem, str, Config, Result]]:
        """On every problem, the oldest first. So are the next two."""
        return self._rows_of("measurements", kernel)

    def comparisons_of(self, kernel: str) -> list[tuple[Problem, Comparison]]:
        return self._rows_of("comparisons", kernel)

    def footprints_of(self, kernel: str) -> list[tuple[Problem, str, Config, Footprint]]:
        return self._rows_of("footprints", kernel)

    def summaries(self) -> list[Summary]:
        query = """
            SELECT kernel, gpu, triton, COUNT(DISTINCT call),
                SUM(kind = 'timed'), SUM(kind = 'failed'), SUM(kind = 'raced'), SUM(kind = 'compiled'), MAX(measured)
            FROM (
                SELECT kernel, gpu, triton, call, measured, IIF(microseconds IS NULL, 'failed', 'timed') AS kind
                FROM measurements
                UNION ALL SELECT kernel, gpu, triton, call, measured, 'raced' FROM comparisons
                UNION ALL SELECT kernel, gpu, triton, call, measured, 'compiled' FROM footprints
            )
            GROUP BY kernel, gpu, triton ORDER BY kernel, gpu, triton
        """
        with self._explained():
            return [_summary(*row) for row in self._db.execute(query)]

    def merge(self, other: Path) -> Counts:
        """Where both have a measurement, the newer stays. Returns how many were taken."""
        with closing(Store(other, create=False, read_only=True)) as source, source._explained():
            found = {table: source._db.execute(f"SELECT * FROM {table}").fetchall() for table in _TABLES}
            for table, rows in found.items():
                for row in rows:
                    _decoded(table, row)  # so that damage does not spread
        taken = {}
        with self._explained(), self._transaction():
            for table, rows in found.items():
                held = [*_names(_TABLES[table][1]).split(", "), "measured"]
                changes = ", ".join(f"{column} = excluded.{column}" for column in held)
                upsert = f"{_insert(table)} ON CONFLICT DO UPDATE SET {changes} WHERE excluded.measured > measured"
                taken[table] = self._db.executemany(upsert, rows).rowcount
        return Counts(**taken)

    def prune(self, kernels: Sequence[str] | None, before: float | None, failures_only: bool) -> Counts:
        """Removes what meets every condition that is given. Returns how many."""
        chosen = f"kernel IN ({', '.join('?' * len(kernels))}) AND " if kernels else ""
        chosen += "measured < ?" + " AND microseconds IS NULL" * failures_only
        given = (*(kernels or ()), math.inf if before is None else before)
        with self._explained():
            removed = {
                table: self._db.execute(f"DELETE FROM {table} WHERE {chosen}", given).rowcount
                for table in (["measurements"] if failures_only else _TABLES)
            }
            self._db.execute("VACUUM")
        return Counts(**removed)

    def _put(self, table: str, problem: Problem, rows: list[tuple[Any, ...]]) -> None:
        statement = _insert(table).replace("INSERT", "INSERT OR REPLACE")
        with self._explained(), self._transaction():
            self._db.executemany(statement, [(*astuple(problem), *row, time.time()) for row in rows])

    def _rows_of(self, table: str, kernel: str) -> list[Any]:
        with self._explained():
            rows = self._db.execute(f"SELECT * FROM {table} WHERE kernel = ? ORDER BY measured", (kernel,)).fetchall()
            return [_decoded(table, row) for row in rows]

    def _check_format(self, create: bool) -> None:
        # SQLite takes a file of one byte for an empty one.
        if create and self._header() == (0, 0, 0) and self.path.stat().st_size != 1:
            with self._transaction():
                if self._header() == (0, 0, 0):  # unless another process got here first
                    for table, (key, held) in _TABLES.items():
                        columns = f"{_PROBLEM}, {key}, {held}, measured REAL NOT NULL"
                        primary = f"PRIMARY KEY ({_names(_PROBLEM)}, {_names(key)})"
                        self._db.execute(f"CREATE TABLE {table} ({columns}, {primary}) WITHOUT ROWID")
                    self._db.execute(f"PRAGMA application_id = {_APPLICATION}")
                    self._db.execute(f"PRAGMA user_version = {STORE_FORMAT}")
        application, version, _ = self._header()
        if application != _APPLICATION:
            raise error(f"{self.path} is not a kdsl store", None, "check the path")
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
        except (sqlite3.Error, OSError, ValueError, TypeError, OverflowError) as failure:
            hint = "check the path; tuned tables do not depend on a store, so a damaged one can be removed"
            raise error(f"cannot use the store {self.path}: {failure}", None, hint) from None


def _insert(table: str) -> str:
    columns = ", ".join((_PROBLEM, *_TABLES[table], "measured")).split(",")
    return f"INSERT INTO {table} VALUES ({', '.join('?' * len(columns))})"


def _names(columns: str) -> str:
    return ", ".join(column.split()[0] for column in columns.split(","))


def _canonical(config: Config) -> str:
    return json.dumps(dict(config), sort_keys=True)


def _decoded(table: str, row: tuple[Any, ...]) -> tuple[Any, ...]:
    """The problem, and what the row says of it. SQLite has no checksums, so a damaged row first fails here."""
    problem, (*held, measured) = Problem(*row[:4]), row[4:]
    _check_call(problem.call)
    datetime.fromtimestamp(measured)
    if table == "measurements":
        return problem, *_measurement(*held)
    if table == "comparisons":
        rival, microseconds, ours = held
        return problem, Comparison(rival, float(microseconds), float(ours))
    code, config, footprint = held
    return problem, code, dict(json.loads(config)), Footprint(**json.loads(footprint))


def _check_call(call: str) -> None:
    match json.loads(call):
        case {"values": dict(), "layouts": dict(layouts)} if all(map(_is_layout, layouts.values())):
            return
    raise ValueError("a row's call has lost its values or layouts")


def _is_layout(stored: object) -> bool:
    match stored:
        case [str(), list(shape), list(strides), bool()]:
            return len(shape) == len(strides)
    return False


def _summary(*row: Any) -> Summary:
    *fields, newest = row
    fields.append(datetime.fromtimestamp(newest))
    return Summary(*fields)


def _measurement(code: str, config: str, *result: Any) -> tuple[str, Config, Result]:
    return code, dict(json.loads(config)), _result(*result)


def _result(verdict: str, microseconds: float | None, detail: str) -> Result:
    return Result(Verdict(verdict), math.inf if microseconds is None else float(microseconds), detail)
