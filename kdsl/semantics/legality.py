"""The rules that make a kernel's result independent of the order of its writes."""

import itertools
import re
from collections.abc import Mapping

from kdsl.diagnostics import ErrorList, Span, error
from kdsl.semantics.accesses import reads_of, write_of
from kdsl.semantics.aliasing import shared_indices
from kdsl.semantics.expr import Expr, Index, Load, axes_in_order, walk
from kdsl.semantics.kernel import Equation, Origin
from kdsl.semantics.printing import show
from kdsl.semantics.prover import Prover


def check_writes(equations: tuple[Equation, ...], origins: Mapping[Expr, Origin], prover: Prover) -> None:
    errors = ErrorList()
    for equation in equations:
        with errors.attempt():
            _check_one_value_per_element(equation, prover)
    for first, second in itertools.combinations(equations, 2):
        with errors.attempt():
            _check_apart(first, second, prover)
    with errors.attempt():
        _check_slices(equations, origins)
    errors.raise_if_any()


def determined_indices(equation: Equation, prover: Prover) -> frozenset[Index]:
    """The indices whose values follow from the element that is written."""
    write = write_of(equation)
    shared = shared_indices(write, write, prover)
    return frozenset(equation.indices) if shared is None else shared


def span_within(node: Expr, equation: Equation, origins: Mapping[Expr, Origin]) -> Span:
    return origins[node].span if node in origins else equation.span


def _check_one_value_per_element(equation: Equation, prover: Prover) -> None:
    loose = set() if equation.accumulates else equation.value.axes - determined_indices(equation, prover)
    index = next((each for each in equation.indices if each in loose), None)
    if index is None:
        return
    if index not in axes_in_order(*equation.subscripts):
        mentions = list(re.finditer(rf"\b{index.name}\b", equation.span.text))
        span = Span.at(equation.span.source, equation.span.start + mentions[0].start()) if mentions else equation.span
        hint = f"to add up over {index.name}, write sum({index.name}: {show(equation.value, depth=4)})"
        raise error(f"index '{index.name}' is on the right but not on the left", span, hint)
    remedy = f"bound {index.name} so that each of its values has an element of its own"
    for node in walk(*equation.subscripts):
        if isinstance(node, Load) and index in node.axes and not node.tensor.unique:
            in_subscript = any(index in subscript.axes for subscript in equation.subscripts)
            remedy = f"mark '{node.tensor.name}' with {'unique' if in_subscript else 'splits N'} in the signature"
    message = f"two values of '{index.name}' may write one element of '{equation.target.name}'"
    raise error(message, equation.span, f"use += to accumulate, or {remedy}")


def _check_apart(first: Equation, second: Equation, prover: Prover) -> None:
    if first.target != second.target or (first.accumulates and second.accumulates):
        return
    if shared_indices(write_of(first), write_of(second), prover) is not None:
        raise error(
            f"this equation and the one on line {first.span.line} may write one element of '{first.target.name}'",
            second.span,
            "keep them apart by range or by remainder, or join them with 'a if condition else b'",
        )


def _check_slices(equations: tuple[Equation, ...], origins: Mapping[Expr, Origin]) -> None:
    reads = [read for equation in equations for read in reads_of(equation)]
    for tensor in dict.fromkeys(equation.target for equation in equations):
        own_reads = [read for read in reads if read.tensor == tensor]
        accesses = [write_of(equation) for equation in equations if equation.target == tensor] + own_reads
        shared = set(range(len(tensor.shape)))
        for access in accesses if own_reads and shared else ():
            shared = {at for at in shared if show(access.subscripts[at]) == show(accesses[0].subscripts[at])}
            if not shared:
                raise error(
                    f"'{tensor.name}' is read outside the slice being written",
                    span_within(access.load, access.equation, origins),
                    "its reads and writes must all share a subscript; otherwise write to an output",
                )
