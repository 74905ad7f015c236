"""Chooses what the forward saves, and which adjoints are worked out once, by a kernel of their own."""

from collections.abc import Sequence
from dataclasses import replace

from kdsl.analysis.subscripts import is_dense
from kdsl.gradients.algebra import is_scale
from kdsl.gradients.forward import Forward, fits, logsumexp_of
from kdsl.gradients.rounding import TF32, dot_type
from kdsl.gradients.terms import Term, guarded, needed_for
from kdsl.schedules.nest.taps import sums_windows
from kdsl.semantics import build
from kdsl.semantics.dtypes import TYPE_CLASSES, Element, ValueType
from kdsl.semantics.expr import (
    BOOL,
    F32,
    TRUE,
    Cast,
    Expr,
    Index,
    Load,
    Op,
    Option,
    Reduce,
    Scalar,
    Selection,
    Tensor,
    axes_in_order,
    conjuncts,
    loads_in,
    reduces,
    rewrite,
    walk,
)
from kdsl.semantics.guards import Conditions, either, when_used
from kdsl.semantics.kernel import Equation, expressions_of, map_equation
from kdsl.semantics.legality import determined_indices
from kdsl.semantics.ops import COMPARISONS
from kdsl.semantics.primitives import PICKS
from kdsl.semantics.states import state_reads
from kdsl.transforms.scratch import has_layout, layout
from kdsl.transforms.unrolling import is_written_out

_NAMES = {"logsumexp": "lse", "attend": "attended", "sum": "z"}
_MOST_REDONE_TAPS = 4  # of a convolution, which then cost less than its result's trip through memory
_SOMEWHERE = Scalar("some condition", ValueType.BOOL)  # stands for one on an index that the value lacks


class Storage:
    def __init__(self, forward: Forward) -> None:
        self._forward, self._names = forward, forward.names
        self.saved: list[Equation] = []  # what the forward could save; only what the backward reads is kept
        self.stages: list[Equation] = []  # adjoints, each after those that it reads
        self.switches: dict[str, str] = {}  # for an output that the backward may read, the option that turns it on
        self._loads: dict[Expr, Expr] = {}
        arguments = (each for each in loads_in(*forward.nodes) if each.tensor.role == "input")
        self._accesses = (*(each.destination for each in forward.stores), *arguments)
        guards = _use_guards(forward)
        for equation in forward.stores:
            self._reuse_output(equation, guards)
        for node in dict.fromkeys((*forward.reducers, *forward.totals, *forward.picks)):
            if isinstance(node, Reduce) and node not in self._loads and self._is_worth_saving(node):
                self._save(node, guards[node])

    def loading(self, root: Expr) -> Expr:
        """With loads in place of the values that the forward leaves."""
        return self._names.rewritten(root, self._loads.get)

    def recalled(self, term: Term) -> Term:
        indices = tuple(each for each in map(self.loading, term.indices) if isinstance(each, Index))
        return Term(indices, tuple(map(self.loading, term.guard)), self.loading(term.value), term.rounding)

    def is_order_dependent(self, equations: Sequence[Equation]) -> bool:
        """Whether the equations of one gradient may add up to other bits. Two terms give one sum in either order."""
        adding = [each for each in equations if each.accumulates]
        saved = {load: node for node, load in self._loads.items() if node in self._forward.picks}
        stores = (map_equation(each, lambda part: rewrite(part, saved.get)) for each in adding)  # picks are distinct
        prover = self._forward.prover
        return len(adding) > 2 or not all(determined_indices(each, prover).issuperset(each.indices) for each in stores)

    def shared(self, node: Expr, term: Term) -> Term:
        """A node's adjoint, as a load if tiles or kernels would each work it out again."""
        forward, own = self._forward, self.recalled(term)
        is_delta = node in forward.totals  # what FlashAttention calls so is the negative of a logsumexp's adjoint
        is_costly = forward.has_dot(own.value) or (reduces(own.value) and (is_delta or forward.has_dot(node)))
        is_costly |= sums_windows(node) and node in walk(term.value)  # each tap would undo the activation again
        if (
            not is_costly
            or forward.is_as_large_as_scores(node)
            or not (node in self._loads or fits(node, self._accesses))
        ):
            return term
        if not is_delta:
            return self.staged(term, f"d{self._names.get(node, 'value')}", dot_type(node)) or term
        delta = self.staged(replace(term, value=_negative_of(term.value)), "delta")
        return replace(delta, value=-delta.value) if delta else term

    def staged(self, term: Term, name: str, element: Element | None = None) -> Term | None:
        """The term with its value left by an earlier kernel, if a tensor can hold that."""
        own = self.recalled(term)
        if state_reads(own.value, *own.guard):  # it may be a part of the very step that it reads
            return None
        if (store := self._store(replace(own, guard=needed_for(own.value, own.guard)), name, element)) is None:
            return None
        if is_dense(store.subscripts, store.target):  # as a gradient's equation is, with which it may share a loop
            store = replace(store, value=guarded(conjuncts(store.predicate), store.value), predicate=TRUE)
        self.stages.append(store)
        return replace(term, value=store.destination)

    def _is_worth_saving(self, node: Expr) -> bool:
        """Other statistics of a row cost less to work out again, from the row that the backward reads anyway."""
        if not isinstance(node, Reduce) or self._forward.is_as_large_as_scores(node) or self._is_a_threshold(node):
            return False
        is_costly = node.kind == "logsumexp" or isinstance(node, Selection) or self._forward.has_dot(node)
        is_costly |= sums_windows(node) and not is_written_out(node, _MOST_REDONE_TAPS)
        is_statistic = node.kind == "mean" or (node.kind == "sum" and not sums_windows(node))
        is_costly |= is_statistic and len(node.indices) > 1 and bool(node.axes)
        return (is_costly and node.types == F32) or node in self._forward.picks

    def _is_a_threshold(self, node: Reduce) -> bool:
        """Whether a row's computed terms are compared with one of them, as in a top-k mask.

        The backward may round those terms otherwise, and a saved one would then no longer equal itself.
        """
        if node.kind not in PICKS or node.types != F32 or isinstance(node.body, Load):
            return False
        tests = (each for each in self._forward.nodes if isinstance(each, Op) and each.op in COMPARISONS)
        return any(not each.reach <= node.reach and node in walk(each) for each in tests)

    def _save(self, node: Reduce, guard: Conditions) -> None:
        exact = tuple(each for each in guard if _SOMEWHERE not in walk(each))
        has_gathers = any(loads_in(*each.subscripts, skipping=each.axes) for each in loads_in(node))
        if exact != guard and has_gathers:
            return  # the forward would follow subscripts that the spec never reads
        name = self._names.get(node) or _NAMES.get(node.kind, node.kind)
        # The options under which the backward reads it say more briefly when it is needed.
        needed = tuple(each for each in exact if not (each.is_static and isinstance(each, Op) and each.op == "or"))
        element = dot_type(node) if node.kind == "attend" else Element.fixed("i32") if node.is_integer else None
        if store := self._store(Term(axes_in_order(node), needed, node), f"saved_{name}", element):
            self.saved.append(store)
            self._loads[node] = store.destination

    def _store(self, term: Term, name: str, element: Element | None) -> Equation | None:
        """An equation that writes the term at each of its points, if a tensor can have a place for each."""
        forward, indices = self._forward, term.indices
        element = Element.fixed("f32") if element is None or element == TF32 else element
        layouts = [layout(self._in_memory_order(indices), forward.prover)] if has_layout(indices) else []
        for equation in forward.stores:
            pairs = zip(equation.subscripts, equation.target.shape, strict=True)
            layouts.append({at: size for at, size in pairs if at.axes and at.reach.issubset(indices)})
        for places in layouts:
            target = Tensor(name, element, tuple(places.values()), "output")
            store = Equation(target, tuple(places), term.value, indices, build.all_of(term.guard), False, forward.span)
            if determined_indices(store, forward.prover).issuperset(indices):
                return replace(store, target=replace(target, name=forward.claim(name)))
        return None

    def _in_memory_order(self, indices: tuple[Index, ...]) -> tuple[Index, ...]:
        """As the first argument has them that has the most of them. A selection's ranks go last."""
        closest = max(self._accesses, key=lambda each: len(each.axes.intersection(indices)))
        places = {index: place for place, subscript in enumerate(closest.subscripts) for index in subscript.axes}
        ranks = {each.rank for each in self._forward.reducers if isinstance(each, Selection)}
        shape = closest.tensor.shape  # a group lies where its subscript, such as `h // R`, does
        groups = {index: shape.index(index.hi) for index in indices if index.hi in shape and index not in ranks}
        leading = {index: -1 for index in indices if index in self._forward.nodes and index not in ranks}
        return tuple(sorted(indices, key=lambda index: (groups | leading | places).get(index, len(places))))

    def _reuse_output(self, equation: Equation, guards: dict[Expr, Conditions]) -> None:
        """A rounded output serves only for a softmax or its weighted values, as in PyTorch and FlashAttention."""
        target, node = equation.target, equation.value
        node = node.value if isinstance(node, Cast) and node.element == target.element else node
        held: Expr = equation.destination
        if isinstance(node, Op) and node.op == "/" and is_scale(divisor := node.args[1]):
            node, held = node.args[0], held * divisor
        if equation.accumulates or not reduces(node) or node.types != F32 or node in self._loads:
            return
        is_softmax = (isinstance(node, Op) and node.op == "exp") or (isinstance(node, Reduce) and node.kind == "attend")
        is_tested = node in walk(*(each for each in self._forward.nodes if each.types == BOOL))
        is_exact = target.element.choices == ("f32",) and node is equation.value and self._is_worth_saving(node)
        is_close = is_softmax and not is_tested and set(target.element.choices) <= set(TYPE_CLASSES["float"])
        covers = node.reach == set(equation.indices) and set(conjuncts(equation.predicate)) <= set(guards.get(node, ()))
        if not covers or not (is_close or is_exact):
            return
        if isinstance(target.condition, Option) and self._is_a_switch(target.condition):
            self.switches[target.name] = target.condition.name
        if target.condition is TRUE or target.name in self.switches:
            self._loads[node] = held

    def _is_a_switch(self, condition: Option) -> bool:
        """Whether it is an option that only adds outputs, and so can be set without the caller's knowing."""
        kernel = self._forward.kernel
        uses = [*expressions_of(kernel.equations), *(each.condition for each in kernel.requirements)]
        uses += [size for tensor in kernel.tensors for size in tensor.shape]
        uses += [each.default for each in kernel.scalars if each.default is not None]
        uses += [each.condition for each in kernel.outputs if each.condition is not condition]
        is_free = any(each.name == condition.name and each.choices is None for each in kernel.options)
        return is_free and condition not in walk(*uses)


def _negative_of(value: Expr) -> Expr:
    match value:
        case Op("neg", (positive,)):
            return positive
        case Op("-", (left, right)):
            return right - left
    return -value


def _use_guards(forward: Forward) -> dict[Expr, Conditions]:
    """Where the forward works out each value that has a reducer. An `attend` works out its logsumexp too."""

    def project(conditions: Conditions, gone: frozenset[Index]) -> Conditions:
        kept = (each if each.reach.isdisjoint(gone) and not reduces(each) else _SOMEWHERE for each in conditions)
        return tuple(dict.fromkeys(kept))

    guards = when_used(forward.equations, lambda node: isinstance(node, Reduce), project)
    for node in (each for each in forward.reducers if each.kind == "attend"):
        total = logsumexp_of(node)
        own = project(guards[node], node.reach - total.reach)
        guards[total] = either([own, guards.get(total, own)])
    return {picked: guards[node] for picked, node in forward.picks.items()} | guards
