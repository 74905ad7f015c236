"""When a stream's loads along a head can be 16 bytes wide.

Triton knows by itself which arguments are multiples of 16. For a head size such as 72, the kernel shows it that the
size and the strides are multiples of 8.
"""

from kdsl.analysis.subscripts import as_division
from kdsl.schedules.stream.body import Stream
from kdsl.schedules.tma import fact, stride_of
from kdsl.semantics import build
from kdsl.semantics.expr import FALSE, ONE, TRUE, ZERO, Const, Expr, Index, Load, Tensor, Term, Variable, walk
from kdsl.semantics.formula import Formula, equal, maximum, where
from kdsl.semantics.polynomial import Polynomial, polynomial

HEAD_MULTIPLE = Term("stream.head_multiple")  # 8 if the kernel shows that, or else 1
FEWEST_UNPACKED_TERMS = 32  # Triton gets a dot of unpacked bytes wrong if it has only 16


def head_multiple(stream: Stream) -> Formula:
    lengths = list(dict.fromkeys(feature.hi for feature in stream.along_features.values()))
    tensors = dict.fromkeys(each.tensor for each in stream.along_features)
    strides = (each for tensor in tensors for each in _outer_strides(tensor))
    is_needed = ~build.all_of(map(_is_known_multiple, lengths))
    return where(is_needed & build.all_of(equal(each % 8, 0) for each in (*lengths, *strides)), 8, 1)


def is_wide(load: Load, feature: Index) -> Formula:
    """When Triton can tell that each eight of the features lie side by side, and are aligned."""
    tensor, (*outer, last) = load.tensor, load.subscripts
    start = polynomial(last) - polynomial(feature)
    if feature.lo is not ZERO or any(feature in each.axes for each in (*outer, *start.atoms)):
        return FALSE
    is_known = build.all_of(map(_is_known_multiple, (*_outer_strides(tensor), feature.hi)))
    starts = (_is_aligned(term, feature, tensor) for term in start.summands())
    is_dense = fact("aligned", tensor) & equal(stride_of(tensor, len(outer)), 1)
    return build.all_of((is_dense, is_known | (HEAD_MULTIPLE > 1), *starts))


def quotient_in(load: Load, feature: Index) -> tuple[Expr, Formula] | None:
    """`d // run` with its run, if the load has the feature only so, as a packed word or a group's scale does."""
    match [each for each in walk(*load.subscripts) if feature in each.children]:
        case [quotient] if feature not in load.subscripts and feature.lo is ZERO:
            operator, dividend, run = as_division(quotient) or ("", ZERO, ZERO)
            return (quotient, run) if operator == "//" and dividend is feature else None
    return None


def lanes_sharing(load: Load, feature: Index, tile: Formula) -> Formula:
    """How many neighbouring features one element is loaded for. A tile must hold whole runs."""
    if (found := quotient_in(load, feature)) is None:
        return ONE
    run = maximum(found[1], 1)
    return where(equal(tile % run, 0) & (tile >= FEWEST_UNPACKED_TERMS), run, 1)


def _is_aligned(term: Polynomial, feature: Index, tensor: Tensor) -> Formula:
    """For a term of a subscript, such as `h * D`. Triton looks at a size only if it bounds a row in memory."""
    if any(map(term.is_multiple_of, (polynomial(feature.hi), Polynomial.constant(8)))):
        return TRUE
    factors = (each for each in walk(tensor.shape[-1]) if term.is_multiple_of(Polynomial.atom(each)))
    return build.any_of(map(_is_known_multiple, factors))


def _is_known_multiple(number: Expr) -> Formula:
    return equal(number % 16, 0) if isinstance(number, Variable | Const) else FALSE


def _outer_strides(tensor: Tensor) -> list[Term]:
    return [stride_of(tensor, dimension) for dimension in range(len(tensor.shape) - 1)]
