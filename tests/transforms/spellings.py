"""Real kernels, each in several spellings of one meaning. In a body, `;` ends a line and `>` indents the next."""

from typing import NamedTuple


class Family(NamedTuple):
    signature: str
    sizes: str  # as a workload's lines
    bodies: tuple

    def spec(self, body):
        lines = (line.strip() for line in body.replace("\n", " ").split(";"))
        indented = "".join(f"    {'    ' * (len(each) - len(each.lstrip('>')))}{each.lstrip('>')}\n" for each in lines)
        workload = "".join(f"    {line}\n" for line in self.sizes.split(", "))
        return f"def silu(x) = x * sigmoid(x)\nkernel f{self.signature}:\n{indented}workload f usual:\n{workload}"


FAMILIES = {}


def family(name, signature, sizes, *bodies):
    FAMILIES[name] = Family(signature, sizes, bodies)


family(
    "rms_norm",
    "(x: bf16[M, N], w: bf16[N]) -> (y: bf16[M, N])",
    "M = 4096, N = 4096",
    "y[m, n] = x[m, n] * rsqrt(mean(n: x[m, n] ** 2) + 1e-6) * w[n]",
    "y[m, n] = w[n] * x[m, n] / sqrt(sum(k: x[m, k] * x[m, k]) / N + 1e-6)",
    "for m < M:; >y[m, n] = x[m, n] * w[n] * (1e-6 + sum(j < N: x[m, j] ** 2 / N)) ** -0.5",
    "for n, m:; >let r = 1 / sqrt(mean(n: x[m, n] ** 2.0) + 1e-6); >y[m, n] += r * x[m, n] * w[n]",
    "let r[i] = rsqrt(mean(k: x[i, k] * x[i, k]) + 1e-6); y[m, n] = x[m, n] * r[m] * w[n]",
)
family(
    "layer_norm",
    "(x: bf16[M, N]) -> (y: bf16[M, N], mu: f32[M])",
    "M = 8192, N = 768",
    "let c = x[m, n] - mean(n: x[m, n]); y[m, n] = c * rsqrt(mean(n: c * c) + 1e-5); mu[m] = mean(n: x[m, n])",
    """mu[m] = mean(j: x[m, j]); let var = mean(k: (x[m, k] - mean(j: x[m, j])) ** 2);
    y[m, n] = (x[m, n] - mean(l: x[m, l])) / sqrt(var + 1e-5)""",
    """let c[i] = x[m, i] - sum(i: x[m, i]) / N; y[m, n] = c[n] / sqrt(sum(k: c[k] ** 2) / N + 1e-5);
    mu[m] = sum(n: x[m, n]) / N""",
)
family(
    "softmax",
    "(x: bf16[M, N]) -> (y: bf16[M, N])",
    "M = 4096, N = 4096",
    "let e = exp(x[m, n] - max(n: x[m, n])); y[m, n] = e / sum(n: e)",
    "y[m, i] = exp(x[m, i] - max(k: x[m, k])) / sum(j: exp(x[m, j] - max(k: x[m, k])))",
    "y[m, n] = exp(x[m, n] - logsumexp(k: x[m, k]))",
)
family(
    "log_partition",
    "(x: bf16[M, N]) -> (y: f32[M])",
    "M = 2048, N = 50257",
    "y[m] = logsumexp(n: x[m, n])",
    "let top = max(k: x[m, k]); y[m] = top + log(sum(n: exp(x[m, n] - top)))",
)
family(
    "causal_softmax",
    "(x: bf16[B, L, L]) -> (y: bf16[B, L, L])",
    "B = 32, L = 2048",
    "for i, j <= i:; >y[b, i, j] = exp(x[b, i, j] - logsumexp(j <= i: x[b, i, j]))",
    "for b, i, j if i >= j:; >y[b, i, j] = exp(x[b, i, j] - logsumexp(k if not k > i: x[b, i, k]))",
    "y[b, i, j] = exp(x[b, i, j] - logsumexp(j: x[b, i, j] if j < i + 1 else -inf)) if j <= i else 0",
    "for j, i in j..L:; >y[b, i, j] = exp(x[b, i, j] - logsumexp(k < i + 1: x[b, i, k]))",
)
family(
    "masked_pool",
    "(x: bf16[B, L, D], lens: i32[B] in 0..L + 1) -> (y: bf16[B, D])",
    "B = 64, L = 512, D = 1024",
    "y[b, d] = sum(t < minimum(L, lens[b]): x[b, t, d])",
    "y[b, d] = sum(t if t < lens[b]: x[b, t, d])",
    "y[b, d] = sum(t: x[b, t, d] if lens[b] > t else 0)",
    "y[b, d] = sum(t: 0 if t >= lens[b] else x[b, t, d])",
    "for b, t if t < lens[b]:; >y[b, d] += x[b, t, d]",
)
family(
    "count_hits",
    "(x: i32[B, L], lens: i32[B] in 0..L + 1) -> (y: i32[B])",
    "B = 4096, L = 2048",
    "y[b] = sum(t if t < lens[b]: x[b, t] > 0)",
    "y[b] = sum(t: (t < lens[b]) * (x[b, t] > 0))",
    "y[b] = sum(t: (x[b, t] > 0) * (1 if t < lens[b] else 0))",
)
family(
    "segment_sum",
    "(x: bf16[N, D], cu: i32[B + 1] splits N) -> (y: bf16[B, D])",
    "B = 256, N = 65536, D = 1024",
    "y[b, d] = sum(t in cu[b]..cu[b + 1]: x[t, d])",
    "y[b, d] = sum(t < cu[b + 1] - cu[b]: x[cu[b] + t, d])",
    "y[b, d] = sum(t if cu[b] <= t < cu[1 + b]: x[t, d])",
    "y[b, d] = sum(t: x[t, d] if t >= cu[b] and cu[b + 1] > t else 0)",
    "for b, t in cu[b]..cu[b + 1]:; >y[b, d] += x[t, d]",
)
family(
    "add_positions",
    "(x: bf16[N, D], table: bf16[N, D], cu: i32[B + 1] splits N) -> (y: bf16[N, D])",
    "B = 16, N = 16384, D = 1024",
    "for b < B, t in cu[b]..cu[b + 1]:; >y[t, d] = x[t, d] + table[t - cu[b], d]",
    "for b < B, t < cu[b + 1] - cu[b], d:; >y[cu[b] + t, d] = table[t, d] + x[t + cu[b], d]",
    "for b < B if cu[b] <= t < cu[b + 1]:; >y[t, d] += x[t, d] + table[t - cu[b], d]",
    "for b < B, t if cu[b] <= t < cu[b + 1]:; >y[t, d] = x[t, d] + table[t - cu[b], d]",
    "for d:; >for b < B:; >>for t in cu[b]..cu[b + 1]:; >>>y[t, d] = x[t, d] + table[t - cu[b], d]",
)
family(
    "mean_square_error",
    "(x: bf16[M, N], z: bf16[M, N]) -> (y: f32[])",
    "M = 8192, N = 1024",
    "y = mean(m, n: (x[m, n] - z[m, n]) ** 2)",
    "y = sum(n, m: (x[m, n] - z[m, n]) * (x[m, n] - z[m, n])) / (M * N)",
    "y = mean(m: mean(n: (x[m, n] - z[m, n]) ** 2))",
    "y = sum(n: sum(m: (x[m, n] - z[m, n]) ** 2 / M)) / N",
    "y += (x[m, n] - z[m, n]) ** 2 / (M * N)",
)
family(
    "channel_max",
    "(x: bf16[B, C, H, W]) -> (y: f32[C])",
    "B = 32, C = 256, H = 56, W = 56",
    "y[c] = max(b, h, w: x[b, c, h, w])",
    "y[c] = max(w, b, h: x[b, c, h, w])",
    "y[c] = max(b: max(w: max(h: x[b, c, h, w])))",
)
family(
    "outer_scale",
    "(x: bf16[M, K], s: f32[N]) -> (y: f32[M, N])",
    "M = 4096, K = 4096, N = 64",
    "y[m, n] = -sum(k: x[m, k]) / s[n]",
    "y[m, n] = sum(k: -x[m, k] / s[n])",
)
family(
    "group_quant",
    "(x: bf16[M, G * 128]) -> (y: e4m3[M, G * 128])",
    "M = 4096, G = 56",
    "for g < G, i < 128:; >y[m, g * 128 + i] = x[m, g * 128 + i] / max(i < 128: abs(x[m, g * 128 + i]))",
    "y[m, n] = x[m, n] / max(i < 128: abs(x[m, n // 128 * 128 + i]))",
    "y[m, n] = x[m, n] / max(i in n - n % 128..n - n % 128 + 128: abs(x[m, i]))",
)
family(
    "dequantise",
    "(x: i8[M, G * 128], s: f32[M, G]) -> (y: bf16[M, G * 128])",
    "M = 4096, G = 56",
    "y[m, n] = x[m, n] * s[m, n // 128]",
    "for g, n < 128:; >y[m, 128 * g + n] = x[m, g * 128 + n] * s[m, g]",
)
family(
    "rotation",
    "(x: bf16[T, H, 2 * R], c: f32[T, R], s: f32[T, R]) -> (y: bf16[T, H, 2 * R])",
    "T = 8192, H = 32, R = 64",
    """for i < R:; >y[t, h, i] = x[t, h, i] * c[t, i] - x[t, h, R + i] * s[t, i];
    >y[t, h, R + i] = x[t, h, R + i] * c[t, i] + x[t, h, i] * s[t, i]""",
    """for h, i < R, t:; >y[t, h, i + R] = s[t, i] * x[t, h, i] + x[t, h, i + R] * c[t, i];
    >y[t, h, i] = c[t, i] * x[t, h, i] - x[t, h, R + i] * s[t, i]""",
)
family(
    "padded_norm",
    "(x: bf16[B, L, D], lens: i32[B] in 0..L + 1) -> (y: bf16[B, L, D])",
    "B = 16, L = 1024, D = 1024",
    "for b, t if t < lens[b]:; >y[b, t, d] = x[b, t, d] * rsqrt(sum(d: x[b, t, d] ** 2))",
    "for b, t < minimum(lens[b], L):; >y[b, t, d] = x[b, t, d] * rsqrt(sum(d: x[b, t, d] ** 2))",
    "y[b, t, d] = x[b, t, d] * rsqrt(sum(d: x[b, t, d] ** 2)) if t < lens[b] else 0",
)
family(
    "depthwise",
    "(x: bf16[B, L, C], w: bf16[4, C]) -> (y: bf16[B, L, C])",
    "B = 8, L = 2048, C = 4096",
    "y[b, t, c] = sum(j if t - j >= 0: w[j, c] * x[b, t - j, c])",
    "y[b, t, c] = sum(j < minimum(4, t + 1): x[b, t - j, c] * w[j, c])",
    "y[b, t, c] = sum(j: x[b, t - j, c] * w[j, c] if j <= t else 0)",
)
family(
    "moving_average",
    "(x: bf16[B, L]) -> (y: bf16[B, L])",
    "B = 64, L = 65536",
    "y[b, t] = sum(j < 16 if t + j >= 15: x[b, t + j - 15])",
    "y[b, t] = sum(j in maximum(t - 15, 0)..t + 1: x[b, j])",
    "y[b, t] = sum(j if t - 16 < j <= t: x[b, j])",
)
family(
    "append",
    "(x: bf16[B, S, D], at: i32[B] in 0..1, inout cache: bf16[B, L, D])",
    "B = 64, S = 8, L = 4096, D = 1024",
    "cache[b, at[b] + t, d] = x[b, t, d]",
    "for b, t in at[b]..at[b] + S:; >cache[b, t, d] = x[b, t - at[b], d]",
)
family(
    "linear",
    "(x: bf16[M, K], w: bf16[N, K], s: f32[N], bias: bf16[N]) -> (y: bf16[M, N])",
    "M = 2048, K = 4096, N = 6144",
    "y[m, n] = bias[n] - sum(k: x[m, k] * w[n, k]) / s[n]",
    "for n, m:; >y[m, n] = sum(k: w[n, k] / s[n] * -x[m, k]) + bias[n]",
    "y[m, n] += -w[n, k] * x[m, k] / s[n]; y[m, n] += bias[n]",
)
family(
    "smoothed_linear",
    "(x: bf16[M, K], g: bf16[K], w: bf16[N, K]) -> (y: bf16[M, N])",
    "M = 256, K = 4096, N = 6144",
    "y[m, n] = sum(k: x[m, k] * g[k] * w[n, k])",
    "y[m, n] = sum(k: w[n, k] * g[k] * x[m, k])",
    "y[m, n] = sum(k: g[k] * (w[n, k] * x[m, k]))",
)
family(
    "swiglu",
    "(x: bf16[M, K], a: bf16[N, K], b: bf16[N, K]) -> (y: bf16[M, N])",
    "M = 2048, K = 4096, N = 14336",
    "y[m, n] = silu(sum(k: x[m, k] * a[n, k])) * sum(k: x[m, k] * b[n, k])",
    "y[m, n] = sum(j: b[n, j] * x[m, j]) * sum(k: a[n, k] * x[m, k]) * sigmoid(sum(l: x[m, l] * a[n, l]))",
)
family(
    "normed_linear",
    "(x: bf16[M, K], w: bf16[N, K]) -> (y: bf16[M, N])",
    "M = 4096, K = 4096, N = 6144",
    "y[m, n] = sum(k: bf16(x[m, k] * rsqrt(mean(k: x[m, k] ** 2))) * w[n, k])",
    "y[m, n] = sum(k: w[n, k] * bf16(x[m, k] / sqrt(sum(j: x[m, j] * x[m, j]) / K)))",
)
family(
    "lora",
    "(x: bf16[M, K], down: bf16[R, K], up: bf16[N, R]) -> (y: bf16[M, N])",
    "M = 2048, K = 4096, N = 4096, R = 16",
    "y[m, n] = sum(r: sum(k: x[m, k] * down[r, k]) * up[n, r])",
    "y[m, n] = sum(k, r: x[m, k] * down[r, k] * up[n, r])",
    "y[m, n] = sum(k: sum(r: up[n, r] * down[r, k] * x[m, k]))",
    "y[m, n] += up[n, r] * x[m, k] * down[r, k]",
)
family(
    "block_scaled",
    "(x: e4m3[M, G, 128], w: e4m3[N, G, 128], a: f32[M, G], b: f32[N, G]) -> (y: bf16[M, N])",
    "M = 2048, G = 56, N = 4096",
    "y[m, n] = sum(g: a[m, g] * b[n, g] * sum(i: x[m, g, i] * w[n, g, i]))",
    "y[m, n] = sum(g, i: a[m, g] * x[m, g, i] * b[n, g] * w[n, g, i])",
    "y[m, n] = sum(i: sum(g: w[n, g, i] * b[n, g] * x[m, g, i] * a[m, g]))",
)
family(
    "output_projection",
    "(x: bf16[M, H, D], w: bf16[N, H, D]) -> (y: bf16[M, N])",
    "M = 2048, H = 32, D = 128, N = 4096",
    "y[m, n] = sum(h, d: x[m, h, d] * w[n, h, d])",
    "y[m, n] = sum(d, h: w[n, h, d] * x[m, h, d])",
    "y[m, n] = sum(h: sum(d: x[m, h, d] * w[n, h, d]))",
    "y[m, n] = sum(d: sum(h: x[m, h, d] * w[n, h, d]))",
)
family(
    "convolution",
    "(x: bf16[B, L, C], w: bf16[O, K, C]) -> (y: bf16[B, L, O])",
    "B = 16, L = 3000, C = 1280, O = 1280, K = 3",
    "y[b, i, o] = sum(k, c if 0 <= i + k - 1 < L: x[b, i + k - 1, c] * w[o, k, c])",
    "y[b, i, o] = sum(k if 1 <= i + k <= L: sum(c: w[o, k, c] * x[b, i - 1 + k, c]))",
    "y[b, i, o] = sum(c, k in maximum(0, 1 - i)..minimum(K, L + 1 - i): x[b, i + k - 1, c] * w[o, k, c])",
    "y[b, i, o] = sum(c, k: x[b, i + k - 1, c] * w[o, k, c] if 0 <= i + k - 1 < L else 0)",
    "y[b, i, o] = sum(j in maximum(i - 1, 0)..minimum(i + K - 1, L), c: x[b, j, c] * w[o, j - i + 1, c])",
)
family(
    "gram_triangle",
    "(x: bf16[L, K]) -> (y: f32[L, L])",
    "L = 4096, K = 1024",
    "for i, j if j <= i:; >y[i, j] = sum(k: x[i, k] * x[j, k])",
    "for i, j <= i:; >y[i, j] = sum(k: x[i, k] * x[j, k])",
    "for j, i in j..L:; >y[i, j] = sum(k: x[j, k] * x[i, k])",
    "y[i, j] = 0 if j > i else sum(k: x[i, k] * x[j, k])",
)
family(
    "triangular_product",
    "(a: bf16[L, L], x: bf16[L, D]) -> (y: bf16[L, D])",
    "L = 4096, D = 1024",
    "y[i, d] = sum(j <= i: a[i, j] * x[j, d])",
    "y[i, d] = sum(j if i >= j: x[j, d] * a[i, j])",
    "y[i, d] = sum(j: a[i, j] * x[j, d] if j < i + 1 else 0)",
)
family(
    "banded_product",
    FAMILIES["triangular_product"].signature,
    "L = 4096, D = 1024",
    "y[i, d] = sum(j in maximum(i - 511, 0)..i + 1: a[i, j] * x[j, d])",
    "y[i, d] = sum(j if 0 <= i - j < 512: a[i, j] * x[j, d])",
)
family(
    "experts",
    """(x: bf16[M, K], w: bf16[E, N, K], ids: i32[P] in 0..M + 1 unique, expert: i32[P / 64] in 0..E, n_rows: i32[])
    -> (y: bf16[M, N])""".replace("\n", ""),
    "M = 8192, K = 2048, N = 768, E = 128, P = 16384",
    "for p if p < n_rows and ids[p] < M:; >y[ids[p], n] = sum(k: x[ids[p], k] * w[expert[p // 64], n, k])",
    "for p < minimum(n_rows, P) if ids[p] < M:; >y[ids[p], n] = sum(k: w[expert[p // 64], n, k] * x[ids[p], k])",
)
family(
    "expert_blocks",
    "(x: bf16[M, K], w: bf16[E, N, K], ids: i32[P] in 0..M, expert: i32[P / 64] in 0..E, used: i32[] in 0..2) "
    "-> (y: bf16[P, N])",
    "M = 8192, K = 2048, N = 768, E = 128, P = 16384",
    "for p if p // 64 < used:; >y[p, n] = sum(k: x[ids[p], k] * w[expert[p // 64], n, k])",
    "for z < used, p < 64:; >y[64 * z + p, n] = sum(k: x[ids[64 * z + p], k] * w[expert[z], n, k])",
)
family(
    "grouped_linear",
    "(x: bf16[P, K], w: bf16[E, N, K], cu: i32[E + 1] splits P) -> (y: bf16[P, N])",
    "P = 8192, K = 2048, N = 1536, E = 64",
    "for e, p in cu[e]..cu[e + 1]:; >y[p, n] = sum(k: x[p, k] * w[e, n, k])",
    "for e, n, p < cu[e + 1] - cu[e]:; >y[cu[e] + p, n] = sum(k: x[cu[e] + p, k] * w[e, n, k])",
)
family(
    "lm_head_partition",
    "(x: bf16[M, K], w: bf16[V, K]) -> (y: f32[M])",
    "M = 4096, K = 4096, V = 128256",
    "y[m] = logsumexp(v: sum(k: x[m, k] * w[v, k]))",
    "let z[v] = sum(k: w[v, k] * x[m, k]); y[m] = logsumexp(v: z[v])",
)
_HEADS = "(q: bf16[B, G * R, L, D], k: bf16[B, G, L, D], v: bf16[B, G, L, D]) -> (o: bf16[B, G * R, L, D])"
_SCORE = "let s = sum(d: q[b, h, i, d] * k[b, h // R, j, d]) / sqrt(D); let u = v[b, h // R, j, e]"
family(
    "causal_attention",
    _HEADS,
    "B = 4, G = 8, R = 4, L = 2048, D = 128",
    f"{_SCORE}; o[b, h, i, e] = attend(j <= i: s, u)",
    f"{_SCORE}; o[b, h, i, e] = attend(j if i >= j: s, u)",
    f"{_SCORE}; for e, i, h, b:; >o[b, h, i, e] = attend(j if not j > i: s, u)",
    f"{_SCORE}; o[b, h, i, e] = attend(j: s if j < i + 1 else -inf, u)",
    f"{_SCORE}; o[b, h, i, e] = attend(j: s + (-inf if j > i else 0), u)",
    "o[b, h, i, d] = attend(j <= i: sum(d: k[b, h // R, j, d] * (q[b, h, i, d] * D ** -0.5)), v[b, h // R, j, d])",
    """for g, r < R:; >let h = g * R + r;
    >o[b, h, i, e] = attend(j <= i: rsqrt(D) * sum(d: q[b, h, i, d] * k[b, g, j, d]), v[b, g, j, e])""",
)
family(
    "written_out_attention",
    _HEADS,
    "B = 4, G = 8, R = 4, L = 2048, D = 128",
    f"{_SCORE}; let p = exp(s - max(j <= i: s)); o[b, h, i, e] = sum(j <= i: p * u) / sum(j <= i: p)",
    f"{_SCORE}; let p = exp(s - max(j <= i: s)); o[b, h, i, e] = sum(j <= i: p / sum(j <= i: p) * u)",
    f"{_SCORE}; o[b, h, i, e] = sum(j <= i: u * exp(s - logsumexp(j <= i: s)))",
    f"{_SCORE}; let z = s if j <= i else -inf; let p = exp(z - max(j: z)); o[b, h, i, e] = sum(j: p * u) / sum(j: p)",
    """let s[j] = sum(d: q[b, h, i, d] * k[b, h // R, j, d]) / sqrt(D); let p[j] = exp(s[j] - max(l <= i: s[l]));
    o[b, h, i, e] = sum(j if j <= i: v[b, h // R, j, e] * p[j] / sum(n <= i: p[n]))""",
)
family(
    "window_attention",
    _HEADS,
    "B = 1, G = 8, R = 4, L = 16384, D = 128",
    f"{_SCORE}; o[b, h, i, e] = attend(j if i - 1024 < j <= i: s, u)",
    f"{_SCORE}; o[b, h, i, e] = attend(j in maximum(0, i - 1023)..i + 1: s, u)",
    f"{_SCORE}; o[b, h, i, e] = attend(j <= i if i - j < 1024: s, u)",
)
_PACKED = "(q: bf16[N, H, D], k: bf16[N, H, D], v: bf16[N, H, D], cu: i32[B + 1] splits N) -> (o: bf16[N, H, D])"
_DOT = "let s[t, j] = sum(d: q[t, h, d] * k[j, h, d]) * 0.125"
family(
    "packed_attention",
    _PACKED,
    "B = 8, N = 16384, H = 16, D = 64",
    f"{_DOT}; for b < B, t in cu[b]..cu[b + 1]:; >o[t, h, e] = attend(j in cu[b]..t + 1: s[t, j], v[j, h, e])",
    f"{_DOT}; for b < B, t in cu[b]..cu[b + 1]:; >o[t, h, e] = attend(j if cu[b] <= j <= t: s[t, j], v[j, h, e])",
    f"""{_DOT}; for b < B, t in cu[b]..cu[b + 1]:;
    >o[t, h, e] = attend(j in cu[b]..cu[b + 1] if j <= t: s[t, j], v[j, h, e])""",
    f"""{_DOT}; for b < B, h, t < cu[b + 1] - cu[b]:;
    >o[cu[b] + t, h, e] = attend(j <= t: s[cu[b] + t, cu[b] + j], v[cu[b] + j, h, e])""",
)
_SCORED = "let s = sum(d: q[b, h, i, d] * k[b, h, j, d]); let u = v[b, h, j, e]"
family(
    "padded_attention",
    "(q: bf16[B, H, L, D], k: bf16[B, H, L, D], v: bf16[B, H, L, D], n: i32[B] in 0..L + 1) -> (o: bf16[B, H, L, D])",
    "B = 16, H = 12, L = 512, D = 64",
    f"{_SCORED}; for b, i < minimum(L, n[b]):; >o[b, h, i, e] = attend(j < minimum(L, n[b]): s, u)",
    f"{_SCORED}; for b, i if i < n[b]:; >o[b, h, i, e] = attend(j if j < n[b]: s, u)",
    f"{_SCORED}; o[b, h, i, e] = attend(j: s if j < n[b] else -inf, u) if i < n[b] else 0",
)
family(
    "padded_causal_attention",
    FAMILIES["padded_attention"].signature,
    "B = 8, H = 32, L = 2048, D = 128",
    f"{_SCORED}; for b, i < n[b]:; >o[b, h, i, e] = attend(j <= i: s, u)",
    f"{_SCORED}; for i, b if n[b] > i:; >o[b, h, i, e] = attend(j if j <= i: s, u)",
    f"{_SCORED}; o[b, h, i, e] = 0 if i >= n[b] else attend(j <= i: s, u)",
)
family(
    "key_gradient",
    "(q: bf16[H, L, D], k: bf16[H, L, D], g: bf16[H, L, D]) -> (dv: bf16[H, L, D])",
    "H = 32, L = 4096, D = 128",
    "let p = bf16(sigmoid(sum(d: q[h, i, d] * k[h, j, d]))); dv[h, j, e] = sum(i in j..L: p * g[h, i, e])",
    "let p = bf16(sigmoid(sum(d: q[h, i, d] * k[h, j, d]))); dv[h, j, e] = sum(i if j <= i: g[h, i, e] * p)",
    "let p = bf16(sigmoid(sum(d: q[h, i, d] * k[h, j, d]))); for i, j <= i:; >dv[h, j, e] += p * g[h, i, e]",
)
family(
    "attention_pool",
    "(z: f32[B, L], x: bf16[B, L, D]) -> (y: bf16[B, D])",
    "B = 64, L = 4096, D = 1024",
    "y[b, d] = attend(t: z[b, t], x[b, t, d])",
    "let p = exp(z[b, t] - max(t: z[b, t])); y[b, d] = sum(t: p * x[b, t, d]) / sum(t: p)",
    "y[b, d] = sum(t: exp(z[b, t] - logsumexp(u: z[b, u])) * x[b, t, d])",
)
