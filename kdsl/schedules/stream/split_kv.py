"""Split-KV: several programs share a row's keys, and a later launch merges their results in order."""

from dataclasses import dataclass, replace

from kdsl.schedules.nest.fusion import part_of
from kdsl.schedules.stream.roles import Roles
from kdsl.semantics import build, reducers
from kdsl.semantics.dtypes import Element
from kdsl.semantics.expr import F32, TRUE, Expr, Index, Load, Reduce, Tensor, walk
from kdsl.semantics.kernel import Equation
from kdsl.transforms.rewriter import Equations, Rewriter
from kdsl.transforms.segments import Segments, over_all_rows


@dataclass(frozen=True)
class SplitKV:
    index: Index
    stores: Equations  # each part's results, into scratch
    merges: Equations


def split_keys(roles: Roles, segments: Segments | None, rewriter: Rewriter) -> SplitKV | None:
    """None where the parts have no rectangular buffer, or a reducer needs the whole of another."""
    outer = tuple(index for index in roles.equations[0].indices if index not in roles.features)
    ragged = [index for index in outer if not index.is_rectangular]
    nested = any(node in roles.loops for each in roles.loops for node in walk(*each.children))
    if nested or (ragged and segments is None) or any(each.types != F32 for each in roles.loops):
        return None
    part = part_of(roles.column)
    every = replace(part, name=f"{part.name}s")
    stores: dict[Reduce, Equation] = {}

    def partial(reducer: Reduce) -> Load:
        if reducer not in stores:
            indices = (*outer, *(index for index in roles.features if index in reducer.axes))
            axes = [index for index in indices if segments is None or index is not segments.batch]
            shape = (
                segments.total if segments and i in ragged else reducers.points_in(i, rewriter.prover) for i in axes
            )
            kind = "peak" if reducer.kind == "max" else "total" if len(indices) == len(outer) else "acc"
            name = f"partial_{kind}"
            count = sum(name in each.target.name for each in stores.values())
            tensor = Tensor(
                rewriter.fresh_name(f"{name}{count or ''}"), Element.fixed("f32"), (part.hi, *shape), "scratch"
            )
            subscripts = (part, *(each if each in ragged else build.op("-", each, each.lo) for each in axes))
            stores[reducer] = Equation(
                tensor, subscripts, reducer, (part, *indices), TRUE, False, roles.equations[0].span
            )
        return Load(stores[reducer].target, (every, *stores[reducer].subscripts[1:]))

    def merged(reducer: Expr) -> Expr:
        assert isinstance(reducer, Reduce)
        needed = (reducers.maximum_of(reducer), reducer) if reducer.kind == "sum_of_exp" else (reducer,)
        return Reduce(reducer.kind, (every,), TRUE, *map(partial, needed))

    merges = rewriter.apply(roles.equations, merged, only=set(roles.loops))
    if segments is not None:
        merges = tuple(over_all_rows(each, segments, rewriter) for each in merges)
    return SplitKV(part, tuple(stores.values()), merges)
