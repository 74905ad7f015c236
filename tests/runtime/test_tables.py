"""What calls make of a table's contents."""

import json

import pytest
import torch

import kdsl
from kdsl.runtime import tables
from tests.building import build_text, table_entry

SPEC = """
kernel scale<T: float>(x: T[M, N], by: f32?) -> (y: T[M, N]):
    y[m, n] = x[m, n] * (by ?? 2)
"""
X = torch.ones(4, 8)


@pytest.fixture
def package(tmp_path):
    return build_text(SPEC, tmp_path)


def tune(package, name="scale", **inputs):
    trial = package.trial(name, inputs)
    return tables.add_entry(package.folder, trial.binding.gpu, name, table_entry(trial.built, trial.binding))


def test_unknown_keys_are_ignored(package):
    path = tune(package, x=X)
    table = json.loads(path.read_text())
    (entry,) = table["kernels"]["scale"]
    for part in (table, entry, entry["shape"]):
        part["later"] = [1]
    path.write_text(json.dumps(table))
    assert kdsl.which(package.module.scale, X).source == "tuned"


@pytest.mark.parametrize(
    ("whole", "damaged"),
    [
        ('"M": 4', f'"M": {10**400}'),
        ('"strided": []', '"strided": ' + "[" * 100_000),
        ('"strided": []', '"strided": [[]]'),
        ('"microseconds": 1.0', '"microseconds": null'),
    ],
    ids=["huge", "nested", "strided", "time"],
)
def test_any_damage_is_one_warning(package, whole, damaged):
    path = tune(package, x=X)
    path.write_text(path.read_text().replace(whole, damaged))
    with pytest.warns(RuntimeWarning, match="cannot use the tuned table") as caught:
        assert [kdsl.which(package.module.scale, x).source for x in (X, X[1:])] == ["default"] * 2
    assert len(caught) == 1


def test_a_reason_says_what_tells_the_entries_apart(package):
    calls = [{"x": X}, {"x": X.half()}, {"x": X, "by": 3.0}, {"x": torch.ones(8, 4).T}]
    for inputs in calls:
        tune(package, **inputs)
    assert [kdsl.which(package.module.scale, **inputs).reason.partition(" for ")[2] for inputs in calls] == [
        "M=4 N=8",
        "M=4 N=8 T=f16",
        "M=4 N=8 by=true",
        "M=4 N=8 strided=x",
    ]


def test_which_converts_as_autocast_makes_the_call_do(tmp_path):
    text = """
    kernel times<T: float>(x: T[M, K], w: T[N, K]) -> (y: T[M, N]):
        y[m, n] = sum(k: x[m, k] * w[n, k])
    """
    package, x = build_text(text, tmp_path), torch.ones(32, 32)
    tune(package, "times", x=x.bfloat16(), w=x.bfloat16())
    tune(package, "times", x=x, w=x)
    with torch.autocast("cpu", torch.bfloat16):
        assert all(kdsl.which(package.module.times, x, w).reason.endswith("T=bf16") for w in (x, x.bfloat16()))
