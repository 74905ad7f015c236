"""The architectures that kernels are compiled for. Spaces, defaults and refusals all follow from this table."""

import re
from dataclasses import dataclass

from kdsl.runtime.description import Knob
from kdsl.runtime.rates import rates_of

TILE = 2048  # the elements in a program's usual tile


@dataclass(frozen=True)
class Target:
    name: str
    card: str  # the one that stands for it where there is no GPU
    multiprocessors: int  # the SMs of that card
    warp_size: int
    shared_bytes: int  # the most that one program may have
    matrix_fp8: tuple[str, ...] = ()  # the formats that its matrix units multiply as they are
    lacks: tuple[str, ...] = ()  # element types
    tma: bool = False  # the Tensor Memory Accelerator moves tiles
    overlaps: bool = False  # it has programmatic dependent launch (PDL)
    knobs: tuple[Knob, ...] = ()  # options of its compiler, for launches that use the matrix units
    matrix_units: bool = True  # that Triton uses; without them a GEMM's tiles spill kilobytes for each thread
    is_supported: bool = True  # by every version of Triton that kdsl takes

    @property
    def backend(self) -> str:
        return "cuda" if self.name.startswith("sm") else "hip"

    @property
    def arch(self) -> int | str:
        return int(self.name.removeprefix("sm")) if self.backend == "cuda" else self.name

    @property
    def values(self) -> dict[str, float]:
        """What formulas know of the card that stands for it."""
        return {
            "gpu.sms": self.multiprocessors,
            "gpu.warp_size": self.warp_size,
            "gpu.capability": int(self.arch) if self.backend == "cuda" else 0,  # NVIDIA's, such as 90
            "gpu.reuses_registers": False,
            "gpu.joins_tiles": True,
            "gpu.pdl": self.overlaps,
            "gpu.tma": self.tma,
            "gpu.shared_bytes": self.shared_bytes,
            "gpu.tile": TILE,
            **rates_of(self.card, self.name).values,
        }


_OCP, _FNUZ = ("e4m3", "e5m2"), ("e4m3fnuz", "e5m2fnuz")
# 0 leaves it to the compiler.
_CDNA4_KNOBS = (Knob("waves_per_eu", (0, 1, 2, 3, 4), "0"), Knob("matrix_instr_nonkdim", (0, 16, 32), "0"))
_CDNA_KNOBS = (*_CDNA4_KNOBS, Knob("kpack", (1, 2), "1"))

TARGETS = {
    each.name: each
    for each in (
        Target("sm80", "A100", 108, 32, 166912, lacks=("e4m3", *_FNUZ)),
        Target("sm89", "L40S", 142, 32, 101376, _OCP, lacks=_FNUZ),
        Target("sm90", "H100", 132, 32, 232448, _OCP, lacks=_FNUZ, tma=True, overlaps=True),
        Target("sm100", "B200", 148, 32, 232448, _OCP, lacks=_FNUZ, tma=True, overlaps=True),
        Target("gfx90a", "MI250", 104, 64, 65536, knobs=_CDNA_KNOBS),
        Target("gfx942", "MI300X", 304, 64, 65536, _FNUZ, knobs=_CDNA_KNOBS),
        Target("gfx950", "MI355X", 256, 64, 163840, _OCP, knobs=_CDNA4_KNOBS),
    )
}
INTERPRETER = Target("interpreter", "interpreter", 1, 32, 2**20, tma=True)


def nearest_target(backend: str, arch: int | str) -> Target:
    """An NVIDIA GPU that is not listed counts as the newest that it follows. Another gets no features at all."""
    if backend == "cuda":
        earlier = [each for each in TARGETS.values() if each.backend == backend and int(each.arch) <= int(arch)]
        if earlier:
            return earlier[-1]
        name, lacks = f"sm{arch}", TARGETS["sm80"].lacks
        return Target(name, name, 1, 32, 65536, lacks=lacks, matrix_units=False, is_supported=int(arch) >= 70)
    name = str(arch)
    if re.fullmatch(r"gfx([678]..|90[^8a]|10..)", name):  # before CDNA and RDNA 3
        return Target(name, name, 1, 64, 65536, matrix_units=False, is_supported=False)
    return TARGETS.get(name) or Target(name, name, 1, 64, 65536)
