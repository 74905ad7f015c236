import pytest

pytest.importorskip("matplotlib")

from benchmarks.results import CPU, FOLDER, read
from benchmarks.study.page import write_page
from benchmarks.study.subjects import read_timed
from tests.building import ROOT

ONE, TWO, FIXED = ({"variant": "row", "warps": warps} for warps in (1, 2, 4))


def results(winner, times, illegal=(), faults=()):
    found = {"winner": winner, "times": times, "illegal": illegal, "faults": faults, "rivals": {}, "skipped": {}}
    versions = {"torch": "2", "triton": "3", "budgets": {"first": 20.0, "further": 6.0}}
    raced = {"fixed": [FIXED], "shapes": {"M=1": found} if times else {}, "failures": {}}
    return {"add_rms_norm": {**versions, "winners": {"M=1": winner}, **raced}}


def page_of(folder, **timed):
    write_page(timed, {}, folder / "page.md")
    return (folder / "page.md").read_text()


def test_each_direction_stands_alone_and_needs_every_winner(tmp_path):
    first, second = results(ONE, [(ONE, 4), (FIXED, 8)]), results(TWO, [(TWO, 3), (ONE, 4)], faults=[(FIXED, "NaN")])
    page = page_of(tmp_path, A=first, B=second)
    assert "| A's, on B | 1 | 0 | 0 | 75.0% | 75.0% |" in page
    assert "| B's, on A | 0 | 0 | 1 | | |" in page
    assert "on A. Of the fixed configurations, 1 ran" in page
    assert "on B. Of the fixed configurations, 0 ran" in page
    assert "`variant=row warps=4` faulted: `NaN`" in page
    assert "20 s for a kernel's first shape, and 6 s" in page


def test_a_run_that_was_cut_short_still_makes_a_page(tmp_path):
    page = page_of(tmp_path, A=results(ONE, [(ONE, 4)], illegal=[TWO]), B=results(TWO, []))
    assert "M=1 was tuned on B, but not raced" in page
    assert "| B's, on A | 0 | 1 | 0 | | |" in page


def test_the_page_agrees_with_the_stored_results(tmp_path):
    write_page(read_timed(FOLDER), read(FOLDER, "code", CPU), tmp_path / "portability.md")
    assert (tmp_path / "portability.md").read_text() == (ROOT / "docs/portability.md").read_text()
