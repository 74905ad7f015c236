"""Tables, scales, zero points and blocks of rows."""

import re
from dataclasses import replace

import pytest
import torch

from kdsl.device.language import packed
from kdsl.schedules import plan_kernel
from tests.building import ROOT
from tests.schedules.contract.support import HOPPER, configuration, made_up, on_hopper
from tests.schedules.exercising import watched

TEXT = (ROOT / "tests/schedules/contract/quantised.kspec").read_text(encoding="utf-8")
NAMES = re.findall(r"^kernel (\w+)", TEXT, re.MULTILINE)
SIZES = {"M": 19, "N": 48, "K": 96, "P": 32, "S": 13}
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def trial_of(build, name, device, **values):
    return build(TEXT).trial(name, made_up(build(TEXT), name, device, **SIZES | values))


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.sampled(2)
def test_it_matches_the_reference(build, name, device):
    plan = plan_kernel(build(TEXT).program.kernel(name))
    assert (plan.schedule, plan.warnings) == ("contract", ())
    trial = trial_of(build, name, device)
    with watched(device):
        assert trial.mismatch(configuration(trial, {"tile": 64})) is None


@pytest.mark.parametrize("name", NAMES)
def test_it_compiles_to_narrow_dots(build, name):
    _, kernel = on_hopper(trial_of(build, name, "cpu", M=16, N=32, K=32), {"stages": 1})
    dots = re.findall(r"tt\.dot .*: tensor<\d+x(\d+)x(\w+)>", kernel.asm["ttir"])
    assert {element for _, element in dots} <= {"f16", "bf16", "i8"}
    assert {depth for depth, _ in dots} == {"32"}, "a block of 16 has no dot of its own"
    assert ("prmt.b32 low" in kernel.asm["ptx"]) == ("table" in name or "exact" in name)


@pytest.mark.parametrize("name", ["signed_table", "wide_table", "stored_table", "exact_scale", "inexact_scale"])
def test_every_weight_has_the_bits_of_the_spec(build, name, device):
    codes, lut = torch.arange(16.0), torch.randn(16, generator=torch.Generator().manual_seed(0)).bfloat16()
    w = torch.arange(256).byte().reshape(16, 16)
    exponents = torch.arange(7, 247, 15).byte()[:, None]
    bytes_ = torch.linspace(-400, 13, 32).reshape(16, 2).to(torch.float8_e4m3fn)
    floats = torch.linspace(-3, 7, 16)[:, None]
    uneven = torch.where(codes < 8, (codes - 7) / 7, (codes - 7) ** 2 / 64)
    entries, scale, inputs = {
        "signed_table": (E2M1, torch.exp2(exponents - 127.0), {"s": exponents}),
        "wide_table": (uneven, floats, {"s": floats}),
        "stored_table": (lut, 1, {"lut": lut}),
        "exact_scale": (E2M1, bytes_.float().repeat_interleave(16, 1), {"s": bytes_}),
        "inexact_scale": (lut, bytes_.float().repeat_interleave(16, 1), {"s": bytes_, "lut": lut}),
    }[name]
    fields = [w >> 4, w & 15] if name == "wide_table" else [w & 15, w >> 4]
    wanted = entries.float()[torch.stack(fields, -1).flatten(1).long()] * scale
    inputs |= {"x": torch.eye(32).bfloat16(), "w": w}
    y = getattr(build(TEXT).module, name)(**{key: each.to(device) for key, each in inputs.items()})
    assert torch.equal(y.T.cpu(), wanted.bfloat16().float() if name == "wide_table" else wanted)


@pytest.mark.parametrize("name", ["signed_table", "wide_table"])
def test_few_rows_of_a_table_get_a_small_swapped_tile(build, name):
    trial = trial_of(build, name, "cpu", M=8, N=256, K=1024)
    trial.binding = replace(trial.binding, gpu=HOPPER)
    config = configuration(trial, {})
    assert (config["swap"], config["tile.n"] * config["tile.k"]) == ("yes", 8192)


def test_an_infinite_term_stays_infinite_in_two_pieces(build, device):
    x = torch.ones(1, 32, dtype=torch.bfloat16, device=device)
    s, lut, w = x[:, :2].to(torch.float8_e4m3fn), x[0, :16].clone(), x[:, :16].byte()
    x[0, 3] = torch.inf
    assert build(TEXT).module.inexact_scale(x, w, s, lut).item() == torch.inf


def test_an_optional_scale_counts_only_when_given(build, device):
    x, s = torch.ones(1, 64, dtype=torch.float16, device=device), torch.tensor([[1.0, 3]], device=device)
    run = build(TEXT).module.optional_scale
    assert (run(x[:, :41], x[:, :41].char()).item(), run(x, x.char(), s).item()) == (41, 128)


@pytest.mark.parametrize("name", ["decayed", "adapter_for_blocks"])
def test_a_product_in_a_factor_is_on_the_tensor_cores(build, name):
    trial = trial_of(build, name, "cpu")
    steps = trial.built.launches(trial.binding, configuration(trial, {"split": 1})).steps
    assert sum("tl.dot(" in step.launch.function.src for step in steps) == 2


def emulated(assembly, registers):
    """The five PTX instructions that the look-ups use."""

    def prmt(a, b, at):
        assert not at & 0x8888, "this bit would spread a byte's sign"
        return sum(((b << 32 | a) >> 8 * (at >> 4 * i & 7) & 255) << 8 * i for i in range(4))

    def lop3(a, b, c, truth):
        return sum((truth >> ((a >> i & 1) * 4 + (b >> i & 1) * 2 + (c >> i & 1)) & 1) << i for i in range(32))

    operations = {"prmt": prmt, "lop3": lop3, "and": int.__and__, "shl": int.__lshift__, "shr": int.__rshift__}
    for line in re.findall(r"\w+\.b32 [^;]*", assembly):
        name, target, *sources = line.replace(",", " ").split()
        values = (registers[each] if each in registers else int(each, 0) for each in sources)
        registers[target] = operations[name.removesuffix(".b32")](*values) & 0xFFFFFFFF
    return [registers.get(f"${at // 2}", 0) >> 16 * (at % 2) & 0xFFFF for at in range(8)]


def test_the_assembly_weaves_halves():
    assert emulated(packed.WEAVE.value, {"$2": 0x1122_3344, "$3": 0x5566_7788})[:4] == [
        0x3344,
        0x7788,
        0x1122,
        0x5566,
    ]


@pytest.mark.parametrize("count", [8, 16])
def test_the_assembly_picks_each_entry(count):
    entries = [(40503 * at + 977) % 65536 for at in range(count)]
    rows = (entries[first : first + 8] for first in range(0, count, 8))
    planes = b"".join(bytes(each >> shift & 255 for each in row) for row in rows for shift in (0, 8))
    registers = {f"${5 + at}": int.from_bytes(planes[at : at + 4], "little") for at in range(0, 2 * count, 4)}
    entries += [each ^ 0x8000 for each in entries]
    assembly = (packed.PICK if count == 16 else packed.PICK_SIGNED).value
    for start in range(64):
        codes = [(start + (3 + start // 16 * 2) * at) % 16 for at in range(8)]
        word = sum(code << 4 * at for at, code in enumerate(codes))
        assert emulated(assembly, registers | {"$4": word}) == [entries[code] for code in codes]
