"""Whole runs of the tuner, with real workers and a real store."""

import functools
import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace

import pytest
import torch

import kdsl
from kdsl.diagnostics import SpecError
from kdsl.runtime import tables
from kdsl.tuning import driver
from kdsl.tuning.devices import local_devices
from kdsl.tuning.jobs import Job
from kdsl.tuning.packages import built_kernel
from kdsl.tuning.results import Verdict
from kdsl.tuning.store import Store, default_store
from kdsl.tuning.traffic import recording
from kdsl.tuning.tuner import Tuner, Workshop
from tests.building import ROOT, build_text
from tests.tuning.executors import Pretend, PretendByRows

SPEC = """
kernel centre(x: f32[M, N]) -> (y: f32[M, N]):
    y[m, n] = x[m, n] - mean(n: x[m, n])

workload centre rows:
    M in {3, 4}
    N = 50

tune centre:
    tile.m in {4}
    tile.n in {16, 32}
    split.n in {2}
    warps in {1}
    stages in {1}
    cache in {default}
"""
COSTS = {"split": 1, "row": 2, "looped": 3}


class Results(driver.Listener):
    def __init__(self):
        self.all = []

    def finished(self, job, device, tuned, table):
        self.all.append(tuned)


def tune(folder, *executors, shapes=("rows M=3",), listener=None, deadline=30, **settings):
    jobs = [Job((folder / "specs/spec.kspec",), folder, "centre", label) for label in shapes]
    listener = listener or Results()
    with local_devices(executors, deadline, compiles_ahead=False) as devices:
        driver.tune_jobs(jobs, devices, driver.Settings(**settings), listener)
    return listener.all


def pretend(costs=COSTS, **more):
    return functools.partial(Pretend, costs, **more)


def verdicts(tuned):
    return {config["variant"]: result.verdict for config, result in tuned.rejected}


def damage(folder, function, old, new):
    path = folder / "_centre.py"
    before, name, after = path.read_text().partition(f"def {function}(")
    assert old in after.partition("@triton.jit")[0]
    path.write_text(before + name + after.replace(old, new, 1))


@pytest.fixture
def package(tmp_path):
    return build_text(SPEC, tmp_path / "package")


def test_the_winner_is_what_calls_then_use(package):
    (tuned,) = tune(package.folder, pretend())
    assert (tuned.entry.config["variant"], tuned.entry.config["tile.n"]) == ("split", 16)
    assert (tuned.entry.microseconds, tuned.default_microseconds, tuned.measured) == (1, 2, 5)
    assert kdsl.which(package.module.centre, torch.ones(3, 50)).config == tuned.entry.config


def test_a_faster_candidate_that_leaves_holes_is_rejected(package):
    damage(package.folder, "centre_split", "m_mask = m < M", "m_mask = m < M // 2")
    (tuned,) = tune(package.folder, pretend())
    assert tuned.entry.config["variant"] == "row"
    assert verdicts(tuned) == {"split": Verdict.WRONG}


def test_the_default_is_not_taken_on_trust(package):
    damage(package.folder, "centre_row", "tl.where(n_mask,", "tl.where(n_mask & (n >= 16),")
    (tuned,) = tune(package.folder, pretend(COSTS | {"row": 0.5}))
    assert (tuned.entry.config["variant"], tuned.default_microseconds) == ("split", None)
    assert verdicts(tuned) == {"row": Verdict.WRONG}


def test_the_search_outlives_a_crash_and_a_hang_and_remembers_them(package):
    faults = {"split": "abort", "row": "hang"}
    (tuned,) = tune(package.folder, pretend(faults=faults), deadline=5, budget=100)
    assert tuned.entry.config["variant"] == "looped"
    assert verdicts(tuned) == {"split": Verdict.CRASHED, "row": Verdict.HUNG}
    (again,) = tune(package.folder, pretend(faults=faults))
    assert (again.measured, again.recalled, verdicts(again)) == (0, 5, verdicts(tuned))


def test_a_shape_where_nothing_works_says_why(package):
    with pytest.raises(SpecError, match=r"no configuration of 'centre rows M=3' works: crashed: .*illegal memory"):
        tune(package.folder, pretend(faults=dict.fromkeys(COSTS, "raise")))
    assert not (package.folder / "tuned").exists()


def test_an_interrupted_run_resumes(package):
    class Interrupts(Results):
        def progressed(self, job, device, tried, best):
            if tried == 3:
                raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        tune(package.folder, pretend(), listener=Interrupts())
    (tuned,) = tune(package.folder, pretend())
    assert (tuned.recalled, tuned.measured) == (3, 2)


def test_an_interrupt_is_not_blamed_on_the_candidate_in_hand(package, request):
    # A job in the background starts with interrupts ignored.
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, previous))
    with pytest.raises(KeyboardInterrupt):
        tune(package.folder, pretend(faults={"split": signal.SIGINT}))
    (tuned,) = tune(package.folder, pretend())
    assert (tuned.entry.config["variant"], tuned.rejected) == ("split", [])


def test_a_killed_run_leaves_no_process_behind(package):
    script = f"""
from pathlib import Path
from tests.tuning.test_driver import *
tune(Path({str(package.folder)!r}), pretend(faults=dict.fromkeys(COSTS, signal.SIGKILL)))
"""
    # Its output is not at an end until every process that shares it has gone.
    ended = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, timeout=120, check=False)
    assert ended.returncode == -signal.SIGKILL


def test_a_wider_space_measures_only_what_is_new_and_new_code_everything(package):
    tune(package.folder, pretend())
    build_text("# A comment.\n" + SPEC.replace("{16, 32}", "{16, 32, 64}"), package.folder)
    (wider,) = tune(package.folder, pretend())
    assert (wider.recalled, wider.measured) == (5, 1)  # a tile of 64 leaves `split` nothing to divide
    build_text(SPEC.replace("- mean", "+ mean"), package.folder)
    (changed,) = tune(package.folder, pretend())
    assert (changed.recalled, changed.measured) == (0, 5)


def test_no_budget_still_tries_every_default(package):
    (tuned,) = tune(package.folder, pretend(COSTS | {"split": 0.5}), budget=0)
    assert (tuned.entry.config["variant"], tuned.measured, tuned.default_microseconds) == ("split", 3, 2)


def test_no_budget_still_tries_what_a_table_has_for_the_shape(package):
    (first,) = tune(package.folder, pretend(), budget=0)
    job = Job((package.folder / "specs/spec.kspec",), package.folder, "centre", "rows M=3")
    other = replace(first.entry, config=first.entry.config | {"variant": "looped", "tile.n": 16, "stages": 1})
    with closing(Store(package.folder / "new store")) as store:
        tuned = Tuner(job, Workshop(Pretend(COSTS), None, store), "model", [other], lambda *_: None).tune(budget=0)
    assert tuned.measured == first.measured + 1


def test_a_default_that_is_slow_to_compile_is_waited_for(package):
    class SlowForRows:
        size = 0

        def __init__(self):
            self.futures = {}

        def submit(self, request, device, deadline):
            name = request.function.__name__
            if name not in self.futures:
                self.futures[name] = Future()
                threading.Timer(0.5 * name.endswith("row"), self.futures[name].set_result, [None]).start()
            return self.futures[name]

        def outcome(self, request, device, deadline):
            return self.submit(request, device, deadline).result()

    job = Job((package.folder / "specs/spec.kspec",), package.folder, "centre", "rows M=3")
    with closing(Store(default_store())) as store:
        workshop = Workshop(Pretend(COSTS | {"row": 0.5}), SlowForRows(), store)
        tuned = Tuner(job, workshop, "model", [], lambda *_: None).tune(budget=0.01)
    assert tuned.entry.config["variant"] == "row"


def test_the_first_candidates_compile_while_the_reference_is_worked_out(package):
    submitted = []

    class Instant:
        size = 0

        def submit(self, request, device, deadline):
            submitted.append(Future())
            submitted[-1].set_result(None)
            return submitted[-1]

        def outcome(self, request, device, deadline):
            return None

    class Watches(Pretend):
        def settle(self):
            self.submitted_before = len(submitted)

    job = Job((package.folder / "specs/spec.kspec",), package.folder, "centre", "rows M=3")
    with closing(Store(default_store())) as store:
        workshop = Workshop(Watches(COSTS), Instant(), store)
        Tuner(job, workshop, "model", [], lambda *_: None).tune(budget=0)
    assert workshop.executor.submitted_before >= len(COSTS)


def test_a_first_shape_can_have_a_budget_of_its_own(package):
    first, second = tune(package.folder, pretend(), shapes=("rows M=3", "rows M=4"), first_budget=100, budget=0)
    assert (first.measured, second.measured) == (5, 3)


def test_an_in_place_kernel_is_tuned_on_copies(build):
    bump, x = build("kernel bump(inout x: f32[N]):\n    x[n] = x[n] + 1\n").module.bump, torch.zeros(40)
    with recording() as recorder:
        bump(x)
    listener = Results()
    with local_devices([pretend({"tiled": 1})], compiles_ahead=False) as devices:
        driver.tune_jobs([job for job, _ in recorder.jobs], devices, driver.Settings("exhaustive"), listener)
    (tuned,) = listener.all
    assert (tuned.measured > 1, tuned.rejected, x.unique().tolist()) == (True, [], [1])


def test_shapes_share_a_configuration_that_ties_on_both(package):
    costs = {3: {"split": 100, "row": 100.5, "looped": 200}, 4: {"split": 200, "row": 100.5, "looped": 100}}
    tune(package.folder, functools.partial(PretendByRows, costs), shapes=("rows M=3", "rows M=4"))
    (table,) = map(tables.read_table, tables.table_paths(package.folder))
    assert [(entry.config["variant"], entry.microseconds) for entry in table.kernels["centre"]] == [("row", 100.5)] * 2


def test_gpus_of_one_model_share_the_shapes_and_each_model_gets_a_table(package, tmp_path):
    log = tmp_path / "log"
    gpus = [pretend(name="A", log=log), pretend(name="A", log=log), pretend(COSTS | {"looped": 0.5}, name="B", log=log)]
    tune(package.folder, *gpus, shapes=("rows M=3", "rows M=4"))
    found = map(tables.read_table, tables.table_paths(package.folder))
    winners = {table.gpu: [entry.config["variant"] for entry in table.kernels["centre"]] for table in found}
    assert winners == {"A": ["split", "split"], "B": ["looped", "looped"]}
    assert len(log.read_text().splitlines()) == 2 * 2 * 5
    with closing(Store(default_store())) as store:
        assert [(each.gpu, each.shapes, each.timed) for each in store.summaries()] == [("A", 2, 10), ("B", 2, 10)]


def test_threads_wait_for_the_one_that_imports_the_package(package):
    path = package.folder / "_centre.py"
    path.write_text(path.read_text() + "__import__('time').sleep(0.3)\n")
    with ThreadPoolExecutor(2) as threads:
        first, second = threads.map(built_kernel, [package.folder] * 2, ["centre"] * 2)
    assert first is second


def test_a_read_only_package_is_tuned_all_the_same(package, home, monkeypatch):
    monkeypatch.setattr(os, "access", lambda path, mode: False)  # root may write anywhere
    (tuned,) = tune(package.folder, pretend())
    assert not (package.folder / "tuned").exists()
    assert list(home.glob("packages/*/tuned/interpreter.json"))
    assert kdsl.which(package.module.centre, torch.ones(3, 50)).config == tuned.entry.config


def test_a_damaged_table_is_not_overwritten(package):
    path = tables.table_path(package.folder, "interpreter")
    path.parent.mkdir()
    path.write_text('{"format": 1, "kern')
    with pytest.raises(SpecError, match="restore the file, or remove it"):
        tune(package.folder, pretend())
    assert path.read_text() == '{"format": 1, "kern'


def test_a_shape_that_fails_in_any_way_costs_no_other(package, monkeypatch):
    def tune_unless_three(tuner, budget, real=Tuner.tune):
        return real(tuner, budget) if tuner._job.label != "rows M=3" else 1 / 0

    monkeypatch.setattr(Tuner, "tune", tune_unless_three)
    with pytest.raises(SpecError, match="cannot tune 'centre rows M=3': ZeroDivisionError"):
        tune(package.folder, pretend(), shapes=("rows M=3", "rows M=4"), budget=0)
    assert kdsl.which(package.module.centre, torch.ones(4, 50)).reason == "tuned on interpreter for M=4 N=50"
