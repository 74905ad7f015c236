"""How fast each card is, for the estimates. Nothing here decides whether a configuration can run."""

from dataclasses import asdict, dataclass, replace


@dataclass(frozen=True)
class Rates:
    clock: float  # cycles in a microsecond, under load
    memory: float  # bytes that a copy moves in a microsecond
    l2: float  # bytes that all the SMs can take from L2 in a microsecond
    l2_bytes: float
    mma: float  # 16-bit operations of an SM's tensor cores in a cycle, two for each term
    lanes: float  # f32 instructions of an SM in a cycle
    threads: float = 2048  # that an SM holds
    registers: float = 65536  # of an SM

    @property
    def values(self) -> dict[str, float]:
        return {f"rate.{name}": float(value) for name, value in asdict(self).items()}


_H100 = Rates(1700, 3.0e6, 7.0e6, 50e6, 4096, 128)
# The H100's and the H200's copies were measured. The rest are rounded from their makers' nominal figures.
_BY_TARGET = {
    "sm80": Rates(1400, 1.7e6, 4.5e6, 40e6, 2048, 64),
    "sm89": Rates(2400, 0.75e6, 5.0e6, 96e6, 1024, 128, threads=1536),
    "sm90": _H100,
    "sm100": Rates(1800, 7.0e6, 12e6, 126e6, 8192, 128),
    "gfx90a": Rates(1700, 1.3e6, 3.5e6, 8e6, 1024, 64, registers=131072),
    "gfx942": Rates(1800, 4.0e6, 14e6, 32e6, 2048, 64, registers=131072),
    "gfx950": Rates(2200, 6.0e6, 18e6, 32e6, 4096, 64, registers=131072),
    "interpreter": replace(_H100, memory=_H100.memory / 132, l2=_H100.l2 / 132),  # one SM's share
}
_BY_CARD = {"H200": replace(_H100, memory=4.2e6)}


def rates_of(card: str, target: str) -> Rates:
    """A card of no listed target counts as an A100."""
    own = (rates for name, rates in _BY_CARD.items() if name in card)
    return next(own, _BY_TARGET.get(target, _BY_TARGET["sm80"]))
