"""Rewrites equations while remembering which spec line each value came from."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from kdsl.semantics.expr import Expr, Index, rewrite, substitute
from kdsl.semantics.kernel import Equation, Kernel
from kdsl.semantics.names import python_name
from kdsl.semantics.prover import Prover

Equations = tuple[Equation, ...]


class Rewriter:
    def __init__(self, kernel: Kernel) -> None:
        self.origins = dict(kernel.origins)
        self.prover = Prover().assuming(requirement.condition for requirement in kernel.requirements)
        self._replaced: dict[Expr, set[Expr]] = {}  # by each value that `apply` has made
        self._taken = set(map(python_name, (*(e.name for e in (*kernel.parameters, *kernel.outputs)), *kernel.sizes)))

    def fresh_name(self, wanted: str) -> str:
        """A name for a scratch tensor."""
        while python_name(wanted) in self._taken:
            wanted += "_"
        return wanted

    def reserve(self, wanted: str) -> str:
        """A fresh name that is not given again."""
        name = self.fresh_name(wanted)
        self._taken.add(python_name(name))
        return name

    def moved(self, old: Expr, new: Expr) -> None:
        if old in self.origins and (new not in self.origins or self.origins[new].let_name is None):
            self.origins[new] = self.origins[old]

    def apply(self, equations: Equations, rule: Callable[[Expr], Expr], only: set[Expr] | None = None) -> Equations:
        """Applies a rule to every node, or to `only` those, from the leaves up."""

        def step(old: Expr, rebuilt: Expr) -> Expr:
            new = rule(rebuilt) if only is None or old in only else rebuilt
            if new is not old:
                self.moved(old, new)
                self._replaced.setdefault(new, set()).add(old)
            return new

        done: dict[Expr, Expr] = {}
        return tuple(map_equation(equation, lambda part: rewrite(part, step, done)) for equation in equations)

    def replaced_by(self, node: Expr) -> Iterator[Expr]:
        """The values that `apply` turned into this one, latest first, for as long as there is no doubt of which."""
        seen = {node}
        while len(earlier := self._replaced.get(node, set()) - seen) == 1:
            (node,) = earlier
            seen.add(node)
            yield node

    def substitute(self, node: Expr, changes: Mapping[Any, Expr]) -> Expr:
        return substitute(node, changes, self.moved)


def map_equation(equation: Equation, change: Callable[[Expr], Expr]) -> Equation:
    return replace(
        equation,
        subscripts=tuple(map(change, equation.subscripts)),
        value=change(equation.value),
        indices=as_indices(*map(change, equation.indices)),
        predicate=change(equation.predicate),
    )


def as_indices(*nodes: Expr) -> tuple[Index, ...]:
    indices = tuple(node for node in nodes if isinstance(node, Index))
    assert len(indices) == len(nodes), "a rewrite turned an index into a value"
    return indices
