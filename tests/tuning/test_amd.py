"""AMD's own fp8 formats and knobs: interpreted and compiled, not run."""

from dataclasses import replace

import pytest
import torch

import kdsl
from kdsl import reference
from kdsl.runtime.internals.compiler import compile_request
from kdsl.runtime.internals.gpu import typical
from kdsl.runtime.targets import TARGETS
from kdsl.tuning.space import Space

SPEC = """
kernel quantise<Q: e4m3fnuz | e5m2fnuz>(x: f32[N], zero: Q[N]) -> (y: Q[N], top: e4m3fnuz[N]):
    y[n] = x[n] + zero[n]
    top[n] = Q.max

kernel mix<Q: e4m3fnuz | e5m2fnuz>(q: Q[I, D], k: Q[J, D], v: f16[J, D]) -> (o: f16[I, D]):
    o[i, e] = attend(j: sum(d: q[i, d] * k[j, d]) / D, v[j, e])
"""
MI300X = typical(TARGETS["gfx942"])


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fnuz, torch.float8_e5m2fnuz])
def test_stores_round_as_pytorch_does_and_saturate(build, dtype):
    x = torch.cat([torch.linspace(-200, 200, 1001), torch.logspace(-6, 0, 200), torch.tensor([1e9])])
    inputs = {"x": x, "zero": torch.zeros(len(x)).to(dtype)}
    y, top = build(SPEC).module.quantise(**inputs)
    assert y.float().equal(x.clamp(max=torch.finfo(dtype).max).to(dtype).float())
    assert top.float().unique().tolist() == [240]
    assert reference.evaluate(build(SPEC).program.kernel("quantise"), inputs)["y"].float().equal(y.float())


def test_a_product_is_right_and_reaches_the_fp8_matrix_units(build):
    q, v = torch.randn(64, 128).to(torch.float8_e4m3fnuz), torch.randn(64, 128).half()
    inputs = {"q": q, "k": q, "v": v}
    build(SPEC).check("mix", inputs)
    trial = build(SPEC).trial("mix", inputs)
    binding = replace(trial.binding, gpu=MI300X)
    default = Space(trial.built.variants, binding.known, MI300X).default
    assert (
        "_fp8_fp8"
        in compile_request(trial.built.launches(binding, default).steps[0].request, MI300X.target).asm["amdgcn"]
    )
    with pytest.raises(TypeError, match="is e4m3fnuz, a type that sm90 lacks"):
        trial.built.launches(replace(binding, gpu=typical(TARGETS["sm90"])), default)


def test_a_pin_keeps_amds_knobs_on_amd_alone(build):
    q, function = torch.ones(64, 64).to(torch.float8_e4m3fnuz), build(SPEC).module.mix
    trial = build(SPEC).trial("mix", {"q": q, "k": q, "v": q.half()})
    kdsl.pin(function, {"variant": "stream", "kpack": 2})
    try:
        assert trial.built.choose(replace(trial.binding, gpu=MI300X)).config["kpack"] == 2
        assert "kpack" not in trial.built.choose(trial.binding).config
    finally:
        kdsl.pin(function, None)
