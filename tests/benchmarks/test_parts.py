"""Each part's cases at tiny sizes, through the interpreter, with a stand-in for CUDA graphs."""

import pytest
import torch

from benchmarks import decoder, entries, kernel_contest, models, tables, workers
from benchmarks.contest import OURS, TUNED, WrongResult
from benchmarks.kernel_contest import STOCK, resized, stock_program
from examples import llama
from kdsl.tuning import timing
from kdsl.tuning.space import Space

TINY = {
    "attention": {"B": 1, "G": 1, "R": 2, "I": 24, "J": 24, "D": 16, "E": 16},
    "gemm": {"M": 3, "N": 32, "K": 128, "B": 2},
    "rows": {"M": 3, "N": 128, "V": 40, "H": 2, "P": 129},
    "gradients": {"B": 1, "G": 1, "R": 2, "I": 24, "J": 24, "D": 16, "E": 16, "M": 3, "N": 128},
    "examples": {"M": 3, "N": 8, "P": 9},
}
# A case's label, and the contenders that must get a time without a GPU.
CASES = [
    ("attention", "Causal", {"FlashAttention-2"}),
    ("gemm", "`linear`", {"cuBLAS"}),
    ("gemm", "`gated_linear`", {"cuBLAS with a compiled gate"}),
    ("gemm", "`int4_linear`", {"cuBLAS on bf16"}),
    ("rows", "`add_rms_norm`", {"PyTorch", "torch.compile: _add_rms_norm_in_place, max-autotune", "copy"}),
    ("rows", "`rms_norm_backward`", {"torch.compile: _rms_norm_backward, default"}),
    ("rows", "`cross_entropy`", {"PyTorch", "torch.compile: _cross_entropy_as_logsumexp, PDL"}),
    ("rows", "`group_quant`", {"PyTorch"}),
    ("examples", "`multimodal_rope`", {"torch.compile: multimodal_rope"}),
]


class Replay:
    def __init__(self, function, sets):
        function(sets[0])

    def microseconds(self):
        return 2.0


@pytest.fixture(autouse=True)
def no_gpu(monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    monkeypatch.setattr(timing, "input_sets", lambda inputs, _: [inputs])
    monkeypatch.setattr(timing, "Recorder", type("Recorder", (), {"record": staticmethod(Replay)}))
    monkeypatch.setattr(timing, "copy_replays", lambda *_: {"a copy": Replay(id, [0])})


def tiny_contest(part, label):
    build = next(case.build for case in workers.cases_of(f"benchmarks.{part}") if case.label.startswith(label))
    kernel, workload, *rest = build.args
    tiny = {name: value for name, value in TINY[part].items() if name in workload.values}
    return build.func(kernel, resized(workload, **tiny), *rest, "cpu")


@pytest.mark.parametrize(("part", "label", "peers"), CASES)
@pytest.mark.sampled(2)
def test_peers_agree_with_kdsl_and_are_raced(part, label, peers):
    contest = tiny_contest(part, label)
    contest.warm_up()
    contest.check()
    assert "Variant" in contest.figures()
    assert {OURS, *peers} <= set(contest.race()), contest.not_run


def test_peers_agree_with_derived_gradients_and_are_raced():
    contest, peer = tiny_contest("gradients", "Causal"), "FlashAttention-2"
    contest.warm_up()
    contest.check()
    assert peer in contest.figures()["Peak MB"]
    assert {OURS, peer} <= set(contest.race()), contest.not_run


def test_a_wrong_kernel_is_not_timed(monkeypatch):
    contest = tiny_contest("gemm", "`linear`")
    run = contest.trial.run
    monkeypatch.setattr(contest.trial, "run", lambda config: {name: 2 * each for name, each in run(config).items()})
    with pytest.raises(WrongResult, match="should be"):
        contest.check()


@pytest.mark.parametrize("scenario", [decoder.Scenario(3, 1, 32), decoder.Scenario(1, 16, 16)])
def test_the_decoders_are_compared_like_with_like(scenario):
    contest = decoder.Step(llama.TINY, scenario, "cpu")
    contest.warm_up()
    contest.check()
    assert list(contest.figures()) == ["Peak MiB", "Logit error"]
    (logits,) = contest.run(OURS)
    contest.contenders[OURS] = lambda _: lambda: 1.1 * logits
    with pytest.raises(WrongResult):
        contest.check()


def test_the_headlines_name_groups_of_cases_whose_labels_differ():
    parts, shown = tables.OVERVIEWS["headline"]
    cases = [case for part in parts for case in workers.cases_of(f"benchmarks.{part}")]
    assert set(shown) <= {case.group for case in cases}
    labels = [(part, case.label) for part in parts for case in workers.cases_of(f"benchmarks.{part}")]
    assert len(set(labels)) == len(labels)


def test_every_stock_kernel_has_drawn_shapes():
    assert set(models.KERNELS) == {kernel.name for kernel in stock_program().kernels}
    assert models.drawn("linear", 0) == models.drawn("linear", 0) != models.drawn("linear", 1)


@pytest.mark.parametrize(("tuned", "kept"), [(1.0, TUNED), (3.0, OURS)])
def test_an_entry_is_raced_and_gives_way_to_a_faster_default(tuned, kept, tmp_path, monkeypatch):
    contest = tiny_contest("gemm", "`linear`")
    trial, old, new = contest.trial, tmp_path / "old", tmp_path / "new"
    other = Space(trial.built.variants, trial.binding.known).neighbours(contest.configs[OURS])[0]
    entries.add(old, trial, other, 5.0)
    monkeypatch.setattr(kernel_contest.places, "folder_to_write", lambda _: old)
    monkeypatch.setattr(timing, "race", lambda *_: {OURS: 2.0, TUNED: tuned})
    contest.enter_tuned(None)
    assert contest.configs[TUNED] == other
    contest.keep(contest.race(), tmp_path / "store", new)
    (entry,) = entries.read(new.glob("tuned/*.json"), "linear")
    assert (entry.config, entry.microseconds) == (contest.configs[kept], min(tuned, 2.0))


def test_the_stock_entries_of_a_workload_are_found_by_their_shape():
    kernel = stock_program().kernel("linear")
    listed = entries.read(STOCK.glob("tuned/*h200*.json"), kernel.name)
    for case in kernel.cases:
        assert sum(entries.distance(each, case) == 0 for each in listed) == 1, case.label
