"""What batch-invariant mode needs to know of a variant, as terms. See kdsl/runtime/choice.py."""

import re
from collections.abc import Iterable
from dataclasses import replace

from kdsl.schedules.formulas import formula
from kdsl.schedules.plan import Formula, Variant
from kdsl.semantics.dtypes import ValueType
from kdsl.semantics.expr import Expr, Op, Size, reducers_in, walk
from kdsl.semantics.kernel import Kernel, expressions_of

FOLLOWS_SIZES = "invariance.follows_sizes"  # when some sum's order is no knob's to decide


def with_invariance(variant: Variant, kernel: Kernel) -> Variant:
    """Any size but the length of a summed or held row may be the batch, so no configuration may depend on one."""
    last, groups, widths = _last_dimensions(kernel), _group_lengths(kernel), _whole_rows(variant, kernel)
    sizes = [size for size in map(Size, kernel.sizes) if size not in groups]
    terms = {"invariance.batch": _listed(size for size in sizes if size not in last)}
    if columns := [size for size in sizes if size in last and size not in widths]:
        terms["invariance.columns"] = _listed(columns)
    if any(equation.accumulates for launch in variant.launches for equation in launch.fusion.equations):
        terms["invariance.has_atomics"] = "True"
    return replace(variant, terms={**variant.terms, **terms})


def _listed(sizes: Iterable[Size]) -> Formula:
    return " + ".join(map(formula, sizes)) or "0"


def _last_dimensions(kernel: Kernel) -> set[Expr]:
    rows = (
        tensor.shape[-1]
        for tensor in kernel.tensors
        if len(tensor.shape) > 1 and not tensor.optional and ValueType.F32 in tensor.element.value_types
    )
    return set(walk(*rows))


def _group_lengths(kernel: Kernel) -> set[Expr]:
    shapes = walk(*(size for tensor in kernel.tensors for size in tensor.shape))
    return set(walk(*(node.args[1] for node in shapes if isinstance(node, Op) and node.op == "exact_div")))


def _whole_rows(variant: Variant, kernel: Kernel) -> set[Expr]:
    """The sizes that a reducer runs along, or that a tile must cover."""
    reducers = reducers_in(*expressions_of(kernel.equations))
    bounds = (index.hi for reducer in reducers for index in reducer.indices if index.hi.is_static)
    main = (variant.launches[0], *(launch for launch in variant.launches if launch.body is not None))
    tiles = (tile for launch in main for tile in launch.tiles.values())
    held = {name for tile in tiles for name in re.findall(r"[\w.]+", tile)}
    return {*walk(*bounds), *(size for size in map(Size, kernel.sizes) if formula(size) in held)}
