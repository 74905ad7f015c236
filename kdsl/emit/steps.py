"""What the kernel template lays out. Python has already turned every value, address and mask into text."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Step:
    @property
    def macro(self) -> str:
        """The template's macro for a step has the name of its class."""
        return type(self).__name__


@dataclass(frozen=True)
class Comment(Step):
    text: str


@dataclass(frozen=True)
class Assign(Step):
    name: str
    value: str


@dataclass(frozen=True)
class Lanes(Step):
    """An index's values in one tile, and which of them are in range."""

    name: str
    start: str | None
    block: str
    placement: str
    mask: str
    in_range: str


@dataclass(frozen=True)
class Loop(Step):
    variable: str
    start: str
    end: str
    step: str
    stages: str | None
    body: list[Step]


@dataclass(frozen=True)
class Accumulator:
    """A reducer's state. Each lane accumulates alone, and lanes are combined once, at the end."""

    kind: str
    name: str
    result: str
    shape: str
    dtype: str
    identity: str
    dimensions: tuple[int, ...]
    best: str = ""  # first_at_max keeps the best body beside its position
    best_dtype: str = ""


@dataclass(frozen=True)
class Start(Step):
    state: Accumulator


@dataclass(frozen=True)
class Update(Step):
    state: Accumulator
    mask: str
    value: str
    body: str = ""
    softmax: Softmax | None = None


@dataclass(frozen=True)
class Finish(Step):
    state: Accumulator


@dataclass(frozen=True)
class Softmax:
    """The running maximum that every sum of exponentials of one score shares."""

    peak: str
    score: str
    rescale: str
    weight: str
    shape: str
    dimensions: tuple[int, ...]


@dataclass(frozen=True)
class StartSoftmax(Step):
    softmax: Softmax


@dataclass(frozen=True)
class UpdateSoftmax(Step):
    softmax: Softmax
    mask: str
    body: str


@dataclass(frozen=True)
class Exponentials:
    """A plain sum of exponentials along memory, with its maximum. A long tile has several running maxima."""

    peaks: str
    totals: str
    score: str
    peak: str
    total: str
    peaks_shape: str
    totals_shape: str


@dataclass(frozen=True)
class StartExponentials(Step):
    state: Exponentials


@dataclass(frozen=True)
class UpdateExponentials(Step):
    state: Exponentials
    mask: str
    body: str


@dataclass(frozen=True)
class FinishExponentials(Step):
    state: Exponentials


@dataclass(frozen=True)
class Prefetch(Step):
    pointer: str
    mask: str


@dataclass(frozen=True)
class Follow(Step):
    overlap: str


@dataclass(frozen=True)
class Barrier(Step):
    pass


@dataclass(frozen=True)
class Store(Step):
    pointer: str
    value: str
    mask: str | None
    accumulates: bool
    policy: str | None


@dataclass(frozen=True)
class When(Step):
    condition: str
    body: list[Step]


@dataclass(frozen=True)
class While(Step):
    condition: str
    body: list[Step]


@dataclass(frozen=True)
class Assert(Step):
    condition: str
    message: str
    traps: str | None = None  # whether it stops the GPU without the message


@dataclass(frozen=True)
class Return(Step):
    pass


@dataclass(frozen=True)
class GridAxis:
    position: str
    count: str


@dataclass(frozen=True)
class Function:
    name: str
    summary: str
    parameter_groups: list[list[str]]
    unspecialized: list[str]
    checks: list[Step]
    program: str
    program_id: str
    grid: list[GridAxis]
    reversed_if: str | None
    int_type: str
    body: list[Step]
