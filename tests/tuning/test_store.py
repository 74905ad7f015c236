import itertools
import sqlite3
import time
from contextlib import closing
from dataclasses import replace

import pytest

from kdsl.diagnostics import SpecError
from kdsl.tuning.child import process_context
from kdsl.tuning.results import Footprint, Result, Verdict
from kdsl.tuning.store import Comparison, Counts, Problem, Store

CALL = '{"layouts": {"x": ["torch.float32", [2, 8], [8, 1], true]}, "values": {"M": 2}}'
PROBLEM = Problem("norm", "H100", "3.6.0", CALL)


def timed(microseconds):
    return Result(Verdict.TIMED, microseconds)


def write(path, writer, count, finished):
    store = Store(path)
    for number in itertools.count() if count is None else range(count):
        store.add(PROBLEM, f"code {writer}", {"warps": number}, timed(number))
        finished[writer] = number + 1


def test_every_part_of_the_key_counts(tmp_path):
    with closing(Store(tmp_path / "store")) as store:
        store.add(PROBLEM, "code", {"variant": "row", "warps": 4}, timed(1.5))
        assert store.find(PROBLEM, "code", {"warps": 4, "variant": "row"}) == timed(1.5)
        assert store.find(PROBLEM, "other", {"variant": "row", "warps": 4}) is None
        for part in ("kernel", "gpu", "triton", "call"):
            assert store.measured(replace(PROBLEM, **{part: "other"})) == []


def test_eight_writers_and_one_of_them_killed(tmp_path):
    context, path = process_context(), tmp_path / "store"
    finished = context.Array("i", 8, lock=False)
    writers = [context.Process(target=write, args=(path, n, 20 if n else None, finished)) for n in range(8)]
    for writer in writers:
        writer.start()
    while finished[0] < 20 and writers[0].is_alive():
        time.sleep(0.01)
    writers[0].kill()
    for writer in writers:
        writer.join()
    assert [writer.exitcode for writer in writers] == [-9] + [0] * 7
    with closing(Store(path)) as store:
        kept = {(code, config["warps"]) for code, config, _ in store.measured(PROBLEM)}
    assert kept >= {(f"code {writer}", number) for writer in range(8) for number in range(finished[writer])}


def test_merging_keeps_the_newer(tmp_path):
    with closing(Store(tmp_path / "a")) as a, closing(Store(tmp_path / "b")) as b:
        for store, warps, microseconds in ((a, 1, 10), (b, 1, 11), (b, 2, 20), (a, 2, 21), (b, 4, 40)):
            store.add(PROBLEM, "code", {"warps": warps}, timed(microseconds))
        assert a.merge(tmp_path / "b") == Counts(measurements=2)
        assert {config["warps"]: result.microseconds for _, config, result in a.measured(PROBLEM)} == {
            1: 11,
            2: 21,
            4: 40,
        }


def test_comparisons_and_footprints_are_merged_and_pruned_too(tmp_path):
    comparison, footprint = Comparison("cuDNN", 3.0, 2.0), Footprint(32, 0, 1024, True, 100, 20, 4096)
    with closing(Store(tmp_path / "a")) as a, closing(Store(tmp_path / "b")) as b:
        a.add_comparison(PROBLEM, Comparison("cuDNN", 9.0, 9.0))
        b.add_comparison(PROBLEM, comparison)
        b.add_footprints(PROBLEM, [("code", {"warps": 4}, footprint)])
        assert a.merge(tmp_path / "b") == Counts(comparisons=1, footprints=1)
        assert [(each.shapes, each.timed, each.raced, each.compiled) for each in a.summaries()] == [(1, 0, 1, 1)]
        a.prune(None, None, failures_only=True)
        assert a.comparisons_of("norm") == [(PROBLEM, comparison)]
        assert a.footprints_of("norm") == [(PROBLEM, "code", {"warps": 4}, footprint)]
        assert a.prune(["norm"], None, failures_only=False) == Counts(comparisons=1, footprints=1)
        assert a.comparisons_of("norm") == a.footprints_of("norm") == []


def test_pruning_takes_only_what_meets_every_condition(tmp_path):
    with closing(Store(tmp_path / "store")) as store:
        for kernel, result in itertools.product(("norm", "rope"), (timed(1), Result(Verdict.HUNG))):
            store.add(replace(PROBLEM, kernel=kernel), "code", {"is": str(result.verdict)}, result)
        assert store.prune(None, time.time() - 100, False) == Counts()
        assert store.prune(["rope"], None, True) == Counts(measurements=1)
        assert [(each.kernel, each.timed, each.failed) for each in store.summaries()] == [
            ("norm", 1, 1),
            ("rope", 1, 0),
        ]


@pytest.mark.parametrize(
    ("statement", "message"),
    [
        ("PRAGMA user_version = 2", "has store format 2"),
        ("PRAGMA application_id = 7", "not a kdsl store"),
        (None, "cannot use"),
    ],
)
def test_another_file_is_refused_and_left_alone(tmp_path, statement, message):
    path = tmp_path / "store"
    Store(path).close()
    if statement is None:
        path.write_text("notes that someone would miss" * 10)
    else:
        with closing(sqlite3.connect(path)) as database:
            database.execute(statement)
    before = path.read_bytes()
    with pytest.raises(SpecError, match=message):
        Store(path)
    assert path.read_bytes() == before


@pytest.mark.parametrize(
    ("table", "damage"),
    [
        ("measurements", "config = '{'"),
        ("measurements", "call = '{'"),
        ("measurements", "call = replace(call, 'values', 'valuez')"),
        ("comparisons", "call = replace(call, '[2, 8]', '[28]')"),
        ("footprints", "call = replace(call, ', true', '')"),
        ("measurements", "verdict = 'timee'"),
        ("measurements", "microseconds = 'x'"),
        ("measurements", "measured = 1e300"),
        ("comparisons", "ours = 'x'"),
        ("footprints", "footprint = '{}'"),
    ],
)
def test_a_damaged_row_is_named_and_not_merged(tmp_path, table, damage):
    with closing(Store(tmp_path / "damaged")) as store, closing(Store(tmp_path / "sound")) as sound:
        store.add(PROBLEM, "code", {"warps": 4}, timed(1))
        store.add_comparison(PROBLEM, Comparison("cuDNN", 3.0, 2.0))
        store.add_footprints(PROBLEM, [("code", {"warps": 4}, Footprint(32, 0, 1024, True, 100, 20, 4096))])
        with closing(sqlite3.connect(store.path)) as database, database:
            database.execute(f"UPDATE {table} SET {damage}")
        with pytest.raises(SpecError, match=r"cannot use the store .*/damaged"):
            getattr(store, f"{table}_of")("norm")
        with pytest.raises(SpecError, match=r"cannot use the store .*/damaged"):
            sound.merge(store.path)
        assert sound.summaries() == []
