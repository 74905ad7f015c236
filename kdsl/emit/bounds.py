"""The bounds checks that extra programs make at the front of a launch's grid, one flat tile of points each."""

from __future__ import annotations

from dataclasses import dataclass, replace

from kdsl.emit import steps
from kdsl.emit.formula_text import formula
from kdsl.emit.names import Namer
from kdsl.emit.operators import both
from kdsl.emit.parameters import Parameters
from kdsl.emit.scopes import Scopes
from kdsl.emit.stores import assertion
from kdsl.emit.values import Values
from kdsl.schedules.contract.model import points
from kdsl.schedules.plan import BoundsCheck, Fusion, Launch, Plan, Tiling
from kdsl.semantics import build, printing
from kdsl.semantics.expr import ZERO, Expr, Index, Reduce, conjuncts
from kdsl.semantics.formula import Formula, gpu, num_tiles, where
from kdsl.semantics.printing import Text, call

_POINTS_A_THREAD = 2  # more would raise the whole kernel's count of registers
ON_HOPPER = "gpu.capability == 90"


@dataclass(frozen=True)
class Checkers:
    """The steps that open a function, and how the programs that do its work are then numbered."""

    steps: list[steps.Step]
    count: str | None = None

    @property
    def program_id(self) -> Text:
        return self._less_checkers("tl.program_id(0)")

    @property
    def num_programs(self) -> Text:
        return self._less_checkers("tl.num_programs(0)")

    def _less_checkers(self, value: str) -> Text:
        return Text(value) if self.count is None else printing.apply("-", Text(value), Text(self.count))


def checker_count(launch: Launch, checks: tuple[BoundsCheck, ...] | None = None) -> Formula:
    checks = launch.checks if checks is None else checks
    return build.total(where(each.target.condition, num_tiles(_points(each), _block(launch)), 0) for each in checks)


def write_checkers(
    plan: Plan, launch: Launch, parameters: Parameters, namer: Namer, wgmma: str | None = None
) -> Checkers:
    """`wgmma` says when the launch may use that instruction."""
    if not launch.checks:
        return Checkers([])
    program = namer.claim("checker")
    body, count = _write_tile(plan, launch, parameters, namer, program, wgmma, "tl.arange(0, {})")
    follow = steps.Follow(parameters.constant("OVERLAP", launch.overlap))
    opening = steps.Assign(program, f"tl.program_id(0).to({parameters.int_type})")
    return Checkers([opening, steps.When(f"{program} < {count}", [follow, *body, steps.Return()])], count)


def write_for_idle_warps(plan: Plan, launch: Launch, parameters: Parameters, namer: Namer) -> list[steps.Step]:
    """In Gluon, for a warp group that is waiting for its first operands. An extra program would take a whole SM."""
    if not launch.checks:
        return []
    tile = namer.claim("check_tile")
    body, count = _write_tile(plan, launch, parameters, namer, tile, "True", "gl.arange(0, {}, hopper.FLAT)")
    return [steps.Loop(tile, f"tl.program_id(0).to({parameters.int_type})", count, "tl.num_programs(0)", None, body)]


def _write_tile(
    plan: Plan,
    launch: Launch,
    parameters: Parameters,
    namer: Namer,
    tile: str,
    wgmma: str | None,
    arange: str,
) -> tuple[list[steps.Step], str]:
    """The steps for one tile of points, and the count of tiles, which are numbered through all the checks."""
    block = parameters.constant("BLOCK_CHECK", _block(launch))
    traps = wgmma and parameters.constant("TRAPS", wgmma)
    body: list[steps.Step] = []
    first, end = None, ""
    for number, check in enumerate(launch.checks, 1):
        end = parameters.count(
            "checkers" if check is launch.checks[-1] else "checks_end", checker_count(launch, launch.checks[:number])
        )
        start = f"{tile} * {block}" if first is None else f"({tile} - {first}) * {block}"
        is_own = f"{tile} < {end}" if first is None else f"({tile} >= {first}) & ({tile} < {end})"
        lanes = f"{start} + {arange.format(block)}.to({parameters.int_type})"
        body.append(steps.When(is_own, _write_check(plan, launch, check, parameters, namer, lanes, traps)))
        first = end
    return body, end


def _block(launch: Launch) -> Formula:
    return _POINTS_A_THREAD * launch.warps * gpu.warp_size


def _points(check: BoundsCheck) -> Formula:
    return build.product(map(points, check.indices))


def _write_check(
    plan: Plan, host: Launch, check: BoundsCheck, parameters: Parameters, namer: Namer, lanes: str, traps: str | None
) -> list[steps.Step]:
    fusion, scopes = Fusion("check", (check,), ()), Scopes(namer)
    tiling = Tiling(dict.fromkeys(fusion.indices, 0), (), frozenset())
    launch = replace(
        host, fusion=fusion, tiling=tiling, tiles=dict.fromkeys(fusion.indices, _block(host)), knobs=frozenset()
    )
    values = _FlatValues(plan, launch, parameters, scopes)
    values.tiles.resized |= dict.fromkeys(fusion.indices, parameters.constant("BLOCK_CHECK", _block(host)))
    position = values.point = values.assign("point", Text(lanes))
    mask = values.assign("point_mask", printing.apply("<", position, Text(parameters.count("points", _points(check)))))
    for index in reversed(check.indices):
        digit = position
        if index is not check.indices[0]:
            count = Text(parameters.count(f"{index.name}_count", formula(points(index))))
            digit, position = printing.apply("%", position, count), printing.apply("//", position, count)
        values.bind(index, digit if index.lo is ZERO else printing.apply("+", values.text(index.lo), digit), mask)
    scopes.current.add(assertion(check, values, traps))
    return scopes.current.body


class _FlatValues(Values):
    """Every index lies along one dimension. The only reducers are searches, in which each lane steps by itself."""

    point: Text

    def assign(self, wanted: str, value: Text) -> Text:
        name = self._scopes.name(wanted)
        self._scopes.current.add(steps.Assign(name, value.text))
        return Text(name)

    def bind(self, index: Index, value: Text, mask: Text) -> None:
        self._scopes.current.masks[index] = mask.text
        self.define(index, (value if value.text.isidentifier() else self.assign(index.name, value)).text)

    def _render(self, node: Expr) -> Text:
        if not isinstance(node, Reduce):
            return super()._render(node)
        (index,), home = node.indices, self._scopes.home(node.reach)
        lo, hi = self.text(index.lo), self.variable(index.hi, f"{index.name}_hi")
        at, found, live = (Text(self._scopes.name(each)) for each in (index.name, "found", "searching"))
        ahead = [each for each in conjuncts(node.predicate) if index not in each.reach]
        has_more = printing.apply("<", at, hi)
        start = [
            steps.Assign(at.text, printing.apply("+", call("tl.zeros_like", self.point), lo).text),
            steps.Assign(found.text, printing.apply("<", at, at).text),
            steps.Assign(live.text, str(both([*filter(None, [self.mask(node.reach, ahead)]), has_more]))),
        ]
        with self._scopes.branch() as scope:
            self.bind(index, at, live)
            scope.add(steps.Assign(found.text, f"{found} | ({self.reducer_mask(node)})"))
            scope.add(steps.Assign(at.text, f"{at} + 1"))
            scope.add(steps.Assign(live.text, f"{live} & ~{found} & ({has_more})"))
        home.body += [*start, steps.While(call("kl.any_lane", live).text, scope.body)]
        return call(f"{found}.to", self._parameters.int_type)
