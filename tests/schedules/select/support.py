import functools
import re

import torch

from kdsl.runtime import configs
from tests.building import ROOT, on
from tests.schedules.exercising import watched


def _specs_in(name):
    text = (ROOT / "tests/schedules/select" / name).read_text(encoding="utf-8")
    return {re.match(r"kernel (\w+)", each)[1]: each for each in re.split(r"^(?=kernel )", text, flags=re.M)[1:]}


SPECS, SORTS = _specs_in("selections.kspec"), _specs_in("sorts.kspec")
NAN, INF = float("nan"), float("inf")


@functools.cache
def awkward_rows(length):
    """Ties, both zeros, infinities, NaN of both signs, denormals, and rows that are constant or in order."""
    generator = torch.Generator().manual_seed(length)
    special = torch.tensor([0.0, -0.0, INF, -INF, NAN, -NAN, 1e-45, -1e-45, 1.5, -1.5, 3e38, -3e38])
    drawn = special[torch.randint(len(special), (length,), generator=generator)]
    zeros = torch.where(torch.rand(length, generator=generator) < 0.5, 0.0, -0.0)
    usual = torch.randn(length, generator=generator)
    return torch.stack([drawn, zeros, usual, usual.round(), torch.full((length,), -INF), usual.sort().values])


def results(built, name, device, inputs, variants=None):
    """What each variant's default gives, by the variant's name."""
    trial = built.trial(name, on(device, inputs))
    known = trial.binding.known | ({"gpu.tile": 32768} if device == "cpu" else {})  # the interpreter pays by the tile
    found = {}
    for variant in (each for each in trial.built.variants if variants is None or each.name in variants):
        if (config := configs.variant_default(variant, known)) is not None:
            with watched(device):
                found[variant.name] = on("cpu", trial.run(config))
    assert found.keys() == set(variants or found)
    return found


def stable_sort(x, count=None):
    """The first `count` values and places, and what stands for none past the row's end."""
    places = (x + 0).argsort(dim=-1, descending=True, stable=True)
    none = -INF if x.is_floating_point() else torch.iinfo(x.dtype).min
    padding = (0, 0 if count is None else count - x.shape[-1])
    pad = torch.nn.functional.pad
    values = torch.where(pad(places, padding, value=-1) < 0, none, pad(x.gather(-1, places), padding))
    return values, pad(places, padding, value=-1)


def assert_same(got, wanted, label):
    """Bit for bit, but that all NaN are alike."""
    wanted = wanted.to(got.dtype)
    torch.testing.assert_close(got, wanted, rtol=0, atol=0, equal_nan=True, msg=lambda text: f"{label}: {text}")
    if got.is_floating_point():
        assert torch.equal(got.signbit() & (got == 0), wanted.signbit() & (wanted == 0)), f"{label}: the sign of 0"
