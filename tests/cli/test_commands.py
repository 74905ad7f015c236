import functools
import json
import os
import re
import subprocess
import sys
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from kdsl import reference
from kdsl.cli.specs import load
from kdsl.cli.tune import ensure_built
from kdsl.diagnostics import SpecError
from kdsl.lowering import values
from kdsl.runtime.targets import nearest_target
from kdsl.tuning import timing
from kdsl.tuning.devices import local_devices
from kdsl.tuning.packages import built_kernel, import_package
from kdsl.tuning.results import Result, Verdict
from kdsl.tuning.store import Comparison, Problem, Store
from tests.cli.conftest import SPEC
from tests.tuning.executors import Pretend

OTHER = "kernel same(x: f32[N]) -> (y: f32[N]):\n    y[n] = x[n]\n"
NO_ARGUMENTS = '{"layouts": {}, "values": {}}'


def test_build_writes_a_package_that_follows_its_used_files(kdsl, tmp_path):
    for factor in (2, 3):
        (tmp_path / "lib/defs.kspec").write_text(f"def grow(x) = x * {factor}\n")
        os.utime(tmp_path / "lib/defs.kspec", (0, 0))
        assert kdsl("build . -o out") == (0, "built 2 kernels in out\n")
        assert import_package(tmp_path / "out").double(torch.ones(1)).item() == factor


def test_a_path_that_the_terminal_cannot_show_is_escaped(kdsl):
    assert kdsl("build mine.kspec -o caf\udce9") == (0, "built 2 kernels in caf\\udce9\n")


def test_build_loads_neither_torch_nor_triton(kdsl):
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "kdsl", "build", "mine.kspec"], capture_output=True, text=True
    )
    loaded = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert done.returncode == 0
    assert "jinja2" in loaded
    assert not {"torch", "triton", "numpy"} & loaded


def test_kernel_picks_from_a_file(kdsl, tmp_path):
    kdsl("build mine.kspec --kernel peak")
    assert import_package(tmp_path / "generated").__all__ == ["peak"]


def test_a_package_can_be_checked_from_its_own_specs(kdsl, tmp_path):
    kdsl("build mine.kspec")
    (tmp_path / "lib/defs.kspec").unlink()
    status, printed = kdsl("check generated")
    assert status == 0
    assert "ok  double: tiled" in printed
    assert "ok  peak: split, row, looped" in printed


def test_a_quick_check_runs_each_variant_on_a_few_shapes(kdsl):
    status, printed = kdsl("check mine.kspec --kernel peak --quick")
    assert status == 0
    assert int(re.search(r"ok  peak: split, row, looped on (\d+) shapes", printed)[1]) <= 4


@pytest.mark.parametrize("flags", ["", "--quick"])
def test_check_fails_on_a_wrong_kernel(kdsl, monkeypatch, flags):
    plain = values._literal
    monkeypatch.setattr(values, "_literal", lambda node: plain(type(node)(2.5) if node.value == 2 else node))
    status, printed = kdsl(f"check mine.kspec --kernel double {flags}")
    assert status == 1
    assert "FAILED  double" in printed
    assert "but should be" in printed


def test_explain_opens_with_a_few_lines_for_each_kernel(kdsl, kdsl_json, tmp_path):
    (tmp_path / "mine.kspec").write_text(SPEC + "workload peak short:\n    M in {1000, 100000}\n    N = 64\n")
    status, printed = kdsl("explain mine.kspec")
    assert status == 0
    assert "double: the map schedule\n  no workload, so no estimate; its variants are tiled\n" in printed
    *_, few, many = kdsl_json("explain mine.kspec --kernel peak")[1]["kernels"][0]["workloads"]
    times = f"{few['estimated_microseconds']:.1f} to {many['estimated_microseconds']:.1f}"
    assert f"short, 2 shapes: {many['config']['variant']}, about {times} µs" in printed
    assert len(printed.splitlines()) <= 10
    assert kdsl("explain mine.kspec --details")[1].startswith(printed.partition("--details")[0])


def test_explain_shows_the_loops_and_knobs(kdsl):
    status, printed = kdsl("explain mine.kspec --kernel peak --details")
    assert status == 0
    for expected in ("peak: the reduce schedule", "holding n < N", "loop over n < N: max", "split.n in {1, 2, 4"):
        assert expected in printed
    assert "double" not in printed


def test_explain_names_a_gemm_that_the_gpu_is_too_old_for(kdsl, tmp_path, monkeypatch):
    gemm = "kernel gemm(a: f16[M, K], b: f16[K, N]) -> (y: f16[M, N]):\n    y[m, n] = sum(k: a[m, k] * b[k, n])\n"
    (tmp_path / "mine.kspec").write_text(SPEC + gemm)
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    monkeypatch.setattr("kdsl.cli.explain.TARGETS", {"sm90": nearest_target("cuda", 75)})
    printed = kdsl("explain mine.kspec --kernel double --kernel gemm")[1]
    assert "too old for gemm" in printed and "too old for double" not in printed


def test_grad_takes_the_name_of_a_derived_kernel(kdsl, tmp_path):
    (tmp_path / "mine.kspec").write_text(SPEC + "grad double\n")
    status, printed = kdsl("grad mine.kspec --kernel double_backward")
    assert (status, printed.partition("(")[0]) == (0, "kernel double_backward")


def test_explain_as_json(kdsl_json):
    (peak,) = kdsl_json("explain mine.kspec --kernel peak")[1]["kernels"]
    assert (peak["kernel"], peak["schedule"], peak["tuned"]) == ("peak", "reduce", [])
    assert {each["name"]: each["knobs"]["warps"][0] for each in peak["variants"]} == {"split": 1, "row": 1, "looped": 1}


def test_tune_as_json_prints_nothing_else(kdsl, kdsl_json, monkeypatch):
    executor = functools.partial(Pretend, {"split": 30, "row": 20, "looped": 1})
    monkeypatch.setattr("kdsl.cli.tune.require_gpu", lambda command: None)
    monkeypatch.setattr("kdsl.cli.progress.local_devices", lambda _: local_devices([executor], compiles_ahead=False))
    status, printed = kdsl_json("tune mine.kspec --kernel peak --budget 0")
    assert status == 0
    assert [(each["workload"], each["config"]["variant"], each["measured"]) for each in printed["tuned"]] == [
        ("wide M=4", "looped", 3),
        ("wide M=512", "looped", 3),
    ]
    (peak,) = kdsl_json("explain mine.kspec --kernel peak")[1]["kernels"]
    assert [(each["config"], each["stale"]) for each in peak["tuned"]] == [
        (e["config"], None) for e in printed["tuned"]
    ]
    assert "for 2 shapes\n" in kdsl("explain mine.kspec")[1]
    Path("mine.kspec").write_text(SPEC.replace("max(", "min("))
    assert "for 2 shapes, 2 stale\n" in kdsl("explain mine.kspec")[1]


def test_bench_as_json_keeps_the_roofline(kdsl_json, monkeypatch, home):
    replay = SimpleNamespace(microseconds=lambda: 2.0)
    monkeypatch.setattr("kdsl.cli.bench.require_gpu", lambda command: None)
    monkeypatch.setattr("kdsl.cli.bench._gemm_rate", lambda: 1e9)
    monkeypatch.setattr(reference, "make_inputs", lambda *args, real=reference.make_inputs: real(*args[:2]))
    monkeypatch.setattr(timing, "Recorder", lambda: SimpleNamespace(record=lambda *_: replay))
    monkeypatch.setattr(timing, "copy_replays", lambda *_: {"copy": SimpleNamespace(microseconds=lambda: 1.5)})
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "made up")
    first = kdsl_json("bench mine.kspec --kernel peak")[1]["timed"][0]
    assert (first["bytes"], first["microseconds"], first["limit_microseconds"]) == (4 * 3001 * 4, 2.0, 1.5)
    with closing(Store(home / "measurements.sqlite")) as store:
        assert [each for _, each in store.comparisons_of("peak")] == [Comparison("roofline", 1.5, 2.0)] * 2


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("build missing.kspec", "error: cannot read missing.kspec"),
        ("build lib", "error: there is no kernel in lib"),
        ("build mine.kspec -o mine.kspec", "mine.kspec"),
        ("check mine.kspec --kernel peek", "did you mean 'peak'?"),
        ("tune mine.kspec --kernel double", "add a block 'workload double LABEL:' that sets N"),
        ("bench mine.kspec --kernel double", "'double' has no workload to bench"),
        ("compile mine.kspec --target sm91", "there is no target 'sm91'"),
        ("compile mine.kspec --target h100", "sm90 (H100)"),
        ("compile mine.kspec --workload narrow", "no workload's label has 'narrow'"),
        ("report lib", "lib is not a generated package"),
    ],
)
def test_mistakes_get_a_message(kdsl, line, expected):
    status, printed = kdsl(line)
    assert status == 1
    assert expected in printed


def test_a_spec_error_points_at_its_place_and_leaves_the_package(kdsl, tmp_path):
    kdsl("build mine.kspec")
    (tmp_path / "mine.kspec").write_text(SPEC.replace("max(n: x[m, n])", "x[m, n]"))
    status, printed = kdsl("build mine.kspec")
    assert status == 1
    assert printed.splitlines()[:4] == [
        "error: index 'n' is on the right but not on the left",
        "  mine.kspec:7:17",
        "7 |     y[m] = x[m, n]",
        "  |                 ^",
    ]
    assert import_package(tmp_path / "generated").peak(torch.eye(2)).tolist() == [1, 1]


@pytest.mark.parametrize("command", ["tune", "bench"])
def test_timing_needs_a_gpu(kdsl, monkeypatch, command):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    status, printed = kdsl(f"{command} mine.kspec")
    assert status == 1
    assert f"kdsl {command} needs a GPU" in printed


def test_tuning_one_file_never_drops_the_kernels_of_another(kdsl, tmp_path):
    (tmp_path / "other.kspec").write_text(OTHER)
    (mine := tmp_path / "lib/mine.kspec").write_text(text := SPEC.replace("lib/", ""))
    kdsl("build lib other.kspec")
    ensure_built(*load([mine], None), tmp_path / "generated")
    for edited in (text.replace("max(", "min("), text.replace("3000", "2000"), text + "tune peak:\n    warps in {1}\n"):
        mine.write_text(edited)
        with pytest.raises(SpecError, match="does not hold the current 'peak'"):
            ensure_built(*load([mine], None), tmp_path / "generated")
    assert "same" in import_package(tmp_path / "generated").__all__


def test_the_tools_refuse_a_standalone_package(kdsl, tmp_path):
    (tmp_path / "other.kspec").write_text(OTHER)
    kdsl("build . --standalone")
    assert "generated is a standalone package" in kdsl("report")[1]
    with pytest.raises(SpecError, match="is a standalone package"):
        ensure_built(*load([tmp_path / "mine.kspec"], None), tmp_path / "generated")


def test_a_report_of_a_damaged_package_says_to_build_it_again(kdsl, tmp_path):
    kdsl("build mine.kspec --kernel double")
    Store(tmp_path / "store").close()
    for damage in (lambda path: path.write_text("def double("), lambda path: path.unlink()):
        damage(tmp_path / "generated/_double.py")
        status, printed = kdsl("report --store store")
        assert status == 1
        assert "cannot import 'double' from generated" in printed


def test_tuning_adds_only_the_kernels_asked_for(kdsl, tmp_path):
    (tmp_path / "other.kspec").write_text(OTHER)
    kdsl("build . --kernel double")
    ensure_built(*load([tmp_path], ["peak"]), tmp_path / "generated")
    assert import_package(tmp_path / "generated").__all__ == ["double", "peak"]


@pytest.mark.gpu
def test_tune_writes_the_table_that_calls_and_bench_then_use(kdsl, tmp_path):
    status, printed = kdsl("tune mine.kspec --kernel peak --budget 2")
    assert status == 0, printed
    (path,) = tmp_path.glob("generated/tuned/*.json")
    entries = json.loads(path.read_text())["kernels"]["peak"]
    assert [entry["shape"]["sizes"] for entry in entries] == [{"M": 4, "N": 3000}, {"M": 512, "N": 3000}]
    assert kdsl("build mine.kspec")[0] == 0
    built, x = built_kernel(tmp_path / "generated", "peak"), torch.randn(512, 3000, device="cuda")
    assert built.choose(built.bind(built.arrange({"x": x}))).config == entries[1]["config"]
    assert import_package(tmp_path / "generated").peak(x).equal(x.amax(1))
    assert "M=512 N=3000: " in kdsl("explain mine.kspec --details")[1]
    assert kdsl("bench mine.kspec --kernel peak")[1].count("tuned:") == 2


def test_store_lists_merges_and_prunes(kdsl, tmp_path):
    with closing(Store(tmp_path / "other")) as other:
        for warps, result in ((1, Result(Verdict.TIMED, 2.0)), (2, Result(Verdict.HUNG))):
            other.add(Problem("peak", "H100", "3.6.0", NO_ARGUMENTS), "code", {"warps": warps}, result)
    assert "there is no store at" in kdsl("store list")[1]
    assert kdsl("store merge other") == (0, "Took 2 measurements from other.\n")
    assert kdsl("store list")[1].splitlines()[-1].split()[:6] == ["peak", "H100", "3.6.0", "1", "1", "1"]
    assert kdsl("store prune")[0] == 1
    assert kdsl("store prune --failures") == (0, "Removed 1 measurement.\n")


def test_store_prunes_each_kernel_that_is_named(kdsl, tmp_path):
    with closing(Store(tmp_path / "store?#")) as store:
        for name in "abc":
            store.add_comparison(Problem(name, "H100", "3.6.0", NO_ARGUMENTS), Comparison("roofline", 1.0, 2.0))
    assert kdsl("store prune --store store?# --kernel a --kernel b") == (0, "Removed 2 races.\n")
    assert kdsl("store merge store?#") == (0, "Took 1 race from store?#.\n")


@pytest.mark.parametrize("line", ["merge empty", "list --store empty", "prune --failures --store empty"])
def test_an_empty_file_is_not_made_into_a_store(kdsl, tmp_path, line):
    (tmp_path / "empty").touch()
    assert "empty is not a kdsl store" in kdsl(f"store {line}")[1]
    assert (tmp_path / "empty").read_bytes() == b""
