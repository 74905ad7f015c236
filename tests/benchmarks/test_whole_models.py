"""The benchmarks of whole models, at tiny sizes."""

from dataclasses import replace

import pytest

from benchmarks import decoder, training, whole_models
from benchmarks.contest import OURS
from examples import llama
from tests.benchmarks.test_parts import no_gpu  # noqa: F401

MOE = replace(llama.TINY_MOE, layers=1)
LLAMA = {"vocab_size": 50, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "num_attention_heads": 2}


@pytest.mark.sampled(4)
@pytest.mark.parametrize(
    "build",
    [
        lambda: whole_models.ExpertLayer(MOE, 5, "cpu"),
        lambda: whole_models.SampledStep(MOE, decoder.Scenario(2, 1, 16), "cpu"),
        lambda: training.LinearLoss(5, 50, 32, "cpu"),
        lambda: training.TrainingStep(LLAMA, (1, 6), 2, "cpu"),
    ],
)
def test_kdsl_and_a_peer_agree_and_are_raced(build):
    contest = build()
    contest.warm_up()
    contest.check()
    assert len(times := contest.race()) > 1 and OURS in times, contest.not_run
