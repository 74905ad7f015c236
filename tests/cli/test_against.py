"""`kdsl bench --against`."""

import sys
from types import SimpleNamespace

import pytest
import torch

from kdsl import reference
from kdsl.cli import against
from kdsl.tuning import timing

SPEC = """\
kernel norm(x: bf16[M, N], w: bf16[N], eps: f32 = 0.5) -> (y: bf16[M, N], at: i32[M]):
    y[m, n] = x[m, n] * rsqrt(mean(n: x[m, n] ** 2) + eps) * w[n]
    at[m] = argmax(n: x[m, n])

workload norm small:
    M = 5
    N = 300

kernel exp(x: f32[N]) -> (y: f32[N]):
    y[n] = exp(x[n])

grad exp

kernel best(x: f32[M, N], const K = 40) -> (y: f32[M, K]):
    y[m, r] = top(n: x[m, n], r)

workload best some:
    M = 3
    N = 10

kernel bump(inout x: f32[N]):
    x[n] = x[n] + 1

workload exp some:
    N = 100

workload bump some:
    N = 100
"""
OWN = """\
import torch

def norm(x, w, eps):
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps) * w, x.argmax(-1)

def best(x, K):
    return x.topk(K).values

def renamed(hidden, weight, epsilon=1e-6):
    return norm(hidden, weight, epsilon)

def reordered(w, x, *, eps, unused=None):
    return norm(x, w, eps)

def unweighted(x, eps):
    return norm(x, 1, eps)

def lowest(x, w, eps):
    return norm(x, w, eps)[0], x.argmin(-1)

def single(x, w, eps):
    return norm(x, w, eps)[0]

def flat(x, w, eps):
    return [each.flatten() for each in norm(x, w, eps)]

def nan(x):
    return x * torch.nan

def needy(a, b, c, d):
    pass

def in_place(x):
    x += 1

def anew(x):
    return x + 1

def idle(x):
    pass
"""


@pytest.fixture(autouse=True)
def own(kdsl, tmp_path, monkeypatch, device):
    (tmp_path / "mine.kspec").write_text(SPEC)
    (tmp_path / "own.py").write_text(OWN)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: device == "cuda")
    monkeypatch.setattr(reference, "small_cases", lambda kernel: kernel.cases)
    yield
    sys.modules.pop("own", None)


@pytest.mark.parametrize(
    "line",
    [
        "own:norm",
        "own:renamed --kernel norm",
        "own:reordered --kernel norm",
        "torch:exp",
        "own:in_place --kernel bump",
        "own:anew --kernel bump",
    ],
)
def test_the_same_maths_agrees(kdsl_json, line, device):
    status, printed = kdsl_json(f"bench mine.kspec --against {line}")
    (compared,) = printed["compared"]
    assert (status, compared["fault"]) == (0, None)
    assert compared["largest_difference"] < 0.1
    assert set(compared["microseconds"]) == ({"kdsl", "eager", "compiled"} if device == "cuda" else set())


@pytest.mark.parametrize("device", ["cpu"])
def test_small_rows_are_long_enough_for_topk(kdsl_json):
    status, printed = kdsl_json("bench mine.kspec --against own:best")
    assert (status, [each["workload"] for each in printed["compared"]]) == (0, ["K=40 M=3 N=40"])


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("own:unweighted --kernel norm", "of its 1500 elements differ"),
        ("own:lowest --kernel norm", "small: at[0] is"),
        ("own:single --kernel norm", "yours returns Tensor, but the kernel has 2 outputs"),
        ("own:flat --kernel norm", "y has the shape [5, 300], but yours has [1500]"),
        ("own:nan --kernel exp", "but yours gives nan"),
        ("own:idle --kernel bump", "100 of its 100 elements differ"),
        ("own:needy --kernel exp", "yours, given x, raised TypeError"),
        ("own:absent --kernel exp", "has no attribute 'absent'"),
        ("own.norm", "give MODULE:FUNCTION"),
        ("own.py:norm", "give MODULE:FUNCTION"),
        ("own:torch --kernel exp", "own:torch is not a function"),
        ("own:anew", "pick one with --kernel: norm, exp, best, bump"),
    ],
)
def test_a_difference_or_a_mistake_is_named(kdsl, line, expected):
    status, printed = kdsl(f"bench mine.kspec --against {line}")
    assert status == 1
    assert expected in printed


@pytest.mark.parametrize("waits", [False, True])
def test_the_table_of_times(kdsl, monkeypatch, waits):
    times = iter([2.0, 8.0])

    def record(function, sets):
        function(sets[0])
        return SimpleNamespace(microseconds=lambda taken=next(times): taken)  # noqa: B008

    def refuse(*_args, **_kwargs):
        raise RuntimeError("no backend")

    def on_the_cpu(kernel, case, _device, real=reference.make_inputs):
        return real(kernel, case)

    monkeypatch.setattr(against, "_card", lambda: "made up")
    monkeypatch.setattr(reference, "make_inputs", on_the_cpu)
    monkeypatch.setattr(against, "_waits_for_the_gpu", lambda call: waits)
    monkeypatch.setattr(torch, "compile", lambda *_, **__: refuse)
    monkeypatch.setattr(torch.compiler, "reset", lambda: None)
    monkeypatch.setattr(timing, "Recorder", lambda: SimpleNamespace(record=record))
    monkeypatch.setattr(timing, "one_call", lambda call: 30.0)
    status, printed = kdsl("bench mine.kspec --against torch:exp")
    row = next(line for line in printed.splitlines() if line.startswith("some "))
    assert (status, row.split()[3:]) == (0, ["2.00", "30.00", "15.00×"] if waits else ["2.00", "8.00", "4.00×"])
    assert "compiled was not timed: RuntimeError: no backend" in printed
    assert ("eager waits for the GPU" in printed) == waits
