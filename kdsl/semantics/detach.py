"""Only gradients see `detach`. The equations that everything else reads lack it, so it hides no structure."""

from dataclasses import replace

from kdsl.semantics.cancellation import without_cancellation
from kdsl.semantics.expr import Expr, Op, rewrite, walk
from kdsl.semantics.kernel import Kernel, expressions_of, map_equation


def without_detach(kernel: Kernel) -> Kernel:
    """The kernel as it would be with no `detach`. Its equations as they were become `differentiable`."""
    kernel = replace(kernel, differentiable=kernel.equations)
    if not any(map(_is_detach, walk(*expressions_of(kernel.equations)))):
        return kernel
    origins, done = dict(kernel.origins), dict[Expr, Expr]()

    def step(old: Expr, new: Expr) -> Expr:
        if new is not old or _is_detach(old):
            new = new.children[0] if _is_detach(old) else without_cancellation(new)
            if old in origins and (new not in origins or origins[new].let_name is None):
                origins[new] = origins[old]
        return new

    equations = tuple(map_equation(each, lambda part: rewrite(part, step, done)) for each in kernel.equations)
    return replace(kernel, equations=equations, origins=origins)


def _is_detach(node: Expr) -> bool:
    return isinstance(node, Op) and node.op == "detach"
