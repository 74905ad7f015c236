import pytest

from kdsl.cost.roofline import roofline_of, traffic_of
from kdsl.semantics import load_files

# One SM that does one of anything in a microsecond, so that a time is a count.
UNIT = {"gpu.sms": 1, "rate.clock": 1, "rate.memory": 1e12, "rate.mma": 1, "rate.lanes": 1e12}


@pytest.fixture
def checked(tmp_path):
    def check(text):
        (tmp_path / "a.kspec").write_text(text)
        (kernel,) = load_files([tmp_path / "a.kspec"]).kernels
        return kernel, kernel.cases[0]

    return check


@pytest.mark.parametrize(("element", "passes"), [("bf16", 1), ("e4m3", 0.5), ("f32", 6)])
def test_a_gemm_counts_by_its_operands_and_not_its_scales(checked, element, passes):
    kernel, case = checked(f"""
kernel f(x: {element}[M, K], w: {element}[N, K], s: f32[K]) -> (y: f32[M, N]):
    y[m, n] = sum(k: x[m, k] * w[n, k] * s[k])
workload f a:
    M = 30
    N = 50
    K = 70
""")
    assert roofline_of(kernel, case, UNIT).microseconds == 2 * 30 * 50 * 70 * passes


@pytest.mark.parametrize(
    ("keys", "share"),
    [("j in cu[b]..cu[b + 1]", 1), ("j in cu[b]..i + 1", 0.5), ("j in cu[b]..cu[b + 1] if j <= i", 0.5)],
)
def test_attention_counts_the_pairs_in_its_segments(checked, keys, share):
    kernel, case = checked(f"""
kernel f(q: bf16[N, D], k: bf16[N, D], v: bf16[N, D], cu: i32[B + 1] splits N) -> (o: bf16[N, D]):
    for b < B, i in cu[b]..cu[b + 1]:
        o[i, e] = attend({keys}: sum(d: q[i, d] * k[j, d]), v[j, e])
workload f a:
    N = 8000
    B = 8
    D = 64
""")
    assert roofline_of(kernel, case, UNIT).microseconds == pytest.approx(8 * 1000**2 * 4 * 64 * share, rel=0.03)
    assert traffic_of(kernel, case).written == 8000 * 64 * 2


def test_a_gather_reads_only_what_it_can_reach(checked):
    kernel, case = checked("""
kernel f(cache: f16[P, Z], pages: i32[B, C] in 0..P, length: i32[B], bias: f32[B]?) -> (y: f32[B]):
    y[b] = sum(j < length[b]: cache[pages[b, j // Z], j % Z]) + (bias[b] ?? 0)
workload f a:
    P = 100000
    Z = 16
    B = 3
    C = 5
""")
    assert traffic_of(kernel, case).read == 3 * 5 * 16 * 2 + 3 * 5 * 4 + 3 * 4


@pytest.mark.parametrize("row", ["t + j", "at[t, j]"])
def test_a_matmul_that_is_read_at_many_subscripts_counts_once(checked, row):
    kernel, case = checked(f"""
kernel f(x: bf16[L + 3, K], w: bf16[N, K], at: i32[L, 4] in 0..L) -> (y: f32[L, N]):
    let z[u] = mean(k: x[u, k] * w[n, k])
    y[t, n] = max(j < 4: z[{row}])
workload f a:
    L = 97
    N = 50
    K = 70
""")
    assert roofline_of(kernel, case, UNIT).microseconds == pytest.approx(2 * 100 * 50 * 70)
