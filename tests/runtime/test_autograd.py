import pytest
import torch
import torch.nn.functional as F

from kdsl.diagnostics import SpecError
from kdsl.semantics import load_text
from tests.building import build_text, stock

SPEC = """
kernel scale(x: f32[N], w: f32[N], by: f32 = 2 * N) -> (y: f32[N], total: f32[]):
    y[n] = x[n] * w[n] * by
    total = sum(n: x[n])

kernel times(a: f32[N], b: f32[N], by: f32 = 0) -> (c: f32[N]):
    c[n] = a[n] * b[n] * by

grad scale(dy) -> (x) = times(dy, w, by)
"""


@pytest.mark.parametrize("gemma", [False, True])
def test_rms_norm_gradients_match_pytorch(device, gemma):
    x, w = torch.randn(2, 3, 37, device=device, requires_grad=True), torch.randn(37, device=device, requires_grad=True)
    upstream = torch.randn(3, 2, 37, device=device).transpose(0, 1)
    got = torch.autograd.grad(stock().module.rms_norm(x, w, 0.01, gemma), (x, w), upstream)
    torch.testing.assert_close(got, torch.autograd.grad(F.rms_norm(x, (37,), w + gemma, 0.01), (x, w), upstream))


FUNCTIONS = {
    "layer_norm": ([(2, 3, 37), (37,), (37,)], lambda x, w, bias: F.layer_norm(x, (37,), w, bias)),
    "layer_norm with only a bias": ([(5, 37), None, (37,)], lambda x, _, bias: F.layer_norm(x, (37,)) + bias),
    "layer_norm of no rows": ([(0, 37), (37,), None], lambda x, w, _: F.layer_norm(x, (37,), w)),
    "linear": ([(2, 3, 37), (19, 37), (19,)], F.linear),
    "linear with no bias": ([(5, 37), (19, 37), None], F.linear),
    "softmax": ([(2, 3, 37)], lambda x: x.softmax(-1)),
    "act_and_mul": ([(2, 3, 74)], lambda x: F.silu(x[..., :37]) * x[..., 37:]),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_stock_gradients_match_pytorch(device, name):
    shapes, function = FUNCTIONS[name]
    args = [shape and torch.randn(*shape, 2, device=device)[..., 1].requires_grad_() for shape in shapes]
    leaves = [each for each in args if each is not None]
    got, wanted = getattr(stock().module, name.split()[0])(*args), function(*args)
    upstream = torch.randn_like(wanted)
    torch.testing.assert_close(*(torch.autograd.grad(y, leaves, upstream) for y in (got, wanted)), rtol=1e-4, atol=1e-5)


def test_cross_entropy_follows_the_upstream_gradient_and_skips_ignored_rows(device):
    logits = torch.zeros(4, 4, device=device)
    logits[3] = torch.nan
    loss = stock().module.cross_entropy(logits.requires_grad_(), torch.tensor([0, 1, 2, -100], device=device))
    loss.backward(torch.arange(4.0, device=device))
    wanted = torch.tensor([[0] * 4, [0.25, -0.75, 0.25, 0.25], [0.5, 0.5, -1.5, 0.5], [0] * 4])
    torch.testing.assert_close(logits.grad.cpu(), wanted)


def test_a_backward_changes_nothing_that_it_is_given(device):
    h, r, w = (torch.randn(shape, device=device, requires_grad=True) for shape in ((3, 9), (3, 9), (9,)))
    y, upstream = r + stock().module.rms_norm(h, w), torch.randn(3, 9, device=device)
    before = [each.clone() for each in (h, w, y, upstream)]
    first, second = (torch.autograd.grad(y, (h, r, w), upstream, retain_graph=True) for _ in range(2))
    torch.testing.assert_close([first, [h, w, y, upstream]], [second, before], rtol=0, atol=0)


def test_the_backward_gets_a_default_that_the_forward_worked_out(build):
    x = torch.ones(3, requires_grad=True)
    y, _ = build(SPEC).module.scale(x, torch.tensor([1.0, 2.0, 3.0]))
    y.sum().backward()
    assert x.grad.tolist() == [6, 12, 18]


def test_a_missing_backward_is_an_error_and_never_a_zero(build):
    y, _ = build(SPEC).module.scale(torch.ones(3), torch.ones(3, requires_grad=True))
    with pytest.raises(RuntimeError, match=r"scale has no backward for 'w'.*grad scale"):
        y.sum().backward()


def test_nothing_is_recorded_without_grad_mode():
    x = torch.ones(2, 4, requires_grad=True)
    assert stock().module.softmax(x).requires_grad
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            assert not stock().module.softmax(x, y=torch.empty(2, 4)).requires_grad


def test_writes_that_autograd_cannot_follow_are_refused():
    leaf = torch.ones(2, 4, requires_grad=True)
    with pytest.raises(ValueError, match="into the buffer 'y'"):
        stock().module.softmax(leaf, y=torch.empty(2, 4))
    with pytest.raises(ValueError, match="'x' is a leaf that requires grad"):
        stock().module.add_rms_norm(leaf, torch.ones(2, 4), torch.ones(4))
    assert leaf.eq(1).all()


def test_autograd_notices_an_update_in_place():
    saved, weight = torch.ones(2, 4), torch.ones(2, 4, requires_grad=True)
    product = saved * weight
    stock().module.add_rms_norm(saved, torch.ones(2, 4), torch.ones(4))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.sum().backward()


MORE = """
kernel product(x: f32[*M, N], w: f32[N], s: f32[], const learn = true) -> (y: f32[*M, N]):
    y[m, n] = x[m, n] * w[n] * s

kernel product_backward(dy: f32[*M, N], x: f32[*M, N], w: f32[N], s: f32[], const learn = true) -> (
    dw: f32[N] if learn, dx: f32[M, N], ds: f32[]
):
    dw[n] = sum(m: dy[m, n] * x[m, n]) * s
    dx[m, n] = dy[m, n] * w[n] * s
    ds = sum(m, n: dy[m, n] * x[m, n] * w[n])

grad product(dy) -> (w, x, s) = product_backward(dy, x, w, s, learn)

kernel bump(w: f32[N], inout a: f32[N], inout b: f32[N]) -> (y: f32[N]):
    a[n] = a[n] + w[n]
    b[n] = b[n] + w[n]
    y[n] = w[n]
"""


@pytest.mark.parametrize("learn", [True, False])
def test_each_gradient_reaches_its_own_input_in_that_shape(build, learn):
    x, w, s = (torch.randn(shape, requires_grad=True) for shape in ((2, 2, 3), (3,), (1,)))
    got = torch.autograd.grad(build(MORE).module.product(x, w, s, learn).sum(), (x, w, s), allow_unused=True)
    dx, dw, ds = torch.autograd.grad((x * w * s).sum(), (x, w, s))
    torch.testing.assert_close(got, (dx, dw if learn else None, ds))


def test_a_second_derivative_is_an_error_and_never_a_zero(build):
    x = torch.ones(2, 2, 3, requires_grad=True)
    (dx,) = torch.autograd.grad(build(MORE).module.product(x, x[0, 0], torch.ones(())).sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match="product has gradients of the first order only"):
        torch.autograd.grad((dx + x).sum(), x)


def test_views_are_updated_while_autograd_records(build):
    cache = torch.zeros(2, 3)
    y = build(MORE).module.bump(torch.ones(3, requires_grad=True), cache[0], cache[1])
    assert cache.eq(1).all()
    for result in (y, cache):
        with pytest.raises(RuntimeError, match="bump updates a tensor in place"):
            result.sum().backward()


def test_a_view_of_a_leaf_is_refused_before_it_is_written(build):
    leaf = torch.zeros(2, 3, requires_grad=True)
    with pytest.raises(ValueError, match="'b' is a leaf that requires grad, or a view of one"):
        build(MORE).module.bump(torch.ones(3), torch.zeros(3), leaf[1])
    assert leaf.eq(0).all()


SEVERAL = """
kernel both(x: f32[N], w: f32[N]) -> (y: f32[N], z: f32[N], total: f32[], sign: f32[N]):
    y[n] = x[n] * w[n]
    z[n] = 3 * w[n]
    total = sum(n: x[n] * x[n])
    sign[n] = 1.0 if x[n] > 0 else floor(w[n])

kernel times(a: f32[N], b: f32[N], more: f32[N]?) -> (c: f32[N]):
    c[n] = a[n] * b[n] + 3 * (more[n] ?? 0)

grad both(dy) -> (x) = times(dy, w)
grad both(dy, dz, dtotal) -> (w) = times(dy, x, dz)
"""


@pytest.mark.parametrize("backend", [None, "aot_eager"])
def test_a_loss_on_an_output_that_no_line_follows_is_an_error(build, backend, device):
    both = build(SEVERAL).module.both
    both = torch.compile(both, backend=backend, fullgraph=True) if backend else both
    x, w = (torch.randn(5, device=device, requires_grad=True) for _ in range(2))
    y, z, total, sign = both(x, w)
    assert not sign.requires_grad
    torch.testing.assert_close(torch.autograd.grad((y + z + total.detach()).sum(), (x, w)), (w, x + 3))
    torch.testing.assert_close(torch.autograd.grad(both(x, w)[1].sum(), (x, w)), (0 * w, 0 * x + 3))
    y, _, total, _ = both(x, w)
    with pytest.raises(RuntimeError, match="both has no backward through its output 'total'"):
        (y + total).sum().backward()
    y, _, total, _ = both(x.detach(), w)
    torch.testing.assert_close(torch.autograd.grad(y.sum() + total, w), (x,))


@pytest.mark.gpu
def test_an_output_that_the_loss_ignores_allows_a_cuda_graph(build):
    both = torch.compile(build(SEVERAL).module.both, fullgraph=True, mode="reduce-overhead")
    for _ in range(4):
        x, w = (torch.randn(5, device="cuda", requires_grad=True) for _ in range(2))
        torch.testing.assert_close(torch.autograd.grad(both(x, w)[0].sum(), x), (w,))


def shared(parameter, passed=""):
    return f"""
kernel f(x: f32[N], {parameter}) -> (y: f32[N]):
    y[n] = x[n] * {"(t[n] ?? 1)" if "?" in parameter else "t"}

grad f(dy) -> (x) = f(dy{passed})
"""


SHARED = {"t: f32 = 1": 5.0, "t: f32 = N": 5.0, "const t = 1": 5, "t: f32[N]?": torch.tensor([5.0])}


@pytest.mark.parametrize("parameter", SHARED)
def test_a_line_must_pass_what_both_kernels_have(parameter, tmp_path):
    with pytest.raises(SpecError, match="both kernels have 't', but this call of 'f' leaves it out"):
        load_text(shared(parameter))
    f, x = build_text(shared(parameter, ", t"), tmp_path).module.f, torch.ones(1, requires_grad=True)
    assert torch.autograd.grad(f(x, SHARED[parameter]), x)[0] == 5


def test_none_leaves_out_an_optional_on_purpose(build):
    f, x = build(shared("t: f32[N]?", ", none").replace("* (t", "+ (t").replace("?? 1", "?? 0")).module.f, torch.ones(1)
    assert torch.autograd.grad(f(x.requires_grad_(), torch.tensor([5.0])), x)[0] == 1


def test_a_backward_with_a_grad_line_gives_second_derivatives(build):
    cube = build("""
        kernel cube(x: f32[N]) -> (y: f32[N]):
            y[n] = x[n] ** 3
        kernel first(dy: f32[N], x: f32[N]) -> (dx: f32[N]):
            dx[n] = 3 * x[n] ** 2 * dy[n]
        kernel second(g: f32[N], dy: f32[N], x: f32[N]) -> (ddy: f32[N], dx: f32[N]):
            ddy[n] = 3 * x[n] ** 2 * g[n]
            dx[n] = 6 * x[n] * dy[n] * g[n]
        grad cube(dy) -> (x) = first(dy, x)
        grad first(g) -> (dy, x) = second(g, dy, x)
    """).module.cube
    x, loss = torch.tensor([1.0, 2.0]), lambda x: cube(x).square().sum()
    torch.testing.assert_close(torch.autograd.functional.hessian(loss, x), torch.diag(30 * x**4))
    torch.testing.assert_close(torch.func.jacrev(torch.func.grad(loss))(x), torch.diag(30 * x**4))
