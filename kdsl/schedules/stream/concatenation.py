"""A dot whose operand is two tensors side by side, such as a latent key and its rotary part, as two dots."""

from dataclasses import replace

from kdsl.semantics.expr import TRUE, ZERO, Expr, Index, Op, Reduce, Select, rewrite, walk
from kdsl.transforms.rewriter import Rewriter


def with_split_dot(node: Expr, keys: tuple[Index, ...], rewriter: Rewriter) -> Expr:
    """For a sum over features within a score. Each part's operands are then plain loads."""
    if not isinstance(node, Reduce) or node.kind != "sum" or node.predicate is not TRUE or node.axes.isdisjoint(keys):
        return node
    feature, *others = node.indices
    choices = (each for each in walk(node.body) if isinstance(each, Select) and not each.axes.isdisjoint(keys))
    seams = {seam: each.condition for each in choices if (seam := _seam(each.condition, feature))}
    if others or len(seams) != 1 or feature.lo is not ZERO or not feature.hi.is_static:
        return node
    ((seam, condition),) = seams.items()
    if not rewriter.prover.nonnegative(seam) or not rewriter.prover.nonnegative(feature.hi - seam):
        return node

    def part(index: Index, changes: dict[Expr, Expr]) -> Expr:
        def decided(old: Expr, new: Expr) -> Expr:
            if isinstance(new, Select) and new.condition is condition:
                return new.then if index is first else new.otherwise
            return rewriter.moved(old, new)

        body = rewriter.substitute(rewrite(node.body, decided), changes)
        return rewriter.moved(node, replace(node, indices=(index,), body=body))

    first, second = replace(feature, hi=seam), replace(feature, name=f"{feature.name}_after", hi=feature.hi - seam)
    return part(first, {feature: first}) + part(second, {feature - seam: second, feature: second + seam})


def _seam(condition: Expr, feature: Index) -> Expr | None:
    match condition:
        case Op("<", (left, right)) if left is feature and right.is_static:
            return right
    return None
