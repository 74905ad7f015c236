"""The variant that suits any sweep. Each state has two copies in scratch, which its steps write in turn."""

from dataclasses import replace

from kdsl.schedules.nest.knobs import OVERLAP_IS_LEGAL, overlap_knob
from kdsl.schedules.nest.tiling import tile_fusion
from kdsl.schedules.plan import THREADS, Fusion, KnobRange, Launch, Scratch, Tiling, Variant
from kdsl.schedules.scan import estimates, geometry
from kdsl.schedules.scan.bodies import Stepwise
from kdsl.schedules.scan.sweep import Carried, Sweep
from kdsl.semantics import build
from kdsl.semantics.expr import ZERO, Const, Expr, Index, Load, Tensor
from kdsl.semantics.formula import Formula, config, fit, maximum
from kdsl.semantics.kernel import Equation
from kdsl.semantics.reducers import points_in
from kdsl.transforms.online import to_one_pass
from kdsl.transforms.rewriter import Equations, Rewriter

_TILE, _WIDTH = 4096, 128  # elements of a tile, and along its innermost index


def stepwise_variant(sweep: Sweep, rewriter: Rewriter) -> Variant:
    time, copies = sweep.time, _Copies(sweep, rewriter)
    number = time - time.lo if not sweep.is_reversed else time.hi - 1 - time  # of the step, from 0
    starts, before = (copies.in_scratch(each, ZERO) for each in (sweep.starts, sweep.before))
    steps, during = (copies.in_scratch(each, number + 1) for each in (sweep.steps, sweep.during))
    after = copies.in_scratch(sweep.after, points_in(time, rewriter.prover))
    tail = tuple(replace(each, value=ZERO) for each in sweep.tailed)
    grid = geometry.grid_of(sweep, sweep.grid)

    def nests(*equations: Equation) -> tuple[Launch, ...]:
        return tuple(_nest(each, (*grid, time)) for each in equations)

    body = Stepwise(sweep, nests(*starts, *before), nests(*steps, *during), nests(*after), nests(*tail))
    fusion = Fusion("", (*starts, *steps, *before, *during, *after), grid)
    launch = Launch(fusion, Tiling({}), {}, config.warps, body=body)
    launch = replace(launch, programs=geometry.program_count(sweep, launch))
    return Variant(
        "stepwise",
        "each program steps through its sequences, with the state in scratch",
        (estimates.with_stepwise_estimate(launch, sweep, _TILE),),
        tuple(map(Scratch, copies.tensors.values())),
        (KnobRange(config.warps, (1, 2, 4, 8, 16), Const(8 if sweep.inner else 1)), overlap_knob()),
        {},
        (THREADS <= 1024, OVERLAP_IS_LEGAL),
        (),
    )


class _Copies:
    def __init__(self, sweep: Sweep, rewriter: Rewriter) -> None:
        self._sweep, self._rewriter = sweep, rewriter
        self.tensors: dict[Tensor, Tensor] = {}
        for step in sweep.steps:
            shape = (Const(2), *(points_in(each, rewriter.prover) for each in sweep.elements(step)))
            name = rewriter.reserve(f"{step.target.name}_copies")
            self.tensors[step.target] = Tensor(name, step.target.element, shape, "scratch")

    def in_scratch(self, equations: Equations, taken: Expr) -> Equations:
        """As they are once so many steps have been taken."""

        def rule(node: Expr) -> Expr:
            return (
                self._place(node, taken + node.lag)
                if isinstance(node, Carried)
                else to_one_pass(node, self._rewriter.prover)
            )

        def redirected(equation: Equation) -> Equation:
            if equation.target not in self.tensors:
                return equation
            place = self._place(equation.destination, taken)
            return replace(equation, target=place.tensor, subscripts=place.subscripts)

        return tuple(map(redirected, self._rewriter.apply(equations, rule)))

    def _place(self, access: Load, parity: Expr) -> Load:
        pairs = zip(self._sweep.step_of(access).subscripts, access.subscripts, strict=True)
        elements = (at - own.lo for own, at in pairs if isinstance(own, Index) and own is not self._sweep.time)
        return Load(self.tensors[access.tensor], (build.apply("&", parity, 1), *elements))


def _nest(equation: Equation, outer: tuple[Index, ...]) -> Launch:
    """The program has one value of each outer index, and loops over tiles of the others."""
    fusion, tiling = tile_fusion(Fusion("", (equation,), ()))
    inner = sorted((each for each in tiling.dimensions if each not in outer), key=tiling.dimensions.__getitem__)
    used = sorted({tiling.dimensions[each] for each in inner})
    dimensions = {each: used.index(tiling.dimensions[each]) for each in inner}
    limits = [_TILE] if len(used) == 1 else [*[1] * len(used), _TILE // _WIDTH, _WIDTH][-len(used) :]
    tiles: dict[Index, Formula] = {
        each: fit(maximum(build.length(each), 1) if each.has_static_range else _WIDTH, limits[at])
        for each, at in dimensions.items()
    }
    return Launch(replace(fusion, grid=outer), Tiling(dimensions), tiles, config.warps)
