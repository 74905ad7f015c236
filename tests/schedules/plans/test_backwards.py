"""Derived backwards that look like attention's in part."""

import pytest

from kdsl import reference
from kdsl.schedules import plan_kernel
from kdsl.semantics.expr import TRUE, reducers_in
from kdsl.semantics.kernel import expressions_of
from kdsl.tuning.gradients import gradient_faults
from tests.gradients.chains import derived, disagreement

MLP = """
kernel f<T: half>(x: T[M, D], up: T[F, D], down: T[D, F]) -> (y: T[M, D]):
    y[m, n] = sum(f: T(tanh(sum(d: x[m, d] * up[f, d]))) * down[n, f])
grad f
"""
ATTENTION = """
kernel f<T: half>(q: T[H, L, D], k: T[H, L, D], v: T[H, L, D], c: f32[H, L]) -> (o: T[H, L, D]):
    let z = sum(d: q[h, i, d] * k[h, j, d]) / sqrt(D)
    let s = {}
    let p = exp(s - max(j: s))
    o[h, i, e] = {}
grad f
"""
WRITTEN_OUT = ATTENTION.format("z if j <= i else -inf", "sum(j: T(p / sum(j: p)) * v[h, j, e])")
GATED = ATTENTION.format("z + c[h, i] - c[h, j]", "attend(j <= i: s, v[h, j, e])")
WINDOWS = """
kernel f<T: half>(qkv: T[B, N, 3, D], table: T[R], index: i32[N, N] in 0..R) -> (o: T[B, N, D]):
    o[b, i, e] = attend(j: sum(d: qkv[b, i, 0, d] * qkv[b, j, 1, d]) / D + table[index[i, j]], qkv[b, j, 2, e])
grad f
"""
FLAT = """
kernel f<T: half>(q: T[L, H * D], k: T[L, H * D], v: T[L, H * D], const D = 4) -> (o: T[L, H * D]):
    o[i, n] = attend(j <= i: sum(d < D: q[i, n // D * D + d] * k[j, n // D * D + d]), v[j, n])
grad f
"""
SPECS = {"written out": WRITTEN_OUT, "an MLP": MLP, "a forget gate": GATED, "windows": WINDOWS, "flat": FLAT}


def steps_of(program):
    return [program.kernel(each.kernel) for each in program.kernel("f").derived.steps]


@pytest.mark.parametrize("spec", SPECS)
def test_the_gradients_are_those_of_autograd(spec):
    program = derived(SPECS[spec])
    kernel = program.kernel("f")
    assert not disagreement(program, "f", reference.make_inputs(kernel, reference.small_cases(kernel, 1)[0]))


@pytest.mark.gpu
@pytest.mark.parametrize("spec", SPECS)
def test_the_kernels_give_those_gradients(spec, build):
    built = build(SPECS[spec])
    kernel = built.program.kernel("f")
    assert not list(gradient_faults(kernel, built.module.f, "cuda", reference.small_cases(kernel, 1)))


def test_an_mlp_s_backward_works_its_hidden_layer_out_once():
    (backward,) = steps_of(derived(MLP))
    variants = plan_kernel(backward).variants
    choices = {value for each in variants for knob in each.knobs if "variant" in knob.name for value in knob.values}
    assert any("matmuls" in each.name for each in variants) and not any("matmuls" in each for each in choices)
    stored = next(each for each in variants if each.name.startswith("staged_matmuls"))
    assert len({each.owner.name.rsplit("_", 1)[0] for each in stored.launches if each.owner}) == 1


def test_a_score_of_minus_infinity_masks_a_softmax_that_is_written_out():
    program = derived(WRITTEN_OUT)
    assert "f_backward_dq_dk_dv" in [each.name for each in steps_of(program)]
    stream = plan_kernel(program.kernel("f")).variants[0].main.body.stream
    assert stream.spans.looped[0].hi is not stream.column.hi


def test_a_head_that_is_a_quotient_of_the_feature_gets_the_fused_backward():
    assert "f_backward_dq_dk_dv" in [each.name for each in steps_of(derived(FLAT))]


def test_a_row_that_may_see_no_key_keeps_its_scores_of_minus_infinity():
    forward = derived(WRITTEN_OUT.replace("j <= i", "j < i")).kernel("f_forward")
    assert all(each.predicate is TRUE for each in reducers_in(*expressions_of(forward.equations)))


@pytest.mark.parametrize(("spec", "output"), [(GATED, "dc"), (WINDOWS, "dtable")])
def test_a_bias_s_gradient_has_a_kernel_with_one_loop_over_scores_at_most(spec, output):
    (kernel,) = (each for each in steps_of(derived(spec)) if output in (tensor.name for tensor in each.outputs))
    loops = {each.indices for each in reducers_in(*expressions_of(kernel.equations)) if reducers_in(each.body)}
    assert len(loops) <= 1
