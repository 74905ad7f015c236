"""Two ways in which Triton goes wrong on a computed factor, neither of which its interpreter shows."""

import pytest
import torch

from kdsl.runtime import configs
from kdsl.runtime.internals.compiler import compile_request
from kdsl.runtime.launches import plan_launches
from tests.assembly import assembly, early_writes
from tests.building import H100
from tests.targets import nvidia_target

TEXT = """
kernel unpacked(x: bf16[M, K], w: u8[N, K / 2], s: bf16[K / 128, N]) -> (y: f32[M, N]):
    y[m, n] = sum(k: x[m, k] * bf16(((w[n, k // 2] >> 4 * (k % 2) & 15) - 8) * s[k // 128, n]))
kernel widened(x: bf16[M, K], w: u8[N, K], s: bf16[K / 128, N]) -> (y: f32[M, N]):
    y[m, n] = sum(k: x[m, k] * w[n, k])
kernel turned(x: f32[M, K], w: f32[K, N]) -> (y: f32[M, N]):
    y[m, n] = sum(k: tf32(x[m, k]) * tf32(w[k, n]))
"""


def trial_of(build, name, device):
    generator, depth = torch.Generator().manual_seed(0), 2048
    x = torch.randint(-3, 4, (512, depth), generator=generator).bfloat16()
    w = torch.randint(256, (1024, depth // 2 if name == "unpacked" else depth), generator=generator, dtype=torch.uint8)
    inputs = {"x": x, "w": w, "s": torch.ones(depth // 128, 1024, dtype=torch.bfloat16)}
    inputs = {"x": x.float(), "w": w.T.float().contiguous()} if name == "turned" else inputs
    return build(TEXT).trial(name, {key: each.to(device) for key, each in inputs.items()})


def swapped(trial, values, rows):
    knobs = {"tile.m": rows, "tile.n": 128, "tile.k": 64, "split.k": 1, "swap": "yes", "warps": rows // 32}
    return configs.with_defaults(trial.built.variants[0], knobs | {"tail": "whole"}, values)


@pytest.mark.parametrize("name", ["unpacked", "widened", "turned"])
def test_no_register_is_written_early(build, name):
    trial = trial_of(build, name, "cpu")
    values = trial.binding.known | H100
    program = plan_launches(
        trial.built.signature, trial.binding, trial.built.variants[0], swapped(trial, values, 128), values
    )
    assert early_writes(assembly(compile_request(program.steps[0].request, nvidia_target(90)))) == []


def test_nor_is_one_of_a_query_that_a_deep_stream_works_out(build):
    built = build("""
        kernel deep(q: f16[I, D], k: f16[J, D]) -> (lse: f32[I]):
            lse[i] = logsumexp(j: sum(d: f16(q[i, d] * 0.3) * k[j, d]))
    """)
    compiled = built.compile("deep", {"q": torch.ones(256, 2048).half(), "k": torch.ones(512, 2048).half()})
    assert [write for each in compiled for write in early_writes(assembly(each))] == []


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [128, 256])
@pytest.mark.parametrize("name", ["unpacked", "widened"])
def test_wide_tiles_are_exact(build, name, rows):
    trial = trial_of(build, name, "cuda")
    x, w = trial.inputs["x"], trial.inputs["w"]
    w = torch.stack([w & 15, w >> 4], -1).flatten(1).double() - 8 if name == "unpacked" else w.double()
    assert torch.equal(trial.run(swapped(trial, trial.binding.known, rows))["y"].double(), x.double() @ w.T)


def test_unpacked_factors_are_never_too_shallow_for_their_layout(build):
    """With 16 terms, Triton would have two threads read the same ones."""
    x, w = torch.ones(3, 128, dtype=torch.bfloat16), torch.ones(11, 64, dtype=torch.uint8)
    trial = build(TEXT).trial("unpacked", {"x": x, "w": w, "s": torch.ones(1, 11, dtype=torch.bfloat16)})
    variant, values = trial.built.variants[0], trial.binding.known | H100
    tiles = (configs.with_defaults(variant, {"tile.k": depth}, values) for depth in (16, 32))
    assert [configs.is_legal(variant, config, values) for config in tiles] == [False, True]
