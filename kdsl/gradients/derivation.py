"""Derives a kernel's backward, and divides it into kernels that each suit one schedule."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

from kdsl.analysis.attention_gradients import find_attention_gradients
from kdsl.diagnostics import error
from kdsl.gradients.adjoints import ReversePass
from kdsl.gradients.forward import Forward, tensors_in
from kdsl.gradients.inversion import Inverter
from kdsl.gradients.recurrences import adjoint_states
from kdsl.gradients.storage import Storage
from kdsl.gradients.terms import Term, is_safe_anywhere, summed
from kdsl.semantics import build
from kdsl.semantics.dtypes import ValueType
from kdsl.semantics.expr import F32, TRUE, Expr, Given, Load, Option, Tensor, loads_in, reducers_in, walk
from kdsl.semantics.graph import descend
from kdsl.semantics.guards import either, guards_in, static_part
from kdsl.semantics.kernel import (
    BackwardStep,
    DerivedGradient,
    Equation,
    Kernel,
    OptionParameter,
    Requirement,
    expressions_of,
    map_equation,
)
from kdsl.semantics.states import state_reads

_Equations = dict[Tensor, list[Equation]]  # by target
_MOST_IN_A_NAME = 3  # of a backward kernel's outputs


@dataclass(frozen=True)
class Backward:
    kernels: tuple[Kernel, ...]  # not yet checked; the forward that saves comes first, if there is one
    gradient: DerivedGradient


def derive(forward: Forward, inputs: Sequence[Tensor], claim: Callable[[str], str]) -> Backward:
    """`claim` gives a kernel a name that no other has."""
    return _Derivation(forward, inputs, claim).backward()


class _Derivation:
    def __init__(self, forward: Forward, inputs: Sequence[Tensor], claim: Callable[[str], str]) -> None:
        self._forward, self._kernel, self._inputs, self._claim = forward, forward.kernel, inputs, claim
        self._storage = Storage(forward)
        self._inverter = Inverter(forward.prover, forward.names, forward.span)
        self._upstream: dict[str, Tensor] = {}  # by output
        self._states: _Equations = {}  # the forward's, and their adjoints
        self._results: dict[str, Tensor] = {}  # by input

    def backward(self) -> Backward:
        gradients = self._gradients()
        if not gradients:
            message = f"no output of '{self._kernel.name}' has a gradient in {', '.join(t.name for t in self._inputs)}"
            raise error(message, self._forward.span, "comparisons, rounding, integers and detach pass none on")
        stages = {each.target: [each] for each in self._storage.stages}
        needed = descend(gradients, lambda target: self._read_by((gradients | stages).get(target, ())))
        groups = self._grouped({target: own for target, own in stages.items() if target in needed}, gradients)
        equations = self._with_states(each for group in groups for own in group.values() for each in own)
        saved = [self._where_read(each, equations) for each in self._storage.saved if each.target in needed]
        switches = {option: None for output, option in self._storage.switches.items() if output in _names(needed)}
        kernels, steps = zip(*(self._step(group, saved, len(groups) == 1) for group in groups), strict=True)
        saving = [self._saving(saved)] if saved else []
        upstream = tuple((output, each.name) for output, each in self._upstream.items())
        results = tuple((each.name, self._results[each.name].name) for each in self._inputs)
        gradient = DerivedGradient([*saving, self._kernel][0].name, tuple(switches), upstream, steps, results)
        return Backward((*saving, *kernels), gradient)

    def _gradients(self) -> _Equations:
        forward, reverse = self._forward, ReversePass(self._forward, self._storage, _names(self._inputs))
        for tensor in self._inputs:
            exists = Given(tensor.name) if tensor.optional else TRUE
            result = _as_input(tensor, False, forward.claim(f"d{tensor.name}"))
            self._results[tensor.name] = replace(result, role="output", condition=exists)
        for output in sorted(self._kernel.outputs, key=self._precedence):
            for equation in (each for each in forward.equations if each.target == output and reverse.follows(each)):
                if output.name not in self._upstream:
                    optional = bool(self._upstream) or output.condition is not TRUE
                    self._upstream[output.name] = _as_input(output, optional, forward.claim(f"d{output.name}"))
                reverse.seed(equation, self._upstream[output.name])
        states = (each for each in forward.equations if each not in forward.stores)
        for equation in (*states, *adjoint_states(forward, reverse, self._inverter)):
            self._states.setdefault(equation.target, []).append(equation)
        reverse.run()
        uses = {self._results[each.name]: self._with_loops_apart(reverse.terms_of(each)) for each in self._inputs}
        return {target: self._inverter.equations(target, own) for target, own in uses.items() if own}

    def _with_loops_apart(self, uses: list[tuple[Load, Term]]) -> list[tuple[Load, Term]]:
        """A packed input may wait for adjoints from attention's loops. Its own sums then join those loops as stages."""
        forward, storage = self._forward, self._storage
        looped = {each.target for each in storage.stages if self._shared_loops([each])}

        def staged(load: Load, term: Term) -> Term:
            total = summed(term, load.reach, forward.prover, forward.names, not is_safe_anywhere(load))
            return storage.staged(total, "dvalue", term.rounding) or term

        if not forward.is_attention or looped.isdisjoint(
            each.tensor for _, term in uses for each in loads_in(term.value)
        ):
            return uses
        return [
            (load, staged(load, term) if term.rounding and forward.has_dot(term.value) else term) for load, term in uses
        ]

    def _precedence(self, output: Tensor) -> tuple[bool, int]:
        """The first output's gradient always comes, if only as zeros, so that a dot can load it as any operand."""
        return output.condition is not TRUE, -len(output.shape) * self._forward.is_attention

    def _with_states(self, equations: Iterable[Equation]) -> list[Equation]:
        """A kernel works out for itself each state that it reads."""
        equations = list(equations)
        read = descend(tensors_in(equations), lambda each: tensors_in(self._states.get(each, ())))
        return [*(each for state, own in self._states.items() if state in read for each in own), *equations]

    def _read_by(self, equations: Iterable[Equation]) -> list[Tensor]:
        return tensors_in(self._with_states(equations))

    def _grouped(self, stages: _Equations, gradients: _Equations) -> list[_Equations]:
        """The kernels, in order. Results share one if they read the same rows, or loop over the same scores."""
        groups: dict[tuple[int, bool, object], _Equations] = {}
        ready: dict[Tensor, int] = {}  # for each stage, the first round of loops over scores that may read it
        for target, equations in (stages | gradients).items():
            read = frozenset(self._read_by(equations)).intersection(stages)
            level, loops = max(map(ready.__getitem__, read), default=0), self._shared_loops(equations)
            ready[target] = level + bool(loops)
            is_alone = target in stages or any(map(self._forward.has_dot, expressions_of(equations)))
            groups.setdefault((level, bool(loops), loops or (target if is_alone else read)), {})[target] = equations
        return _with_both_sides_joined([groups[key] for key in sorted(groups, key=lambda key: key[:2])])

    def _shared_loops(self, equations: list[Equation]) -> object:
        """What tells its loops over scores or steps from others, which is false if there are none."""
        forward, reducers = self._forward, reducers_in(*expressions_of(equations))
        if state_reads(*expressions_of(equations)):
            return "the recurrences"
        loops = [each for each in reducers if any(map(forward.has_dot, each.children))]
        if loops and not forward.is_attention:
            return "a chain of GEMMs"  # in one kernel, the planner can keep what they share in scratch
        scored = (frozenset().union(*(each.reach for each in reducers_in(loop.body))) for loop in loops)
        return frozenset(zip((each.indices for each in loops), (each.predicate for each in loops), scored, strict=True))

    def _where_read(self, store: Equation, equations: Sequence[Equation]) -> Equation:
        """A saved value exists only under the forward's options with which the backward reads it."""
        guards = guards_in(equations)
        reads = (guards.get(each, ()) for each in loads_in(*expressions_of(equations)) if each.tensor == store.target)
        absent = {Given(each.name) for each in self._upstream.values()}
        exists = static_part(tuple(each for each in either(reads) if absent.isdisjoint(walk(each))))
        return replace(store, target=replace(store.target, condition=exists))

    def _saving(self, saved: Sequence[Equation]) -> Kernel:
        kernel = self._kernel
        return replace(
            kernel,
            name=self._claim(f"{kernel.name}_forward"),
            doc=f"`{kernel.name}`, with the values that its backward reads.",
            outputs=(*kernel.outputs, *(each.target for each in saved)),
            equations=(*self._forward.written, *saved),
        )

    def _step(self, group: _Equations, saved: Sequence[Equation], is_alone: bool) -> tuple[Kernel, BackwardStep]:
        forward, kernel = self._forward, self._kernel
        flags = {each.name: forward.claim(f"want_{each.name}") for each in group if len(group) > 1}
        outputs = {each: _wanted_if(each, flags.get(each.name)) for each in group}
        equations = self._with_states(replace(each, target=outputs[x]) for x, own in group.items() for each in own)
        read = tensors_in(equations)
        always = {*self._storage.switches, *(each.target.name for each in saved if each.target.condition is TRUE)}
        conditional = _names((*kernel.outputs, *(each.target for each in saved))) - always
        sometimes = conditional - _names(each for each in kernel.outputs if each.condition is TRUE)
        passed = {each: _as_input(each, each.name in sometimes) for each in read if each.role == "output"}
        equations = [map_equation(each, lambda part: self._reading(part, passed)) for each in equations]
        nodes = set(walk(*expressions_of(equations)))
        upstream = [each for each in self._upstream.values() if each in read or Given(each.name) in nodes]
        options = [OptionParameter(name, True, None) for name in flags.values()]
        words = ", ".join(each.name for each in group)
        naming = () if is_alone else list(group)[:_MOST_IN_A_NAME]
        name = self._claim("_".join((kernel.name, "backward", *(each.name for each in naming))))
        needs = (Requirement(each, "", forward.span) for each in self._inverter.requirements)
        backward = replace(
            kernel,
            name=name,
            doc=f"Works out {words} for the backward of `{kernel.name}`.",
            parameters=(*upstream, *passed.values(), *kernel.parameters, *options),
            outputs=tuple(outputs.values()),
            equations=tuple(equations),
            requirements=(*kernel.requirements, *needs),
        )
        unread = (each.name for each in kernel.inputs if each not in read and each.splits is None)
        scatters = any(map(self._storage.is_order_dependent, group.values()))
        return backward, BackwardStep(name, tuple(unread), tuple(flags.items()), self._readers(group), scatters)

    def _readers(self, group: _Equations) -> tuple[tuple[str, tuple[str, ...]], ...]:
        """The inputs that only some results read, with those. With a dot all are kept, as layouts pick its variant."""
        if any(map(self._forward.has_dot, expressions_of(each for own in group.values() for each in own))):
            return ()
        reads = {target.name: self._read_by(own) for target, own in group.items()}
        floats = (each for each in self._kernel.inputs if each.element.value_types == F32)
        readers = ((each.name, tuple(name for name in reads if each in reads[name])) for each in floats)
        return tuple((name, own) for name, own in readers if 0 < len(own) < len(group))

    def _reading(self, root: Expr, passed: dict[Tensor, Tensor]) -> Expr:
        def rule(_: Expr, node: Expr) -> Expr:
            return replace(node, tensor=passed.get(node.tensor, node.tensor)) if isinstance(node, Load) else node

        return self._forward.names.rewritten(root, rule)


def _with_both_sides_joined(groups: list[_Equations]) -> list[_Equations]:
    """Attention's dq shares a kernel with dk and dv, whose loop can then add it up too."""
    for first, second in itertools.combinations(groups, 2):
        joined = first | second
        between = groups[groups.index(first) + 1 : groups.index(second) + 1]
        is_read = any(not first.keys().isdisjoint(tensors_in(own)) for each in between for own in each.values())
        if not is_read and _has_both_sides(joined) and not any(map(_has_both_sides, (first, second))):
            return [joined if each is second else each for each in groups if each is not first]
    return groups


def _has_both_sides(group: _Equations) -> bool:
    return find_attention_gradients([each for own in group.values() for each in own]) is not None


def _names(tensors: Iterable[Tensor]) -> set[str]:
    return {each.name for each in tensors}


def _as_input(output: Tensor, optional: bool, name: str | None = None) -> Tensor:
    return Tensor(name or output.name, output.element, output.shape, "input", output.folded, optional)


def _wanted_if(output: Tensor, flag: str | None) -> Tensor:
    wanted = TRUE if flag is None else Option(flag, ValueType.BOOL)
    return replace(output, condition=build.all_of((output.condition, wanted)))
