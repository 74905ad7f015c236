import pytest

from tests.replay.assembly import difference
from tests.replay.records import Binary

BODY = "FADD R4, R4, R5 ;\n" * 8
SASS = f"""
    /*0000*/ LDC R2, c[0x0][0x218] ;
    /*0010*/ MOV R4, 0x1 ;
.L_x_3:
{BODY}
    FMUL R4, R4, R4 ;
    @P0 BRA `(.L_x_3) ;
    STG.E desc[UR4][R2.64], R4 ;
    EXIT ;
"""


def binary(text, registers=32):
    return Binary(text, resources={"registers": registers})


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        (".L_x_3", ".L_x_7", None),
        ("0x218", "0x210", ("same instructions, other parameter offsets", "")),
        ("R4", "R6", ("same instructions in another order or other registers", "")),
        ("0x1 ", "0x2 ", ("same opcodes, other operands", "")),
        (
            "EXIT",
            "BAR.SYNC 0x0 ;\nEXIT",
            ("other instructions, innermost loops' opcodes equal", "instructions 14 -> 15"),
        ),
        ("FMUL", "FADD", ("other instructions in the innermost loops", "instructions 14 -> 14, loops [10] -> [10]")),
    ],
)
def test_how_instructions_differ(old, new, expected):
    assert difference(binary(SASS), binary(SASS.replace(old, new))) == expected


def test_resources_and_compile_errors_count():
    assert difference(binary(SASS), binary(SASS, 40)) == ("same instructions, other resources", "registers 32 -> 40")
    assert difference(binary(SASS), Binary("at 3:4\nNameError: x")) == ("compile error", "compiles -> NameError: x")
