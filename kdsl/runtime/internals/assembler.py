"""Keeps a Hopper dot's descriptors from a fault in ptxas 12.8, the assembler of Triton 3.6 and 3.7.

A descriptor is an address in shared memory plus a 64-bit constant, whose upper half gives the layout. Where factors
of two layouts take turns at one address, ptxas may add the second constant to a register that it never set.
"""

import hashlib
import re
from typing import Any

from triton.runtime.cache import get_cache_manager

_LAST_FAULTY_PTX = (8, 7)  # Triton writes the version that its assembler takes
_WIDE_SUM = re.compile(r"add\.s64\s+(?P<sum>%rd\d+), (?P<base>%rd\d+), (?P<constant>-?\d{11,});")
_DOT = re.compile(r"wgmma\.mma_async.*")


def safer_ptx_file(compiled: Any) -> str | None:
    """What to assemble in place of the kernel's own PTX, if that is at risk. Its path is the same in every process."""
    ptx = compiled.asm.get("ptx", "")
    if (safer := with_narrow_descriptor_sums(ptx)) == ptx:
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


def _by_halves(wide: re.Match[str]) -> str:
    high, low = divmod(int(wide["constant"]) % 2**64, 2**32)
    return (
        f"{{ .reg .b32 low, high; mov.b64 {{low, high}}, {wide['base']}; add.u32 low, low, {low:#x}; "
        f"add.u32 high, high, {high:#x}; mov.b64 {wide['sum']}, {{low, high}}; }}"
    )
