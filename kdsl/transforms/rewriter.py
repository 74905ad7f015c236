"""Rewrites equations while remembering which spec line each value came from."""

import functools
import itertools
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any, TypeVar, cast

from kdsl.analysis.subscripts import inside_range
from kdsl.semantics import build
from kdsl.semantics.expr import Expr, Index, Reduce, Tensor, rewrite, substitute
from kdsl.semantics.kernel import Equation, Kernel, map_equation
from kdsl.semantics.names import python_name
from kdsl.semantics.prover import Prover

Equations = tuple[Equation, ...]
E = TypeVar("E", bound=Expr)
B = TypeVar("B", bound=Equation | Reduce)


class Rewriter:
    def __init__(self, kernel: Kernel) -> None:
        self.origins = dict(kernel.origins)
        self.prover = Prover().assuming(requirement.condition for requirement in kernel.requirements)
        self.magnitudes: dict[Expr, None] = {}  # bounds on integers, by which a call picks its index width
        self._replaced: dict[Expr, set[Expr]] = {}  # by each value that `rewrite` has made
        self._positions = {tensor: at for at, tensor in enumerate(kernel.tensors)}
        self._taken = set(map(python_name, (*(e.name for e in (*kernel.parameters, *kernel.outputs)), *kernel.sizes)))

    def position_of(self, tensor: Tensor) -> int:
        """In the signature. Scratch comes first, since it is written before it is read."""
        return self._positions.get(tensor, -1)

    def fresh_name(self, wanted: str, others: Iterable[str] = ()) -> str:
        """A name for a scratch tensor, which is none of `others`."""
        taken = self._taken.union(map(python_name, others))
        numbered = (f"{wanted}_{number}" for number in itertools.count(2))
        return next(name for name in itertools.chain([wanted], numbered) if python_name(name) not in taken)

    def reserve(self, wanted: str) -> str:
        """A fresh name that is not given again."""
        name = self.fresh_name(wanted)
        self._taken.add(python_name(name))
        return name

    def moved(self, old: Expr, new: E) -> E:
        """Returns `new`, which takes the place of `old`, and so its spec line and name."""
        if old in self.origins and (new not in self.origins or self.origins[new].let_name is None):
            self.origins[new] = self.origins[old]
        return new

    def let_name(self, node: Expr) -> str | None:
        return self.origins[node].let_name if node in self.origins else None

    def apply(self, equations: Equations, rule: Callable[[Expr], Expr]) -> Equations:
        """Applies a rule to every node, from the leaves up."""
        return self.rewrite(equations, lambda _, new: rule(new))

    def apply_to(self, nodes: Collection[E], equations: Equations, rule: Callable[[E], Expr]) -> Equations:
        """Applies a rule to some nodes, each once its children are rewritten."""
        if not nodes:
            return equations
        return self.rewrite(equations, lambda old, new: rule(cast(E, new)) if old in nodes else new)

    def replace(self, equations: Equations, changes: Mapping[Any, Expr]) -> Equations:
        return self.rewrite(equations, changes.get) if changes else equations

    def rewrite(self, equations: Equations, rule: Callable[[Expr, Expr], Expr]) -> Equations:
        """`rule` gets each node as it was, and with its new children."""

        def step(old: Expr, rebuilt: Expr) -> Expr:
            if (new := rule(old, rebuilt)) is not old:
                self._replaced.setdefault(self.moved(old, new), set()).add(old)
            return new

        done: dict[Expr, Expr] = {}
        return tuple(map_equation(equation, lambda part: rewrite(part, step, done)) for equation in equations)

    def replaced_by(self, node: Expr) -> Iterator[Expr]:
        """The values that `rewrite` turned into this one, latest first, for as long as there is no doubt of which."""
        seen = {node}
        while len(earlier := self._replaced.get(node, set()) - seen) == 1:
            (node,) = earlier
            seen.add(node)
            yield node

    def substitute(self, node: Expr, changes: Mapping[Any, Expr]) -> Expr:
        return substitute(node, changes, self.moved)

    def rebind(self, binder: B, changes: Mapping[Any, Expr]) -> B:
        """Substitutes throughout an equation or a reducer, for the indices that it binds too."""
        change = functools.partial(self.substitute, changes=changes)
        return cast(B, map_equation(binder, change) if isinstance(binder, Equation) else binder.map_children(change))

    def widen_range(self, binder: B, index: Index, whole: Index) -> B:
        """Runs an index over a whole dimension, with its own range as a part of the predicate."""
        widened = self.rebind(binder, {index: whole})
        return replace(widened, predicate=build.all_of((*inside_range(whole, index), widened.predicate)))
