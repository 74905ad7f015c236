from kdsl.tuning.keys import code_of
from kdsl.tuning.packages import built_kernel

SPEC = """
kernel mix(q: f16[I, D], k: f16[J, D], v: f16[J, E]) -> (o: f16[I, E]):
    o[i, e] = attend(j: 0.25 * sum(d: q[i, d] * k[j, d]), v[j, e])
"""


def test_an_edit_to_the_maths_changes_the_code_of_every_variant(build):
    before, after = (
        {variant.name: code_of(variant) for variant in built_kernel(build(text).folder, "mix").variants}
        for text in (SPEC, SPEC.replace("0.25", "0.75"))
    )
    assert "hopper" in before
    assert [name for name in before if before[name] == after[name]] == []
