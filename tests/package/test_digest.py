"""A variant's digest follows what it runs, and nothing else."""

import ast

import pytest

from kdsl.codegen import wrapping
from kdsl.package import linker, render_package
from kdsl.package.digest import variant_digest
from kdsl.package.normal_form import normal_form
from kdsl.package.printing import Call
from kdsl.semantics import load_text

NORM = '''
kernel norm(x: f32[M, N]) -> (y: f32[M, N]):
    """Divides by the sum."""
    let total = sum(n: x[m, n])
    y[m, n] = x[m, n] / total
'''
ATTENTION = """
kernel mix(q: f16[I, D], k: f16[J, D], v: f16[J, E]) -> (o: f16[I, E]):
    o[i, e] = attend(j: 0.25 * sum(d: q[i, d] * k[j, d]), v[j, e])
"""
# What the `helpers` fixture holds, with a kernel's functions and the formulas of its launch.
PARTS = {
    "prelude.py": "import triton\nimport triton.language as tl\nfrom kdsl.device import rows as kl\n",
    "rows/__init__.py": "from kdsl.device.rows.sums import *\n",
    "rows/sums.py": '''"""Sums."""

import triton
import triton.language as tl

from kdsl.device.scales import GAIN, unused


@triton.jit
def sum(tile, axis, start=0.0):
    """Along an axis."""
    return start + GAIN * tl.sum(tile, axis)  # the gain comes last


@triton.jit
def max(tile):
    return unused(tl.max(tile))
''',
    "scales.py": """import triton.language as tl

# Exact in f32.
GAIN, LOSS = tl.constexpr(2.0), tl.constexpr(0.5)


def unused(x):
    return x + 17
""",
    "functions": '''
@triton.jit(do_not_specialize=["count"])
def first(pointer, count, BLOCK: tl.constexpr):
    """Adds."""
    lanes = tl.arange(0, BLOCK)
    tl.store(pointer, kl.sum(inner(pointer + lanes) - count, axis=0))

@triton.jit
def inner(address):
    return tl.load(address) * 3

@triton.jit
def of_another_variant(pointer):
    tl.store(pointer, kl.max(5))
''',
    "launched": "first",
    "programs": "cdiv(N, launch.block)",
    "term": "launch.block = tile.n * 4",
    "other term": "launch.cost = tile.n * 7",
    "scratch": "partial",
}


@pytest.fixture
def helpers(tmp_path, monkeypatch):
    """Puts these files in place of `kdsl/device/`."""

    def use(files):
        for name, text in {"__init__.py": "", **files}.items():
            (tmp_path / "device" / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / "device" / name).write_text(text)
        monkeypatch.setattr(linker, "_FOLDER", tmp_path / "device")
        linker._helper_module.cache_clear()

    yield use
    linker._helper_module.cache_clear()


@pytest.fixture
def digest(helpers):
    def digest(*edits):
        parts = PARTS
        for old, new in edits:
            assert any(old in text for text in parts.values())
            parts = {name: text.replace(old, new) for name, text in parts.items()}
        helpers({name: text for name, text in parts.items() if name.endswith(".py")})
        launch = Call("Launch", (parts["launched"],), {"programs": parts["programs"], "tensors": (parts["scratch"],)})
        terms = [tuple(parts[each].split(" = ")) for each in ("term", "other term")]
        scratch = [Call("Tensor", (parts["scratch"], "f32", ("M",)))]
        variant = Call("Variant", (), {"launches": [launch], "terms": terms, "scratch": scratch})
        return variant_digest(variant, linker.kernel_source(parts["functions"].split("\n\n")))

    return digest


def digests_of(text):
    (digests,) = render_package(load_text(text)).digests.values()
    return digests


@pytest.mark.parametrize(
    "edits",
    [
        [("lanes", "offsets")],
        [("count", "length")],
        [("first", "renamed"), ("inner", "fetch")],
        [("axis", "dimension"), ("GAIN", "SCALE"), ("def sum", "def total"), ("kl.sum", "kl.total")],
        [("as kl", "as helpers"), ("kl.", "helpers.")],
        [('"""Adds."""', "# A comment."), ("Along an axis", "Other words"), ("comes last", "is here")],
        [("start + GAIN * tl.sum(tile, axis)", "(\n        start + (GAIN * tl.sum(tile, axis,))\n    )")],
        [("start", "initial"), ("tile,", "unused,")],
        [("x + 17", "x + 18"), ("tl.max(tile)", "tl.min(tile)")],
        [("kl.max(5)", "kl.max(6)")],
        [("launch.block", "launch.step"), ("* 7", "* 8"), ("partial", "sums")],
    ],
    ids=lambda edits: edits[0][0],
)
def test_it_is_blind_to(digest, edits):
    assert digest(*edits) == digest()


@pytest.mark.parametrize(
    "edit",
    [
        ("tl.sum(tile, axis)", "2 * tl.sum(tile, axis)"),
        ("start=0.0", "start=0"),
        ("constexpr(2.0)", "constexpr(4.0)"),
        ("GAIN, LOSS", "LOSS, GAIN"),
        ("* 3", "* 4"),
        ("pointer + lanes", "lanes + pointer"),
        ("axis=0", "start=0"),
        ("pointer, count,", "count, pointer,"),
        ('["count"]', '["pointer"]'),
        ("BLOCK: tl.constexpr", "BLOCK"),
        ("tl.load", "tl.abs"),
        ("start + GAIN * tl.sum(tile, axis)", "(start + GAIN) * tl.sum(tile, axis)"),
        ("    lanes = tl", "    if count:\n        count = 1\n    lanes = tl"),
        ("tl.sum(tile, axis)", "tl.sum(tile, axis=axis)"),
        ("cdiv(N", "cdiv(M"),
        ("tile.n * 4", "tile.n * 2"),
    ],
    ids=lambda edit: edit[0],
)
def test_it_changes_with(digest, edit):
    assert digest(edit) != digest()


def test_it_is_the_same_in_every_version_of_python(digest):
    """A change to this number makes every user's entries stale at the next build."""
    assert digest() == "766ed06da41d"


def test_a_specs_docstring_comments_and_own_names_do_not_count():
    other = NORM.replace("Divides by the sum.", "Other words,\n    on two lines.").replace("total", "whole")
    assert digests_of(f"# A comment.\n{other.replace('norm', 'share')}") == digests_of(NORM)


def test_a_knobs_range_and_the_other_variants_do_not_count():
    narrowed = digests_of(NORM + "tune norm:\n    variant in {looped}\n    warps in {2}\n")
    assert narrowed == {"looped": digests_of(NORM)["looped"]}


def test_where_lines_are_wrapped_does_not_count(monkeypatch):
    before = render_package(load_text(ATTENTION))
    monkeypatch.setattr(wrapping, "WIDTH", 70)
    after = render_package(load_text(ATTENTION))
    assert after.files["_mix.py"] != before.files["_mix.py"]
    assert after.digests == before.digests


def test_the_patterns_find_the_names_that_python_binds():
    """In every helper, and where a string or an annotation looks like a binding."""
    tricky = 'def f(x: tuple[tl.a, tl.b], y=(1, 2)):\n    tl.device_assert(x, "a for kl in N")\n'
    for text in (tricky, *(path.read_text(encoding="utf-8") for path in linker._FOLDER.rglob("*.py"))):
        for node in (each for each in ast.parse(text).body if isinstance(each, ast.FunctionDef)):
            parameters = [each.arg for each in (*node.args.args, node.args.vararg) if each]
            names = [each for each in ast.walk(node) if isinstance(each, ast.Name)]
            stored = {each.id for each in names if isinstance(each.ctx, ast.Store)}
            form = normal_form(ast.unparse(node), node.name)
            assert (list(form.parameters), form.bound) == (parameters, {node.name, *parameters, *stored})
            assert not any(isinstance(each, ast.JoinedStr) for each in ast.walk(node)), "an f-string hides its names"


def test_an_edit_to_the_maths_changes_every_variant():
    before, after = digests_of(ATTENTION), digests_of(ATTENTION.replace("0.25", "0.75"))
    assert "hopper" in before
    assert [name for name in before if before[name] == after[name]] == []


def test_only_the_helpers_that_are_reached_are_copied(helpers):
    helpers({name: text for name, text in PARTS.items() if name.endswith(".py")})
    reached = linker.reached([linker.kernel_source(PARTS["functions"].split("\n\n")).definitions["first"]])
    sums = PARTS["rows/sums.py"].partition("\n\n@triton.jit\ndef max")[0].replace("GAIN, unused", "GAIN")
    assert linker.helper_files(name for each in reached for name in each.linked.globals) == {
        "_kdsl_device/__init__.py": "",
        "_kdsl_device/rows/__init__.py": "from ..._kdsl_device.rows.sums import *\n",
        "_kdsl_device/rows/sums.py": sums.replace("kdsl.device", "..._kdsl_device"),
        "_kdsl_device/scales.py": PARTS["scales.py"].partition("\n\ndef unused")[0],
    }
