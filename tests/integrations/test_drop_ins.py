"""The wrappers with other libraries' signatures, against attention worked out one query at a time."""

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from kdsl.integrations.flash_attn import flash_attn_func, flash_attn_varlen_func
from kdsl.integrations.vllm import unified_attention
from tests.test_docs import blocks

SLOPES = torch.tensor([0.5, 0.1, 0.25, 0.0])
FLASH_OPTIONS = [
    {},
    {"causal": True, "softmax_scale": 0.7, "window_size": (2, 5)},
    {"window_size": (3, 1), "softcap": 1.5, "alibi_slopes": SLOPES},
    {"window_size": (2**31 - 1, 0), "alibi_slopes": SLOPES[None], "deterministic": True},
]


def plain(q, k, v, softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0, alibi_slopes=None, **more):
    """One sequence, as [token, head, feature]. Returns the output and the logsumexp."""
    q, k, v = (each.cpu().double() for each in (q, k, v))
    k, v = (each.repeat_interleave(q.shape[1] // k.shape[1], 1) for each in (k, v))
    (left, right), outputs, totals = window_size, [], []
    for own, query in enumerate(q, len(k) - len(q)):
        last = own if causal else own + right if right >= 0 else len(k)
        seen = torch.tensor([j for j in range(len(k)) if j <= last and (left < 0 or j >= own - left)]).long()
        scores = (k[seen] * query).sum(-1) * (softmax_scale or q.shape[-1] ** -0.5)
        scores = softcap * (scores / softcap).tanh() if softcap else scores
        scores = scores if alibi_slopes is None else scores - alibi_slopes.flatten() * (seen - own).abs()[:, None]
        totals.append((torch.cat([scores, more["sinks"][None]]) if "sinks" in more else scores).logsumexp(0))
        outputs.append(((scores - totals[-1]).exp()[..., None] * v[seen]).sum(0))
    return torch.stack(outputs), torch.stack(totals, 1)


def assert_close(got, wanted):
    torch.testing.assert_close(got.cpu().double(), wanted, rtol=4e-3, atol=4e-3)


def moved(options, device):
    return {name: each.to(device) if isinstance(each, torch.Tensor) else each for name, each in options.items()}


def half(*shape, device="cpu"):
    return torch.randn(shape, generator=torch.Generator().manual_seed(len(shape) + sum(shape))).half().to(device)


def i32(values, device="cpu"):
    return torch.tensor(values, dtype=torch.int32, device=device)


@pytest.mark.parametrize("options", FLASH_OPTIONS)
@pytest.mark.parametrize(("queries", "keys"), [(5, 11), (7, 4)])
def test_flash_attn_func(options, queries, keys, device):
    q, (k, v) = half(2, queries, 4, 24, device=device), half(2, keys, 2, 2, 24, device=device).unbind(2)
    o, lse, _ = flash_attn_func(q, k, v, **moved(options, device), return_attn_probs=True)
    wanted = [torch.stack(each) for each in zip(*(plain(q[b], k[b], v[b], **options) for b in range(2)), strict=True)]
    assert o.is_contiguous()
    assert_close(o, wanted[0])
    assert_close(lse, wanted[1])


@pytest.mark.parametrize("options", FLASH_OPTIONS)
def test_flash_attn_varlen_func(options, device):
    q, (k, v) = half(12, 4, 24, device=device), half(15, 2, 2, 24, device=device).unbind(1)
    cu_q, cu_k = i32([0, 5, 5, 12], device), i32([0, 9, 11, 15], device)
    o = flash_attn_varlen_func(q, k, v, cu_q, cu_k, 7, 9, **moved(options, device))
    assert_close(o[:5], plain(q[:5], k[:9], v[:9], **options)[0])
    assert_close(o[5:], plain(q[5:], k[11:], v[11:], **options)[0])


def test_flash_attn_func_compiles_and_runs_while_autograd_records():
    q = half(1, 3, 2, 16)
    wanted = plain(q[0], q[0], q[0], causal=True)[0]
    assert_close(torch.compile(flash_attn_func, backend="aot_eager", fullgraph=True)(q, q, q, causal=True)[0], wanted)
    o = flash_attn_func(q.requires_grad_(), q, q, causal=True)
    assert_close(o[0], wanted)
    with pytest.raises(RuntimeError, match="attention has no backward"):
        o.sum().backward()


class Paged:
    """A prefill and a decode, over vLLM's cache of [page, head, slot, key and value]. Dead slots hold NaN."""

    def __init__(self, device, dtype=torch.float16):
        cache = half(5, 2, 16, 64)
        cache[0, :, 5:] = cache[1] = cache[2] = cache[4, :, 3:] = torch.nan
        self.k, self.v = cache.to(dtype).to(device).transpose(1, 2).split(32, -1)
        self.q, self.table = half(7, 4, 32, device=device), i32([[3, 0], [4, 1]], device)
        self.cu_q, self.lens = i32([0, 6, 7], device), i32([21, 3], device)

    def wanted(self, k_scale=1, v_scale=1, **options):
        k, v = self.k.cpu().float() * k_scale, self.v.cpu().float() * v_scale
        first = plain(self.q[:6], *(torch.cat([each[3], each[0, :5]]) for each in (k, v)), causal=True, **options)
        return torch.cat([first[0], plain(self.q[6:], k[4, :3], v[4, :3], causal=True, **options)[0]])

    def unified(self, **options):
        out = torch.full_like(self.q, torch.nan)
        usual = {"causal": True, "window_size": (-1, -1), "softcap": 0, "block_table": self.table}
        usual |= dict.fromkeys(("q_descale", "k_descale", "v_descale"))
        unified_attention(self.q, self.k, self.v, out, self.cu_q, 6, self.lens, 21, 32**-0.5, **usual | options)
        return out


@pytest.mark.parametrize(
    "options", [{}, {"window_size": (3, 0), "softcap": 2.0}, {"alibi_slopes": SLOPES}, {"sinks": SLOPES.bfloat16()}]
)
def test_unified_attention(options, device):
    paged = Paged(device)
    assert_close(paged.unified(**moved(options, device)), paged.wanted(**options))


def test_unified_attention_over_an_fp8_cache(device):
    paged, scales = Paged(device, torch.float8_e4m3fn), torch.tensor([0.5, 0.75], device=device)
    got = paged.unified(k_descale=scales[0].expand(2, 2), v_descale=scales[1].expand(2, 2), kv_quant_mode=1)
    assert_close(got, paged.wanted(0.5, 0.75))
    with pytest.raises(NotImplementedError, match="one 'k_descale' for the whole cache"):
        paged.unified(k_descale=scales.expand(2, 2), kv_quant_mode=1)


def test_flash_attn_varlen_func_over_pages(device):
    paged = Paged(device)
    args = paged.q, paged.k, paged.v, paged.cu_q, i32([0, 21, 24], device), 6, 21
    assert_close(flash_attn_varlen_func(*args, causal=True, block_table=paged.table), paged.wanted())
    with pytest.raises(NotImplementedError, match=r"with a block_table.*'causal'"):
        flash_attn_varlen_func(*args, block_table=paged.table)


@pytest.mark.parametrize(
    "options",
    [
        {"causal": False},
        {"causal": torch.ones(2, dtype=torch.bool)},
        {"rswa_window": 4, "rswa_prefix_lens": torch.ones(2)},
        {"use_alibi_sqrt": True},
        {"kv_quant_mode": 2},
        {"chunk_lookback": 0},
        *(
            {name: torch.ones(())}
            for name in ("q_descale", "output_scale", "qq_bias", "mm_prefix_range", "k_scale_cache", "v_scale_cache")
        ),
    ],
)
def test_unified_attention_refuses_what_it_lacks(options):
    with pytest.raises(NotImplementedError, match=f"'{next(iter(options))}'"):
        Paged("cpu").unified(**options)


def test_flash_attention_refuses_what_it_lacks():
    q, cu = half(2, 3, 4, 16), i32([0, 3])
    for options in ({"dropout_p": 0.1}, {"alibi_slopes": torch.ones(2, 4)}):
        with pytest.raises(NotImplementedError, match=f"'{next(iter(options))}'"):
            flash_attn_func(q, q, q, **options)
    with pytest.raises(NotImplementedError, match="'return_attn_probs'"):
        flash_attn_varlen_func(q[0], q[0], q[0], cu, cu, 3, 3, return_attn_probs=True)
    with pytest.raises(ValueError, match=r"'k' has shape \[3, 4, 16\], expected \[batch, token"):
        flash_attn_func(q, q[0], q)


def test_no_layout_is_copied():
    paged, (q, k, v) = Paged("cpu"), half(2, 5, 3, 4, 32).unbind(2)
    graph = make_fx(lambda: (paged.unified(), flash_attn_func(q, k, v, causal=True)))().graph
    ops = {str(node.target.overloadpacket) for node in graph.nodes if isinstance(node.target, torch._ops.OpOverload)}
    assert {op for op in ops if "empty" not in op} == {
        "kdsl.paged_attention",
        "kdsl.attention",
        "aten.full_like",
        "aten.transpose",
    }


def test_the_manuals_examples_run():
    namespace = {}
    exec("\n".join(blocks("docs/pytorch.md", "python")), namespace)
    assert (namespace["y"].shape, namespace["o"].shape) == ((3, 32), (2, 9, 4, 32))
