"""The wrappers with other libraries' signatures, against attention worked out one query at a time."""

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from kdsl.integrations import flash_attn
from kdsl.integrations.flash_attn import flash_attn_func, flash_attn_varlen_func, flash_attn_with_kvcache
from kdsl.integrations.vllm import unified_attention
from tests.test_docs import blocks

SLOPES = torch.tensor([0.5, 0.1, 0.25, 0.0])
FLASH_OPTIONS = [
    {},
    {"causal": True, "softmax_scale": 0.7, "window_size": (2, 5)},
    {"window_size": (3, 1), "softcap": 1.5, "alibi_slopes": SLOPES},
    {"window_size": (2**31 - 1, 0), "alibi_slopes": SLOPES[None], "deterministic": True},
    {"window_size": torch.tensor([4, 2]), "alibi_slopes": torch.stack([SLOPES, SLOPES.flip(0)])},
    {"softmax_scale": torch.tensor(0.7), "softcap": torch.tensor(1.5)},
]


def plain(q, k, v, softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0, alibi_slopes=None, **more):
    """One sequence, as [token, head, feature]. Returns the output and the logsumexp.

    `sees` and `added` are functions of a query's and a key's positions, which replace the mask and add to the score.
    """
    q, k, v = (each.cpu().double() for each in (q, k, v))
    k, v = (each.repeat_interleave(q.shape[1] // k.shape[1], 1) for each in (k, v))
    (left, right), outputs, totals = window_size, [], []

    def in_window(own, j):
        last = own if causal else own + right if right >= 0 else len(k)
        return j <= last and (left < 0 or j >= own - left)

    for own, query in enumerate(q, len(k) - len(q)):
        seen = torch.tensor([j for j in range(len(k)) if more.get("sees", in_window)(own, j)]).long()
        scores = (k[seen] * query).sum(-1) * (softmax_scale or q.shape[-1] ** -0.5)
        scores = softcap * (scores / softcap).tanh() if softcap else scores
        scores = scores if alibi_slopes is None else scores - alibi_slopes.flatten() * (seen - own).abs()[:, None]
        scores = scores + torch.stack([more["added"](own, int(j)) for j in seen]) if "added" in more else scores
        totals.append((torch.cat([scores, more["sinks"][None]]) if "sinks" in more else scores).logsumexp(0))
        outputs.append(((scores - totals[-1]).exp()[..., None] * v[seen]).sum(0))
    return torch.stack(outputs), torch.stack(totals, 1)


def of_sequence(options, number):
    slopes = options.get("alibi_slopes")
    return options if slopes is None or slopes.dim() == 1 else options | {"alibi_slopes": slopes[number % len(slopes)]}


def plain_batch(q, k, v, **options):
    results = (plain(*sequence, **of_sequence(options, b)) for b, sequence in enumerate(zip(q, k, v, strict=True)))
    return [torch.stack(each) for each in zip(*results, strict=True)]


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
    q, (k, v) = half(2, queries, 4, 19, device=device), half(2, keys, 2, 2, 19, device=device).unbind(2)
    o, lse, _ = flash_attn_func(q, k, v, **moved(options, device), return_attn_probs=True)
    wanted = plain_batch(q, k, v, **options)
    assert o.is_contiguous()
    assert_close(o, wanted[0])
    assert_close(lse, wanted[1])


@pytest.mark.parametrize("options", FLASH_OPTIONS)
def test_flash_attn_varlen_func(options, device):
    q, (k, v) = half(12, 4, 19, device=device), half(15, 2, 2, 19, device=device).unbind(1)
    args = q, k, v, i32([0, 5, 5, 12], device), i32([0, 9, 11, 15], device), 7, 9
    first = plain(q[:5], k[:9], v[:9], **of_sequence(options, 0))
    last = plain(q[5:], k[11:], v[11:], **of_sequence(options, 1))
    if len(slopes := options.get("alibi_slopes", ())) == 2:
        options = options | {"alibi_slopes": slopes[[0, 0, 1]]}  # the second sequence has no queries
    assert_close(flash_attn_varlen_func(*args, **moved(options, device)), torch.cat([first[0], last[0]]))
    o, lse, _ = flash_attn_varlen_func(*args, **moved(options, device), return_attn_probs=True)
    assert_close(o, torch.cat([first[0], last[0]]))
    assert_close(lse, torch.cat([first[1], last[1]], 1))


def test_the_packed_functions(device):
    qkv, cu = half(2, 5, 3, 2, 16, device=device), i32([0, 5, 10], device)
    q, flat = qkv[:, :, 0], qkv.flatten(0, 1)
    wanted = plain_batch(*qkv.unbind(2), softmax_scale=0.5, causal=True)[0]
    for got in (
        flash_attn.flash_attn_qkvpacked_func(qkv, 0.0, 0.5, causal=True),
        flash_attn.flash_attn_kvpacked_func(q, qkv[:, :, 1:], 0.0, 0.5, causal=True),
        flash_attn.flash_attn_varlen_qkvpacked_func(flat, cu, 5, 0.0, 0.5, causal=True),
        flash_attn.flash_attn_varlen_kvpacked_func(flat[:, 0], flat[:, 1:], cu, cu, 5, 5, 0.0, 0.5, causal=True),
    ):
        assert_close(got.view(wanted.shape), wanted)


def turned(x, angles, interleaved):
    """Rotates pairs of the first features as complex numbers. `angles` has a row for each token."""
    x, count = x.cpu().float().clone(), angles.shape[-1]
    real, imaginary = (x[..., : 2 * count].unflatten(-1, (count, 2) if interleaved else (2, count))).unbind(
        -1 if interleaved else -2
    )
    pairs = torch.complex(real, imaginary) * (1j * angles[:, None]).exp()
    real[:], imaginary[:] = pairs.real, pairs.imag
    return x


@pytest.mark.parametrize(
    ("options", "layout", "queries", "interleaved"),
    [
        (FLASH_OPTIONS[0], "rows", 3, True),
        (FLASH_OPTIONS[0], "pages", 1, None),
        (FLASH_OPTIONS[1], "pages", 3, False),
        (FLASH_OPTIONS[2], "chosen rows", 1, True),
        (FLASH_OPTIONS[4], "padded rows", 3, False),
    ],
)
def test_flash_attn_with_kvcache(options, layout, queries, interleaved, device):
    q, (k, v), lens = half(2, queries, 4, 19), half(2, 2, 2, 2, 19).unbind(2), [7, 3]
    cache, angles, pads = half(2, 2, 12, 2, 19), half(12, 8).float(), [2, 1] if layout == "padded rows" else [0, 0]
    own = {"cache_seqlens": i32(lens), "rotary_interleaved": bool(interleaved)}
    whole, turned_q = cache.float(), q.float()
    for b, length in enumerate(lens):
        whole[:, b, length : length + 2] = torch.stack([k[b], v[b]])
        if interleaved is not None:
            own |= {"rotary_cos": angles.cos().half(), "rotary_sin": angles.sin().half()}
            whole[0, b, length : length + 2] = turned(k[b], angles[length : length + 2], interleaved)
            turned_q[b] = turned(q[b], angles[length : length + (queries if options else 1)], interleaved)
    seen = [[each[b, pads[b] : lens[b] + 2] for b in range(2)] for each in whole]
    wanted = plain_batch(turned_q, *seen, **options)

    def stored(rows):
        return {"pages": rows.view(2, 6, 4, 2, 19).flip(1), "chosen rows": rows.flip(1)}.get(layout, rows)

    own |= {
        "pages": {"block_table": i32([[5, 4, 3], [2, 1, 0]])},
        "chosen rows": {"cache_batch_idx": i32([1, 0])},
        "padded rows": {"cache_leftpad": i32(pads)},
    }.get(layout, {})
    cache = stored(cache).to(device)
    args, named = [each.to(device) for each in (q, *cache, k, v)], moved(options | own, device)
    assert_close(flash_attn_with_kvcache(*args, **named), wanted[0])
    assert_close(cache, stored(whole).double())
    assert_close(flash_attn_with_kvcache(*args, **named, return_softmax_lse=True)[1], wanted[1])


@pytest.mark.parametrize("length", [None, 4])
def test_flash_attn_with_kvcache_with_one_length(length):
    q, (k, v) = half(2, 2, 4, 16), half(2, 3, 6, 2, 16)
    wanted = plain_batch(q, k[:2, :length], v[:2, :length])[0]
    assert_close(flash_attn_with_kvcache(q, k, v, cache_seqlens=length), wanted)
    with pytest.raises(RuntimeError, match="exceed the 6 that 'k_cache' holds"):
        flash_attn_with_kvcache(q, k, v, k[:2, :3], v[:2, :3], cache_seqlens=4)


def test_flash_attn_func_compiles_and_runs_while_autograd_records():
    q = half(1, 3, 2, 16)
    wanted = plain(q[0], q[0], q[0], causal=True)[0]
    assert_close(torch.compile(flash_attn_func, backend="aot_eager", fullgraph=True)(q, q, q, causal=True)[0], wanted)
    o = flash_attn_func(q.requires_grad_(), q, q, causal=True)
    assert_close(o[0], wanted)
    assert_close(
        *(torch.autograd.grad(each.sum(), q)[0].double() for each in (o, plain_batch(q, q, q, causal=True)[0]))
    )


class Paged:
    """A prefill and a decode, over vLLM's cache of [page, head, slot, key and value]. Dead slots hold NaN."""

    def __init__(self, device, dtype=torch.float16):
        cache = half(5, 2, 16, 64)
        cache[0, :, 5:] = cache[1] = cache[2] = cache[4, :, 3:] = torch.nan
        self.k, self.v = cache.to(dtype).to(device).transpose(1, 2).split(32, -1)
        self.q, self.table = half(7, 4, 32, device=device), i32([[3, 0], [4, 1]], device)
        self.cu_q, self.lens = i32([0, 6, 7], device), i32([21, 3], device)

    def sequences(self, k_scale=1, v_scale=1):
        k, v = self.k.cpu().float() * k_scale, self.v.cpu().float() * v_scale
        first = (torch.cat([each[3], each[0, :5]]) for each in (k, v))
        return [(self.q[:6], *first), (self.q[6:], k[4, :3], v[4, :3])]

    def wanted(self, k_scale=1, v_scale=1, **options):
        sequences = enumerate(self.sequences(k_scale, v_scale))
        return torch.cat([plain(*each, **{"causal": True} | of_sequence(options, b))[0] for b, each in sequences])

    def unified(self, dtype=torch.float16, **options):
        out = torch.full_like(self.q, torch.nan, dtype=dtype)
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


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2])
def test_unified_attention_of_fp8_queries(dtype, device):
    paged, scales = Paged(device, dtype), {"q_descale": torch.tensor(0.75, device=device)}
    paged.q = paged.q.to(dtype)
    scales |= {
        "k_descale": torch.full((2, 2), 0.5, device=device),
        "v_descale": torch.full((2, 2), 0.25, device=device),
    }
    assert_close(paged.unified(**scales, kv_quant_mode=1), paged.wanted(0.75 * 0.5, 0.25))
    assert_close(paged.unified(**scales), paged.wanted())


@pytest.mark.parametrize(("dtype", "mode"), [(torch.int8, 2), (torch.float8_e4m3fn, 3)])
def test_unified_attention_with_a_scale_for_each_token(dtype, mode, device):
    paged, scales = Paged(device), half(2, 5, 16, 2).abs().float() / 30
    paged.k, paged.v = ((each.nan_to_num() * 30).to(dtype) for each in (paged.k, paged.v))
    wanted = paged.wanted(*scales[..., None])
    paged.k, paged.v = (torch.cat([each, each[..., :4]], -1) for each in (paged.k, paged.v))  # room for the scales
    k_scales, v_scales = scales.to(device)
    assert_close(paged.unified(kv_quant_mode=mode, k_scale_cache=k_scales, v_scale_cache=v_scales), wanted)


def test_unified_attention_into_fp8(device):
    paged, dtype = Paged(device), torch.float8_e4m3fn
    got = paged.unified(dtype, output_scale=torch.tensor(0.002, device=device))
    wanted = paged.wanted() / 0.002
    assert wanted.max() > 448
    torch.testing.assert_close(got.cpu().double(), wanted.clamp(-448, 448), rtol=0.07, atol=1)


def test_unified_attention_in_f32_with_buffers_that_have_spare_rows(device):
    paged = Paged(device, torch.float32)
    paged.q, paged.cu_q, paged.table = paged.q.float(), i32([0, 6, 7, 0], device), paged.table.repeat(2, 1).long()
    assert_close(paged.unified(torch.float32), paged.wanted())


WINDOW, BIAS = {"window_size": (3, 0)}, half(6, 6).float()
IMAGES = {"mm_prefix_range": i32([[[9, 17], [0, 0], [19, 20]], [[2, 2], [0, 0], [0, 0]]])}


def among_queries(i, j, first):
    return BIAS[i - first, j - first, None] if j >= first else torch.zeros(1)


def in_one_image(i, j):
    return (9 <= i <= 17 and 9 <= j <= 17) or (i >= 19 and j >= 19)


@pytest.mark.parametrize(
    ("options", "meaning"),
    [
        ({"causal": False}, {"causal": False}),
        ({"causal": False, **WINDOW}, {"sees": lambda i, j: abs(i - j) < 4}),
        ({"causal": torch.tensor([False, True]), **WINDOW}, {"sees": lambda i, j: abs(i - j) < 4}),
        ({"causal": i32([1, 0])}, {}),
        ({"chunk_lookback": 1, "window_size": (7, 0)}, {"sees": lambda i, j: j <= i and i // 4 - j // 4 <= 1}),
        (
            {"rswa_window": 2, "rswa_prefix_lens": i32([5, 5]), **WINDOW},
            {"sees": lambda i, j: j <= i and (j < 5 or i - j < 2)},
        ),
        (IMAGES | WINDOW, {"sees": lambda i, j: 0 <= i - j < 4 or in_one_image(i, j)}),
        (
            IMAGES | WINDOW | {"mm_prefix_clamp_sliding_window": True},
            {"sees": lambda i, j: i - j < 4 and (j <= i or in_one_image(i, j))},
        ),
        ({"alibi_slopes": SLOPES, "use_alibi_sqrt": True}, {"added": lambda i, j: -SLOPES * (i - j) ** 0.5}),
        ({"alibi_slopes": SLOPES, "causal": False}, {"causal": False, "added": lambda i, j: SLOPES * j}),
        ({"qq_bias": BIAS}, {"added": lambda i, j: among_queries(i, j, first=15 if i > 2 else 2)}),
    ],
)
def test_the_masks_and_biases_of_unified_attention(options, meaning, device):
    paged = Paged(device)
    assert_close(paged.unified(**moved(options, device)), paged.wanted(**meaning))


@pytest.mark.parametrize("options", FLASH_OPTIONS)
def test_flash_attn_varlen_func_over_pages(options, device):
    paged = Paged(device)
    args = paged.q, paged.k, paged.v, paged.cu_q, i32([0, 21, 24], device), 6, 21
    got = flash_attn_varlen_func(*args, **moved(options, device), block_table=paged.table)
    assert_close(got, paged.wanted(**{"causal": False} | options))


def test_what_is_lacking_or_malformed_is_refused():
    q, cu = half(2, 3, 4, 16), i32([0, 3])
    with pytest.raises(NotImplementedError, match="'kv_quant_mode'"):
        Paged("cpu").unified(kv_quant_mode=4)
    with pytest.raises(ValueError, match="needs 'k_scale_cache'"):
        Paged("cpu").unified(kv_quant_mode=2)
    with pytest.raises(ValueError, match="'dropout_p' is 1, expected at least 0 and less than 1"):
        flash_attn_func(q, q, q, 1)
    with pytest.raises(NotImplementedError, match="'dropout_p'"):
        flash_attn_varlen_func(q[0], q, q, cu, cu, 3, 3, 0.1, block_table=i32([[0]]))
    with pytest.raises(ValueError, match=r"'k' has shape \[3, 4, 16\], expected \[batch, token"):
        flash_attn_func(q, q[0], q)
    with pytest.raises(ValueError, match="need 'cache_seqlens'"):
        flash_attn_with_kvcache(q, q, q, q, q)


def test_no_value_is_read_on_the_host():
    """Meta tensors have none to read."""
    paged, scale = Paged("meta", torch.float8_e4m3fn), torch.ones(2, 2, device="meta")
    q, cache, angles = half(2, 3, 4, 32, device="meta"), paged.k.half(), half(32, 8, device="meta")
    paged.q = paged.q.to(paged.k.dtype)
    options = moved(IMAGES | WINDOW | {"causal": i32([1, 0])}, "meta")
    out = paged.unified(q_descale=scale, k_descale=scale, v_descale=scale, kv_quant_mode=1, **options)
    assert out.shape == paged.q.shape
    args = q, cache, cache, q[:, :, :2], q[:, :, :2], angles, angles, paged.lens
    assert flash_attn_with_kvcache(*args, block_table=paged.table).shape == q.shape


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
    assert namespace["y"].shape == (3, 32)
