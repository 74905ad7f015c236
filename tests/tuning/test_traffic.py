"""Tuning on the calls that a program really makes."""

import pickle
import subprocess
import sys
from dataclasses import replace

import pytest
import torch

import kdsl
from kdsl.runtime import tables
from kdsl.runtime.layout import Layout
from kdsl.semantics import load_text
from kdsl.tuning import traffic
from kdsl.tuning.contents import contents_to_keep
from kdsl.tuning.executor import CheckedExecutor
from kdsl.tuning.lengths import length_tensors
from kdsl.tuning.traffic import recording
from tests.building import build_text, stock, table_entry

BUMP = """
kernel bump(inout x: f32[N], by: f32 = 1):
    x[n] = x[n] + by
"""


def remade(job):
    job = pickle.loads(pickle.dumps(job))
    return job.make_inputs(*job.load(), torch.device("cpu"))


def test_calls_are_recorded_once_for_each_kind_of_shape(build):
    bump, x = build(BUMP).module.bump, torch.zeros(1000)
    bump(x)
    with recording() as recorder:
        for length in (1000, 1000, 990, 100, 0):
            bump(x[:length])
    bump(x[:10])
    assert [job.label for job, _ in recorder.jobs] == ["N=1000", "N=100"]
    assert x[[0, 50, 500, 995]].tolist() == [6, 5, 4, 3]


def test_made_up_inputs_have_the_strides_that_were_seen():
    x, w = torch.ones(5, 4, 33)[:, :3, 1:].transpose(0, 1), torch.ones(1).expand(32)
    with recording() as recorder:
        stock().module.rms_norm(x, w, 0.25, gemma=True)
    inputs = remade(recorder.jobs[0][0])
    assert [Layout.of(inputs[name]) for name in ("x", "w")] == [Layout.of(x), Layout.of(w)]
    assert (inputs["eps"], inputs["gemma"]) == (0.25, True)
    assert not inputs["x"].equal(x)


def test_an_output_buffer_is_tuned_with_the_strides_that_were_seen():
    x, w, y = torch.ones(4, 16), torch.ones(16), torch.empty(16, 5)[:, 1:].T
    with recording() as recorder:
        stock().module.rms_norm(x, w, y=y)
    executor = CheckedExecutor(torch.device("cpu"))
    binding, trial = executor.open(recorder.jobs[0][0]).binding, executor.trial
    assert trial.built.shape(binding).strided == ["y"]
    poisoned = trial.poisoned_outputs()["y"]
    assert Layout.of(poisoned) == Layout.of(y) and poisoned.isnan().all()
    assert trial.mismatch(trial.built.choose(binding).config) is None


@pytest.mark.parametrize(
    ("cut", "strides"),
    [
        (lambda whole: whole[:, -1, 0], (96, 1)),
        (lambda whole: whole[:, :3, 0], (320, 96, 1)),
        (lambda whole: whole[:, :, 0], (1920, 96, 1)),
        (lambda whole: whole[:, 5, :, 0], (192, 32)),
        (lambda whole: whole[:, 5, 0, 1:32], (32, 1)),
    ],
)
def test_a_slice_is_tuned_without_the_tensor_that_it_was_cut_from(cut, strides):
    x, y = (cut(torch.ones(2, 20, 5, 64)) for _ in range(2))
    with recording() as recorder:
        stock().module.softmax(x, y=y)
    executor = CheckedExecutor(torch.device("cpu"))
    binding, trial = executor.open(recorder.jobs[0][0]).binding, executor.trial
    assert [Layout.of(each) for each in (trial.inputs["x"], trial.poisoned_outputs()["y"])] == [
        replace(Layout.of(x), strides=strides)
    ] * 2
    assert trial.built.shape(binding) == trial.built.shape(trial.built.bind(trial.arrange({"x": x, "y": y})))
    assert trial.mismatch(trial.built.choose(binding).config) is None


def test_a_cache_whose_heads_come_first_shrinks_too():
    kc, vc = torch.zeros(2, 2, 5000, 4, 16, dtype=torch.float16).permute(0, 2, 3, 1, 4)
    q, table = torch.ones(1, 2, 16, dtype=torch.float16), torch.tensor([[4999, 7]], dtype=torch.int32)
    with recording() as recorder:
        stock().module.paged_attention(q, kc, vc, torch.tensor([0, 1]).int(), torch.tensor([7]).int(), table)
    assert Layout.of(remade(recorder.jobs[0][0])["kc"]) == Layout(torch.float16, (2, 4, 2, 16), (64, 16, 192, 1))


def test_ragged_lengths_are_kept_and_a_cache_shrinks_to_what_a_call_can_reach():
    kc, vc = torch.zeros(5000, 2, 4, 1, 8, dtype=torch.float16).unbind(1)
    q, table = torch.ones(3, 2, 8, dtype=torch.float16), torch.tensor([[4999, 7], [8, 9]], dtype=torch.int32)
    cu_q, lens = torch.tensor([0, 1, 3], dtype=torch.int32), torch.tensor([7, 2], dtype=torch.int32)
    with recording() as recorder:
        stock().module.paged_attention(q, kc, vc, cu_q, lens, table)
        stock().module.paged_attention(q, kc[:10], vc[:10], cu_q, lens, table % 10)
    ((job, _),) = recorder.jobs
    inputs = remade(job)
    assert (inputs["cu_q"].tolist(), inputs["lens"].tolist()) == ([0, 1, 3], [7, 2])
    assert (inputs["kc"].shape, inputs["kc"].stride()) == ((4, 4, 1, 8), kc.stride())
    assert inputs["table"].max() < 4


@pytest.mark.parametrize(
    ("domain", "longest"),
    [("n < at[b]", 9), ("n if n < at[b]", 9), ("n if at[b] - n > 0", 9), ("n if n >= at[b]", 1), ("n in at[b]..N", 1)],
)
def test_of_calls_that_differ_only_in_lengths_the_longest_is_kept(build, domain, longest):
    text = f"kernel part(x: f32[B, N], at: i32[B]) -> (y: f32[B]):\n    y[b] = sum({domain}: x[b, n])\n"
    part, x, at = build(text).module.part, torch.ones(2, 16), torch.zeros(2, dtype=torch.int32)
    with recording() as recorder:
        for length in (4, 1, 9, 5):
            part(x, at.fill_(length))
    part(x, at.fill_(16))
    ((job, _),) = recorder.jobs
    assert remade(job)["at"].tolist() == [longest] * 2


def test_integers_that_limit_no_index_are_not_lengths():
    program = load_text("kernel count(x: i32[N]) -> (y: i32[]):\n    y[] = sum(n if x[n] > n: 1)\n")
    assert length_tensors(program.kernel("count")) == set()


def test_cpu_calls_just_run(build, home):
    x = torch.zeros(3)
    with kdsl.autotune():
        build(BUMP).module.bump(x)
    assert x.tolist() == [1, 1, 1]
    assert list(home.iterdir()) == []


@pytest.mark.gpu
def test_a_script_tunes_an_in_place_kernel_and_adds_one_just_once(tmp_path):
    build_text(BUMP, tmp_path / "mine")
    lines = [
        "import kdsl, mine, torch",
        "x = torch.zeros(100_000, device='cuda')",
        "with kdsl.autotune(budget=1):",
        "    mine.bump(x)",
        "print('result', x.unique().tolist(), kdsl.which(mine.bump, x).source)",
    ]
    (tmp_path / "script.py").write_text("\n".join(lines))
    done = subprocess.run([sys.executable, tmp_path / "script.py"], capture_output=True, text=True)
    assert [line for line in done.stdout.splitlines() if "result" in line] == ["result [1.0] tuned"], done.stderr


# More places than tokens, so that no made-up values could be all different.
ROUTED = """
kernel routed<T: float>(
    x: T[M, K], w: T[E, N, K], order: i32[P] in 0..M + 1 unique, owner: i32[P / 4] in 0..E, used: i32[], live: bool[M],
    shift: i32
) -> (y: T[M, N]):
    for p < used if order[p] < M:
        for n < N:
            y[order[p], n] = sum(k: x[order[p], k] * w[owner[p // 4], n, k]) + shift if live[order[p]] else 0
"""


def routed_arguments(device):
    x, w = torch.ones(5, 32, device=device).half(), torch.ones(3, 16, 32, device=device).half()
    order = torch.tensor([4, 1, 5, 5, 0, 2, 3, 5, 5, 5, 5, 5], device=device).int()
    owner, used = torch.tensor([2, 0, 1], device=device).int(), torch.tensor(8, device=device).int()
    return {"x": x, "w": w, "order": order, "owner": owner, "used": used, "live": order[:10:2] < 5, "shift": 7}


def test_a_call_is_tuned_on_its_own_index_tensors(build):
    routed, arguments = build(ROUTED).module.routed, routed_arguments("cpu")
    with recording() as recorder:
        routed(**arguments)
    for name in ("order", "owner", "used", "live"):
        arguments[name].zero_()
    ((job, _),) = recorder.jobs
    executor = CheckedExecutor(torch.device("cpu"))
    binding, trial = executor.open(job).binding, executor.trial
    for name, value in routed_arguments("cpu").items():
        assert torch.equal(*map(torch.as_tensor, (trial.inputs[name], value))) == (name not in ("x", "w")), name
    assert trial.mismatch(trial.built.choose(binding).config) is None


@pytest.mark.parametrize(
    ("read", "slots", "pages", "tuned_on"),
    [
        ("c[at[t] // 4, at[t] % 4] if at[t] >= 0 else 0", [3999, -1, 41, 3996], 4, [7, -1, 1, 4]),
        ("c[at[t], 0] + i32(mask[t, 1])", [999, 7, 999, 30], 4, [2, 0, 2, 1]),
        ("c[at[t], 0] if at[t] != 999 else 0", [999, 7, 999, 30], 1000, [999, 7, 999, 30]),
        ("c[at[t] - 1, 0]", [1000, 7, 1, 30], 1000, [1000, 7, 1, 30]),
        ("c[at[t], 0] + c2[at[t] - 7]", [9, 7, 8, 9], 1000, [9, 7, 8, 9]),
    ],
)
def test_pages_close_up_where_that_keeps_them_valid(build, read, slots, pages, tuned_on):
    text = f"kernel g(c: f32[P, 4], c2: f32[3], at: i64[T], mask: bool[T, 2]) -> (y: f32[T]):\n    y[t] = {read}\n"
    mask = torch.tensor([False, True]).expand(4, 2)
    with recording() as recorder:
        build(text).module.g(torch.ones(1000, 4), torch.ones(3), torch.tensor(slots), mask)
    inputs = remade(recorder.jobs[0][0])
    assert (len(inputs["c"]), inputs["at"].tolist()) == (pages, tuned_on)
    assert inputs["mask"].equal(mask) and inputs["mask"].stride() == (0, 1)


def test_large_integer_weights_are_not_copied():
    text = "kernel g(w: i8[E, K], at: i32[T]) -> (y: i32[T]):\n    y[t] = sum(k: w[at[t], k])\n"
    tensors = {"w": torch.zeros(2048, 1024, dtype=torch.int8), "at": torch.zeros(2**21, dtype=torch.int32)}
    assert list(contents_to_keep(load_text(text).kernel("g"), tensors)) == ["at"]


def test_masks_and_scalars_are_kept_though_they_are_floats():
    text = """kernel g(x: f32[N], mask: f32[N], least: f32[], gain: f32[]) -> (y: f32[]):
    y = sum(n if mask[n] > 0 and x[n] > least: gain * x[n])
"""
    tensors = {"x": torch.ones(4), "mask": torch.ones(4), "least": torch.ones(()), "gain": torch.ones(1)}
    assert list(contents_to_keep(load_text(text).kernel("g"), tensors)) == ["mask", "least", "gain"]


def test_a_package_without_its_specs_neither_stops_the_block_nor_costs_other_results(build, tmp_path):
    bare, x = build_text(BUMP, tmp_path).module.bump, torch.zeros(3)
    (tmp_path / "specs/spec.kspec").unlink()
    with pytest.raises(RuntimeError, match=r"bump: its spec in .* is missing"), recording() as outer, kdsl.autotune():
        bare(x)
        build(BUMP).module.bump(x)
    assert x.tolist() == [2, 2, 2]
    assert [job.package for job, _ in outer.jobs] == [build(BUMP).folder]


@pytest.mark.gpu
def test_a_routed_product_is_tuned(tmp_path):
    routed, arguments = build_text(ROUTED, tmp_path).module.routed, routed_arguments("cuda")
    with kdsl.autotune(budget=1):
        before = routed(**arguments)
    assert kdsl.which(routed, **arguments).source == "tuned"
    assert routed(**arguments).equal(before)
    assert before[:, 0].tolist() == [39, 0, 39, 39, 0]


def test_the_tuning_process_gets_the_jobs_and_its_failure_is_raised(build, monkeypatch, capfd):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with recording() as recorder:
        build(ROUTED).module.routed(**routed_arguments("cpu"))
    with pytest.raises(RuntimeError, match="could not tune every shape"):
        traffic._tune_elsewhere([job for job, _ in recorder.jobs], 1)
    assert "none of the GPUs could be reached" in capfd.readouterr().err


@pytest.mark.parametrize(("extends", "recorded"), [(True, 0), (False, 1)])
def test_a_shape_is_left_only_to_an_entry_that_serves_it(tmp_path, extends, recorded):
    package = build_text(BUMP, tmp_path)
    trial = package.trial("bump", {"x": torch.zeros(1000)})
    entry = replace(table_entry(trial.built, trial.binding), extends=extends)
    tables.add_entry(tmp_path, trial.binding.gpu, "bump", entry)
    with recording() as recorder:
        for length in (1000, 1100):
            package.module.bump(torch.zeros(length))
    assert len(recorder.jobs) == recorded
