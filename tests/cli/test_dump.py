"""`kdsl explain --dump`."""

import pytest

from kdsl.pipeline import STAGES

SPEC = """
kernel mean_of(x: f32[M, N], w: f32[M]) -> (y: f32[M]):
    y[m] = mean(n: x[m, n] * w[m])
"""


@pytest.fixture
def dumped(kdsl, tmp_path):
    (tmp_path / "mean.kspec").write_text(SPEC)

    def after(stage):
        status, printed = kdsl(f"explain mean.kspec --dump {stage}")
        assert status == 0
        return printed

    return after


def test_every_stage_shows_the_kernel(dumped):
    for stage in STAGES:
        header, body = dumped(stage).split("\n", 1)
        assert header == f"# mean_of, after {stage}"
        assert "y[m]" in body or "y_ptr" in body


def test_each_stage_shows_its_own_work(dumped):
    assert "= mean(n < N: x[m, n] * w[m])" in dumped("check")
    assert "= mean(" not in dumped("primitive_reducers")
    assert "variant looped" in dumped("plan")
    assert "tl.float32[BLOCK_M, BLOCK_N]" in dumped("lower")
    assert ", carry total_acc." in dumped("lower")
    assert "def mean_of_looped(" in dumped("triton")


def test_a_stage_that_does_not_exist_gets_the_list(kdsl):
    status, printed = kdsl("explain mine.kspec --dump parse")
    assert status == 1
    assert "there is no stage 'parse'" in printed
    assert "licm" in printed


def test_a_dump_is_not_json(kdsl):
    status, printed = kdsl("explain mine.kspec --dump lower --json")
    assert status == 2
    assert "--json" in printed
