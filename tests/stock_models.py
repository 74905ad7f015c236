"""Plain PyTorch versions of the stock kernels, in f32, written from what each operation means.

The reference shares the parser with the compiler. These share nothing, so they catch a spec that is misread.
Each takes a kernel's arguments as keywords, leaves them unchanged, and returns its outputs and inouts by name.
"""

import functools
import itertools
import math
from collections.abc import Callable, Mapping

import torch
import torch.nn.functional as F
from torch import Tensor

from kdsl.reference.random import uniform

Results = dict[str, Tensor]
MODELS: dict[str, Callable[..., Results]] = {}

ACTIVATIONS = {
    "identity": lambda x: x,
    "relu": F.relu,
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": functools.partial(F.gelu, approximate="tanh"),
}
DTYPES = {"e4m3": torch.float8_e4m3fn, "i8": torch.int8, "bf16": torch.bfloat16, "f16": torch.float16}


def assert_close(got: Mapping[str, Tensor], want: Mapping[str, Tensor]) -> None:
    """Allows a few steps of each dtype, measured against the element and the tensor's typical size."""
    assert got.keys() == want.keys()
    for name, wanted in want.items():
        assert (got[name].dtype, got[name].shape) == (wanted.dtype, wanted.shape), name
        values = wanted.cpu().double()
        if not wanted.is_floating_point():
            rtol, atol = 0.0, float(wanted.dtype == torch.int8)  # quantising may round either way
        elif wanted.element_size() == 1:
            limits = torch.finfo(wanted.dtype)
            rtol, atol = limits.eps, limits.smallest_normal * limits.eps
        else:
            rtol = max(2 * torch.finfo(wanted.dtype).eps, 2e-5)
            finite = values[values.isfinite()]
            atol = rtol * float(finite.square().mean().sqrt()) if finite.numel() else 0.0
        torch.testing.assert_close(
            got[name].cpu().double(),
            values,
            rtol=rtol,
            atol=atol,
            equal_nan=True,
            msg=lambda text, name=name: f"{name}: {text}",
        )


def model(function: Callable[..., Results]) -> Callable[..., Results]:
    MODELS[function.__name__] = function
    return function


def narrow(x: Tensor, dtype: torch.dtype) -> Tensor:
    """`x.to(dtype)`, but rounding and saturating for the one-byte types."""
    if dtype == torch.int8:
        return x.round().clamp(-128, 127).to(dtype)
    if dtype.itemsize == 1:
        return x.clamp(torch.finfo(dtype).min, torch.finfo(dtype).max).to(dtype)
    return x.to(dtype)


def gradients(function: Callable[..., Tensor], upstream: Tensor, **inputs: Tensor | None) -> Results:
    """By autograd in f32. Each input that is present gives one, in its dtype, with a `d` before its name."""
    leaves = {name: each.detach().float().requires_grad_() for name, each in inputs.items() if each is not None}
    with torch.enable_grad():
        found = torch.autograd.grad(function(**leaves), list(leaves.values()), upstream.float())
    return {f"d{name}": each.to(inputs[name].dtype) for name, each in zip(leaves, found, strict=True)}


@model
def act_and_mul(x, act="silu"):
    gate, up = x.float().tensor_split(2, dim=-1)
    return {"y": (ACTIVATIONS[act](gate).to(x.dtype).float() * up).to(x.dtype)}


@model
def act_and_mul_backward(dy, x, act="silu"):
    def forward(x):
        gate, up = x.tensor_split(2, dim=-1)
        exact = ACTIVATIONS[act](gate)
        return (exact.detach().to(dy.dtype) + (exact - exact.detach())) * up

    return gradients(forward, dy, x=x)


@model
def softmax(x):
    return {"y": x.float().softmax(-1).to(x.dtype)}


@model
def softmax_backward(dy, y):
    return {"dx": torch.ops.aten._softmax_backward_data(dy.float(), y.float(), -1, torch.float32).to(y.dtype)}


@model
def cross_entropy(logits, label, ignore=-100):
    rows = logits.float().reshape(label.numel(), logits.shape[-1])
    return {"loss": F.cross_entropy(rows, label.flatten(), ignore_index=ignore, reduction="none").view(label.shape)}


@model
def cross_entropy_backward(dloss, logits, label, ignore=-100):
    return gradients(lambda logits: cross_entropy(logits, label, ignore)["loss"], dloss, logits=logits)


def logits_of(x, w):
    wide = torch.promote_types(x.dtype, torch.float32)
    return x.to(wide).reshape(math.prod(x.shape[:-1]), x.shape[-1]) @ w.to(wide).T


@model
def linear_cross_entropy(x, w, label, ignore=-100, smoothing=None, softcap=None, z_loss=None):
    logits, labels = logits_of(x, w), label.flatten()
    logits = logits if softcap is None else softcap * torch.tanh(logits / softcap)
    picked = F.cross_entropy(logits, labels, ignore_index=ignore, reduction="none")
    extra = (smoothing or 0) * (-logits.log_softmax(-1).mean(-1) - picked) + (z_loss or 0) * logits.logsumexp(-1) ** 2
    return {"loss": (picked + extra * (labels != ignore)).view(label.shape)}


@model
def linear_distillation(x, w, teacher_x, teacher_w, temperature=1.0):
    student, teacher = ((logits_of(*each) / temperature).log_softmax(-1) for each in ((x, w), (teacher_x, teacher_w)))
    return {"loss": F.kl_div(student, teacher, reduction="none", log_target=True).sum(-1).view(x.shape[:-1])}


@model
def rescale(x, factor):
    return {"x": (x.float() * factor).to(x.dtype)}


@model
def group_quant(x, group=128, Q="e4m3"):
    dtype = DTYPES.get(Q, Q)
    limit = torch.finfo(dtype).max if dtype.is_floating_point else torch.iinfo(dtype).max
    groups = x.float().unflatten(1, (x.shape[1] // group, group))
    scale = groups.abs().amax(-1).clamp(min=1e-10) / limit
    return {"y": narrow((groups / scale[..., None]).flatten(1), dtype), "scale": scale}


@model
def rms_norm(x, w, eps=1e-6, gemma=False):
    unit = F.rms_norm(x.float(), x.shape[-1:], eps=eps)
    return {"y": (unit * (1 + w.float()) if gemma else unit.to(x.dtype).float() * w.float()).to(x.dtype)}


@model
def rms_norm_backward(dy, x, w, eps=1e-6, gemma=False):
    return gradients(lambda x, w: F.rms_norm(x, x.shape[-1:], w + float(gemma), eps), dy, x=x, w=w)


@model
def add_rms_norm(x, residual, w, eps=1e-6):
    stream = x + residual
    return {"x": rms_norm(stream, w, eps)["y"], "residual": stream}


@model
def layer_norm(x, w=None, bias=None, eps=1e-5):
    w, bias = (None if each is None else each.float() for each in (w, bias))
    return {"y": F.layer_norm(x.float(), x.shape[-1:], w, bias, eps).to(x.dtype)}


@model
def layer_norm_backward(dy, x, w=None, bias=None, eps=1e-5):
    return gradients(lambda **leaves: layer_norm(**leaves, eps=eps)["y"], dy, x=x, w=w, bias=bias)


@model
def rope(x, pos, table, neox=True):
    half = table.shape[1] // 2
    turn = torch.complex(*table[pos].float().tensor_split(2, dim=-1))[:, None]
    head = x[..., : 2 * half].float()
    pairs = head.tensor_split(2, dim=-1) if neox else (head[..., 0::2], head[..., 1::2])
    turned = torch.view_as_real(torch.complex(*pairs) * turn)
    head = (turned.transpose(-1, -2) if neox else turned).flatten(-2)
    return {"x": torch.cat([head.to(x.dtype), x[..., 2 * half :]], dim=-1)}


@model
def kv_write(k, v, kc, vc, slot, k_scale=None, v_scale=None):
    def written(cache, new, scale):
        slots = cache.float().flatten(0, 1).clone()
        new = narrow(new.float() if scale is None else new.float() / scale, cache.dtype)
        slots[slot[slot >= 0]] = new.float()[slot >= 0]
        return slots.view(cache.shape).to(cache.dtype)

    return {"kc": written(kc, k, k_scale), "vc": written(vc, v, v_scale)}


@model
def linear(x, w, bias=None, act="identity"):
    return {"y": ACTIVATIONS[act](F.linear(x.float(), w.float(), None if bias is None else bias.float())).to(x.dtype)}


def before_activation(dy, x, w, bias, act):
    """The gradient of the product, rounded as it is between two PyTorch ops."""
    z = linear(x.float(), w, bias)["y"]
    return gradients(lambda z: ACTIVATIONS[act](z), dy, z=z)["dz"].to(dy.dtype)


@model
def linear_input_gradient(dy, x, w, bias=None, act="identity"):
    return gradients(lambda x: F.linear(x, w.float()), before_activation(dy, x, w, bias, act), x=x)


@model
def linear_weight_gradient(dy, x, w, bias=None, act="identity"):
    dz = before_activation(dy, x, w, bias, act)
    return gradients(lambda w, bias=None: F.linear(x.float(), w, bias), dz, w=w, bias=bias)


@model
def batched_product(a, b):
    return {"y": (a.float() @ b.float()).to(a.dtype)}


@model
def gated_linear(x, w, act="silu"):
    gate, up = F.linear(x.float(), w.float()).tensor_split(2, dim=-1)
    return {"y": (ACTIVATIONS[act](gate) * up).to(x.dtype)}


@model
def scaled_linear(x, w, x_scale, w_scale, T="bf16", fast=False):
    return {"y": (x.float() @ w.float().T * torch.outer(x_scale, w_scale)).to(DTYPES.get(T, T))}


@model
def block_scaled_linear(x, w, x_scale, w_scale):
    x = x.float() * x_scale.repeat_interleave(128, dim=1)
    w = w.float() * w_scale.repeat_interleave(128, dim=0)[: len(w)].repeat_interleave(128, dim=1)
    return {"y": (x @ w.T).bfloat16()}


@model
def int4_linear(x, w, scale, zero=None):
    codes = torch.stack([w % 16, w // 16], dim=-1).flatten(1).T.float()
    run = len(codes) // max(1, len(scale))
    offset = 8 if zero is None else zero.float().repeat_interleave(run, dim=0)
    weight = ((codes - offset) * scale.float().repeat_interleave(run, dim=0)).to(x.dtype)
    return {"y": (x.float() @ weight.float()).to(x.dtype)}


@model
def expert_linear(x, w, starts, token):
    y = x.new_zeros(len(token), w.shape[1])
    for weight, (start, stop) in zip(w, itertools.pairwise(starts.tolist()), strict=True):
        y[start:stop] = F.linear(x[token[start:stop].long()].float(), weight.float())
    return {"y": y}


def attend(q, k, v, scale, causal, window=None, cap=None, slope=None, sink=None, ahead=None):
    """Takes [..., heads, length, features], and returns the output and the scores' logsumexp in f32."""
    k, v = (each.float().repeat_interleave(q.shape[-3] // k.shape[-3], dim=-3) for each in (k, v))
    queries, keys = q.shape[-2], k.shape[-2]
    scores = q.float() @ k.mT * scale
    if cap is not None:
        scores = cap * torch.tanh(scores / cap)
    age = torch.arange(keys - queries, keys, device=q.device)[:, None] - torch.arange(keys, device=q.device)
    if slope is not None:
        scores = scores - slope[:, None, None] * age.abs()
    visible = torch.ones(queries, keys, dtype=torch.bool, device=q.device)
    if causal:
        visible = visible.tril(keys - queries)
    if window is not None:
        visible = visible.triu(keys - queries - window + 1)
    if ahead is not None:
        visible = visible.tril(keys - queries + ahead)
    scores = scores.masked_fill(~visible, -math.inf)
    # A sink is one more key, whose value is zero.
    extended = scores if sink is None else torch.cat([scores, sink[:, None, None].expand(-1, queries, 1)], dim=-1)
    weights = extended.softmax(-1)[..., :keys].masked_fill(~visible, 0)
    # Keys that no query sees may hold NaN.
    return weights @ v.masked_fill(~visible.any(0)[:, None], 0), scores.logsumexp(-1)


@model
def attention(q, k, v, scale=None, causal=True, window=None, cap=None, slope=None, with_lse=False, ahead=None):
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    o, lse = attend(q, k, v, scale, causal, window, cap, slope, ahead=ahead)
    return {"o": o.to(q.dtype), "lse": lse} if with_lse else {"o": o.to(q.dtype)}


@model
def fp8_attention(q, k, v, q_scale=None, k_scale=None, v_scale=None, scale=None, causal=True, T="bf16"):
    def dequantised(x, by):
        return x.float() * (
            1 if by is None else by.repeat_interleave(x.shape[1] // by.shape[1], dim=1)[..., None, None]
        )

    found = attention(dequantised(q, q_scale), dequantised(k, k_scale), dequantised(v, v_scale), scale, causal)
    return {"o": found["o"].to(DTYPES.get(T, T))}


@model
def masked_attention(q, k, v, mask, scale=None, cap=None, bias=None):
    k, v = (each.float().repeat_interleave(q.shape[1] // k.shape[1], dim=1) for each in (k, v))
    scores = q.float() @ k.mT * (q.shape[-1] ** -0.5 if scale is None else scale)
    scores = scores if cap is None else cap * torch.tanh(scores / cap)
    scores = scores if bias is None else (scores + bias).masked_fill(bias <= -30000, -30000)
    hidden = ~mask[:, None]
    return {"o": (scores.masked_fill(hidden, -math.inf).softmax(-1).masked_fill(hidden, 0) @ v).to(q.dtype)}


@model
def document_attention(q, k, v, document, scale=None, causal=True):
    same = document[:, :, None] == document[:, None]
    return masked_attention(q, k, v, same.tril() if causal else same, scale)


@model
def sigmoid_attention(q, k, v, scale=None, bias=None, causal=True):
    k, v = (each.float().repeat_interleave(q.shape[1] // k.shape[1], dim=1) for each in (k, v))
    scores = q.float() @ k.mT * (q.shape[-1] ** -0.5 if scale is None else scale)
    weights = (scores + (-math.log(k.shape[2]) if bias is None else bias)).sigmoid().to(q.dtype).float()
    return {"o": ((weights.tril(k.shape[2] - q.shape[2]) if causal else weights) @ v).to(q.dtype)}


@model
def varlen_attention(q, k, v, cu_q, cu_k, scale=None, causal=True, window=None, cap=None, slope=None, ahead=None):
    o = q.new_zeros(*q.shape[:2], v.shape[-1])
    for queries, keys in zip(itertools.pairwise(cu_q.tolist()), itertools.pairwise(cu_k.tolist()), strict=True):
        sequence = (each.transpose(0, 1) for each in (q[slice(*queries)], k[slice(*keys)], v[slice(*keys)]))
        o[slice(*queries)] = attention(*sequence, scale, causal, window, cap, slope, ahead=ahead)["o"].transpose(0, 1)
    return {"o": o}


def unpage(cache, pages, length):
    """The first `length` slots of a sequence's pages."""
    used = pages[: math.ceil(length / cache.shape[1])].tolist()
    return torch.cat([cache[:0].flatten(0, 1).float(), *(cache[page].float() for page in used)])[:length]


@model
def paged_attention(
    q, kc, vc, cu_q, lens, table, scale=None, k_scale=None, v_scale=None, window=None, cap=None, slope=None, sink=None
):
    o = q.new_zeros(*q.shape[:2], vc.shape[-1])
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    for (start, stop), length, pages in zip(itertools.pairwise(cu_q.tolist()), lens.tolist(), table, strict=True):
        k, v = (
            unpage(cache, pages, length).to(q.dtype).float().transpose(0, 1) * (1 if factor is None else factor)
            for cache, factor in ((kc, k_scale), (vc, v_scale))
        )
        mixed, _ = attend(q[start:stop].transpose(0, 1), k, v, scale, True, window, cap, slope, sink)
        o[start:stop] = mixed.transpose(0, 1)
    return {"o": o}


@model
def general_varlen_attention(
    q, k, v, cu_q, cu_k, scale=None, causal=True, window=None, ahead=None, cap=None, slope=None, with_lse=False
):
    o, lse = q.new_zeros(*q.shape[:2], v.shape[-1]), q.new_zeros(q.shape[1], len(q), dtype=torch.float32)
    for b in range(len(cu_q) - 1):
        queries, keys = slice(*cu_q[b : b + 2].tolist()), slice(*cu_k[b : b + 2].tolist())
        sequence = (each.transpose(0, 1) for each in (q[queries], k[keys], v[keys]))
        own = attention(*sequence, scale, causal, window, cap, None if slope is None else slope[b], True, ahead)
        o[queries], lse[:, queries] = own["o"].transpose(0, 1), own["lse"]
    return {"o": o, "lse": lse} if with_lse else {"o": o}


def general_mask(b, rows, position, key, options):
    """Of `general_paged_attention`, for one sequence."""
    seen = torch.ones(len(position), len(key), dtype=torch.bool, device=key.device)
    if options["is_causal"][b] if "is_causal" in options else options.get("causal", True):
        seen &= key <= position
    elif "ahead" in options:
        seen &= key - position <= options["ahead"]
    if "window" in options:
        seen &= (position - key < options["window"]) | (key < (options["prefix"][b] if "prefix" in options else 0))
    if "chunk" in options:
        seen &= position // options["chunk"] - key // options["chunk"] <= options.get("lookback", 0)
    if "span" in options:
        seen |= (options["span"][rows, :1] <= key) & (key < options["span"][rows, 1:])
    return seen & (key >= options["first"][b]) if "first" in options else seen


@model
def general_paged_attention(q, kc, vc, cu_q, lens, table, alibi="abs", with_lse=False, **options):
    options = {name: value for name, value in options.items() if value is not None}
    o = q.new_zeros(*q.shape[:2], vc.shape[-1], dtype=torch.float32)
    lse = o.new_zeros(q.shape[1], len(q))
    for b, length in enumerate(lens.tolist()):
        rows = slice(*cu_q[b : b + 2].tolist())
        count = rows.stop - rows.start
        k, v = (unpage(cache, table[b], length) for cache in (kc, vc))
        k_scales, v_scales = (
            unpage(options[name], table[b], length)[..., None] if name in options else 1
            for name in ("k_scales", "v_scales")
        )
        k, v = k.to(q.dtype).float() * k_scales, (v * v_scales).to(q.dtype).float()
        k, v = (each.repeat_interleave(q.shape[1] // kc.shape[2], 1) for each in (k, v))
        scores = torch.einsum("ihd,jhd->hij", q[rows].float(), k)
        scores *= options.get("scale", q.shape[-1] ** -0.5) * options.get("k_scale", 1)
        if "cap" in options:
            scores = options["cap"] * torch.tanh(scores / options["cap"])
        key, position = torch.arange(length).to(table), torch.arange(length - count, length).to(table)[:, None]
        if "slope" in options:
            age = (position - key).float()
            distance = {"abs": age.abs(), "signed": age, "root": age.relu().sqrt()}[alibi]
            scores -= options["slope"][b, :, None, None] * distance
        if "bias" in options:
            scores += F.pad(options["bias"], (0, count, 0, count))[:count, :count] @ (position == key).float()
        seen = general_mask(b, rows, position, key, options)
        scores = scores.masked_fill(~seen, -math.inf)
        total = lse[:, rows] = scores.logsumexp(-1)
        total = total.logaddexp(options["sink"][:, None]) if "sink" in options else total
        weights = (scores - total[..., None]).exp().masked_fill(~seen, 0)
        o[rows] = torch.einsum("hij,jhe->ihe", weights, v.masked_fill(~seen.any(0)[:, None, None], 0))
    o = (o * options.get("v_scale", 1)).to(q.dtype)
    return {"o": o, "lse": lse} if with_lse else {"o": o}


def best_of(scores, count):
    """Of equal scores, the first."""
    return scores.argsort(dim=-1, descending=True, stable=True)[..., :count]


@model
def softmax_routing(logits, K=8, normalise=True):
    ids = best_of(logits.float(), K)
    gates = logits.float().softmax(-1).gather(1, ids)
    return {"ids": ids.int(), "gates": gates / gates.sum(-1, keepdim=True) if normalise else gates}


def sigmoid_gates(logits, ids, scale, normalise):
    gates = logits.float().sigmoid().gather(1, ids)
    return {"ids": ids.int(), "gates": scale * (F.normalize(gates, p=1, eps=1e-20) if normalise else gates)}


@model
def sigmoid_routing(logits, bias=None, scale=1.0, K=8, normalise=True):
    scores = logits.float() if bias is None else logits.float().sigmoid() + bias
    return sigmoid_gates(logits, best_of(scores, K), scale, normalise)


@model
def grouped_routing(logits, bias=None, scale=1.0, K=8, groups=8, kept=4, normalise=True):
    scores = (logits.float().sigmoid() + (0 if bias is None else bias)).unflatten(1, (groups, -1))
    strengths = scores.sort(descending=True).values[..., :2].sum(-1)
    is_open = torch.zeros_like(strengths, dtype=torch.bool).scatter(1, best_of(strengths, kept), True)
    ids = best_of(scores.masked_fill(~is_open[..., None], -math.inf).flatten(1), K)
    return sigmoid_gates(logits, ids, scale, normalise)


@model
def sort_by_expert(ids, E=128):
    experts, rows = torch.where((ids >= 0) & (ids < E), ids, E).sort(stable=True)
    starts = torch.searchsorted(experts, torch.arange(E + 1).to(experts))
    return {"rows": rows.int(), "places": rows.argsort().int(), "starts": starts.int()}


@model
def sample(logits, seed, temperature=None, top_k=None, top_p=None, min_p=None):
    """The random numbers are the reference's, since nothing else defines them."""
    tokens = []
    for b, row in enumerate(logits.double()):
        heat = 1 if temperature is None else temperature[b]
        weights, ordered = ((row - row.max()) / heat).exp(), row.sort(descending=True)
        keep = torch.ones_like(row, dtype=torch.bool)
        if top_k is not None and 0 < top_k[b] < len(row):
            keep &= row >= ordered.values[top_k[b] - 1]
        if top_p is not None and top_p[b] < 1:
            totals = (weights * keep)[ordered.indices].cumsum(0)
            keep &= row >= ordered.values[(totals < top_p[b] * totals[-1]).sum()]
        if min_p is not None:
            keep &= weights >= min_p[b].clamp(max=1)
        groups = F.pad(weights * keep, (0, -len(row) % 128)).view(-1, 128)
        waits = -uniform(seed, seed.new_tensor(b), torch.arange(-len(groups), 128).to(seed)).log()
        group = (groups.sum(1) / waits[:-128].flip(0)).argmax()
        tokens.append(128 * group + (groups[group] / waits[-128:]).argmax() if heat > 0 else row.argmax())
    return {"token": torch.stack(tokens)}


@model
def latent_decode(q, cache, lens, table, scale, E=512):
    o = q.new_zeros(*q.shape[:2], E)
    for sequence, length in enumerate(lens.tolist()):
        latent = unpage(cache, table[sequence], length)
        o[sequence] = (q[sequence].float() @ latent.T * scale).softmax(-1) @ latent[:, :E]
    return {"o": o}


def _recur(cu, first, shape, rows, step):
    """`step` takes a state and a row's number, and gives the next state and the row."""
    last = torch.zeros(len(cu) - 1, *shape, device=rows.device) if first is None else first.clone()
    out = torch.zeros_like(rows)
    for b, (lo, hi) in enumerate(itertools.pairwise(cu.tolist())):
        for t in range(lo, hi):
            last[b], out[t] = step(last[b], t)
    return out, last


@model
def cumsum(x):
    return {"y": x.float().cumsum(-1).to(x.dtype)}


@model
def varlen_cumsum(x, cu, first=None):
    y, last = _recur(cu, first, x.shape[1:], x, lambda s, t: (s + x[t].float(),) * 2)
    return {"y": y, "last": last}


@model
def selective_scan(x, dt, log_rate, k, q, cu, skip=None, gate=None, first=None):
    def step(s, t):
        delta = F.softplus(dt[t].float())[:, None]
        s = s * torch.exp(-delta * log_rate.exp()) + delta * torch.outer(x[t].float(), k[t].float())
        y = s @ q[t].float() + (0 if skip is None else skip * x[t])
        return s, y if gate is None else y * F.silu(gate[t].float())

    return dict(zip(("y", "last"), _recur(cu, first, log_rate.shape, x, step), strict=True))


@model
def state_space_dual(x, dt, log_rate, k, q, cu, skip=None, first=None):
    k, q = (each.float().repeat_interleave(x.shape[1] // k.shape[1], 1) for each in (k, q))

    def step(s, t):
        s = s * torch.exp(-dt[t] * log_rate.exp())[:, None, None] + torch.einsum(
            "h,he,hd->hed", dt[t], x[t].float(), k[t]
        )
        return s, torch.einsum("hed,hd->he", s, q[t]) + (0 if skip is None else skip[:, None] * x[t])

    return dict(zip(("y", "last"), _recur(cu, first, (*x.shape[1:], k.shape[2]), x, step), strict=True))


@model
def kimi_delta_attention(q, k, v, g, beta, cu, first=None, scale=None, normalise=True):
    """With no `beta`, a value is written as it is."""
    q, k = (each.float().repeat_interleave(v.shape[1] // k.shape[1], 1) for each in (q, k))
    if normalise:
        q, k = (each / (each.square().sum(-1, keepdim=True) + 1e-6).sqrt() for each in (q, k))
    q = q * (k.shape[2] ** -0.5 if scale is None else scale)

    def step(s, t):
        s, value = s * g[t].exp()[..., None], v[t].float()
        if beta is not None:
            value = beta[t, :, None].float() * (value - torch.einsum("hd,hde->he", k[t], s))
        s = s + torch.einsum("hd,he->hde", k[t], value)
        return s, torch.einsum("hd,hde->he", q[t], s)

    return dict(zip(("o", "last"), _recur(cu, first, (*k.shape[1:], v.shape[2]), v, step), strict=True))


@model
def gated_delta_rule(q, k, v, g, beta, cu, first=None, scale=None, normalise=True):
    return kimi_delta_attention(q, k, v, g[..., None], beta, cu, first, scale, normalise)


@model
def gated_linear_attention(q, k, v, g, cu, first=None, scale=None):
    return kimi_delta_attention(q, k, v, g, None, cu, first, scale, normalise=False)
