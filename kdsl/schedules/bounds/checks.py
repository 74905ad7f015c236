"""What a kernel has to assert, and at which points."""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from kdsl.analysis.range_tests import range_tests
from kdsl.diagnostics import Span
from kdsl.schedules.bounds.projection import projected
from kdsl.semantics import build
from kdsl.semantics.accesses import guarded_children, write_of
from kdsl.semantics.expr import ZERO, Expr, Given, Index, Load, Scalar, Select, Tensor, loads_in, rewrite, walk
from kdsl.semantics.guards import Conditions, either, when_used
from kdsl.semantics.kernel import Kernel
from kdsl.semantics.polynomial import polynomial, sort_key
from kdsl.semantics.printing import show
from kdsl.semantics.prover import Prover, is_contradictory
from kdsl.semantics.states import extents_of


class UnclampedLoad(Load):
    """A load of offsets for their own check. Any other is clamped to the dimension, as the prover assumes."""


@dataclass(frozen=True)
class Fault:
    """A subscript or offset that is out of range, at any point where `happens` and all of `evaluated` hold."""

    happens: Expr
    evaluated: Conditions
    subscripts: tuple[Expr, ...]  # those that `happens` tests
    message: str
    span: Span


def find_faults(kernel: Kernel, prover: Prover) -> list[Fault]:
    """The faults that a call may have, causes first: offsets, and then each subscript after the loads in it."""
    faults: dict[Expr, list[Fault]] = {}
    for access, evaluated, span in _accesses(kernel, prover):
        for fault in _subscript_faults(access, evaluated, span, kernel.name, prover):
            faults.setdefault(fault.happens, []).append(fault)
    merged = [replace(same[0], evaluated=either((f.evaluated for f in same), math.inf)) for same in faults.values()]
    offsets = [_splits_fault(tensor, kernel) for tensor in kernel.inputs if tensor.splits is not None]
    return offsets + sorted(merged, key=lambda fault: max(each.height for each in fault.subscripts))


def _splits_fault(tensor: Tensor, kernel: Kernel) -> Fault:
    assert tensor.splits is not None
    at = Index("offset", ZERO, tensor.shape[0])
    entry, before = (UnclampedLoad(tensor, (each,)) for each in (at, at - 1))
    # The load before the first entry is masked, and gives 0.
    most = build.select(build.op("==", at, ZERO), ZERO, tensor.splits)
    happens, given = (entry < before) | (entry > most), (Given(tensor.name),) * tensor.optional
    rule = f"must start at 0, never decrease and end at or below {show(tensor.splits)}"
    return Fault(happens, given, (), f"{kernel.name}: '{tensor.name}' {rule}", kernel.span)


def _accesses(kernel: Kernel, prover: Prover) -> Iterator[tuple[Load, Conditions, Span]]:
    """Each access that may be out of range, with the exact conditions on its own indices under which it is made."""

    def is_doubtful(node: Expr) -> bool:
        return isinstance(node, Load) and any(_tests(node, prover.assuming((), node.reach)))

    project = functools.partial(projected, prover=prover)
    for equation in kernel.equations:
        if is_doubtful(store := equation.destination):
            guards = write_of(equation).guards
            yield store, project(guards, frozenset(equation.indices) - store.reach), equation.span
    for node, evaluated in when_used(kernel.equations, is_doubtful, project, longest=math.inf).items():
        if isinstance(node, Load):
            yield node, evaluated, kernel.origins[node].span if node in kernel.origins else kernel.span


def _tests(access: Load, prover: Prover) -> list[list[Expr]]:
    return [
        [] if _is_inside_by_cases(*each, prover) else list(range_tests(*each, prover)) for each in extents_of(access)
    ]


def _is_inside_by_cases(subscript: Expr, size: Expr, prover: Prover, depth: int = 3) -> bool:
    """Whether each side of a select is in range under its condition, as in `d + R if d < R else d - R`."""
    choice = min((each for each in polynomial(subscript).atoms if isinstance(each, Select)), key=sort_key, default=None)
    if choice is None or not depth:
        return depth < 3 and not range_tests(subscript, size, prover)
    sides = list(guarded_children(choice))[1:]
    cases = ((rewrite(subscript, lambda _, new: new, {choice: side}), guards) for side, guards in sides)
    return all(_is_inside_by_cases(case, size, prover.assuming(guards), depth - 1) for case, guards in cases)


def _subscript_faults(access: Load, evaluated: Conditions, span: Span, name: str, prover: Prover) -> Iterator[Fault]:
    """A fault for each set of indices that the access's doubtful subscripts have."""
    knowing = prover.assuming(evaluated, access.reach)
    if is_contradictory(evaluated, knowing):
        return
    groups: dict[frozenset[Index], dict[Expr, Expr]] = {}
    for subscript, tests in zip(access.subscripts, _tests(access, knowing), strict=True):
        # A test with no indices, such as a divisor's, can join any other.
        own = frozenset().union(*(each.reach for each in tests)) or next(iter(groups), frozenset())
        for test in reversed(tests):  # so that the host never divides by 0
            groups.setdefault(own, {})[build.negate(test)] = subscript
    for indices, tested in groups.items():
        subscripts = tuple(dict.fromkeys(tested.values()))
        # An index's bounds count too, unless the index only picks what is loaded.
        outside_loads = walk(*tested, skipping={*access.axes, *loads_in(*tested)})
        ranged = (child for each in outside_loads for child in each.children if child in access.axes)
        nodes = (*walk(*subscripts, skipping=access.axes), *walk(*ranged))
        sources = [each for each in nodes if isinstance(each, Load | Scalar)]
        names = dict.fromkeys(f"'{each.tensor.name if isinstance(each, Load) else each.name}'" for each in sources)
        message = f"{name}: a subscript of {show(access, 4)} is out of range"
        message += f"; check the values of {' and '.join(names)}" * bool(names)
        when = projected(evaluated, access.reach - indices, prover)
        yield Fault(build.any_of(tested), when, subscripts, message, span)
