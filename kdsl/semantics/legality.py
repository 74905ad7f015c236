"""The rules that make a kernel's result independent of the order of its writes."""

import itertools
from collections.abc import Iterator

from kdsl.diagnostics import ErrorList, SpecError, error
from kdsl.semantics import build
from kdsl.semantics.accesses import reads_of, write_of
from kdsl.semantics.aliasing import shared_indices
from kdsl.semantics.body import Body
from kdsl.semantics.expr import Index, Load, Op, Option, Selection, Size, axes_in_order, walk
from kdsl.semantics.kernel import Equation, Requirement
from kdsl.semantics.printing import show
from kdsl.semantics.prover import Prover


def check_writes(body: Body, prover: Prover) -> tuple[Requirement, ...]:
    """Returns what a call must meet for the writes to be legal."""
    errors = ErrorList()
    requirements: list[Requirement] = []
    for equation in body.equations:
        with errors.attempt(equation.span):
            if _loose_indices(equation, prover):
                needed = list(_positive_strides(equation, body, prover))
                prover = prover.assuming(requirement.condition for requirement in needed)
                requirements += needed
    for first, second in itertools.combinations(body.equations, 2):
        with errors.attempt(second.span):
            _check_apart(first, second, prover)
    with errors.attempt():
        _check_slices(body)
    errors.raise_if_any()
    return tuple(requirements)


def determined_indices(equation: Equation, prover: Prover) -> frozenset[Index]:
    """The indices whose values follow from the element that is written."""
    write = write_of(equation)
    shared = shared_indices(write, write, prover)
    return frozenset(equation.indices) if shared is None else shared


def _loose_indices(equation: Equation, prover: Prover) -> list[Index]:
    """The axes of the value that would give one element several values."""
    if equation.accumulates or equation.value.axes <= set(equation.subscripts):
        return []
    loose = equation.value.axes - determined_indices(equation, prover)
    return [index for index in equation.indices if index in loose]


def _positive_strides(equation: Equation, body: Body, prover: Prover) -> Iterator[Requirement]:
    """Requires the strides to be positive that keep writes apart, as in `y[i * stride] = x[i]`."""
    strides = [node for node in walk(*equation.subscripts) if isinstance(node, Size | Option) and node.is_integer]
    needed = {stride: stride >= 1 for stride in strides}
    if loose := _loose_indices(equation, prover.assuming(needed.values())):
        raise _collision(equation, loose[0], body)
    for stride in strides:
        if _loose_indices(equation, prover.assuming(needed[other] for other in needed if other is not stride)):
            message = f"{stride.name} must be at least 1, or writes to '{equation.target.name}' would collide"
            yield Requirement(needed[stride], message, equation.span)
        else:
            del needed[stride]


def _collision(equation: Equation, index: Index, body: Body) -> SpecError:
    if index not in axes_in_order(*equation.subscripts):
        hint = f"to add up over {index.name}, write sum({index.name}: {show(equation.value, depth=4)})"
        return error(f"index '{index.name}' is on the right but not on the left", body.locate(index, equation), hint)
    remedy = f"bound {index.name} so that each of its values has an element of its own"
    for node in walk(*equation.subscripts):
        if isinstance(node, Load) and index in node.axes and not node.tensor.unique and node.tensor.splits is None:
            in_subscript = any(index in subscript.axes for subscript in equation.subscripts)
            remedy = f"mark '{node.tensor.name}' with {'unique' if in_subscript else 'splits N'} in the signature"
        elif isinstance(node, Op) and node.op == "%" and node in equation.subscripts and index in node.axes:
            remedy = f"keep it from wrapping onto itself: require {show(build.length(index))} <= {show(node.args[1])}"
        elif isinstance(node, Selection) and node.rank is index:
            remedy = f"keep its rank within the row: require {show(index.hi)} <= {show(build.length(node.index))}"
    message = f"two values of '{index.name}' may write one element of '{equation.target.name}'"
    return error(message, equation.span, f"use += to accumulate, or {remedy}")


def _check_apart(first: Equation, second: Equation, prover: Prover) -> None:
    if first.target != second.target or first.target.role == "state" or (first.accumulates and second.accumulates):
        return
    if shared_indices(write_of(first), write_of(second), prover) is not None:
        message = f"this equation and the one on line {first.span.line} may write one element of '{first.target.name}'"
        if first.accumulates or second.accumulates:
            raise error(message, second.span, "write += in both to add them up")
        hint = "keep them apart by range or by remainder, or join them with 'a if condition else b'"
        raise error(message, second.span, hint)


def _check_slices(body: Body) -> None:
    updated = dict.fromkeys(equation.target for equation in body.equations if equation.target.role == "inout")
    reads = [read for equation in body.equations for read in reads_of(equation)] if updated else []
    for tensor in updated:
        own_reads = [read for read in reads if read.tensor == tensor]
        accesses = [write_of(equation) for equation in body.equations if equation.target == tensor] + own_reads
        shared = set(range(len(tensor.shape)))
        for access in accesses if own_reads and shared else ():
            shared = {at for at in shared if show(access.subscripts[at]) == show(accesses[0].subscripts[at])}
            if not shared:
                span = body.locate(access.load, access.equation)
                hint = "its reads and writes must all share a subscript; otherwise write to an output"
                raise error(f"'{tensor.name}' is read outside the slice being written", span, hint)
