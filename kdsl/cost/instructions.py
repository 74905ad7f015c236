"""The arithmetic that expressions need outside the tensor cores, in issue slots of one lane."""

from collections.abc import Collection, Iterable

from kdsl.semantics.expr import Cast, Const, Expr, Index, Load, Op, Reduce, Select, walk
from kdsl.semantics.ops import OPS


def instructions(node: Expr) -> int:
    """For one element, with its operands at hand. A reducer's is for one term."""
    match node:
        case _ if node.is_static:
            return 0
        case Op("//" | "%" | "cdiv", (_, Const())) | Op("**", (_, Const(int()))) | Op("/", (_, Const())):
            return 2
        case Op(name):
            return OPS[name].instructions
    return int(isinstance(node, Load | Cast | Select | Reduce))


def instructions_over(indices: Collection[Index], *roots: Expr, skipping: Iterable[Expr] = ()) -> int:
    """For one point of a tile: the nodes that vary with all of its indices. The others' work is shared along one."""
    return sum(instructions(node) for node in walk(*roots, skipping=skipping) if node.reach.issuperset(indices))
