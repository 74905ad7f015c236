import json
import subprocess
import sys
from contextlib import closing

import pytest
import torch

from kdsl.cli import main
from kdsl.cli.specs import load
from kdsl.cli.tune import ensure_built
from kdsl.diagnostics import SpecError
from kdsl.emit import operators
from kdsl.tuning.packages import built_kernel, import_package
from kdsl.tuning.results import Result, Verdict
from kdsl.tuning.store import Problem, Store

SPEC = """\
use "lib/defs.kspec"

kernel double(x: f32[N]) -> (y: f32[N]):
    y[n] = grow(x[n])

kernel peak(x: f32[M, N]) -> (y: f32[M]):
    y[m] = max(n: x[m, n])

workload peak wide:
    M in {4, 512}
    N = 3000
"""


@pytest.fixture
def kdsl(tmp_path, monkeypatch, capsys):
    """Runs a command line in a folder that holds mine.kspec. Returns the exit status and all that was printed."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "lib").mkdir()
    (tmp_path / "lib/defs.kspec").write_text("def grow(x) = x * 2\n")
    (tmp_path / "mine.kspec").write_text(SPEC)

    def run(line):
        monkeypatch.setattr(sys, "argv", ["kdsl", *line.split()])
        with pytest.raises(SystemExit) as ended:
            main()
        return ended.value.code, "".join(capsys.readouterr())

    return run


def test_build_writes_a_package_that_follows_its_used_files(kdsl, tmp_path):
    for factor in (2, 3):
        (tmp_path / "lib/defs.kspec").write_text(f"def grow(x) = x * {factor}\n")
        assert kdsl("build . -o out") == (0, "built 2 kernels in out\n")
        assert import_package(tmp_path / "out").double(torch.ones(1)).item() == factor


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


def test_check_fails_on_a_wrong_kernel(kdsl, monkeypatch):
    plain = operators.literal
    monkeypatch.setattr(operators, "literal", lambda node: plain(type(node)(2.5) if node.value == 2 else node))
    status, printed = kdsl("check mine.kspec --kernel double")
    assert status == 1
    assert "FAILED  double" in printed
    assert "but should be" in printed


def test_explain_shows_the_loops_and_knobs(kdsl):
    status, printed = kdsl("explain mine.kspec --kernel peak")
    assert status == 0
    for expected in ("peak: the reduce schedule", "holding n < N", "loop over n < N: max", "split.n in {1, 2, 4"):
        assert expected in printed
    assert "double" not in printed


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("build missing.kspec", "error: cannot read missing.kspec"),
        ("build lib", "error: there is no kernel in lib"),
        ("build mine.kspec -o mine.kspec", "mine.kspec"),
        ("check mine.kspec --kernel peek", "did you mean 'peak'?"),
        ("tune mine.kspec --kernel double", "add a block 'workload double LABEL:' that sets N"),
        ("bench mine.kspec --kernel double", "'double' has no workload to bench"),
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
    (tmp_path / "other.kspec").write_text("kernel same(x: f32[N]) -> (y: f32[N]):\n    y[n] = x[n]\n")
    kdsl("build .")
    ensure_built(*load([tmp_path / "mine.kspec"], None), tmp_path / "generated")
    (tmp_path / "mine.kspec").write_text(SPEC.replace("max(", "min("))
    with pytest.raises(SpecError, match="does not hold the current 'peak'"):
        ensure_built(*load([tmp_path / "mine.kspec"], None), tmp_path / "generated")
    assert "same" in import_package(tmp_path / "generated").__all__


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
    assert "M=512 N=3000: " in kdsl("explain mine.kspec")[1]
    assert kdsl("bench mine.kspec --kernel peak")[1].count("tuned:") == 2


def test_store_lists_merges_and_prunes(kdsl, tmp_path):
    with closing(Store(tmp_path / "other")) as other:
        for warps, result in ((1, Result(Verdict.TIMED, 2.0)), (2, Result(Verdict.HUNG))):
            other.add(Problem("peak", "H100", "3.6.0", "{}"), "code", {"warps": warps}, result)
    assert "there is no store at" in kdsl("store list")[1]
    assert kdsl("store merge other") == (0, "Took 2 measurements from other.\n")
    assert kdsl("store list")[1].splitlines()[-1].split()[:6] == ["peak", "H100", "3.6.0", "1", "1", "1"]
    assert kdsl("store prune")[0] == 1
    assert kdsl("store prune --failures") == (0, "Removed 1 measurements.\n")
