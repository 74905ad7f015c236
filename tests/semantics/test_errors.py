"""One case for each message. `$` marks where the caret belongs."""

import pytest

from kdsl.diagnostics import SpecError
from kdsl.semantics import load_text
from tests.syntax.faults import KERNEL, assert_fault


def signature(parameters: str, outputs: str = "y: f32[]", types: str = "") -> str:
    return f"kernel f{types}({parameters}) -> ({outputs}):\n    y = 0"


def body(*lines: str) -> str:
    head = (
        "kernel f<T: half>(x: T[N], a: f32[M, N], id: i32[N], cu: i32[M + 1], bias: f32[N]?, cap: f32?, s: f32 = 1, "
        "const act in {exp, sin} = exp, const bits = 2) -> (y: f32[N]):"
    )
    return "\n    ".join((head, *lines))


def heads(queries: str, keys: str) -> str:
    head = f"kernel f(q: f32[{queries}], k: f32[{keys}, L], v: f32[L]) -> (o: f32[{queries}]):"
    return f"{head}\n    o[h] = attend(j: q[h] * k[$h, j], v[j])"


def block(head: str, *lines: str) -> str:
    kernel = (
        "kernel f<T: half>(x: T[2 * N], id: i32[N], cu: i32[N], w: f32[N / 2]?, const on = true) -> (y: f32[N]):\n"
        "    require N < 100\n    y[i] = id[i]\n"
    )
    return kernel + "\n    ".join((head, *lines))


def grad(line: str, parameters: str = "dy: f32[N], x: f32[N]", outputs: str = "dx: f32[N]") -> str:
    forward = "kernel f(x: f32[N], id: i32[N], s: f32 = 1) -> (y: f32[N]):\n    y[i] = x[i]\n"
    return f"{forward}kernel g({parameters}) -> ({outputs}):\n    dx[i] = 1\n{line}"


SIGNATURES = [
    (signature("x: f32[N], $x: f32"), "two parameters named 'x'", "rename"),
    (signature("lambda: f32, $lambda_: f32"), "two parameters named 'lambda_'", "rename"),
    (signature("x: f32[$lambda], lambda_: f32"), "two parameters or sizes", "rename"),
    (signature("$x\u00bd: f32"), "cannot be a name", "letters"),
    (signature("x: $fp16[N]"), "unknown type 'fp16'", "write f16"),
    (signature("x: $bf61[N]"), "unknown type 'bf61'", "did you mean 'bf16'"),
    (signature("x: T[N]", types="<T: $number>"), "unknown type 'number'", "the types are"),
    (signature("x: $float[N]"), "class of types", "<T: float>"),
    (signature("eps: $float = 1e-6"), "a scalar has one type", "write f32"),
    (signature("x: $T[N]"), "unknown type 'T'", "<T: float>"),
    (signature("x: f32[N]", types="<$f16: half>"), "already a type", "another name"),
    (signature("x: f32[N]", types="<$T: half>"), "no tensor argument binds", "const T in"),
    (signature("x: f32[$G * R]"), "size 'G' cannot be solved", "const"),
    (signature("x: f32[cdiv($N, 2)]"), "size 'N' cannot be solved", "only unknown"),
    (signature("x: f32[N]", "y: f32[$P]"), "size 'P' is not known", "const P"),
    (signature("n: i32, x: f32[$n]"), "only sizes and options", "const n"),
    (signature("x: f32[N], w: f32[N / $0]"), "division by zero", "something else"),
    (signature("x: f32[$7 / 2]"), "not a whole number", "exact"),
    (signature("x: f32[$2 ** -1]"), "a fraction", "'/'"),
    (signature("x: f32[$-1]"), "cannot be negative", "0 or more"),
    (signature("x: f32[$1.5]"), "a size must be an integer", "cast"),
    (signature("x: f32[N, $*M]"), "only a first dimension", "[*M"),
    (signature("x: f32[M]", "y: f32[$*M]"), "no parameter has these leading", "star"),
    (signature("x: f32[N]", "$y: f32"), "an output is a tensor", "f32[]"),
    (signature("s: i32", "y: f32[] if $s"), "condition may use only", "const"),
    (signature("$inout s: f32"), "a Python number", "f32[]"),
    (signature("s: f32? = $1"), "default is None", "remove"),
    (signature("n: i32 = $1.5"), "not of type i32", "match"),
    (signature("a: f32, b: f32 = $a"), "a default may use only", "const"),
    (signature("x: f32[N] = $0"), "a tensor has no default", "'?'"),
    (signature("x: f32[N] $unique"), "promise about integers", "i32"),
    (signature("x: i32[M, N] $splits N"), "list of offsets", "[B + 1]"),
    (signature("const on = $True"), "unknown name 'True'", "write true"),
    (signature("const act = $exp"), "must list its choices", "in {exp"),
    (signature("const n in {1, 2} = $3"), "one of the choices", "1, 2"),
    (signature("const act in {exp, sin} = $cos"), "one of the choices", "exp, sin"),
    (signature("$const act in {exp, f16} = exp"), "of one kind", "only functions"),
    (signature("$const n in {1, true} = 1"), "of one kind", "only numbers"),
    (signature("const Q in {$half, i8} = i8"), "class of types", "f16, bf16"),
    (signature("const n = $log(0)"), "must be a literal", "a number"),
    (signature("", "y: f32[], $z: f32[]"), "no equation writes 'z'", "z[...]"),
    ("$kernel f(x: f32[N]):\n    let a = 1", "writes nothing", "output"),
    (KERNEL + KERNEL.replace(" f(", " $f("), "two kernels named 'f'", "rename"),
]

EXPRESSIONS = [
    (body("y[i] = x[i] * $caps"), "'caps' is not a known name", "did you mean 'cap'"),
    (body("y[2 * $i] = 1"), "it has no range", "i < N"),
    (body("y[i] = x[i] * $scale"), "'scale' is not a known name", "add it to the signature"),
    (body("y[i] = cu[$i]"), "runs over M + 1 here", "check the order of the subscripts"),
    (body("y[i] = sum(m: a[m, i] * cu[$m])"), "runs over M + 1 here", "for m < M"),
    (heads("G * R", "G"), "runs over G here, but over G * R", "write h // R in the dimension of size G"),
    (heads("H", "H / 4"), "runs over H / 4 here", "write h // 4 in"),
    (heads("H", "HK"), "runs over HK here", "make the heads G * R and G"),
    (body("y[i] = $z[i]"), "unknown tensor 'z'", "signature"),
    (body("y[i] = $sigmod(x[i])"), "unknown function", "did you mean 'sigmoid'"),
    (body("y[i] = $pow(x[i], 2)"), "unknown function", "a ** b"),
    (body("y[i] = $x(i)"), "not a function", "x[...]"),
    (body("y[i] = $s(x[i])"), "not a function", "multiply"),
    (body("y[i] = $max(x[i], 0)"), "needs the indices", "maximum(a, b)"),
    (body("y[i] = $fold(k: x[k])"), "unknown reducer", "the reducers are"),
    (body("y[i] = argmin($k, j: a[k, j])"), "argmin takes one index", "// and %"),
    (body("y[i] = $bitcast(x[i], i32)"), "reads T (16 bits) as i32 (32 bits)", "cast the value first"),
    (body("y[i] = $bitcast(x[i] + 1, u16)"), "reads f32 (32 bits) as u16 (16 bits)", "bitcast(f16(e), u16)"),
    (body("y[i] = $bitcast(i64(id[i]) + 1, f32)"), "reads i64 (64 bits)", "cast the value first"),
    (body("y[i] = $bitcast(x[i] > 0, u8)"), "no bits", "u8("),
    (body("y[i] = $bitcast(i32, s)"), "a value and then a type", "bitcast(x, i32)"),
    (body("y[i] = sum(k < $id[i] / 2: x[k])"), "must be an integer", "//"),
    (body("y[i] = sum(k < $7 / 2: x[k])"), "must be an integer", "//"),
    (body("y[i] = $x[i] ^ 2"), "exclusive or", "**"),
    (body("y[i] = $exp(1, 2)"), "takes 1 argument, not 2", "give it 1"),
    (body("y[i] = $attend(k: x[k])"), "takes 2 arguments", "score, value"),
    (body("y[i] = argmax($m, n: a[m, n])"), "one index", "//"),
    (body("y[i] = $a[i]"), "2 dimensions but 1 subscript", "*M"),
    (body("y[i] = 1 if $bias else 0"), "1 dimension but 0", "??"),
    (body("let z = x[i]", "y[i] = $z[i]"), "takes no subscripts", "let z[i] ="),
    (body("y[i] = $s[i]"), "takes no subscripts", "a tensor or a let"),
    (body("let z[j] = x[j]", "y[i] = $z"), "takes 1 subscript, not 0", "write z[j]"),
    (body("let z[m, j] = a[m, j]", "y[i] = $z[i]"), "takes 2 subscripts, not 1", "write z[m, j]"),
    (body("let z[$j + 1] = x[j]", "y[i] = z[i]"), "plain index names", "z[j + 1]"),
    (body("let z[j, $j] = x[j]", "y[i] = z[i, i]"), "listed twice", "rename"),
    (body("let z[$N] = 1", "y[i] = z[i]"), "cannot be an index", "rename"),
    (body("let z[j] = x[j]", "y[i] = z[$s]"), "a subscript must be an integer", "cast"),
    (body("let z[j] = x[j] + $z[j - 1]", "y[i] = z[i]"), "in terms of itself", "recursive"),
    (body("let z[j] = $xx[j]", "y[i] = 1"), "unknown tensor", "did you mean"),
    (body("let z[m] = a[m, 0]", "y[i] = z[$i]"), "runs over M here", "bound the index"),
    (body("let z[j] = x[j]", "y[i] = $z[i + 1]"), "passes the end", "narrow"),
    (body("let z[$j < N] = x[j]", "y[i] = z[i]"), "plain index names", "a let has no range"),
    (body("let z[j] = x[j]", "y[i] = $z(i)"), "not a function", "z[...]"),
    (body("y[i] = $y[i] + 1"), "cannot be read", "let"),
    (body("y[i] = x[$i / 2]"), "a subscript must be an integer", "//"),
    (body("y[i] = x[$s]"), "is a float", "i32("),
    (body("y[i] = id[i] & $2 ** bits - 1"), "must be an integer", "1 << n"),
    (body("y[i] = sum(k < $s: 1)"), "a bound must be an integer", "cast"),
    (body("y[i] = 1 if $x[i] else 0"), "a condition must be", "!= 0"),
    (body("y[i] = id[i] or $s"), "a condition must be", "s != 0"),
    (body("y[i] = i << $64"), "0 to 63 bits", "2.0 ** n"),
    (body("y[i] = i % $0"), "division by zero", "something else"),
    (body("y[i] = $act + 1"), "function or type, not a number", "call it"),
    (body("y[i] = exp($T)"), "function or type, not a number", "call it"),
    (body("y[i] = 1 if act == $cos else 0"), "not one of the choices", "exp, sin"),
    (body("y[i] = 1 if $f32 == T else 0"), "not one of the choices", "f16, bf16"),
    (body("y[i] = $T.eps"), "unknown name 'T.eps'", "T.max"),
    (body("y[i] = (bias[i] ?? 0) + $bias[i]"), "optional 'bias' is used outside", "bias[i] ?? 0"),
    (body("y[i] = bias[i] ?? $cap"), "optional 'cap' is used outside", "??"),
    (body("y[i] = sum($N: 1)"), "cannot be an index", "rename"),
    (body("y[i] = sum(k, $k: x[k])"), "listed twice", "remove"),
    (body("y[i] = sum(j < k, $k < N: 1)"), "comes after it", "list 'k' first"),
    (body("y[i] = a[$i, i]"), "runs over M here, but over N", "for i < N"),
    (body("let u = v", "let v = $u", "y[i] = u"), "in terms of itself", "recursive"),
    (body("let $s = 2", "y[i] = s"), "already defined", "another"),
    (body("let unused = $z[i]", "y[i] = 1"), "unknown tensor", "signature"),
    (body("for j < N:", "    let z = 1", "y[i] = $z"), "not known here", "line 3"),
    (body("for i < N:", "    for $i < 2:", "        y[i] = 1"), "already in use", "rename"),
    (body("require $s > 0", "y[i] = 1"), "a require may use only", "const"),
    (body("require $n > 0", "y[i] = 1"), "unknown name 'n'", "did you mean 'N'"),
    (body("require $1 > 2", "y[i] = 1"), "can never hold", "remove"),
    ("def g(x) = x * $scale\n", "unknown name 'scale'", "only its parameters"),
    ("def g(x) = $g(x)\n", "in terms of itself", "recursive"),
    ("def g(x) = h(x)\ndef h(x) = $g(x)\n" + body("y[i] = g(1)"), "in terms of itself", "recursive"),
    ("def g(x) = sum($k: x)\n" + body("y[i] = g(1)"), "has no range", "k < N"),
    ("def g(x) = x\ndef $g(y) = y\n", "two defs", "rename"),
    ('$use "/a.kspec"', "must be relative", "folder"),
    ('$use "missing.kspec"', "cannot read", "relative"),
]

WRITES = [
    (body("$x[i] = 1"), "is an input", "inout"),
    (body("$z = 1"), "not an output or an inout", "let z"),
    (body("y[n] = sum(m: a[m, n]) + a[$m, n]"), "'m' is on the right but not on the left", "sum(m:"),
    (body("$y[id[i]] = x[i]"), "two values of 'i'", "mark 'id' with unique"),
    (body("$y[i // 2] = x[i]"), "two values of 'i'", "+="),
    (body("$y[(i + 1) % M] = x[i]"), "two values of 'i'", "require N <= M"),
    (body("for r < M:", "    $y[argtop(n: x[n], r)] = r"), "two values of 'r'", "require M <= N"),
    (body("for i < N, j < 3:", "    $y[2 * i + j] = i + j"), "two values of", "bound"),
    (body("for b < M, t in cu[b]..cu[b + 1]:", "    $y[t] = b"), "two values of 'b'", "splits N"),
    (body("y[i] = 1", "$y[0] = 2"), "line 2 may write one element", "by range or by remainder"),
    (body("y[i] = 1", "$y[id[i]] += 2"), "may write one element", "+= in both"),
    (body("for i if x[i] >= 0: y[i] = 1", "for i if x[i] <= 0: $y[i] = 2"), "may write one element", "apart"),
    (body("y[i] = $x[i + 1]"), "passes the end", "guard"),
    (body("y[i] = (x[i - 1] if i > 0 else 0) + $x[i - 1]"), "is negative", "guard"),
    (body("y[i] = sum(j <= i: $x[j + 1])"), "passes the end", "narrow"),
    (body("y[i] = $x[i + 1] if i + 1 <= N else 0"), "passes the end", "guard"),
    (body("$y[-1] = 0"), "is negative", "do not wrap: write N - 1"),
    (body("y[i] = $x[N]"), "passes the end", "N is the dimension's size"),
    ("kernel f(x: bool[N]) -> (y: bool[]):\n    $y += x[i]", "accumulate into bool", "i32"),
    ("kernel f(inout x: f32[N, N]):\n    x[i, j] = $x[j, i]", "outside the slice", "share a subscript"),
    ("kernel f(inout x: f32[N]):\n    for i in 1..N: x[i] = $x[i - 1]", "outside the slice", "output"),
]

BLOCKS = [
    (block("tune $g:", "warps = 4"), "unknown kernel 'g'", "this file"),
    (block("tune f:", "warps = 4\n$tune f:", "warps = 4"), "already has a tune block", "merge"),
    (block("tune f:", "warps = 4", "$warps = 8"), "set twice", "one line"),
    (block("tune f:", "stages in {$0}"), "1 or more", "4"),
    (block("tune f:", "tile.i in {$24}"), "power of two", "16"),
    (block("tune f:", "require $tile.j < 4"), "unknown name 'tile.j'", "tile.i"),
    (block("workload f a:", "N = 2\n$workload f a:", "N = 4"), "already has a workload 'a'", "merge"),
    (block("$workload f a:", "T = f16"), "does not set the size N", "N = ..."),
    (block("workload f a:", "N = 2", "$N = 4"), "set twice", "one line"),
    (block("workload f a:", "N = 2", "$om = true"), "the kernel has no 'om'", "a workload sets"),
    (block("workload f a:", "N = 2", "T = $f32"), "T cannot be f32", "f16, bf16"),
    (block("workload f a:", "N = 2", "$id = 1"), "is a tensor", "id[i]"),
    (block("workload f a:", "N = $n", "n = 2"), "not set yet", "earlier"),
    (block("workload f a:", "N = $id[0]"), "only numbers and earlier lines", "write the value"),
    (block("workload f a:", "n = 0", "N = $4 // n"), "has no value", "check"),
    (block("workload f a:", "N = $true"), "wrong type", "a number"),
    (block("workload f a:", "N = 2", "on = $1"), "wrong type", "true or false"),
    (block("workload f a:", "N = $2.5"), "whole number", "2.5"),
    (block("workload f a:", "N = $-1"), "0 or more", "-1"),
    (block("$workload f a:", "N in {2, 200}"), "'a N=200' is not a valid call: it requires N < 100", "sizes"),
    (block("$workload f a:", "N = 3", "with w"), "3 is not a multiple of 2", "sizes"),
    (block("workload f a:", "N = 2", "with $id"), "not an optional argument", "'?'"),
    (block("workload f a:", "N = 2", "$order x = (1)"), "each dimension once", "0 to 0"),
    (block("workload f a:", "N = 2", "$y[i] = 1"), "not a tensor parameter", "the kernel takes"),
    (block("workload f a:", "N = 2", "id[i] = 1", "$id[i] = 2"), "set twice", "join"),
    (block("workload f a:", "N = 2", "id[i] = $cu[i]", "cu[i] = 2"), "not set yet", "earlier"),
    (grad("grad f(dy) -> (x) = $g"), "expected a call", "BACKWARD"),
    (grad("grad f(dy) -> (x) = $h(dy, x)"), "unknown kernel 'h'", "this file"),
    (grad("$grad f(dy) -> (x) = g(dy, x)", "inout dy: f32[N], x: f32[N]"), "with an inout", "output"),
    (grad("grad f(dy, $dz) -> (x) = g(dy, x)"), "has 1 output, not 2", "of y"),
    (grad("grad f($y) -> (x) = g(y, x)"), "already a parameter or output", "dy"),
    (grad("grad f(dy) -> ($id) = g(dy, x)"), "not a floating tensor", "floating"),
    (grad("grad f(dy) -> (x, $x) = g(dy, x)"), "two gradients", "rename"),
    (grad("grad f(dy) -> (x) = g(dy, x)\ngrad f(dy) -> ($x) = g(dy, x)"), "already has a grad", "remove"),
    (grad("    z = 1\ngrad f(dy) -> (x) = $g(dy, x)", outputs="dx: f32[N], z: f32[]"), "returns 2 gradients", "list"),
    (grad("grad f(dy) -> (x) = g(dy, x, $s)"), "takes 2 arguments", "remove"),
    (grad("grad f(dy) -> (x) = $g(dy)"), "also needs 'x'", "pass it"),
    (grad("grad f(dy) -> (x) = g(dy, $s)"), "must be a tensor", "order"),
    (grad("grad f(dy) -> (x) = g(dy, $x)", "dy: f32[N], a: f32[N, N]"), "but 'a' has 2", "order"),
]
FAULTS = SIGNATURES + EXPRESSIONS + WRITES + BLOCKS


@pytest.mark.parametrize(("spec", "message", "hint"), FAULTS, ids=[fault[1] for fault in FAULTS])
def test_fault(spec: str, message: str, hint: str) -> None:
    assert_fault(spec, message, hint)


def test_an_error_shows_the_line_a_caret_and_a_hint() -> None:
    with pytest.raises(SpecError) as caught:
        load_text("kernel f(x: f32[M, K], w: f32[N, K]) -> (y: f32[M, N]):\n    y[m, n] = x[m, k] * w[n, k]")
    assert str(caught.value).splitlines() == [
        "error: index 'k' is on the right but not on the left",
        "  spec.kspec:2:20",
        "2 |     y[m, n] = x[m, k] * w[n, k]",
        "  |                    ^",
        "help: to add up over k, write sum(k: x[m, k] * w[n, k])",
    ]


def test_one_run_reports_each_faulty_line_and_kernel() -> None:
    with pytest.raises(SpecError) as caught:
        load_text(body("y[0] = u[0]", "y[1] = v[0]") + "\nkernel g(x: f8[N]):\n    x[i] = 1")
    assert [fault.span and fault.span.line for fault in caught.value.diagnostics] == [2, 3, 4]


def test_asking_for_a_missing_kernel_suggests_the_nearest() -> None:
    with pytest.raises(SpecError, match="did you mean 'f'"):
        load_text(KERNEL).kernel("F")
