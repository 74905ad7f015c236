"""What became of one candidate."""

import math
from dataclasses import dataclass
from enum import StrEnum


class Verdict(StrEnum):
    TIMED = "timed"
    TOO_LARGE = "too large"  # for the shared memory or the registers
    NO_COMPILE = "did not compile"
    WRONG = "wrong"
    CRASHED = "crashed"
    HUNG = "hung"
    NO_MEMORY = "out of memory"  # says nothing about the candidate, so it is never stored


@dataclass(frozen=True)
class Result:
    verdict: Verdict
    microseconds: float = math.inf
    detail: str = ""

    def __str__(self) -> str:
        return f"{self.microseconds:.2f} µs" if self.verdict == Verdict.TIMED else f"{self.verdict}: {self.detail}"


@dataclass(frozen=True)
class Footprint:
    """Of a configuration's binaries: the most that any launch takes, and the code of them all."""

    registers: int  # for a thread
    spilled_bytes: int  # by a thread
    shared_bytes: int
    matrix_units: bool
    instructions: int
    distinct_instructions: int
    binary_bytes: int


def describe_failure(failure: BaseException) -> str:
    """Triton wraps the cause in a listing of the source, and CUDA follows it with advice."""
    while failure.__cause__ is not None:
        failure = failure.__cause__
    lines = str(failure).strip().splitlines() or [""]
    return f"{type(failure).__name__}: {lines[-1] if 'Compilation' in type(failure).__name__ else lines[0]}"
