import pytest

from benchmarks import results, tables

PAGE = "Before\n<!-- figures: {} on Card 1 -->\nStanding\n<!-- end -->\nAfter\n"


def case(label, times, not_run=None):
    shared = {"label": label, "group": "Norms", "against": ["PyTorch", "compile", "Liger"]}
    return shared | ({"microseconds": times, "not_run": not_run or {}, "figures": {}} if times else {"failure": "hung"})


def store(folder, part, *cases):
    results.write(folder, part, "Card 1", {"card": "Card 1", "cores": 4, "versions": {"Triton": "3"}, "cases": cases})


@pytest.mark.parametrize("page", tables.PAGES, ids=lambda page: page.name)
def test_the_manual_agrees_with_the_stored_results(page):
    text = page.read_text(encoding="utf-8")
    assert tables.rewritten(text) == text, "run python -m benchmarks tables"


def test_a_table_has_the_fastest_setting_and_says_what_was_not_measured(tmp_path):
    absent = {"Liger": "not installed"}
    first = case("small", {"kdsl": 2, "PyTorch": 20, "compile: a": 18, "compile: b": 16}, absent)
    store(tmp_path, "rows", first, case("large", {"kdsl": 200, "PyTorch": 100}, absent), case("huge", None))
    page = tables.rewritten(PAGE.format("rows"), tmp_path)
    assert page.splitlines()[2:] == [
        "Measured on Card 1, with 4 cores, Triton 3.",
        "",
        "| Work | Against | Shapes | Speed-up | At worst |",
        "| --- | --- | --- | --- | --- |",
        "| Norms | the fastest of PyTorch, compile | 2 of 3 | 2.00 | 0.50 |",
        "",
        "| Case | kdsl, µs | PyTorch | compile | Liger |",
        "| --- | --- | --- | --- | --- |",
        "| small | 2.00 | 20.0 (10.00) | 16.0 (8.00) | not run |",
        "| large | 200.0 | 100.0 (0.50) |  | not run |",
        "",
        "- huge failed: `hung`",
        "- Liger was not run on 2 shapes: `not installed`",
        "<!-- end -->",
        "After",
    ]
    assert tables.rewritten(page, tmp_path) == page


def test_an_overview_waits_for_all_its_parts(tmp_path, monkeypatch):
    monkeypatch.setitem(tables.OVERVIEWS, "overview", (("attention", "gemm"), ()))
    page = PAGE.format("overview")
    for part in ("attention", "gemm"):
        assert tables.rewritten(page, tmp_path) == page
        store(tmp_path, part, case(part, {"kdsl": 1, "PyTorch": 3}))
    assert "| Norms | PyTorch | 2 | 3.00 | 3.00 |" in tables.rewritten(page, tmp_path)


def test_a_tuned_mean_stands_beside_the_untuned_one_only_if_it_has_the_same_shapes():
    run = {"card": "Card 1", "cores": 4, "versions": {}}
    tuned, untuned = case("a", {"kdsl": 4, "tuned": 2, "PyTorch": 8}), case("b", {"kdsl": 4, "PyTorch": 8})
    assert tables.overview([run | {"cases": [tuned, tuned]}]).endswith("| 2 | 2.00 | 2.00 | 4.00 |")
    assert tables.overview([run | {"cases": [tuned, untuned]}]).endswith("| 2 | 2.00 | 2.00 |")
