"""What the stream schedule's estimates make of a call, and what an untuned call then gets."""

import math
import re
from dataclasses import replace

import pytest

from kdsl import reference
from kdsl.runtime import configs
from kdsl.runtime.internals.compiler import compile_request, resources
from kdsl.runtime.internals.gpu import typical
from kdsl.runtime.kernel import kernel_of
from kdsl.runtime.targets import TARGETS
from kdsl.tuning.offline import case_binding
from kdsl.tuning.packages import built_kernel
from tests.building import stock
from tests.schedules.stream.test_variants import TEXT

KINDS = ("no_rows", "window_by_head", "padded", "block_sparse", "biased", "two_passes", "after_a_cache", "best_match")
FORMS = """
    kernel plain(q: f16[H, I, D], k: f16[H, I, D], v: f16[H, I, D], const W = 256) -> (o: f16[H, I, D]):
        o[h, i, e] = attend(j if i - W < j <= i: sum(d: q[h, i, d] * k[h, j, d]), v[h, j, e])

    kernel vocabulary(x: bf16[I, D], w: bf16[J, D]) -> (total: f32[I]):
        total[i] = logsumexp(j: sum(d: x[i, d] * w[j, d]))

    kernel each_scaled(q: f16[I, D], r: f16[I, F], k: f16[J, D], p: f16[J, F], scale: f32) -> (o: f16[I, D]):
        o[i, e] = attend(j: scale * sum(d: q[i, d] * k[j, d]) + scale * sum(f: r[i, f] * p[j, f]), k[j, e])
"""


class Call:
    """One that is described without tensors."""

    def __init__(self, built, name, target="sm90", **values):
        kernel, self.device = built.program.kernel(name), typical(TARGETS[target])
        case = (kernel.cases or reference.small_cases(kernel, 1))[0]
        self.kernel = built_kernel(built.folder, name)
        self.binding = case_binding(kernel, self.kernel, replace(case, values={**case.values, **values}), self.device)
        self.config = configs.default_config(self.kernel.variants, self.binding.known)

    def estimate(self, config=None):
        config = config or self.config
        return configs.estimate(configs.variant_of(config, self.kernel.variants), config, self.binding.known)

    def requests(self):
        return [step.request for step in self.kernel.launches(self.binding, self.config).steps]


@pytest.mark.parametrize("target", ["sm90", "gfx942"])
def test_every_candidate_has_an_estimate(build, target):
    calls = [Call(build(TEXT), name, target) for name in KINDS]
    calls += [Call(build(FORMS), "vocabulary", target, I=300, J=50000, D=depth) for depth in (64, 4096)]
    for call in calls:
        found = [each for variant in call.kernel.variants for each in configs.candidates(variant, call.binding.known)]
        assert found
        assert all(0 < call.estimate(each) < math.inf for each in found), call.kernel.name


def test_tiles_that_a_mask_skips_cost_nothing(build):
    causal, whole = (Call(stock(), "attention", B=4, I=8192, J=8192, causal=each).estimate() for each in (True, False))
    assert 0.45 < causal / whole < 0.6
    short, long = (Call(build(FORMS), "plain", H=64, I=length, D=64).estimate() for length in (8192, 32768))
    assert 3.5 < long / short < 4.5


@pytest.mark.parametrize("size", [40, 64, 72, 96, 128, 256])
def test_a_long_prompt_gets_hopper_just_where_that_runs(size):
    shape = {"B": 2, "I": 4096, "J": 4096, "D": size, "E": size}
    variants = [Call(stock(), "attention", target, **shape).config["variant"] for target in ("sm90", "sm80", "sm100")]
    assert variants == ["hopper", "stream", "stream"]


def test_keys_and_values_in_two_halves_of_one_cache_stay_on_the_tensor_cores(build):
    built = build("""
        kernel f(q: f16[B, G * R, D], kv: f16[B, 2, J, G, D]) -> (o: f16[B, G * R, D]):
            o[b, h, e] = attend(j: sum(d: q[b, h, d] * kv[b, 0, j, h // R, d]), kv[b, 1, j, h // R, e])
    """)
    assert "row" not in kernel_of(built.module.f).digests


def test_the_logits_of_two_sequences_fit_in_registers(build):
    built = build("""
        kernel f(x: bf16[I, D], y: bf16[I, D], w: bf16[J, D]) -> (margin: f32[I]):
            margin[i] = logsumexp(j: sum(d: x[i, d] * w[j, d])) - logsumexp(j: sum(d: y[i, d] * w[j, d]))
    """)
    call = Call(built, "f", I=1024, J=128256, D=2048)
    deep = next(each for each in call.kernel.variants if each.name == "deep")
    call.config = configs.variant_default(deep, call.binding.known)
    assert resources(compile_request(call.requests()[0], call.device.target)).spilled_bytes < 128


def test_dots_that_are_each_scaled_share_an_accumulator(build):
    assert Call(build(FORMS), "each_scaled", I=32768, J=4096, D=128, F=64).config["variant"] == "hopper"


@pytest.mark.parametrize(("batch", "size"), [(1, 64), (1, 128), (8, 128)])
def test_decode_needs_few_binaries_as_the_keys_grow(batch, size):
    calls = [Call(stock(), "attention", B=batch, I=1, J=keys, D=size, E=size) for keys in range(3, 8192, 97)]
    assert calls[0].config["split.j"] == 1 < calls[-1].config["split.j"]
    assert len({request.key(call.device.target) for call in calls for request in call.requests()}) <= 5


def test_a_head_of_72_is_loaded_16_bytes_at_a_time():
    call = Call(stock(), "attention", "sm80", B=2, I=729, J=729, D=72, E=72, causal=False)
    compiled = compile_request(call.requests()[0], call.device.target)
    assert set(re.findall(r"cp\.async\.c[ag]\.shared\.global.*, (0x\w+), ", compiled.asm["ptx"])) == {"0x10"}
    assert "ld.global.b16" not in compiled.asm["ptx"]
    assert resources(compiled).spilled_bytes == 0
