"""Random rewrites of a checked kernel that keep its meaning, each as a user might have spelt it."""

import math
from dataclasses import replace

from kdsl.semantics import build
from kdsl.semantics.expr import (
    F32,
    TRUE,
    ZERO,
    Const,
    Index,
    Op,
    Reduce,
    Select,
    axes_in_order,
    rewrite,
    substitute,
    walk,
)
from kdsl.semantics.kernel import map_equation
from kdsl.semantics.prover import Prover

_MIRRORED = {"<": ">", "<=": ">=", ">": "<", ">=": "<="}
_NEUTRAL = {"sum": 0.0, "max": -math.inf, "min": math.inf, "logsumexp": -math.inf}


def respelled(kernel, rng):
    done, respeller = {}, _Respeller(kernel, rng)
    equations = [
        respeller.equation(map_equation(each, lambda part: rewrite(part, respeller.node, done)))
        for each in kernel.equations
    ]
    return replace(kernel, equations=tuple(rng.sample(equations, len(equations))))


class _Respeller:
    def __init__(self, kernel, rng):
        self._kernel, self._rng = kernel, rng
        self._prover = Prover().assuming(each.condition for each in kernel.requirements)
        self._sizes = list(dict.fromkeys(size for tensor in kernel.tensors for size in tensor.shape))

    def equation(self, equation):
        indices = self._shuffled(equation.indices)
        is_alone = sum(each.target == equation.target for each in self._kernel.equations) == 1
        is_float = equation.target.element.value_types == F32 and equation.value.types == F32
        is_plain = set(equation.subscripts) == set(indices) and equation.target.role == "output"
        adds = is_alone and is_float and is_plain and self._rng.random() < 0.3
        return replace(equation, indices=indices, accumulates=equation.accumulates or adds)

    def node(self, _, node):
        if isinstance(node, Reduce):
            for rule in (self._reordered, self._as_predicate, self._as_select, self._nested):
                node = rule(node) if isinstance(node, Reduce) and self._rng.random() < 0.5 else node
        elif isinstance(node, Op) and not node.is_static and self._rng.random() < 0.5:
            node = self._operation(node)
        return node

    def _operation(self, node):
        match node:
            case Op("**", (base, Const(2))) if base.types == F32:
                return base * base
            case Op("*", (a, b)) if a is b and a.types == F32:
                return build.op("**", a, Const(2))
            case Op("*", (a, Op("rsqrt", (square,)))):
                return a / build.op("sqrt", square)
            case Op("+" | "*" | "maximum" | "minimum" | "==" | "!=" as op, args):
                return Op(op, args[::-1])
            case Op("<=", (a, b)) if a.is_integer and b.is_integer and self._rng.random() < 0.5:
                return a < b + 1
            case Op(op, args) if op in _MIRRORED:
                return Op(_MIRRORED[op], args[::-1])
        return node

    def _shuffled(self, indices):
        return tuple(each for each in axes_in_order(*self._rng.sample(indices, len(indices))) if each in indices)

    def _reordered(self, node):
        return replace(node, indices=self._shuffled(node.indices))

    def _as_predicate(self, node):
        """Where the range is sure to lie within a dimension."""
        index = node.indices[-1]
        if index.is_rectangular or not self._prover.nonnegative(index.lo):
            return node
        sizes = [each for each in self._sizes if self._prover.nonnegative(each - index.hi)]
        if len(sizes) != 1:
            return node
        whole = Index(index.name, ZERO, sizes[0], index.tag)
        if whole in walk(node):
            return node
        moved = node.map_children(lambda part: substitute(part, {index: whole}))
        inside = (TRUE if index.lo is ZERO else whole >= index.lo) & (whole < index.hi)
        return replace(moved, predicate=inside & moved.predicate)

    def _as_select(self, node):
        if node.kind not in _NEUTRAL or node.types != F32 or node.predicate is TRUE:
            return node
        return replace(node, predicate=TRUE, body=Select(node.predicate, node.body, Const(_NEUTRAL[node.kind])))

    def _nested(self, node):
        if node.kind not in _NEUTRAL or len(node.indices) < 2:
            return node
        return Reduce(node.kind, node.indices[:1], TRUE, replace(node, indices=node.indices[1:]))
