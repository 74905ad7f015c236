"""The loops that are open while a kernel is written, and the values known in each."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from kdsl.diagnostics import Span, error
from kdsl.emit import steps
from kdsl.emit.names import Namer
from kdsl.semantics.expr import Expr, Index
from kdsl.semantics.limits import MOST_LOOPS
from kdsl.semantics.printing import Text


@dataclass
class Scope:
    is_last_pass: bool = True  # no later loop reads what this one does
    body: list[steps.Step] = field(default_factory=list)
    masks: dict[Index, str | None] = field(default_factory=dict)  # of the indices bound here
    starts: dict[Index, Text | None] = field(default_factory=dict)  # where each of their tiles begins, if not at 0
    values: dict[Expr, Text] = field(default_factory=dict)
    addresses: dict[Text, Text] = field(default_factory=dict)  # those that have names
    pairs: dict[Expr, tuple[Text, Text]] = field(default_factory=dict)  # the names that paired accesses have made
    _commented: Span | None = None

    def add(self, step: steps.Step, span: Span | None = None) -> None:
        """Puts the spec's line above the first step that comes from it."""
        last = self._commented
        if span is not None and (last is None or (span.source.path, span.line) != (last.source.path, last.line)):
            words = span.source.line(span.line).partition("#")[0].split()
            self.body.append(steps.Comment("".join(filter(str.isprintable, " ".join(words)))))
            self._commented = span
        self.body.append(step)


class Scopes:
    def __init__(self, namer: Namer) -> None:
        self._namer = namer
        self._open = [Scope()]
        self._loop_names: list[str] = []
        self._outer_variables: dict[str, Index] = {}

    @property
    def current(self) -> Scope:
        return self._open[-1]

    def home(self, indices: Iterable[Index]) -> Scope:
        """The outermost scope in which all these indices have the values that they have here."""
        wanted = set(indices)
        return next((scope for scope in reversed(self._open) if not wanted.isdisjoint(scope.masks)), self._open[0])

    def mask_of(self, index: Index) -> str | None:
        return self.home([index]).masks[index]

    def name(self, wanted: str, scope: Scope | None = None) -> str:
        name = self._namer.claim(wanted, reusing=True)
        if (scope or self.current) is not self._open[0]:
            self._loop_names.append(name)
        return name

    def loop_variable(self, index: Index) -> str:
        """An outer loop's outlives it in Triton, so a later inner loop would carry it, perhaps with another type."""
        name = self.name(wanted := f"{index.name}_start")
        if len(self._open) == 2:
            self._outer_variables[name] = index
        while self._outer_variables.get(name, index) is not index:
            name = self.name(wanted)
        return name

    @contextmanager
    def branch(self) -> Iterator[Scope]:
        """A compile-time `if` at the top of a function. Its names outlive it in Triton, so none is used again."""
        self._open.append(Scope(is_last_pass=False))
        yield self.current
        self._open.pop()
        self._loop_names.clear()

    @contextmanager
    def loop(self, is_last_pass: bool) -> Iterator[Scope]:
        if len(self._open) > MOST_LOOPS:
            hint = "each index of a reducer is a loop; write an inner result to a tensor, and go on in another kernel"
            raise error(f"this kernel's loops nest more than {MOST_LOOPS} deep", None, hint)
        self._open.append(Scope(is_last_pass and self.current.is_last_pass))
        yield self.current
        self._open.pop()
        # Not sooner: a value hoisted above an inner loop that reused its name would become loop-carried.
        if len(self._open) == 1:
            self._namer.release(self._loop_names)
            self._loop_names.clear()
