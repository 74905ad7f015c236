"""Keeps a Hopper dot from two faults by which ptxas makes it read a register that was never set.

A descriptor is an address in shared memory plus a 64-bit constant, whose upper half gives the layout. Where factors
of two layouts take turns at one address, ptxas 12.8 (Triton 3.6 and 3.7) may add the second constant to junk.

A left operand's register may hold a constant, as some of a triangle of ones do. Where two dots read it, ptxas 12.8 to
13.0 may set it only for the second.
"""

import hashlib
import re
from collections import Counter
from typing import Any

from triton.runtime.cache import get_cache_manager

from kdsl.runtime.internals.wide_wgmma import with_wide_wgmmas

_LAST_FAULTY_PTX = (8, 7)  # Triton writes the version that its assembler takes
_WIDE_SUM = re.compile(r"add\.s64\s+(?P<sum>%rd\d+), (?P<base>%rd\d+), (?P<constant>-?\d{11,});")
_DOT = re.compile(r"wgmma\.mma_async.*")
_LEFT_OPERAND = re.compile(r"wgmma\.mma_async\S* \{.*?\}, \{(.*?)\}")
_CONSTANT = re.compile(r"mov\.b32\s+(?P<register>%r\d+), (?P<value>-?\d\w*);")
_COPY = re.compile(r"mov\.b32\s+(%r\d+), (%r\d+);")
_OPAQUE = r"{ .reg .b32 zero; mov.u32 zero, %ctaid.z; xor.b32 \g<register>, zero, \g<value>; } "


def safer_ptx_file(compiled: Any) -> str | None:
    """What to assemble in place of PTX that is at risk or has wgmmas to join. Its path is the same in every process."""
    ptx = compiled.asm.get("ptx", "")
    if (safer := with_opaque_constants(with_narrow_descriptor_sums(with_wide_wgmmas(ptx)))) == ptx:
        return None
    cache, name = get_cache_manager(hashlib.sha256(safer.encode()).hexdigest()), "safer.ptx"
    return str(cache.get_file(name) or cache.put(safer, name))


def with_narrow_descriptor_sums(ptx: str) -> str:
    """Each half is added on its own, which is exact because no field of a descriptor overflows."""
    version = re.search(r"^\.version (\d+)\.(\d+)", ptx, re.MULTILINE)
    if version is None or tuple(map(int, version.groups())) > _LAST_FAULTY_PTX:
        return ptx
    descriptors = {register for dot in _DOT.findall(ptx) for register in re.findall(r"%rd\d+", dot)}
    layouts = {int(each["constant"]) >> 32 for each in _WIDE_SUM.finditer(ptx) if each["sum"] in descriptors}
    if len(layouts) < 2:
        return ptx
    return _WIDE_SUM.sub(lambda each: _by_halves(each) if each["sum"] in descriptors else each[0], ptx)


def with_opaque_constants(ptx: str) -> str:
    """Each takes in the grid's third coordinate, which is 0. After a dot's fence, that would serialise the dots."""
    sources = dict(_COPY.findall(ptx))  # Triton 3.9 gives each dot copies of its operands
    operands = [register for each in _LEFT_OPERAND.findall(ptx) for register in each.split(",")]
    uses = Counter(operands + [sources[each] for each in operands if each in sources])
    for constant in (each for each in _CONSTANT.finditer(ptx) if uses[each["register"]] > 1):
        before, _, after = ptx.partition(constant[0])
        at = fence if (fence := before.rfind("wgmma.fence")) > before.rfind("wgmma.commit_group") else len(before)
        ptx = before[:at] + constant.expand(_OPAQUE) + before[at:] + after
    return ptx


def _by_halves(wide: re.Match[str]) -> str:
    high, low = divmod(int(wide["constant"]) % 2**64, 2**32)
    return (
        f"{{ .reg .b32 low, high; mov.b64 {{low, high}}, {wide['base']}; add.u32 low, low, {low:#x}; "
        f"add.u32 high, high, {high:#x}; mov.b64 {wide['sum']}, {{low, high}}; }}"
    )
