"""What a loop nest's rows are multiples of. Triton makes wide accesses only where it knows, and sees only 16."""

from collections.abc import Iterable

from kdsl.analysis.subscripts import expression_of, steps_by_one
from kdsl.schedules.nest.taps import resamples_rows
from kdsl.schedules.plan import Launch
from kdsl.schedules.tma import stride_of
from kdsl.semantics import build
from kdsl.semantics.expr import ONE, TRUE, ZERO, Const, Expr, Given, Index, Load, Tensor, loads_in
from kdsl.semantics.formula import Formula, equal, host_call, where
from kdsl.semantics.polynomial import Polynomial, polynomial
from kdsl.transforms.flattening import Flat, Run, indices_along, length_of, place_of

SEEN_BY_TRITON = 16
VECTOR_BYTES = 16  # of the widest load or store


def when_present(tensor: Tensor) -> Formula:
    return Given(tensor.name) if tensor.optional else tensor.condition


def common_multiple(numbers: Iterable[Formula]) -> Formula:
    """The greatest power of two, up to 16, that divides them all."""
    distinct = [each for each in dict.fromkeys(numbers) if each is not ZERO]
    return host_call("gcd", SEEN_BY_TRITON, *distinct) if distinct else Const(SEEN_BY_TRITON)


def lanes_along(subscript: Expr, launch: Launch) -> Index | None:
    """The innermost tiled index in which the subscript has unit stride."""
    return next((i for i in launch.tiling.dimensions if i in subscript.axes and steps_by_one(subscript, i)), None)


def is_scattered(access: Load, launch: Launch) -> bool:
    """Whether a loop nest's tile has no neighbours along its rows, as in a gather, a scatter or one component."""
    if launch.body is not None or not 0 < len(access.subscripts) == len(access.tensor.shape):
        return False
    last, dimensions = access.subscripts[-1], {launch.tiling.dimensions.get(each) for each in access.reach} - {None}
    if len(dimensions) < 2 or launch.tiling.rank - 1 not in dimensions or access.tensor.optional:
        return False
    if isinstance(last, Const):
        return last is not ZERO or access.tensor.shape[-1] is not ONE
    is_added_to = any(each.accumulates and each.destination is access for each in launch.fusion.equations)
    return (is_added_to or bool(loads_in(last, skipping=last.axes))) and lanes_along(last, launch) is None


def row_accesses(launch: Launch) -> dict[Load, Index]:
    """The accesses that run along a contiguous index, each with that index. A merge's sizes are the batch's."""
    if launch.fusion.is_merge:
        return {}
    found = {each: lanes_along(each.subscripts[-1], launch) for each in launch.fusion.accesses if each.subscripts}
    return {access: index for access, index in found.items() if index is not None and index in launch.tiling.contiguous}


def row_bounds(indices: Iterable[Index]) -> list[Expr]:
    return [bound for index in dict.fromkeys(indices) for bound in (index.lo, index.hi) if bound.is_static]


def row_strides(access: Load, dimension: int) -> list[Formula]:
    """The strides from one of the access's runs along this dimension to another."""
    others = (at for at, each in enumerate(access.subscripts) if at != dimension and each is not ZERO)
    return [where(when_present(access.tensor), stride_of(access.tensor, at), 0) for at in others]


def row_starts(subscript: Expr, index: Index) -> list[Formula]:
    """The static factor of each term that the subscript adds to the index."""
    if (terms := polynomial(subscript)).powers_of(index) != {1}:
        return []  # an option picks the subscript
    rest = terms.split(index)[1].terms.items()
    static = ({frozenset(each for each in atoms if each[0].is_static): factor} for atoms, factor in rest)
    return [expression_of(Polynomial(each)) or ONE for each in static]


def hinted_multiple(launch: Launch) -> Formula:
    """What the launch tells Triton that its rows' bounds and strides are multiples of. 1 if there is no need.

    It is 0 to hide that rows start on a boundary. Where they end at an odd place, Triton would give each thread a
    vector's elements, and then move them one by one, uncoalesced. So it would where rows are resampled.
    """
    if not (accesses := row_accesses(launch)):
        return ONE
    strides = (each for access in accesses for each in row_strides(access, len(access.subscripts) - 1))
    bounds = list(dict.fromkeys(row_bounds(accesses.values())))
    if launch.body is None and resamples_rows(launch.fusion):
        return where(build.all_of(each >= 0 for each in bounds), 0, 1)  # only what is not negative can be hidden
    multiple = common_multiple((*bounds, *strides))
    if not any(isinstance(each, Flat) for each in accesses.values()):  # or it sees only the factors of a row's length
        multiple = where(multiple < SEEN_BY_TRITON, multiple, 1)
    if launch.body is None and len(bounds) == 2 and bounds[0] is ZERO:
        is_dense = build.all_of(
            ~when_present(each.tensor) | equal(stride_of(each.tensor, len(each.subscripts) - 1), 1) for each in accesses
        )
        multiple = where(is_dense & (bounds[1] > 0) & equal(bounds[1] % 2, 1), 0, multiple)
    return where(launch.peeling.vector > 1, 1, multiple) if launch.peeling else multiple


def is_contiguous(access: Load, run: Run) -> Formula:
    """Whether a call lets one index run through the dimensions that the run covers, if it covers any."""
    is_packed = access.tensor.role == "scratch" and not access.tensor.strides
    if is_packed or (place := place_of(run, access)) is None:
        return TRUE
    tensor, lengths = access.tensor, [length_of(indices_along(access, at)) for at in place]

    def follows(at: int) -> Formula:
        packed = stride_of(tensor, place[-1]) * build.product(lengths[at + 1 :])
        return equal(stride_of(tensor, place[at]), packed) | equal(lengths[at], 1)

    return ~when_present(tensor) | build.all_of(map(follows, range(len(place) - 1)))
