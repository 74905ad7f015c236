"""Fits the coefficients to sweeps by least squares, and says how well the estimates then pick."""

import ast
import functools
import json
import math
import operator
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy.optimize import least_squares

from benchmarks.cost.subjects import Swept
from kdsl.cost.model import COEFFICIENTS
from kdsl.runtime import configs, formula
from kdsl.runtime.configs import Config
from kdsl.runtime.description import Variant
from kdsl.runtime.internals import gpu
from kdsl.runtime.targets import TARGETS
from kdsl.tuning.offline import case_binding
from kdsl.tuning.space import key_of

Coefficients = Mapping[str, float]
_Vector = Callable[[Coefficients], Any]

_ABSOLUTE = 0.4  # the weight of an error that all a shape's configurations share, which cannot mislead a choice
_PRIOR = 0.05  # the weight that keeps a coefficient near its value where the measurements leave it open
_NUMPY: dict[object, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Pow: operator.pow,
    ast.USub: operator.neg,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.IfExp: np.where,
    "max": lambda *values: functools.reduce(np.maximum, values),
    "min": lambda *values: functools.reduce(np.minimum, values),
    "float": lambda value: value,
    "overlapped": lambda *times: sum(each**4 for each in times) ** 0.25,
}


@dataclass(frozen=True)
class Shape:
    """A swept shape with today's build. Configurations that are no longer legal are left out."""

    swept: Swept
    variants: tuple[Variant, ...]
    known: formula.Values
    times: list[tuple[Variant, Config, float]]

    @staticmethod
    def of(swept: Swept) -> "Shape":
        kernel, case, built = swept.subject.load()
        known = case_binding(kernel, built, case, replace(gpu.typical(TARGETS["sm90"]), name=swept.card)).known
        times = []
        for config, taken in swept.times:
            if (variant := configs.variant_of(config, built.variants)) and configs.applies(variant, known):
                whole = configs.with_defaults(variant, config, known)
                times += [(variant, whole, taken)] if configs.is_legal(variant, whole, known) else []
        return Shape(swept, built.variants, known, times)


def fit(shapes: Sequence[Shape], prefixes: tuple[str, ...]) -> dict[str, float]:
    """New values for the coefficients whose names start so. They are fitted as logarithms, and so stay positive."""
    rows = defaultdict[int, list[Any]](list)
    for number, shape in enumerate(shapes):
        best = min((taken for *_, taken in shape.times), default=0)
        for variant, config, taken in shape.times:
            if math.isfinite(configs.estimate(variant, config, shape.known)):
                rows[id(variant)].append(
                    (variant, configs.with_knobs(variant, config, shape.known), number, taken, best)
                )
    models = [_vectorised(each[0][0], [row[1] for row in each]) for each in rows.values()]
    numbers, times, bests = (np.array([row[at] for each in rows.values() for row in each]) for at in (2, 3, 4))
    weights = np.maximum((bests / times) ** 2, 0.1)  # the order among the good ones is what matters
    totals = np.maximum(np.bincount(numbers, weights), 1e-9)
    start = json.loads(COEFFICIENTS.read_text(encoding="utf-8"))
    used = {name for each in rows.values() for name, _ in each[0][0].terms}
    names = [name for name in start if name.startswith(prefixes) and f"fitted.{name}" in used]

    def values(logs: Any) -> dict[str, float]:
        return {name: start[name] * math.exp(each) for name, each in zip(names, logs, strict=True)}

    def residuals(logs: Any) -> Any:
        coefficients = start | values(logs)
        with np.errstate(all="ignore"):  # branches that are not taken may be undefined
            errors = np.log(np.concatenate([model(coefficients) for model in models]) / times)
        shared = (np.bincount(numbers, weights * errors) / totals)[numbers]
        return np.concatenate([np.sqrt(weights) * (errors - (1 - _ABSOLUTE) * shared), _PRIOR * logs])

    found = least_squares(residuals, np.zeros(len(names)), loss="soft_l1", f_scale=0.08, max_nfev=60)
    return {name: float(f"{value:.3g}") for name, value in values(found.x).items()}


def _vectorised(variant: Variant, rows: Sequence[formula.Values]) -> _Vector:
    """The estimate of every row at once. Parts that have no coefficient are worked out only here."""
    terms = dict(variant.terms)

    @functools.cache
    def is_fitted(text: str) -> bool:
        return any(each.startswith("fitted.") or is_fitted(terms.get(each, "0")) for each in formula.variables(text))

    def value(text: str, row: formula.Values) -> Any:
        try:
            return formula.evaluate(text, row)
        except (ArithmeticError, ValueError, KeyError):
            return math.nan

    @functools.cache
    def build(text: str) -> _Vector:
        if not is_fitted(text):
            column = np.array([value(text, row) for row in rows], dtype=float)
            return lambda _: column
        if text in terms:
            return (
                operator.itemgetter(text.removeprefix("fitted.")) if text.startswith("fitted.") else build(terms[text])
            )
        kind, operands = _operation(ast.parse(text, mode="eval").body)
        function, parts = _NUMPY.get(kind) or getattr(np, str(kind)), [build(ast.unparse(each)) for each in operands]
        return lambda coefficients: function(*(part(coefficients) for part in parts))

    return lambda coefficients: build(variant.estimate)(coefficients) + np.zeros(len(rows))


def _operation(node: ast.expr) -> tuple[object, Sequence[ast.expr]]:
    match node:
        case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]):
            return type(op), (left, right)
        case ast.UnaryOp(op, operand):
            return type(op), (operand,)
        case ast.IfExp(test, body, orelse):
            return ast.IfExp, (test, body, orelse)
        case ast.Call(ast.Name(name), args):
            return name, args
    raise ValueError(f"a coefficient cannot be fitted inside {ast.unparse(node)}")


def store(coefficients: Coefficients) -> None:
    merged = json.loads(COEFFICIENTS.read_text(encoding="utf-8")) | dict(coefficients)
    COEFFICIENTS.write_text(json.dumps(merged, indent=2, sort_keys=True) + "\n", encoding="utf-8")


def report(shapes: Iterable[Shape], coefficients: Coefficients) -> Iterator[str]:
    """For each shape, the share of the best measured speed that today's default gets."""
    shares = []
    for shape in (each for each in shapes if each.times):
        known = {**shape.known, **{f"fitted.{name}": value for name, value in coefficients.items()}}
        default = configs.default_config(shape.variants, known) or {}
        variant, best, least = min(shape.times, key=operator.itemgetter(2))
        taken = next((taken for _, config, taken in shape.times if key_of(config) == key_of(default)), None)
        shares += [least / taken] if taken else []
        peers = "".join(f", {name} {each:.1f}" for name, each in shape.swept.peers.items())
        changes = " ".join(f"{k}={v}<-{default.get(k)}" for k, v in best.items() if default.get(k) != v)
        own = f"{least / taken:.2f} {taken:.1f}" if taken else "not timed"
        expected = configs.estimate(variant, best, known)
        yield f"{shape.swept.subject}: {own}; best {least:.1f} (estimate {expected:.1f}){peers}; {changes}"
    if shares:
        yield f"{len(shares)} defaults: {statistics.mean(shares):.3f} of the best on average, worst {min(shares):.2f}"
