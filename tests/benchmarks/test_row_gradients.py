"""The benchmark of derived row gradients, at a tiny size."""

from benchmarks import row_gradients
from benchmarks.kernel_contest import resized


def test_a_derived_gradient_agrees_with_the_hand_written_one():
    build = next(case.build for case in row_gradients.cases() if "`layer_norm`" in case.label)
    name, workload = build.args
    contest = build.func(name, resized(workload, M=3, N=40), "cpu")
    contest.warm_up()
    assert "hand-written" in contest.contenders, contest.not_run
