"""Estimates of a launch's time, as formulas. Times are in microseconds, and rates are those of `runtime/rates.py`."""

import functools
import json
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from kdsl.semantics import build
from kdsl.semantics.dtypes import ValueType
from kdsl.semantics.expr import Const, Expr, Operand, Term, walk
from kdsl.semantics.formula import Formula, Terms, host_call

COEFFICIENTS = Path(__file__).with_name("coefficients.json")

rate = Terms("rate", ValueType.F32)
# Numbers that `python -m benchmarks.cost fit` sets from measurements. Each is a ratio or a count of cycles, so that it
# carries over to another card.
fitted = Terms("fitted", ValueType.F32)


@dataclass(frozen=True)
class Limit:
    """The time that one resource needs. Where it is the greatest, `cause` says why the launch is no quicker."""

    cause: str  # a clause, such as "its loads are narrower than 16 bytes"
    microseconds: Formula
    node: Expr | None = None  # whose line in the spec is to blame


@dataclass(frozen=True)
class Estimate:
    microseconds: Formula
    limits: tuple[Limit, ...]


def overlapped(*times: Operand) -> Formula:
    """The time of work that runs side by side: the longest, and more where another comes close to it."""
    return host_call("overlapped", *times, type=ValueType.F32)


def in_microseconds(cycles: Formula) -> Formula:
    return cycles / rate.clock


def coefficients_in(formulas: Iterable[Formula]) -> dict[Formula, Formula]:
    used = (each for each in walk(*formulas) if isinstance(each, Term) and each.name.startswith("fitted."))
    return {each: build.as_float(Const(_coefficients()[each.name.removeprefix("fitted.")])) for each in used}


@functools.cache
def _coefficients() -> dict[str, float]:
    return dict(json.loads(COEFFICIENTS.read_text(encoding="utf-8")))
