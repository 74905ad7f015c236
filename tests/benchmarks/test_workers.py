import pytest

from benchmarks import workers

TOYS = "tests.benchmarks.toy_part"


@pytest.fixture
def impatient(monkeypatch):
    """Only the case that hangs gets a short deadline, since a busy machine may be slow to start a worker."""
    call = workers.Child.call
    monkeypatch.setattr(
        workers.Child, "call", lambda child, limit, *step: call(child, 1 if step[1][1] == 3 else limit, *step)
    )


def test_a_case_that_fails_costs_only_its_own_row(tmp_path, impatient):
    (rows,) = workers.run_parts([TOYS], workers.Settings("cpu", tmp_path / "store", workers=2))
    right, wrong, crashes, hangs, right_too = rows
    assert wrong["failure"] == "WrongResult: not doubled"
    assert "ended with status 3" in crashes["failure"]
    assert "no answer in 1 s" in hangs["failure"]
    for row in (right, right_too):
        assert list(row["microseconds"]) == ["kdsl", "same: by addition"]
        assert "differs from kdsl's" in row["not_run"]["different"]
        assert "no_such_peer" in row["not_run"]["missing"]


def test_an_experiment_reports_whether_it_ended_well(tmp_path):
    assert workers.run_alone("os:mkdir", tmp_path / "made") and (tmp_path / "made").is_dir()
    assert not workers.run_alone("os:mkdir", tmp_path / "made")
