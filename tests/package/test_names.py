"""A spec's names stay names, whatever generated code calls its own variables and modules."""

import ast
import re
from dataclasses import replace
from string import Template

import pytest

from kdsl import reference
from kdsl.ir.names import RESERVED
from kdsl.package import render_package
from kdsl.passes import naming
from kdsl.semantics.names import python_name
from tests.building import on, stock

SPECS = {
    "reduce": """
kernel $f<$T: float>($x: $T[$M, $N], $w: $T[$N]?, $s: f32 = 0.5, const $c = 2) -> ($y: $T[$M, $N], $z: f32[$N]):
    let $e = exp($x[$m, $n] - max($n: $x[$m, $n]))
    $y[$m, $n] = $e / sum($n: $e) * ($w[$n] ?? $s) + $c
    $z[$n] = sum($m: $x[$m, $n])
""",
    "stream": """
kernel $f<$T: half>(
    $q: $T[$B, $M, $D], $x: $T[$B, $N, $D], $w: $T[$B, $N, $D], $s: f32 = 0.5, const $c = 2
) -> ($y: $T[$B, $M, $D], $z: f32[$B, $M]):
    let $e = $s * sum($d: $q[$b, $m, $d] * $x[$b, $n, $d])
    $y[$b, $m, $k] = attend($n if $n <= $m + $c: $e, $w[$b, $n, $k])
    $z[$b, $m] = logsumexp($n if $n <= $m + $c: $e)
""",
    "contract": """
kernel $f<$T: fp8>($x: $T[$M, $D], $w: $T[$N, $D], $q: f32[$N], $s: f32 = 0.5, const $c = 2) -> ($y: bf16[$M, $N]):
    let $e = sum($k: $x[$m, $k] * $w[$n, $k])
    $y[$m, $n] = $e * $q[$n] * $s + $c
""",
}
SIZES = {"B": 2, "M": 20, "N": 48, "D": 64}
KERNELS = "attention paged_attention document_attention block_scaled_linear int4_linear rms_norm_backward rope"
HOSTILE = "torch tl lambda out kl gl kp pid INT range float größe hopper slabs acc 长度 config __class__ _"


def test_no_template_has_a_variable_that_a_spec_could_take(monkeypatch):
    """Marks each name that the naming pass gives out, and finds none unmarked but those that it keeps back."""
    program, unmarked = stock().program, set()
    monkeypatch.setattr(naming, "ascii_name", lambda name: f"{name}_given")
    files = render_package(program, tuple(map(program.kernel, KERNELS.split()))).files
    for module in (ast.parse(text) for name, text in files.items() if name.endswith(".py") and "/" not in name):
        functions = {each.name: each for each in module.body if isinstance(each, ast.FunctionDef)}
        statements = (statement for each in functions.values() if each.decorator_list for statement in each.body)
        used = {node.id for statement in statements for node in ast.walk(statement) if isinstance(node, ast.Name)}
        unmarked |= {name for name in used - functions.keys() if not re.search(r"_given(_\d+)?$", name)}
    assert {"tl", "gl", "kl", "hopper"} <= unmarked <= RESERVED


@pytest.mark.parametrize("schedule", SPECS)
def test_a_kernel_of_hostile_names_is_right(build, device, schedule):
    spec = Template(SPECS[schedule])
    given = dict(zip(spec.get_identifiers(), HOSTILE.split(), strict=False))
    built = build(spec.substitute(given))
    (kernel,) = built.program.kernels
    case = reference.small_cases(kernel, 1)[0]
    sizes = {given[slot]: size for slot, size in SIZES.items() if slot in given}
    inputs = on(device, reference.make_inputs(kernel, replace(case, values={**case.values, **sizes})))
    assert {"reduce": "split", "stream": "stream", "contract": "product"}[schedule] in built.check(kernel.name, inputs)
    results = built.module.torch(**{python_name(name): value for name, value in inputs.items()})
    named = zip((each.name for each in kernel.outputs), results if len(kernel.outputs) > 1 else [results], strict=True)
    assert reference.expect(kernel, inputs).mismatch(dict(named)) is None
