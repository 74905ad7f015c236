"""Refuses subscripts that the sizes alone put out of range: now if they always do, else when called."""

from collections.abc import Iterator, Mapping

from kdsl.diagnostics import Span, error
from kdsl.semantics import build
from kdsl.semantics.accesses import Access, reads_of, write_of
from kdsl.semantics.expr import ONE, TRUE, ZERO, Expr, Index, Load, Op, Scalar, Select, walk
from kdsl.semantics.kernel import Equation, Origin, Requirement
from kdsl.semantics.legality import span_within
from kdsl.semantics.printing import show
from kdsl.semantics.prover import Prover


def range_requirements(
    equations: tuple[Equation, ...], origins: Mapping[Expr, Origin], prover: Prover
) -> tuple[Requirement, ...]:
    found: dict[Expr, Requirement] = {}
    for equation in equations:
        located = [(read, span_within(read.load, equation, origins)) for read in reads_of(equation)]
        for access, span in [(write_of(equation), equation.span), *located]:
            for requirement in _requirements(access, span, prover):
                found.setdefault(requirement.condition, requirement)
    return tuple(found.values())


def _requirements(access: Access, span: Span, outer: Prover) -> Iterator[Requirement]:
    prover = outer.assuming(access.guards, access.indices)
    for subscript, size in zip(access.subscripts, access.tensor.shape, strict=True):
        if isinstance(subscript, Index) and (subscript.lo, subscript.hi) == (ZERO, size):
            continue
        extremes = _extremes(subscript, prover)
        if extremes is None or not _always_reached(access, subscript):
            continue
        least, greatest = extremes
        static_guards = build.all_of(guard for guard in access.guards if guard.is_static)
        populated = build.all_of(build.op("<", i.lo, i.hi) for i in access.indices if i.is_rectangular)
        for low, high, fault in (
            (build.op("neg", ONE), least, "is negative"),
            (greatest, size, f"passes the end of a dimension of size {show(size)}"),
        ):
            if prover.less(low, high):
                continue
            message = f"in {show(access.load)}, the subscript {show(subscript)} {fault}"
            if static_guards is TRUE and prover.nonnegative(build.op("-", low, high)):
                raise error(message, span, "narrow the index's range, or guard the access: a if condition else b")
            skipped = build.negate(build.op("and", static_guards, populated))
            yield Requirement(build.op("or", skipped, build.op("<", low, high)), message, span)


def _always_reached(access: Access, subscript: Expr) -> bool:
    """Whether nothing but the sizes can keep the subscript from its extremes."""
    limits = [*access.guards, *(bound for index in access.indices for bound in index.children)]
    dynamic = [limit for limit in limits if not limit.is_static]
    reads_data = any(isinstance(node, Load | Scalar) for node in walk(*dynamic))
    return not reads_data and all(limit.reach.isdisjoint(subscript.reach) for limit in dynamic)


def _extremes(node: Expr, prover: Prover) -> tuple[Expr, Expr] | None:
    """The least and greatest values that the node really takes, where they are simple to tell."""
    if node.is_static:
        return node, node
    if isinstance(node, Index):
        return (node.lo, build.op("-", node.hi, ONE)) if node.is_rectangular else None
    parts = [_extremes(child, prover) for child in node.children]
    known = [part for part in parts if part is not None]
    if len(known) < len(parts):
        return None
    match node:
        case Select(condition) if condition.is_static:
            return build.select(condition, known[1][0], known[2][0]), build.select(condition, known[1][1], known[2][1])
        case Op("neg"):
            return build.op("neg", known[0][1]), build.op("neg", known[0][0])
        case Op("+" | "-" | "minimum" | "maximum" as op, (a, b)) if a.axes.isdisjoint(b.axes):
            right = known[1][::-1] if op == "-" else known[1]
            return build.op(op, known[0][0], right[0]), build.op(op, known[0][1], right[1])
        case Op("*" | "//" as op, (a, b)) if b.is_static or (op == "*" and a.is_static):
            low, high = (build.op(op, known[0][end], known[1][end]) for end in (0, 1))
            if prover.nonnegative(b if b.is_static else a):
                return low, high
            return build.op("minimum", low, high), build.op("maximum", low, high)
    return None
