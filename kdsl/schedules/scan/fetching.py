"""The launches that take one chunk in each program, as they run on Hopper: in Gluon, with their tiles loaded by TMA."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

from kdsl.schedules.plan import KnobRange, Launch
from kdsl.schedules.scan.matrix import Matrix
from kdsl.schedules.stream.body import TmaLoad
from kdsl.schedules.stream.tma import tma_load
from kdsl.schedules.tma import View
from kdsl.semantics import build
from kdsl.semantics.expr import F32, ONE, TRUE, Expr, Index, Load, loads_in
from kdsl.semantics.formula import Formula, config, equal, gpu, maximum, minimum, type_bytes, type_name, where
from kdsl.semantics.prover import Prover

BY_TMA = equal(config.loads, "tma")
_WGMMA_ROWS = 64


@dataclass(frozen=True)
class Fetched:
    """What a program loads. The keys and the checkpoints come a block of the state's rows at a time."""

    matrix: Matrix
    values: Mapping[Load, TmaLoad]
    keys: Mapping[Load, TmaLoad]
    checkpoints: Mapping[Load, View]
    block: Formula
    room: Formula  # the bytes of shared memory that they may take

    @property
    def blocks_that_fit(self) -> Formula:
        block = bytes_in((*(each.view for each in self.keys.values()), *self.checkpoints.values()))
        return (self.room - bytes_in(each.view for each in self.values.values())) // maximum(block, 1)


def bytes_in(views: Iterable[View]) -> Formula:
    return build.total(build.product(each.block) * type_bytes(each.tensor.element) for each in views)


def tma_views(
    accesses: Iterable[Load], time: Index, feature: Index, tiles: Mapping[Index, Formula], prover: Prover
) -> dict[Load, TmaLoad]:
    """For those that TMA can move. An output that only some calls have gets a descriptor in those."""
    found = {}
    for access in (each for each in accesses if each.types == F32 and each.tensor.role != "state"):
        always = replace(access, tensor=replace(access.tensor, condition=TRUE))
        if (own := tma_load(always, time, feature, prover, tiles)) is not None:
            found[access] = replace(own, view=replace(own.view, tensor=access.tensor))
    return found


def are_movable(views: Mapping[Load, TmaLoad]) -> Formula:
    return build.all_of(~access.tensor.condition | each.legal for access, each in views.items())


def checkpoint_view(access: Load, columns: Formula, rows: Formula) -> View:
    """For tiles of that size."""
    *outer, height, width = access.tensor.shape
    return View(
        access.tensor, (build.product(outer), height, width), (height * width, width, ONE), (ONE, columns, rows)
    )


def fetched_by(
    launch: Launch, matrix: Matrix, nodes: Iterable[Expr], block: Formula, room: Formula, prover: Prover
) -> Fetched:
    tiles, loads = {**launch.tiles, matrix.rows: block}, loads_in(*nodes)
    values, keys = (tma_views(loads, matrix.time, each, tiles, prover) for each in (matrix.columns, matrix.rows))
    return Fetched(matrix, values, keys, {}, block, room)


def loads_knob(launch: Launch, fetched: Fetched) -> tuple[KnobRange, Formula]:
    """With its condition. Checkpoints, and what decays have scaled, need the range of bf16."""
    matrix, views = fetched.matrix, {**fetched.values, **fetched.keys}
    features = (matrix.rows, *[matrix.columns] * bool(fetched.checkpoints))
    types = ("bf16",) if fetched.checkpoints or matrix.has_row_decays else ("bf16", "f16")
    can = build.all_of(
        (
            equal(gpu.capability, 90),
            build.any_of(equal(type_name(matrix.element), each) for each in types),
            equal(launch.tiles[matrix.time], _WGMMA_ROWS),
            *(launch.tiles[each] >= _WGMMA_ROWS for each in features),
            equal(build.length(matrix.rows) % 8, 0) if fetched.checkpoints else TRUE,
            *(size > 0 for each in views for size in each.tensor.shape),
            are_movable(views),
            fetched.blocks_that_fit >= 1,
        )
    )
    return KnobRange(config.loads, ("pointers", "tma"), where(can, "tma", "pointers")), ~BY_TMA | can


def slot_count(launch: Launch, fetched: Fetched) -> Formula:
    return minimum(fetched.blocks_that_fit, launch.tiles[fetched.matrix.rows] // fetched.block)


def either_way(portable: Launch, by_tma: Launch) -> tuple[Launch, Launch]:
    return replace(portable, when=portable.when & ~BY_TMA), replace(by_tma, when=by_tma.when & BY_TMA)
