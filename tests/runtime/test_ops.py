"""Kernels as torch.library ops: compiled, exported, traced and under autocast."""

import importlib
import sys

import pytest
import torch
import torch.nn.functional as F
from torch.fx.experimental.proxy_tensor import make_fx

from kdsl import kernels, reference
from kdsl.analysis.autocast import multiplied_types
from kdsl.diagnostics import SpecError
from kdsl.gradients import with_gradients
from kdsl.semantics import load_text
from tests.building import build_text, stock

SHAPES = """
kernel parts(
    x: f32[T, (H + 2 * G) * D], w: f32[D], g: f32[G], cu: i32[B + 1], s: f32[T / Z], half: f32[K / 2]
) -> (y: f32[H, cdiv(T, 4), 2 * B, Z, K], long: f32[T] if T > 8):
    y[h, i, b, z, k] = h + i + b + z + k
    long[t] = t

kernel twice(x: f32[N + N]) -> (y: f32[N]):
    for n < N:
        y[n] = x[2 * n]

kernel scale(x: f32[N], by: f32 = N ** -0.5) -> (y: f32[N]):
    y[n] = x[n] * by

kernel times(x: f32[N], by: f32) -> (y: f32[N]):
    y[n] = x[n] * by

grad scale(dy) -> (x) = times(dy, by)
"""


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch._dynamo.reset()


@pytest.fixture
def one_compile():
    with torch._dynamo.config.patch(error_on_recompile=True):
        yield


def compiled(function, backend="aot_eager", **options):
    return torch.compile(function, backend=backend, fullgraph=True, **options)


def rms_norm(x, w):
    return F.rms_norm(x, w.shape, w, 1e-6)


@pytest.mark.parametrize("name", [each.name for each in stock().program.kernels])
@pytest.mark.sampled(4)
def test_opcheck(name, device):
    kernel = with_gradients(stock().program, [name]).kernel(name)
    inputs = reference.make_inputs(kernel, reference.small_cases(kernel, 1)[0], device)
    for each in (name for name in kernel.gradient_inputs if inputs.get(name) is not None):
        inputs[each].requires_grad_()
    # PyTorch's schema test compares the arguments with operators that fp8 lacks.
    has_fp8 = any(isinstance(x, torch.Tensor) and x.is_floating_point() and x.itemsize == 1 for x in inputs.values())
    tests = ["test_autograd_registration", "test_faketensor"] + ["test_schema"] * (not has_fp8)
    # Its AOT test adds every result into the first, which a router's integers cannot take.
    is_router = kernel.gradient_inputs and kernel.outputs[0].element.choices == ("i32",)
    tests += ["test_aot_dispatch_dynamic"] * (not is_router)
    results = torch.library.opcheck(getattr(torch.ops.kdsl, name).default, (), inputs, test_utils=tests)
    assert set(results.values()) == {"SUCCESS"}


def test_opcheck_with_buffers(device):
    q = torch.randn(1, 2, 3, 8, dtype=torch.float16, device=device)
    results = torch.library.opcheck(torch.ops.kdsl.attention.into, (torch.zeros_like(q), None, q, q, q), {"window": 2})
    assert set(results.values()) == {"SUCCESS"}


def test_one_graph_serves_every_shape(device, one_compile):
    function = compiled(lambda x, w: kernels.act_and_mul(kernels.rms_norm(x, w), "gelu") + 1, dynamic=True)
    for shape in ((2, 3, 10), (5, 4, 26)):
        x, w = (torch.randn(each, device=device, requires_grad=True) for each in (shape, shape[-1:]))
        gate, up = rms_norm(x, w).chunk(2, -1)
        got, wanted = function(x, w), F.gelu(gate) * up + 1
        torch.testing.assert_close(got, wanted, rtol=1e-4, atol=1e-4)
        torch.testing.assert_close(*(torch.autograd.grad(y.sum(), (x, w)) for y in (got, wanted)), rtol=1e-4, atol=1e-4)


def test_sizes_are_solved_without_being_fixed(build, one_compile):
    parts = build(SHAPES).module.parts

    def shapes(*args):
        return [torch.ones(each.shape) for each in parts(*args)]

    function = compiled(shapes, dynamic=True)
    for t, h, g, d, b, z, k in ((12, 5, 2, 7, 8, 4, 22), (18, 3, 4, 2, 5, 3, 14)):
        args = torch.ones(t, (h + 2 * g) * d), torch.ones(d), torch.ones(g), torch.ones(b + 1).int()
        got = function(*args, torch.ones(t // z), torch.ones(k // 2))
        assert [each.shape for each in got] == [(h, -(-t // 4), 2 * b, z, k), (t,)]


def test_a_size_or_default_that_cannot_stay_a_symbol_is_guarded(build):
    module = build(SHAPES).module
    function = compiled(lambda x, y: (module.twice(x) + 1, module.scale(y)), dynamic=True)
    for n, m in ((6, 4), (10, 4), (10, 16)):
        x, y = torch.arange(float(n)), torch.ones(m, requires_grad=True)
        evens, scaled = function(x, y)
        assert evens.equal(x[::2] + 1)
        assert torch.autograd.grad(scaled.sum(), y)[0].eq(m**-0.5).all()


def test_scalars_may_change_between_compiled_calls():
    def function(q, scale, window):
        return kernels.attention(q, q, q, scale, window=window)

    q, dynamic = torch.randn(1, 2, 5, 8, dtype=torch.float16), compiled(function, dynamic=True)
    for scalars in ((0.5, 2), (0.25, 2), (0.25, 3)):
        assert dynamic(q, *scalars).equal(function(q, *scalars))


def test_a_size_may_depend_on_data():
    x, w = torch.randn(6, 8), torch.randn(8)
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        got = compiled(lambda x: kernels.rms_norm(x[x[:, 0] > 0], w))(x)
    torch.testing.assert_close(got, rms_norm(x[x[:, 0] > 0], w))


def step(x, residual, w, cache, slot, out):
    """Updates in place, halves of one tensor, a buffer for only one of two outputs, and a type as an option."""
    kernels.add_rms_norm(x, residual, w)
    kernels.softmax(x[0], y=residual[0])
    k = x.view(3, 2, 8)
    kernels.kv_write(k, residual.view(3, 2, 8), cache[..., :8], cache[..., 8:], slot)
    q = k.transpose(0, 1)[None]
    o, lse = kernels.attention(q, q, q, with_lse=True, o=out.transpose(0, 1)[None])
    return o, lse, kernels.attention(q, q, q, window=2), *kernels.group_quant(x, 8, torch.int8)


class Step(torch.nn.Module):
    forward = staticmethod(step)


def with_aot_inductor(folder):
    def function(*args):
        program = torch.export.export(Step(), tuple(each.clone() for each in args))
        path, quickly = str(folder / "step.pt2"), {"aot_inductor.compile_wrapper_opt_level": "O0"}
        torch._inductor.aoti_compile_and_package(program, package_path=path, inductor_configs=quickly)
        return torch._inductor.aoti_load_package(path)(*args)

    return function


@pytest.mark.parametrize("is_ahead_of_time", [False, True])
def test_inductor_keeps_every_update(device, is_ahead_of_time, tmp_path):
    def run(function):
        torch.manual_seed(0)
        shapes = (3, 16), (3, 16), (16,), (2, 4, 2, 16), (3, 2, 8)
        x, residual, w, cache, out = (torch.randn(shape, dtype=torch.float16, device=device) for shape in shapes)
        return function(x, residual, w, cache, torch.tensor([5, -1, 2], device=device), out), x, residual, cache, out

    function = with_aot_inductor(tmp_path) if is_ahead_of_time else compiled(step, "inductor")
    torch.testing.assert_close(run(function), run(step), rtol=0, atol=0)


@pytest.mark.gpu
def test_inductor_replays_calls_in_a_cuda_graph():
    w = torch.randn(64, device="cuda")
    function = torch.compile(lambda x: kernels.rms_norm(x * 2, w) + 1, fullgraph=True, mode="reduce-overhead")
    for x in torch.randn(4, 5, 64, device="cuda"):
        torch.testing.assert_close(function(x), rms_norm(x * 2, w) + 1)


class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.w = torch.nn.Parameter(torch.randn(12))

    def forward(self, x):
        return kernels.softmax(kernels.rms_norm(x, self.w))


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_is_saved_and_runs_at_other_sizes(tmp_path, strict):
    block, x = Block(), torch.randn(7, 12)
    program = torch.export.export(block, (x[:3],), dynamic_shapes=({0: torch.export.Dim("rows")},), strict=strict)
    assert torch.ops.kdsl.rms_norm.default in [node.target for node in program.graph.nodes]
    torch.export.save(program, tmp_path / "block.pt2")
    torch.testing.assert_close(torch.export.load(tmp_path / "block.pt2").module()(x), rms_norm(x, block.w).softmax(-1))


def test_a_bad_call_stops_an_export():
    with pytest.raises(ValueError, match=r"rms_norm: 'w' has shape \[12\], expected \[N\] with N = 5 from 'x'"):
        torch.export.export(Block(), (torch.ones(3, 5),), strict=False)


def test_a_tracer_sees_a_call_that_is_already_warm():
    x = torch.randn(2, 9)
    kernels.softmax(x)
    torch.testing.assert_close(make_fx(lambda x: kernels.softmax(x))(x)(2 * x), (2 * x).softmax(-1))


def test_meta_tensors_give_shapes():
    y, scale = kernels.group_quant(torch.empty(3, 256, device="meta"))
    assert (y.shape, y.dtype, scale.shape, scale.device.type) == ((3, 256), torch.float8_e4m3fn, (3, 2), "meta")


def test_a_missing_backward_stops_only_the_backward_of_a_compiled_model():
    def function(q, w):
        x = kernels.attention(q.detach(), q.detach(), q.detach(), slope=q[0, :, 0, 0].float())
        kernels.add_rms_norm(y := w.expand(2, 8) * 2, torch.ones_like(y), w)
        return x, y

    q, w = torch.ones(1, 1, 2, 8, dtype=torch.float16), torch.ones(8, dtype=torch.float16)
    for leaf, at, message in (
        (q, 0, "attention has no backward for 'slope'"),
        (w, 1, "add_rms_norm updates a tensor in place"),
    ):
        leaf.requires_grad_()
        result = compiled(function)(q, w)[at]
        assert result.eq(1).all()
        with pytest.raises(RuntimeError, match=message):
            result.sum().backward()
        leaf.requires_grad_(False)


def test_a_compiled_update_is_noticed_by_autograd():
    def function(weight):
        saved = weight.detach() + 1
        product = saved * weight
        kernels.add_rms_norm(saved, torch.ones(2, 4), torch.ones(4))
        return product

    with pytest.raises(Exception, match="modified by an inplace operation"):
        compiled(function)(torch.ones(2, 4, requires_grad=True)).sum().backward()


@pytest.mark.parametrize("wrap", [lambda function: function, compiled], ids=["eager", "compiled"])
def test_autocast(wrap, device):
    def function(x, w, norm, o):
        q = x.view(1, 1, 4, 16)
        return kernels.rms_norm(x, norm), kernels.linear(x, w), kernels.attention(q, q, q.half(), o=o)

    x, w, norm = (torch.randn(shape, device=device) for shape in ((4, 16), (5, 16), (16,)))
    assert kernels.linear(x, w).dtype == torch.float32
    q = x.view(1, 1, 4, 16)
    for dtype in (torch.bfloat16, torch.float16):
        with torch.autocast(device, dtype):
            got = wrap(function)(x, w, norm, torch.empty_like(q, dtype=dtype))
            wanted = F.linear(x, w), F.scaled_dot_product_attention(q, q, q, is_causal=True)
        torch.testing.assert_close(got, (rms_norm(x, norm), *wanted), rtol=0.02, atol=0.02)
    with pytest.raises(TypeError, match=r"'q' has dtype torch\.float32"):
        function(x, w, norm, None)


def lowered_types(value):
    header = "kernel k<X: float, W: float, S: float>(x: X[M, K], w: W[N, K], r: S[N], s: f32) -> (y: X[M, N]):"
    value = value.replace("x", "x[m, k]").replace("w", "w[n, k]").replace("r", "r[n]")
    return multiplied_types(load_text(f"{header}\n    y[m, n] = {value}\n").kernel("k"))


@pytest.mark.parametrize(
    "value",
    [
        *(
            f"sum(k: {body})"
            for body in ("s * x * w", "x * w * s", "x * (w * s)", "x * w / s", "-(x * w)", "x / s * -w")
        ),
        *(
            f"sum(k: {body})"
            for body in ("x * w * r", "r * x * w", "x * (w / r)", "f32(x * w)", "x / w", "(x * w) ** 2")
        ),
        *(f"sum(k: {body})" for body in ("s * (x * w + 1)", "1 - w * x", "x * w if k < m else 0", "bf16(x * s) * w")),
        "r * sum(k: x * w)",
        "mean(k: x * w)",
        "fast_sum(k: x * w * s)",
        "attend(k: x, w)",
    ],
)
def test_autocast_finds_a_product_however_it_is_written(value):
    assert lowered_types(value) == ("X", "W")


@pytest.mark.parametrize("value", ["sum(k: x * x) * r", "sum(k: x * r)", "sum(k: (x - w) * (x - w))", "min(k: x * w)"])
def test_autocast_leaves_what_is_no_product(value):
    assert lowered_types(value) == ()


def test_autocast_never_converts_what_is_written():
    x, residual = torch.ones(2, 4), torch.ones(2, 4, dtype=torch.bfloat16)
    with torch.autocast("cpu"):
        assert kernels.linear(residual, x, y=torch.empty(2, 2)).eq(4).all()
        with pytest.raises(TypeError, match=r"'residual' has dtype torch\.bfloat16"):
            kernels.add_rms_norm(x, residual, x[0].clone())


def test_packages_from_one_spec_have_ops_of_their_own(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    functions = []
    for package, factor in (("first_copy", 2), ("second_copy", 3), ("first_copy", 4)):
        build_text(f"kernel grow(x: f32[N]) -> (y: f32[N]):\n    y[n] = {factor} * x[n]\n", tmp_path / package)
        importlib.invalidate_caches()
        functions.append(importlib.import_module(package).grow)
        assert functions[-1](torch.ones(1)) == factor
        del sys.modules[package], sys.modules[f"{package}._grow"]
    x = torch.ones(1)
    assert [getattr(torch.ops, each).grow(x) for each in ("first_copy", "second_copy", "first_copy_2")] == [2, 3, 4]
    assert make_fx(lambda x: [function(x) for function in functions])(x)(x) == [2, 3, 4]


def test_any_name_makes_an_op(build):
    module = build(
        "kernel name(größe: f32[N], self: f32, Ellipsis: i32) -> (_y: f32[N]):\n    _y[n] = größe[n] * self\n"
    ).module
    assert compiled(lambda x: module.name(x, 2.0, 1))(torch.ones(1)) == 2


def test_a_kernel_has_as_many_arguments_as_an_op_may(build):
    def spec(count):
        inputs = ", ".join(f"x{at}: f32[N]" for at in range(count))
        return f"kernel wide({inputs}) -> (y: f32[N]):\n    y[n] = x0[n] + x{count - 1}[n]\n"

    with pytest.raises(SpecError, match="at most 64 parameters and outputs"):
        load_text(spec(64))
    wide, inputs, y = build(spec(63)).module.wide, torch.arange(63.0).view(-1, 1).unbind(), torch.empty(1)
    compiled(lambda: wide(*inputs, y=y))()
    assert y == wide(*inputs) == 62
