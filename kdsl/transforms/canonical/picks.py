"""A sum that a loaded key leaves one point of, as in `sum(e if ids[m] == e: y[e, d])`, is a gather."""

from dataclasses import replace

from kdsl.analysis.keys import Key, equalities
from kdsl.semantics import build
from kdsl.semantics.dtypes import INT_ELEMENT
from kdsl.semantics.expr import INT, ZERO, Cast, Expr, Index, Reduce, conjuncts, reducers_in
from kdsl.semantics.kernel import expressions_of
from kdsl.semantics.primitives import SUMS
from kdsl.transforms.rewriter import Equations, Rewriter


def picks_as_gathers(equations: Equations, rewriter: Rewriter) -> Equations:
    """Unless something else runs over all of that index anyway, as a softmax does over a label's row."""
    reducers = reducers_in(*expressions_of(equations))
    picked = {each: found[2] for each in reducers if (found := _pick_of(each))}
    looped = {index for each in reducers for index in each.indices if index is not picked.get(each)}
    looped.update(*(each.indices for each in equations))
    wanted = [each for each, index in picked.items() if index not in looped]
    return rewriter.apply_to(wanted, equations, lambda node: _gathered(node, rewriter))


def _pick_of(node: Reduce) -> tuple[Expr, Key, Index] | None:
    for test, key, index in equalities(conjuncts(node.predicate)) if node.kind in SUMS else ():
        if index in node.indices and all(each is index or index not in each.reach for each in node.indices):
            return test, key, index
    return None


def _gathered(node: Reduce, rewriter: Rewriter) -> Expr:
    if (found := _pick_of(node)) is None:
        return node
    test, key, index = found
    rest = build.all_of(each for each in conjuncts(node.predicate) if each is not test)
    picked = key.value if key.value.types == INT else Cast(INT_ELEMENT, key.value)  # so that no value's type changes
    predicate, body = (rewriter.substitute(each, {index: picked}) for each in (rest, node.body))
    if others := tuple(each for each in node.indices if each is not index):
        return replace(node, indices=others, predicate=key.is_valid & predicate, body=body)
    return build.select(key.is_valid & predicate, body, ZERO)
