"""Reads the instructions in PTX and AMDGCN, and the size of the machine code that they become."""

import re
import struct

_COMMENT = {"ptx": re.compile(r"//.*"), "amdgcn": re.compile(r";.*")}
# Inline assembly may put several on a line. Operands or a semicolon follow, which a label or a directive's name lacks.
_PTX = r"(?:^|[{;])[ \t]*(?:@!?[%\w]+\s+)?([a-z][a-z0-9]*(?:(?:\.|::)\w+)*)(?=[ \t]+[^\s,:]|\s*;)"
_AMDGCN = r"^[ \t]+((?:[sv]|ds|buffer|global|flat|scratch|tbuffer|image)_\w+)"
_INSTRUCTION = {"ptx": re.compile(_PTX, re.MULTILINE), "amdgcn": re.compile(_AMDGCN, re.MULTILINE)}
_MATRIX = ("mma.", "wgmma.mma", "tcgen05.mma", "v_mfma", "v_smfmac", "v_wmma")
_ELF_HEADER = struct.Struct("<40xQ10xHHH")  # where the sections' headers are, their size and count, and the names' one
_ELF_SECTION = struct.Struct("<I20xQQ")  # where its name and its content are, and its size


def instructions_in(assembly: str, language: str) -> list[str]:
    """Each as its opcode with its modifiers, such as `ld.global.v4.b32`."""
    return _INSTRUCTION[language].findall(_COMMENT[language].sub("", assembly))


def is_matrix_instruction(instruction: str) -> bool:
    return instruction.startswith(_MATRIX)


def code_bytes(binary: bytes) -> int:
    """Of the .text sections in a 64-bit ELF file. Most of a cubin is debug information."""
    first, stride, count, of_names = _ELF_HEADER.unpack_from(binary)
    sections = [_ELF_SECTION.unpack_from(binary, first + stride * number) for number in range(count)]
    _, names, _ = sections[of_names]
    return sum(size for name, _, size in sections if binary.startswith(b".text", names + name))
