"""Values of the forward that are one value at other subscripts, and so should have one adjoint."""

import itertools
from collections.abc import Iterator
from dataclasses import replace

from kdsl.analysis.subscripts import as_division, count_blocks
from kdsl.gradients.forward import Forward
from kdsl.gradients.inversion import member_of, name_for
from kdsl.gradients.rewriting import unlike
from kdsl.gradients.storage import Storage
from kdsl.gradients.terms import Term, is_safe_anywhere
from kdsl.semantics import build
from kdsl.semantics.expr import ZERO, Expr, Index, Reduce, loads_in, substitute, walk


def by_groups(node: Expr, term: Term, forward: Forward, storage: Storage) -> tuple[Expr, Term]:
    """A value that has `h` only as `h // R`, such as a normalised key, as one of the group, with a term for that."""
    for index in (each for each in term.indices if each in node.axes and each.is_rectangular and each.lo is ZERO):
        quotient, *others = (each for each in walk(node) if index in each.children)
        operator, _, size = as_division(quotient) or (None, None, index)
        is_needed = any(index in each.reach for each in term.indices if each is not index)
        if operator != "//" or others or is_needed or not forward.prover.nonnegative(size):
            continue
        count, is_whole = count_blocks(index.hi, size, loads_in(node), forward.prover)
        group = unlike(Index(name_for(count), ZERO, count), *term.indices)
        member = unlike(member_of(size), *term.indices)
        whole = forward.names.named(group * size + member, index.name)
        inside = storage.recalled(term if is_whole else replace(term, guard=(index < index.hi, *term.guard)))
        moved = inside.substituted({quotient: group, index % size: member, index: whole}, forward.names)
        place = term.indices.index(index)
        indices = (*moved.indices[:place], group, *moved.indices[place:], member)
        return forward.names.substituted(node, {quotient: group}), replace(moved, indices=indices)
    return node, term


def untransposed(node: Expr, term: Term, forward: Forward, storage: Storage) -> tuple[Expr, Term]:
    """Scores that are also read as `z[j, i]`, as a symmetric contrastive loss has them, with a term for `z[i, j]`."""
    for score, swap in forward.transposes.items():
        is_plain = all(index.is_rectangular for index in term.indices) and swap.keys() <= node.axes
        if is_plain and score in walk(node) and (own := forward.names.substituted(node, swap)) in forward.nodes:
            return own, replace(storage.recalled(term).substituted(swap, forward.names), indices=term.indices)
    return node, term


class Picks:
    """A score read at one column, as the label's logit is. Its adjoint joins that of all the scores."""

    def __init__(self, forward: Forward) -> None:
        self._sources: dict[Expr, tuple[Expr, Index, Expr]] = {}
        for score in filter(is_safe_anywhere, forward.scores):
            for column, at in _picked_columns(score, forward):
                whole = (node for node in forward.nodes if column in node.axes and score in walk(node))
                self._sources |= {substitute(node, {column: at}): (node, column, at) for node in whole}

    def among_all(self, node: Expr, term: Term) -> tuple[Expr, Term]:
        if node not in self._sources or self._sources[node][1] in term.indices:
            return node, term
        whole, column, at = self._sources[node]
        return whole, replace(term.where(build.op("==", column, at)), indices=(*term.indices, column))


def _picked_columns(score: Reduce, forward: Forward) -> Iterator[tuple[Index, Expr]]:
    """Each of the score's columns that the forward also reads it at one value of, with that value."""
    columns = {index: None for each in forward.reducers for index in each.indices if index in score.axes}
    for other in (each for each in forward.reducers if each.indices == score.indices and each is not score):
        subscripts = dict.fromkeys(at for load in loads_in(other) for at in load.subscripts)
        for column, at in itertools.product(columns, subscripts):
            if at.axes <= score.axes - {column} and substitute(score, {column: at}) is other:
                yield column, at
