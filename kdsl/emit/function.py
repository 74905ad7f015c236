"""One launch as a Triton function: its grid, loops and stores."""

from __future__ import annotations

from kdsl.emit import latency, steps
from kdsl.emit.accumulators import Accumulators
from kdsl.emit.bounds import write_checkers
from kdsl.emit.formula_text import extent, formula
from kdsl.emit.names import Namer
from kdsl.emit.operators import both, method
from kdsl.emit.parameters import Parameters
from kdsl.emit.scopes import Scopes
from kdsl.emit.stores import Stores
from kdsl.emit.templates import template
from kdsl.emit.values import Values
from kdsl.emit.written import Written, written
from kdsl.schedules.nest import loops as nest
from kdsl.schedules.plan import BoundsCheck, Launch, Plan, Strided
from kdsl.semantics import printing
from kdsl.semantics.expr import INT, TRUE, ZERO, Expr, Index, Load, reduces
from kdsl.semantics.printing import Text, call
from kdsl.transforms.loaded_bounds import may_be_any

# Globals that generated kernels use, and one that Triton's interpreter adds.
RESERVED = ("tl", "kl", "gl", "gluon", "hopper", "libdevice", "triton", "range", "float", "interpreter_semantic")
# Triton binds arguments with a function that has the kernel's parameters, and these names of its own.
BINDER_NAMES = ("options", "params", "specialization", "specialize_impl", "backend")


def write_function(plan: Plan, launch: Launch, name: str, summary: str) -> Written:
    return _FunctionWriter(plan, launch).write(name, summary)


def _stages(launch: Launch) -> str:
    """For AMD, Triton 3.6 fails to pipeline a loop that has an assertion."""
    checks = (each for each in launch.fusion.equations if isinstance(each, BoundsCheck))
    return "config.stages if gpu.capability else 1" if any(map(launch.fusion.looped, checks)) else "config.stages"


class _FunctionWriter:
    def __init__(self, plan: Plan, launch: Launch) -> None:
        namer = Namer(RESERVED + BINDER_NAMES)
        self.launch = launch
        self.parameters = Parameters(plan.kernel, launch.fusion, namer)
        self._checkers = write_checkers(plan, launch, self.parameters, namer)
        self.scopes = Scopes(namer)
        self.values = Values(plan, launch, self.parameters, self.scopes)
        self._stores = Stores(launch, self.parameters, self.values)
        self._accumulators: list[Accumulators] = []
        self._positions: dict[Index, Text] = {}  # this program's, in the grid

    def write(self, name: str, summary: str) -> Written:
        fusion, parameters = self.launch.fusion, self.parameters
        program = self.scopes.name("pid")
        reorders = "order" in self.launch.knobs
        grid = [self._bind_grid_index(index, counted=reorders or at > 0) for at, index in enumerate(fusion.grid)]
        for index in fusion.indices:
            if index in fusion.held:
                self._bind_tile(index, None if index.lo is ZERO else self.values.text(index.lo))
        block = nest.build_nest(fusion)
        self._follow_previous_launch(block)
        self._block(block)
        reversed_if = parameters.constant("OUTER_FIRST", "config.order == 'outer'") if reorders else None
        function = steps.Function(
            name,
            summary,
            parameters.groups(),
            parameters.unspecialized(),
            self._checkers.steps,
            program,
            method(self._checkers.program_id, "to", parameters.int_type).text,
            grid,
            reversed_if,
            parameters.int_type,
            self.scopes.current.body,
        )
        return written(name, template("nest.jinja").module.function(function), parameters)  # type: ignore[attr-defined]

    def _bind_grid_index(self, index: Index, counted: bool) -> steps.GridAxis:
        count = self.parameters.value(f"{index.name}_tiles", self.launch.tile_count(index)) if counted else ""
        is_tiled = index in self.launch.tiling.dimensions
        position = start = self._positions[index] = Text(
            self.scopes.name(f"pid_{index.name}" if is_tiled or index.lo is not ZERO else index.name)
        )
        if is_tiled:
            start = printing.apply("*", start, Text(self.values.tiles.block(index)))
        if index.lo is not ZERO:
            start = printing.apply("+", self.values.text(index.lo), start)
        if is_tiled:
            self._bind_tile(index, start)
        else:
            name = position.text if index.lo is ZERO else self.scopes.name(index.name)
            if name != position.text:
                self.scopes.current.add(steps.Assign(name, start.text))
            self.scopes.current.masks[index] = None
            self.values.define(index, name)
        return steps.GridAxis(position.text, count)

    def _bind_tile(
        self, index: Index, start: Text | None, bounds: list[tuple[str, Text]] | None = None, wanted: str | None = None
    ) -> None:
        scope, tiling = self.scopes.current, self.launch.tiling
        name = self.scopes.name(wanted or index.name)
        bounds = bounds or [("<", self.values.text(index.hi))]
        in_range = both([printing.apply(comparison, Text(name), bound) for comparison, bound in bounds])
        assert in_range is not None
        # The length of a row is worth a compile of its own when tiles divide it. A batch size is not.
        if (
            index.lo.is_static
            and index.hi.is_static
            and (index in tiling.contiguous or index in self.launch.fusion.held)
        ):
            even = self.parameters.constant(
                f"EVEN_{index.name.upper()}", f"divides({self.launch.tiles[index]}, {extent(index)})"
            )
            in_range = printing.apply("|", in_range, Text(even))
        scope.starts[index] = start
        mask = scope.masks[index] = self.scopes.name(f"{name}_mask")
        block, placement = self.values.tiles.block(index), self.values.tiles.placement(index)
        scope.add(steps.Lanes(name, start.text if start else None, block, placement, mask, in_range.text))
        self.values.define(index, name)

    def _block(self, block: nest.Block) -> None:
        for load in latency.early_loads(block, self.launch.fusion):
            self.values.text(load)
        for pair in latency.paired_sums(block, self.launch.fusion):
            self.values.sum_together(*pair)
        reducing = [loop for loop in block.loops if not loop.stores or loop.reducers]
        for loop in reducing:
            self._loop(loop, is_last_pass=loop is block.loops[-1])
        for reducer in block.updates:
            next(each for each in reversed(self._accumulators) if reducer in each).update(reducer)
        # Every load comes before any store, since an inout is read as it was on entry.
        stores = self._stores.prepare(block.stores)
        for loop in block.loops:
            if loop not in reducing:
                self._loop(loop, is_last_pass=loop is block.loops[-1])
        for step, span in stores:
            self.scopes.current.add(step, span)

    def _follow_previous_launch(self, block: nest.Block) -> None:
        """All that needs no memory comes first, since it can be done while the previous launch still runs."""
        mode = self.parameters.constant("OVERLAP", self.launch.overlap)
        with self.scopes.branch() as scope:
            self._prefetch(latency.direct_loads(block, self.launch.fusion))
            for loop in block.loops[:1]:
                index, loads = loop.index, latency.direct_loads(loop.body, self.launch.fusion)
                if any(index in load.reach for load in loads) and index.lo.is_static and index.hi.is_static:
                    start = self._first_tile(index, self.values.text(index.lo))
                    self._bind_tile(index, None if start.text == "0" else start, wanted=f"{index.name}_ahead")
                    self._prefetch(loads)
        if scope.body:
            self.scopes.current.add(steps.When(f'{mode} == "prefetch"', scope.body))
        self.scopes.current.add(steps.Follow(mode))

    def _prefetch(self, loads: list[Load]) -> None:
        for load in loads:
            address, mask = self.values.memory.access(load.tensor, load.subscripts, load.reach, TRUE)
            positions = (self._positions[index] for index in latency.rows_that_share(load, self.launch))
            mask = both([*filter(None, [mask]), *(printing.apply("==", each, Text("0")) for each in positions)])
            step, present = steps.Prefetch(address.text, str(mask or True)), self.parameters.presence_of(load.tensor)
            self.scopes.current.add(step if present is None else steps.When(present, [step]))

    def _first_tile(self, index: Index, lo: Text) -> Text:
        """Where this program's first tile starts."""
        if not isinstance(index, Strided):
            return lo
        offset = printing.apply("*", self.values.text(index.part), Text(self.values.tiles.block(index)))
        return offset if index.lo is ZERO else printing.apply("+", lo, offset)

    def _loop(self, loop: nest.Loop, is_last_pass: bool) -> None:
        index = loop.index
        start, end, bounds = self._loop_range(loop)
        step = Text(self.values.tiles.block(index))
        if isinstance(index, Strided):
            start, end, step = self._share_of(index, start, end)
        self._accumulators.append(Accumulators(loop.reducers, self.values, self.scopes))
        with self.scopes.loop(is_last_pass) as scope:
            variable = self.scopes.loop_variable(index)
            self._bind_tile(index, Text(variable), bounds)
            self._block(loop.body)
        pipelined = "stages" in self.launch.knobs and not loop.body.loops
        stages = self.parameters.constant("STAGES", _stages(self.launch)) if pipelined else None
        self.scopes.current.add(steps.Loop(variable, start.text, end.text, step.text, stages, scope.body))
        self._accumulators.pop().finish()

    def _share_of(self, index: Strided, start: Text, end: Text) -> tuple[Text, Text, Text]:
        """This program's start, end and step. Where each has one tile, the compiler is shown that there is no loop."""
        assert isinstance(index.part, Index)
        block = Text(self.values.tiles.block(index))
        first = self._first_tile(index, start)
        if may_be_any(index.lo):  # an empty range may start at the greatest integer, where an offset would wrap
            first = call("tl.where", printing.apply("<", start, end), first, start)
        start = self._assign(f"{index.name}_first", first)
        step = printing.apply("*", self.values.text(index.part.hi), block)
        if index.lo.is_static and index.hi.is_static:
            is_single = f"{self.launch.tile_count(index)} == {formula(index.part.hi)}"
            once = Text(self.parameters.constant(f"ONE_{index.name.upper()}_TILE", is_single))
            end = self._assign(f"{index.name}_end", printing.conditional(once, printing.apply("+", start, block), end))
            step = self._assign(f"{index.name}_step", printing.conditional(once, block, step))
        return start, end, step

    def _loop_range(self, loop: nest.Loop) -> tuple[Text, Text, list[tuple[str, Text]]]:
        """Where lanes have bounds of their own, the loop covers them all, and each lane is masked by its own."""
        index, values = loop.index, self.values
        lo, hi = values.variable(index.lo, f"{index.name}_lo"), values.variable(index.hi, f"{index.name}_hi")
        bounds = [("<", hi)]
        if index.lo.is_static and index.hi.is_static:
            return lo, hi, bounds
        live = values.mask(index.lo.reach | index.hi.reach, loop.conditions) or Text("True")
        start = lo
        if self._is_tile(index.lo):
            start = self._assign(f"{index.name}_first", call("kl.loop_start", lo, live, self.parameters.int_type))
            bounds.append((">=", lo))
        end = hi
        if live.text != "True" or index.hi.types != INT or self._is_tile(index.hi):
            hi = hi if index.hi.types == INT else call("kl.saturate", values.tensor(index.hi), self.parameters.int_type)
            end = self._assign(f"{index.name}_end", call("kl.loop_end", start, hi, live, self.parameters.int_type))
        return start, end, bounds

    def _is_tile(self, node: Expr) -> bool:
        return reduces(node) or not node.reach.isdisjoint(self.launch.tiling.dimensions)

    def _assign(self, wanted: str, value: Text) -> Text:
        name = self.scopes.name(wanted)
        self.scopes.current.add(steps.Assign(name, value.text))
        return Text(name)
