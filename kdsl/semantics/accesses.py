"""Every read and write of an equation, with the conditions under which it happens."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from kdsl.semantics.build import negate
from kdsl.semantics.dtypes import ValueType
from kdsl.semantics.expr import Expr, Index, Load, Op, Reduce, Scalar, Select, Tensor, conjuncts
from kdsl.semantics.kernel import Equation
from kdsl.semantics.states import extents_of

# A value shared by many branches is met under exponentially many guards. Past a few, this one stands for the rest.
_SOME_GUARD = Scalar("some guard", ValueType.BOOL)
_MOST_GUARDS = 16


@dataclass(frozen=True)
class Access:
    tensor: Tensor
    subscripts: tuple[Expr, ...]
    equation: Equation
    outer: tuple[Index, ...]  # the equation's indices that are in force
    inner: tuple[Index, ...]  # those of the reducers around the access
    guards: tuple[Expr, ...]

    @property
    def indices(self) -> tuple[Index, ...]:
        return tuple(dict.fromkeys(self.outer + self.inner))

    @property
    def load(self) -> Load:
        return Load(self.tensor, self.subscripts)

    @property
    def static_extents(self) -> list[tuple[Expr, Expr]]:
        """Each subscript with its dimension's size, but for the time index of a state whose length varies."""
        return [(subscript, size) for subscript, size in extents_of(self.load) if size.is_static]


def accesses_in(equations: Iterable[Equation]) -> list[Access]:
    return [access for equation in equations for access in (write_of(equation), *reads_of(equation))]


def write_of(equation: Equation) -> Access:
    return Access(equation.target, equation.subscripts, equation, equation.indices, (), _guards(equation))


def reads_of(equation: Equation) -> list[Access]:
    found: dict[Access, None] = {}
    visits: defaultdict[object, set[tuple[Expr, ...]]] = defaultdict(set)

    def visit(node: Expr, outer: tuple[Index, ...], inner: tuple[Index, ...], guards: tuple[Expr, ...]) -> None:
        if node.is_static or isinstance(node, Index):
            return
        seen = visits[node, outer, inner]
        if len(seen) >= _MOST_GUARDS:
            guards = (_SOME_GUARD,)
        if guards in seen:
            return
        seen.add(guards)
        if isinstance(node, Load):
            found[Access(node.tensor, node.subscripts, equation, outer, inner, guards)] = None
        if isinstance(node, Reduce):
            for index in node.indices:
                for bound in index.children:
                    visit(bound, outer, inner, guards)
                inner = tuple(dict.fromkeys((*inner, index)))
                # What was known about an outer index of this name says nothing about the inner one.
                guards = tuple(_SOME_GUARD if index in guard.reach else guard for guard in guards)
        for child, conditions in guarded_children(node):
            visit(child, outer, inner, tuple(dict.fromkeys(guards + conditions)))

    exists = conjuncts(equation.target.condition)
    for position, index in enumerate(equation.indices):
        for bound in index.children:
            visit(bound, equation.indices[:position], (), exists)
    visit(equation.predicate, equation.indices, (), exists)
    for part in (*equation.subscripts, equation.value):
        visit(part, equation.indices, (), _guards(equation))
    return list(found)


def guarded_children(node: Expr) -> Iterator[tuple[Expr, tuple[Expr, ...]]]:
    """Each child, with what must hold for the node to evaluate it."""
    match node:
        case Select(condition, then, otherwise):
            yield from ((condition, ()), (then, conjuncts(condition)), (otherwise, conjuncts(negate(condition))))
        case Op("and" | "or" as op, (left, right)):
            yield from ((left, ()), (right, conjuncts(left if op == "and" else negate(left))))
        case Reduce(_, indices, predicate):
            yield predicate, ()
            yield from ((part, conjuncts(predicate)) for part in node.children[len(indices) + 1 :])
        case _:
            yield from ((child, ()) for child in node.children)


def _guards(equation: Equation) -> tuple[Expr, ...]:
    return conjuncts(equation.target.condition) + conjuncts(equation.predicate)
