"""Every way of tracing or differentiating a call gives the right result, or an error."""

import io

import pytest
import torch
import torch.nn.functional as F
from torch import func
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.checkpoint import checkpoint

from kdsl import kernels

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


def ours(x, w):
    return kernels.softmax(kernels.rms_norm(x, w, 0.5)) * w


def ops(x, w):
    return torch.ops.kdsl.softmax(torch.ops.kdsl.rms_norm.default(x, w, 0.5)) * w


def theirs(x, w):
    return F.rms_norm(x, w.shape, w, 0.5).softmax(-1) * w


def loss(function):
    return lambda x, w: function(x, w).square().sum()


def gradients(function, x, w):
    leaves = x.clone().requires_grad_(), w.clone().requires_grad_()
    return torch.autograd.grad(loss(function)(*leaves), leaves)


def saved(traced):
    torch.jit.save(traced, file := io.BytesIO())
    return torch.jit.load(io.BytesIO(file.getvalue()))


class Module(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x, w):
        return self.function(x, w)


def with_compiled_autograd(function, x, w):
    torch._dynamo.reset()
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="aot_eager")):
        return gradients(function, x, w)


def in_inference_mode(function, x, w):
    with torch.inference_mode():
        return function(x.clone(), w)


def in_a_dual_level(function, x, w):
    with forward_ad.dual_level():
        return function(x, w)


class Tape(torch.overrides.TorchFunctionMode):
    def __init__(self):
        self.steps = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        self.steps.append((function, args, kwargs or {}, result))
        return result


def replayed(function, x, w):
    example = x + 1
    with Tape() as tape:
        function(example, w)
    values = {id(example): x}
    for step, args, named, result in tape.steps:
        values[id(result)] = step(*(values.get(id(each), each) for each in args), **named)
    return values[id(result)]


class Halved(torch.Tensor):
    """Its memory holds half of its value."""

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunctionSubclass():
            return function(*(2 * each if isinstance(each, cls) else each for each in args), **kwargs or {})


WAYS = {
    "jit.trace": lambda f, x, w: gradients(saved(torch.jit.trace(f, (x + 1, 2 * w))), x, w),
    "symbolic_trace": lambda f, x, w: gradients(torch.fx.symbolic_trace(lambda a, b: f(a, b)), x, w),
    "make_fx of a backward": lambda f, x, w: make_fx(lambda *a: gradients(f, *a))(x + 1, 2 * w)(x, w),
    "make_fx before dispatch": lambda f, x, w: gradients(make_fx(f, pre_dispatch=True)(x + 1, 2 * w), x, w),
    "function mode": replayed,
    "decomposed export": lambda f, x, w: gradients(
        torch.export.export(Module(f), (x + 1, 2 * w)).run_decompositions().module(), x, w
    ),
    "vmap": lambda f, x, w: func.vmap(f, (1, 0))(torch.stack([x, 2 * x], 1), torch.stack([w, -w])),
    "backward of vmap": lambda f, x, w: gradients(func.vmap(f, (0, None)), x, w),
    "grad": lambda f, x, w: func.grad(loss(f), (0, 1))(x, w),
    "grad beside a constant call": lambda f, x, w: func.grad(lambda s: (f(x, w) * s).sum())(w),
    "vmap of grad": lambda f, x, w: func.vmap(func.grad(loss(f), 1), (0, None))(x, w),
    "vjp": lambda f, x, w: func.vjp(f, x, w)[1](x),
    "jacrev": lambda f, x, w: func.jacrev(f)(x, w),
    "vectorised jacobian": lambda f, x, w: torch.autograd.functional.jacobian(f, (x[0], w), vectorize=True),
    "compiled grad": lambda f, x, w: torch.compile(func.grad(loss(f)), backend="aot_eager", fullgraph=True)(x, w),
    "functionalize": lambda f, x, w: func.functionalize(lambda y: f(y, w) + f(x, w))(2 * x),
    "checkpoint": lambda f, x, w: gradients(lambda *a: checkpoint(f, *a, use_reentrant=False), x, w),
    "compiled autograd": with_compiled_autograd,
    "inference_mode": in_inference_mode,
    "no tangent": in_a_dual_level,
    "wrapper subclass": lambda f, x, w: f(TwoTensor(x, 2 * x), w).b,
    "__torch_function__": lambda f, x, w: f(x.as_subclass(Halved), w),
}


@pytest.fixture
def inputs(device):
    x, w = torch.randn(2, 5, device=device), torch.randn(5, device=device)
    ours(x, w)  # a warm call must not hide from what comes next
    return x, w


@pytest.mark.parametrize("way", WAYS)
def test_it_is_right(way, inputs):
    wanted = WAYS[way](theirs, *inputs)
    torch.testing.assert_close([WAYS[way](each, *inputs) for each in (ours, ops)], [wanted] * 2, rtol=1e-4, atol=1e-5)


def with_a_tangent(function, x, w):
    with forward_ad.dual_level():
        return function(forward_ad.make_dual(x, x), w)


def with_a_tangent_upstream(function, x, w):
    y = function(x.requires_grad_(), w)
    with forward_ad.dual_level():
        return torch.autograd.grad(y, x, forward_ad.make_dual(y.detach(), y.detach()))


FORWARD, SECOND = "no forward-mode derivative", "first order only"
REFUSED = {
    "dual tensors": (with_a_tangent, FORWARD),
    "dual tensors under no_grad": (torch.no_grad()(with_a_tangent), FORWARD),
    "a dual upstream": (with_a_tangent_upstream, FORWARD),
    "jacfwd": (lambda f, x, w: func.jacfwd(f)(x, w), FORWARD),
    "hessian": (lambda f, x, w: func.hessian(loss(f))(x, w), FORWARD),
    "jvp outside grad": (
        lambda f, x, w: func.jvp(lambda w: func.grad(lambda x: f(x, w)[0, 0])(x), (w,), (w,)),
        FORWARD,
    ),
    "compiled jvp": (lambda f, x, w: torch.compile(func.jvp, backend="aot_eager")(f, (x, w), (x, w)), FORWARD),
    "jvp by double backward": (lambda f, x, w: torch.autograd.functional.jvp(f, (x, w), (x, w)), SECOND),
    "grad of grad": (lambda f, x, w: func.grad(lambda x: func.grad(loss(f))(x, w).sum())(x), SECOND),
    "backward of grad": (lambda f, x, w: gradients(func.grad(loss(f)), x, w), SECOND),
}


@pytest.mark.parametrize("way", REFUSED)
@pytest.mark.parametrize("function", [ours, ops])
def test_it_is_an_error(way, function, inputs):
    attempt, message = REFUSED[way]
    with pytest.raises(RuntimeError, match=message):
        attempt(function, *inputs)


def updates(x, w):
    """An inout, a buffer, and an output that is absent."""
    x, residual, y = x.clone(), x * 2, torch.zeros_like(x)
    kernels.add_rms_norm(x, residual, w)
    kernels.softmax(x, y=y)
    q = x.half()[None, None]
    o, lse = kernels.attention(q, q, q, with_lse=True)
    return x, residual, y, o, lse, kernels.attention(q, q, q, 0.5)


@pytest.mark.parametrize(
    "trace",
    [
        torch.jit.trace,
        lambda f, _: torch.fx.symbolic_trace(f),
        lambda f, _: lambda x, w: [each[1] for each in func.vmap(f, (0, None))(torch.stack([-x, x]), w)],
    ],
    ids=["jit.trace", "symbolic_trace", "vmap"],
)
def test_updates_are_kept(trace, inputs):
    x, w = inputs
    torch.testing.assert_close(trace(updates, (x + 1, w))(x, w), updates(x, w), rtol=0, atol=0)


def test_vmap_cannot_write_one_tensor_for_every_sample(inputs):
    x, _ = inputs
    with pytest.raises(ValueError, match="every tensor that is written must be batched"):
        func.vmap(lambda row: kernels.softmax(row, y=x[0]))(x.clone())


def test_a_transform_cannot_differentiate_an_update(inputs):
    with pytest.raises(RuntimeError, match="add_rms_norm updates a tensor in place"):
        func.grad(lambda x, w: (kernels.add_rms_norm(y := x * 2, x * 3, w), y.sum())[1])(*inputs)


def test_torchscript_takes_the_op_and_refuses_the_function():
    x, w = torch.randn(2, 5), torch.randn(5)

    def scripted(x):
        return torch.ops.kdsl.softmax(x)

    torch.testing.assert_close(torch.jit.script(scripted)(x), x.softmax(-1))
    with pytest.raises((RuntimeError, torch.jit.frontend.FrontendError)):
        torch.jit.script(ours)
    with pytest.raises(torch.onnx.errors.UnsupportedOperatorError, match="kdsl::rms_norm"):
        torch.onnx.export(Module(ours), (x, w), io.BytesIO(), dynamo=False)
