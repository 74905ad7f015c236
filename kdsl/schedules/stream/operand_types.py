"""The types in which Hopper attention's operands are stored, and those in which they reach a wgmma."""

from collections.abc import Iterable
from dataclasses import dataclass

from kdsl.analysis.operands import element_in_attention, stored_alternatives, stored_operand
from kdsl.schedules.stream.body import Stream
from kdsl.semantics import build
from kdsl.semantics.dtypes import Element
from kdsl.semantics.expr import FALSE, TRUE, Const, Expr, Load
from kdsl.semantics.formula import Formula, equal, type_name, where

_HALVES, _BYTES = ("f16", "bf16"), ("e4m3", "e5m2")
_MOST_FP8_FEATURES = 128  # of a score, which is summed with no promotion to f32


def loads_of(operand: Expr) -> tuple[Load, ...]:
    """Those that it is copied from: one, or one of two. There are none if it has to be computed."""
    if (alternatives := stored_alternatives(operand)) is not None:
        return alternatives[1:]
    return tuple(filter(None, [stored_operand(operand)]))


def stored_element(operand: Expr) -> Element:
    return loads_of(operand)[0].tensor.element


@dataclass(frozen=True)
class OperandTypes:
    are_served: Formula
    fp8_scores: Formula  # queries and keys are multiplied in e4m3
    widens_keys: Formula  # the producer brings them to the queries' type
    widens_values: Formula
    weights: Formula  # the name of their type, which is also the values'


def operand_types(stream: Stream) -> OperandTypes:
    """For a stream with one product, whose operands all have loads."""
    (weights,), (product,) = stream.weights, stream.products
    assert product.value is not None
    queries, keys = zip(*((dot.main.query, dot.main.key) for dot in stream.dots), strict=True)
    query, key = element_in_attention(queries[0]), stored_element(keys[0])
    fp8_scores, depth = _is(query, ["e4m3"]), build.total(build.length(dot.main.feature) for dot in stream.dots)
    widens_keys = _is(key, _BYTES) & ~fp8_scores
    served = [_is(query, _HALVES) | (fp8_scores & (depth <= _MOST_FP8_FEATURES)), widens_keys | _same(key, query)]
    for each in queries:
        served += [_same(stored_element(each), query), _same(element_in_attention(each), query)]
    for each in keys:
        cast = element_in_attention(each)
        served += [_same(stored_element(each), key), _same(cast, key) | _same(cast, query)]

    value, cast = stored_element(product.value), element_in_attention(product.value)
    is_half, widens_values, is_as_stored = _is(cast, _HALVES), _is(value, _BYTES), _same(value, cast)
    served.append((is_half & (widens_values | is_as_stored)) | (widens_values & is_as_stored))
    served.append(
        Const(weights.may_round) if weights.row_max else is_half & _same(element_in_attention(weights.rest), cast)
    )
    name = where(is_half, type_name(cast), "f16")
    return OperandTypes(build.all_of(served), fp8_scores, widens_keys, widens_values, name)


def _is(element: Element, names: Iterable[str]) -> Formula:
    found = [name for name in names if name in element.choices]
    return TRUE if len(found) == len(element.choices) else build.any_of(equal(type_name(element), x) for x in found)


def _same(a: Element, b: Element) -> Formula:
    return FALSE if set(a.choices).isdisjoint(b.choices) else equal(type_name(a), type_name(b))
