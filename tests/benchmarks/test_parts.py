"""Each part's cases at tiny sizes, through the interpreter, with a stand-in for CUDA graphs."""

import functools
from dataclasses import replace

import pytest
import torch

from benchmarks import decoder, tables, workers
from benchmarks.contest import OURS, WrongResult
from examples import llama
from kdsl.tuning import timing

TINY = {
    "attention": {"B": 1, "G": 1, "R": 2, "I": 24, "J": 24, "D": 16, "E": 16},
    "gemm": {"M": 3, "N": 32, "K": 128, "B": 2},
    "rows": {"M": 3, "N": 128, "V": 40, "H": 2, "P": 129},
    "examples": {"M": 3, "N": 8, "P": 9},
}
# A case's label, and the contenders that must get a time without a GPU.
CASES = [
    ("attention", "Causal", {"FlashAttention-2", "untuned"}),
    ("gemm", "`linear`", {"cuBLAS", "untuned"}),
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
    values = {name: TINY[part].get(name, value) for name, value in workload.values.items()}
    return functools.partial(build.func, kernel, replace(workload, values=values), *rest)("cpu")


@pytest.mark.parametrize(("part", "label", "peers"), CASES)
def test_peers_agree_with_kdsl_and_are_raced(part, label, peers):
    contest = tiny_contest(part, label)
    contest.warm_up()
    contest.check()
    assert "Variant" in contest.figures()
    assert {OURS, *peers} <= set(contest.race()), contest.not_run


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
    assert len({case.label for case in cases}) == len(cases)
