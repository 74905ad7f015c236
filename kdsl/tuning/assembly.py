"""Reads the instructions in PTX and AMDGCN."""

import re

_COMMENT = {"ptx": re.compile(r"//.*"), "amdgcn": re.compile(r";.*")}
# Inline assembly may put several on a line. Operands or a semicolon follow, which a label or a directive's name lacks.
_PTX = r"(?:^|[{;])[ \t]*(?:@!?[%\w]+\s+)?([a-z][a-z0-9]*(?:(?:\.|::)\w+)*)(?=[ \t]+[^\s,:]|\s*;)"
_AMDGCN = r"^[ \t]+((?:[sv]|ds|buffer|global|flat|scratch|tbuffer|image)_\w+)"
_INSTRUCTION = {"ptx": re.compile(_PTX, re.MULTILINE), "amdgcn": re.compile(_AMDGCN, re.MULTILINE)}
_MATRIX = ("mma.", "wgmma.mma", "tcgen05.mma", "v_mfma", "v_smfmac", "v_wmma")


def instructions_in(assembly: str, language: str) -> list[str]:
    """Each as its opcode with its modifiers, such as `ld.global.v4.b32`."""
    return _INSTRUCTION[language].findall(_COMMENT[language].sub("", assembly))


def is_matrix_instruction(instruction: str) -> bool:
    return instruction.startswith(_MATRIX)
