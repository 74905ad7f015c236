"""What people type out of habit from Python, PyTorch, NumPy, Triton and CUDA, and what to write instead."""

import re

# Each is right as it stands, and keeps its digits wherever the function that it replaces does.
FORMULAS = {
    "square": "x * x",
    "reciprocal": "1 / x",
    "neg negative": "-x",
    "ln": "log(x)",
    "log10": "log(x) / log(10)",
    "exp10": "10.0 ** x",
    "fabs absolute": "abs(x)",
    "rint nearbyint": "round(x)",
    "trunc fix": "floor(x) if x >= 0 else ceil(x)",
    "frac": "x - (floor(x) if x >= 0 else ceil(x))",
    "sign sgn": "(x > 0) - (x < 0)",
    "isinf": "abs(x) == inf",
    "isfinite": "abs(x) < inf",
    "nan_to_num": "0 if isnan(x) else minimum(maximum(x, f32.min), f32.max)",
    "tan": "sin(x) / cos(x)",
    "sinh": "(expm1(x) - expm1(-x)) / 2",
    "cosh": "(exp(x) + exp(-x)) / 2",
    "atanh arctanh": "(log1p(x) - log1p(-x)) / 2",
    "expit": "sigmoid(x)",
    "logit": "log(x / (1 - x))",
    "relu": "maximum(x, 0)",
    "leaky_relu": "x if x > 0 else 0.01 * x",
    "elu": "x if x > 0 else expm1(x)",
    "silu swish": "x * sigmoid(x)",
    "gelu": "0.5 * x * (1 + erf(x / sqrt(2)))",
    "softplus": "maximum(x, 0) + log1p(exp(-abs(x)))",
    "logsigmoid log_sigmoid": "minimum(x, 0) - log1p(exp(-abs(x)))",
    "logaddexp": "a + log(2) if a == b else maximum(a, b) + log1p(exp(-abs(a - b)))",
    "xlogy": "0 if a == 0 else a * log(b)",
    "pow power": "a ** b",
    "add": "a + b",
    "sub subtract": "a - b",
    "mul multiply": "a * b",
    "div divide true_divide fdiv fdivide div_rn": "a / b",
    "floor_divide floordiv": "a // b",
    "remainder mod": "a % b",
    "fmod": "abs(a) % abs(b) * (1 if a >= 0 else -1)",
    "fmax": "a if a > b or isnan(b) else b",
    "fmin": "a if a < b or isnan(b) else b",
    "clamp_min": "maximum(a, b)",
    "clamp_max": "minimum(a, b)",
    "clamp clip": "minimum(maximum(x, lo), hi)",
    "fma": "a * b + c",
    "lerp": "a + c * (b - a)",
    "where select": "a if condition else b",
    "masked_fill": "value if mask else x",
    "logical_and": "a and b",
    "logical_or": "a or b",
    "logical_not": "not x",
    "cumsum cumulative_sum": "sum(j <= i: x[j])",
    "cumprod": "prod(j <= i: x[j])",
    "cummax": "max(j <= i: x[j])",
    "cummin": "min(j <= i: x[j])",
    "logcumsumexp": "logsumexp(j <= i: x[j])",
    "softmax": "exp(x[i] - max(k: x[k])) / sum(j: exp(x[j] - max(k: x[k])))",
    "log_softmax": "x[i] - logsumexp(k: x[k])",
    "amax": "max(k: x[k])",
    "amin": "min(k: x[k])",
    "avg average": "mean(k: x[k])",
    "product": "prod(k: x[k])",
    "count count_nonzero": "sum(k: x[k] != 0)",
    "nansum": "sum(k if not isnan(x[k]): x[k])",
    "norm vector_norm": "sqrt(sum(k: x[k] ** 2))",
    "flip": "x[N - 1 - i]",
}
_CAST = "a cast, such as f32(x) or T(x)"
_SIZE = "the name that the signature gives the size, such as N in x: f32[N]"
_ATTEND = "attend(j: score, value)"
_PHRASES = {
    "softmax": f"{_ATTEND} for attention's softmax times its values, or else {FORMULAS['softmax']}",
    "attention sdpa scaled_dot_product_attention flash_attn_func flex_attention": _ATTEND,
    "var variance": "mean(k: (x[k] - mean(j: x[j])) ** 2), times N / (N - 1) for PyTorch's default",
    "std": "sqrt(mean(k: (x[k] - mean(j: x[j])) ** 2)), times sqrt(N / (N - 1)) for PyTorch's default",
    "dot matmul mm bmm einsum linear": "the sum of products: sum(k: a[m, k] * b[k, n])",
    "to type type_as astype cast static_cast": _CAST,
    "view": "bitcast(x, i32) for the bits, or subscripts such as x[i // C, i % C] for another shape",
    "float_as_int float_as_uint reinterpret_cast": "bitcast(x, i32)",
    "int_as_float uint_as_float": "bitcast(x, f32)",
    "float2half": "f16(x)",
    "float2bfloat16": "bf16(x)",
    "half2float bfloat162float": "x alone, since a load widens to f32",
    "int": "a cast, such as i32(x), which rounds to nearest even; i32(floor(x)) rounds down",
    "len size shape numel": _SIZE,
    "topk kthvalue": "top(j: x[j], r) for the r-th greatest, and argtop(j: x[j], r) for its index",
    "sort argsort": "top(j: x[j], r) or argtop(j: x[j], r), with r over the whole row; negate x for ascending order",
    "rand rand_like random": "uniform(seed, m, n), with an i64 seed and the element's indices",
    "bernoulli dropout": "a mask: uniform(seed, m, n) < p, with an i64 seed and the element's indices",
    "range arange": "an index: i < hi or i in lo..hi",
    "T transpose trans permute": "the subscripts in the other order: x[n, m]",
    "reshape flatten": "subscripts such as x[i // C, i % C]",
    "unsqueeze expand expand_dims broadcast_to": "no index for that dimension: x[m, n] * w[n]",
    "gather index_select take": "a loaded subscript: x[ids[i]]",
    "scatter_add index_add atomic_add atomicAdd": "an equation with +=: y[ids[i]] += x[i]",
    "cat concat concatenate": "a choice: a[i] if i < N else b[i - N]",
    "load store": "subscripts, with no pointer or mask: y[i] = x[i]",
    "program_id threadIdx blockIdx": "an index such as i, which needs no declaration: y[i] = x[i]",
    **{name: f"{name}(k: x[k])" for name in ("sum", "mean", "prod", "argmax", "argmin", "any", "all", "logsumexp")},
    **{name: f"{name}(k: x[k]), or {name}imum(a, b) for two values" for name in ("max", "min")},
}
_TYPES = {
    "float32 fp32 float single": "f32",
    "float16 fp16 half": "f16",
    "bfloat16 bfloat nv_bfloat16": "bf16",
    "float8_e4m3fn float8e4nv fp8_e4m3": "e4m3",
    "float8_e5m2 float8e5 fp8_e5m2": "e5m2",
    "int8 char": "i8",
    "uint8 byte": "u8",
    "int16 short": "i16",
    "uint16": "u16",
    "int32": "i32",
    "uint32 uint unsigned": "u32",
    "int64 long size_t": "i64",
    "bool int1 boolean": "bool",
}
_MISSING_TYPES = {
    "f64 float64 fp64 double": "there are no 64-bit floats: write f32, in which all floats are worked out",
    "u64 uint64": "there is no unsigned 64-bit type: write i64, or u32 if the values fit",
    "i4 u4 int4 uint4": "pack 4-bit values in u8, and unpack them: w[k // 2] >> 4 * (k % 2) & 15",
}
_VALUES = {
    "True": "true",
    "False": "false",
    "None": "a ?? b to say what an absent argument counts as",
    "pi PI M_PI": "pi",
    "inf Inf INF INFINITY infinity": "inf",
    "nan NaN NAN": "inf - inf for a NaN, and isnan(x) to test for one",
    "FLT_MAX": "f32.max",
    "INT_MAX": "i32.max",
    "INT_MIN": "i32.min",
}
_MODULES = ("torch", "np", "numpy", "jnp", "math", "tl", "triton", "F", "nn", "libdevice", "std")

_MEMBER = re.compile(r"(?P<owner>\w*)(?P<path>(?:(?:\.|::)[^\W\d]\w*)+)")
# Patterns at the token that does not fit.
_SYNTAX = {
    r"(?<=&)&": "write 'and'",
    r"(?<=\|)\|": "write 'or'",
    r"(?<=\bif )": "there is no if statement: write a if c else b, or put equations under for i if c:",
    r"(?<=\breturn )": "there is no return: name the outputs after '->', and give each an equation, y[i] = ...",
    r"(?<=\])\[": "put all the subscripts in one pair of brackets: x[m, n]",
    r"(?<=\[):|(?<=, ):|\.\.\.": "there are no slices; name an index for each dimension",
    r"[-*/]=": "an equation has = or +=",
    r"// ?[^\W\d]|/\*": "a comment starts with #",
    r"(?<=[\d.])(?:[fFhH]|[uU]?[lL]{0,2})\b(?<=[^\W\d])": "write the number with no suffix, as in 1e-6",
    r"\?[^?\n]+:": "write a if c else b",
    r"(?<=\bdim)=|(?<=\baxis)=|(?<=\bkeepdim)=": "a reducer names its index: sum(k: x[m, k])",
    r"(?<=\bcausal)=|(?<=\bis_causal)=|(?<=mask)=": "a mask is the reducer's condition: attend(j if j <= i: ...)",
    r"(?<=\bmin)=|(?<=\bmax)=": "write minimum(maximum(x, lo), hi)",
    r"for\b[^\n:]*[)\]]\s*(?:\n|$|[-+*/])": "a reducer names its index first: sum(k < K: x[k])",
    r"is\s+(?:not\s+)?None": f"write {_VALUES['None']}",
    r"(?<=\bfloat\()[\"'][-+]?inf": "write inf, or -inf",
    r"(?:(?<=\(float\))|(?<=\(int\))|(?<=\(float\) )|(?<=\(int\) ))\w": f"write {_CAST}",
}
# Patterns of a line up to the token that does not fit, and of the rest of it. They come before those above.
_LINES = {
    (r"", r"(const |let )?\w+ *=[^=]"): "a file has no constants: write def eps() = 1e-6, or add a parameter",
    (r"def \w+\([\w, ]*", r":"): "a def's parameters have no types; start a kernel with the word 'kernel'",
    (r"def \w+\([\w, ]*", r"="): "a def's parameters have no defaults",
    (r"def \w+\([\w, ]*\) *", r":"): "a def is one expression: def silu(x) = x * sigmoid(x)",
    (r"kernel \w+ *<\w+", r"[>,]"): "say which types it may be: <T: float>",
    (r".*\) *-> *", r"\w+ *[:\[]"): "name each output, in brackets: -> (y: f32[N])",
    (r".*[(, ]out +", r"\w+ *:"): "outputs follow the parameters: -> (y: f32[N]); to update a tensor, mark it inout",
    (r".*: *tl", r"\.constexpr"): "write an option, such as const causal = true; tile sizes need none",
    (r".*\bconst \w+ *", r":"): "a const takes the type of its default: const K = 4",
    (r".*\w: *\w+\[", r"\.\.\., *[A-Z]"): "write [*M, N] for any number of leading dimensions",
    (r"\s+let \w+ *", r":"): "a let has no type; to round a value, cast it: f16(x)",
    (r"\s+grad +", r"\w"): "write grad and the kernel's name on a line of their own, with no indent",
    (r".*\.\.\w+", r"\.\."): "a range has no step: write i < N // 2, and the subscript 2 * i",
    (r"[^#]*[-+*/] *", r"$"): "put the expression in brackets to continue it on the next line",
    (r"workload \w+ *", r":"): "give it a label after the kernel's name: workload NAME LABEL:",
    (r"\s+[\w.]+ *(=|in) *", r"\[\d"): "list the values in braces: M in {1, 16}",
    (r"grad \w+(\([\w, ]*\)| *-> *)?", r":|$|\w"): "write grad NAME, or for some inputs only, grad NAME -> (x, w)",
}


def _find(table: dict[str, str], name: str) -> str | None:
    return next((advice for names, advice in table.items() if name in names.split()), None)


def for_function(name: str, known: tuple[str, ...] = ()) -> str | None:
    """A hint for an unknown function. CUDA's `__expf` and PyTorch's `clamp_` count as `exp` and `clamp`."""
    bare = name.strip("_")
    for each in (bare, bare.removesuffix("_rn"), bare.removesuffix("_rn").removesuffix("f")):
        if advice := _find(_PHRASES, each) or _find(FORMULAS, each):
            return f"write {advice}"
        if each in known or (each := _find(_TYPES, each) or ""):
            return f"write {each}(x)"
    return _find(_MISSING_TYPES, bare)


def for_type(name: str) -> str | None:
    bare = name.strip("_")
    own = _find(_TYPES, bare) or _find(_TYPES, bare.removesuffix("_t"))
    return f"write {own}" if own else _find(_MISSING_TYPES, bare.removesuffix("_t"))


def for_value(name: str) -> str | None:
    advice = _find(_VALUES, name)
    return advice and f"write {advice}"


def for_member(owner: str, member: str, is_called: bool) -> str | None:
    """A hint for `torch.rsqrt(x)`, `x.to(f32)`, `math.pi` and `x.shape`."""
    if not is_called and (advice := for_value(member) or for_type(member)):
        return advice
    if advice := for_function(owner if owner in ("threadIdx", "blockIdx") else member):
        return advice
    if not is_called:
        return None
    return f"write {member}(x), with no module" if owner in _MODULES else f"there are no methods: write {member}(x)"


def for_syntax(text: str, at: int) -> str | None:
    """A hint for an unexpected token."""
    line_start = text.rfind("\n", 0, at) + 1
    line = text[line_start : at + 200].partition("\n")[0]
    before, rest = line[: at - line_start], line[at - line_start :]
    for (start, following), hint in _LINES.items():
        if re.match(following, rest) and re.fullmatch(start, before):
            return hint
    for found in _MEMBER.finditer(line):
        if found.start() < at - line_start <= found.end() or found.start("path") == at - line_start:
            member = re.split(r"\.|::", found["path"])[-1]
            if advice := for_member(found["owner"], member, line[found.end() :].startswith("(")):
                return advice
    return next((hint for pattern, hint in _SYNTAX.items() if re.compile(pattern).match(text, at)), None)
