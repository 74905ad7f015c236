"""The bounds checks that spare programs or warps make beside a launch's work, one flat tile of points at a time."""

import functools
from dataclasses import replace

from kdsl.ir import ops
from kdsl.ir.statements import Return
from kdsl.ir.values import TRUE, ZERO, Value
from kdsl.lowering.parameters import INT, constant, count
from kdsl.lowering.scope import Scope
from kdsl.lowering.stores import assertion
from kdsl.lowering.values import lower_value
from kdsl.schedules.contract.model import points
from kdsl.schedules.plan import BoundsCheck, Fusion, Launch, Tiling
from kdsl.semantics import build
from kdsl.semantics.expr import Expr, Reduce, conjuncts, reducers_in
from kdsl.semantics.formula import Formula, equal, gpu, num_tiles, where

_POINTS_A_THREAD = 2  # more would raise the whole kernel's count of registers
ON_HOPPER = equal(gpu.capability, 90)


def checker_count(launch: Launch, checks: int | None = None) -> Formula:
    """The tiles of points in its first so many checks."""
    tiles = (where(c.target.condition, num_tiles(_points(c), _block(launch)), 0) for c in launch.checks[:checks])
    return build.total(tiles)


def checkers(launch: Launch) -> Value:
    """How many programs at the front of the grid only make checks."""
    return count("checkers", checker_count(launch)) if launch.checks else ZERO


def add_checkers(scope: Scope, wgmma: Formula | None = None, layout: Value | None = None) -> Value:
    """Returns this program's number among the others. `wgmma` says when the launch may use that instruction."""
    if scope.launch.checks:
        checker = ops.named("checker", ops.program_id(INT))
        with scope.builder.only_if(checker < checkers(scope.launch), "The first programs only check subscripts."):
            scope.wait_for_previous_launch()
            _check_tile(scope, checker, None if wgmma is None else constant("TRAPS", wgmma), layout)
            scope.builder.add(Return())
    return ops.program_id(INT) - checkers(scope.launch)


def check_while_idle(scope: Scope, layout: Value) -> None:
    """In Gluon, for a warp group that is waiting for its first operands. An extra program would take a whole SM."""
    tiles = checkers(scope.launch)
    with scope.builder.loop("check_tile", ops.program_id(INT), tiles, ops.PROGRAMS, hoists=False) as tile:
        _check_tile(scope, tile, TRUE, layout)


def _block(launch: Launch) -> Formula:
    return _POINTS_A_THREAD * launch.warps * gpu.warp_size


def _points(check: BoundsCheck) -> Formula:
    return build.product(map(points, check.indices))


def _check_tile(host: Scope, tile: Value, traps: Value | None, layout: Value | None) -> None:
    """Tiles are numbered through all the checks."""
    launch, block, first = host.launch, constant("BLOCK_CHECK", _block(host.launch)), ZERO
    for number, check in enumerate(launch.checks, 1):
        end = count("checkers" if number == len(launch.checks) else "checks_end", checker_count(launch, number))
        point = ops.named("point", (tile - first) * block + ops.lanes(block, INT, layout=layout))
        mask = ops.named("point_mask", point < count("points", _points(check)))
        scope, fusion = host.inner(), Fusion("check", (check,), ())
        tiling = Tiling(dict.fromkeys(fusion.indices, 0))
        scope.launch = replace(launch, fusion=fusion, tiling=tiling, knobs=frozenset(), body=None)
        scope.rule, scope.values = functools.partial(_lower_flat, point), {}
        with host.builder.only_if((TRUE if first is ZERO else tile >= first) & (tile < end)):
            counts = {index: count(f"{index.name}_count", points(index)) for index in check.indices}
            for index, digit in ops.unravel(point, counts).items():
                scope.bind(index, ops.named(index.name, scope.from_start(index, digit)), mask)
            host.builder.add(assertion(scope, check, traps))
        first = end


def _lower_flat(point: Value, scope: Scope, node: Expr) -> Value:
    """Every index lies along one dimension. The only reducers are searches, in which each lane steps by itself."""
    if not isinstance(node, Reduce):
        return lower_value(scope, node)
    (index,), builder = node.indices, scope.builder
    for invariant in (each for each in reducers_in(node.predicate) if each.reach <= node.reach):
        scope(invariant)
    hi = scope.local(index.hi, f"{index.name}_hi")
    at = builder.variable(index.name, point * 0 + scope(index.lo))  # Gluon cannot call `tl.zeros_like`
    found = builder.variable("found", at < at)
    ahead = [each for each in conjuncts(node.predicate) if index not in each.reach]
    searching = builder.variable("searching", scope.mask(node.reach, ahead) & (at < hi))
    with builder.loop_while(lambda: ops.any(searching.value), (at, found, searching)):
        inner = scope.inner()
        inner.bind(index, at, searching.value)
        builder.assign(found, found | inner.mask([index], [node.predicate]))
        builder.assign(at, at + 1)
        builder.assign(searching, searching & ~found & (at < hi))
    return found.to(INT)
