"""The ranges of indices that have no bounds, from the dimensions that they address."""

from kdsl.diagnostics import error
from kdsl.semantics.elaborate import Elaborator
from kdsl.semantics.expr import ZERO, Expr, Index, Op, Size
from kdsl.semantics.printing import show
from kdsl.syntax import tree

Ranges = dict[tuple[str, str], Expr]  # by the let that owns the index, if any, and the index's name


class NotYetKnown(Size):
    """An index's range in the survey. It is named after the let whose own index that is, if any."""


def infer_ranges(survey: Elaborator) -> Ranges:
    return _through_states(_from_dimensions(survey), survey)


def _through_states(ranges: Ranges, survey: Elaborator) -> Ranges:
    """An index that no tensor gives a range takes that of the index which it stands for in a read of a state."""

    def end_of(index: Index) -> Expr | None:
        if isinstance(index.hi, NotYetKnown):
            return ranges.get((index.hi.name, index.name))
        return index.hi if index.lo is ZERO and index.hi.is_static else None

    pairs = [each for pair in dict.fromkeys(survey.state_subscripts) for each in (pair, pair[::-1])]
    known = -1
    while known != (known := len(ranges)):
        for index, other in pairs:
            if isinstance(index.hi, NotYetKnown) and (end := end_of(other)) is not None:
                ranges.setdefault((index.hi.name, index.name), end)
    return ranges


def _from_dimensions(survey: Elaborator) -> Ranges:
    first_uses: dict[tuple[str, str], tuple[Expr, tree.Node]] = {}
    for index, size, node, is_offsets in sorted(survey.whole_subscripts, key=lambda use: use[-1]):
        if not isinstance(index.hi, NotYetKnown):
            continue
        first_size, first_node = first_uses.setdefault((index.hi.name, index.name), (size, node))
        if is_offsets and survey.prover.equal(size, first_size + 1):
            continue  # the index runs over the segments, and there is one more offset than those
        if size is not first_size and not survey.prover.equal(size, first_size):
            message = f"index '{index.name}' runs over {show(size)} here, but over {show(first_size)}"
            hint = _reconcile(index.name, size, first_size, survey)
            raise error(f"{message} on line {first_node.span.line}", node.span, hint)
    return {name: size for name, (size, _) in first_uses.items()}


def _reconcile(index: str, size: Expr, first_size: Expr, survey: Elaborator) -> str:
    """A hint for an index that addresses dimensions of two sizes."""
    for small, large in ((size, first_size), (first_size, size)):
        bound_it = f"to use only the first {show(small)}, bound the index: for {index} < {show(small)}"
        if (group := _other_factor(large, small)) is not None:
            grouped = f"{index} // {_bracketed(group)}"
            return f"for groups, as in GQA, write {grouped} in the dimension of size {show(small)}; {bound_it}"
        if survey.prover.less(small, large):
            return bound_it
    if any(isinstance(node, tree.Reduction) and node.reducer.text == "attend" for node in survey.written):
        return f"give both dimensions one size; for GQA, make the heads G * R and G, and subscript G with {index} // R"
    bound_it = f"bound the index: for {index} < {show(first_size)}"
    return f"check the order of the subscripts, give both dimensions one size, or {bound_it}"


def _other_factor(product: Expr, factor: Expr) -> Expr | None:
    match product:
        case Op("*", (first, second)) if first is factor or second is factor:
            return second if first is factor else first
    match factor:
        case Op("exact_div" | "//", (dividend, divisor)) if dividend is product:
            return divisor
    return None


def _bracketed(divisor: Expr) -> str:
    return f"({show(divisor)})" if isinstance(divisor, Op) else show(divisor)
