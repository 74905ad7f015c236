"""What batch-invariant mode needs to know of a variant, as terms. See kdsl/runtime/choice.py."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from kdsl.schedules.plan import Variant
from kdsl.semantics import build
from kdsl.semantics.dtypes import ValueType
from kdsl.semantics.expr import FALSE, TRUE, Expr, Op, Size, reducers_in, walk
from kdsl.semantics.formula import Terms
from kdsl.semantics.kernel import Kernel, expressions_of

INVARIANCE = Terms("invariance")


def with_invariance(variants: Iterable[Variant], kernel: Kernel) -> Iterator[Variant]:
    """A batch that is too large for a plan's scratch must not go on to a later variant, which would round otherwise."""
    outgrows: Expr = FALSE
    for variant in variants:
        outgrows = build.any_of((outgrows, variant.terms.get(INVARIANCE.outgrows_plan, FALSE)))
        terms = variant.terms if outgrows is FALSE else {**variant.terms, INVARIANCE.outgrows_plan: outgrows}
        yield _with_batch_sizes(replace(variant, terms=terms), kernel)


def _with_batch_sizes(variant: Variant, kernel: Kernel) -> Variant:
    """Lists the sizes that may be the batch, which are all but the lengths of summed or held rows."""
    dimensions = walk(*(size for tensor in kernel.tensors for size in tensor.shape))
    groups = set(walk(*(node.args[1] for node in dimensions if isinstance(node, Op) and node.op == "exact_div")))
    floats = (each for each in kernel.tensors if not each.optional and ValueType.F32 in each.element.value_types)
    last = set(walk(*(each.shape[-1] for each in floats if len(each.shape) > 1)))
    sizes, widths = [size for size in map(Size, kernel.sizes) if size not in groups], _whole_rows(variant, kernel)
    terms = {INVARIANCE.batch: build.total(size for size in sizes if size not in last)}  # only to name them
    terms[INVARIANCE.is_requested] = FALSE  # the runtime sets it for the launches of a call
    if columns := [size for size in sizes if size in last and size not in widths]:
        terms[INVARIANCE.columns] = build.total(columns)
    if any(equation.accumulates for launch in variant.launches for equation in launch.fusion.equations):
        terms[INVARIANCE.has_atomics] = TRUE
    return replace(variant, terms={**variant.terms, **terms})


def _whole_rows(variant: Variant, kernel: Kernel) -> set[Expr]:
    """The sizes that a reducer runs along, or that a tile must cover."""
    reducers = reducers_in(*expressions_of(kernel.equations))
    bounds = (index.hi for reducer in reducers for index in reducer.indices if index.hi.is_static)
    main = (variant.main, *(launch for launch in variant.launches if launch.body is not None))
    return set(walk(*bounds, *(tile for launch in main for tile in launch.tiles.values())))
