"""The equations that leave values in scratch. Plans that store the same value share its equation, and so its code."""

from dataclasses import dataclass, replace

from kdsl.analysis.subscripts import as_division
from kdsl.diagnostics import Span
from kdsl.schedules.plans.coordinates import Coordinates
from kdsl.semantics import build
from kdsl.semantics.expr import Const, Expr, Given, Index, Option, loads_in, reduces, substitute, walk
from kdsl.semantics.formula import Formula
from kdsl.semantics.guards import Conditions
from kdsl.semantics.kernel import Equation
from kdsl.transforms.canonical.groups import split_into_blocks
from kdsl.transforms.rewriter import Rewriter
from kdsl.transforms.scratch import Materialiser, with_aligned_rows

_FIELDS = (Const(8), Const(16), Const(32))  # in a word; fewer would not fill a vector store


@dataclass(frozen=True)
class Cut:
    store: Equation
    load: Expr  # of the value, in the indices that its user has
    assumes: Formula  # a call that fails this cannot use the cut


class Stores:
    def __init__(self, rewriter: Rewriter) -> None:
        self._rewriter = rewriter
        self._made: dict[object, tuple[Equation, tuple[Index, ...]]] = {}

    def cut(self, found: Coordinates, order: list[Expr], row: int, name: str, guards: Conditions, span: Span) -> Cut:
        """`order` has the coordinates as they should lie in memory. The last `row` of them make an aligned row."""
        static = [each for each in guards if each.is_static]
        by_options = [each for each in static if any(isinstance(node, Option | Given) for node in walk(each))]
        when = build.all_of(by_options)
        # A reducer is not worked out again just to have it in another order.
        layout = None if reduces(found.value) else (tuple(map(found.by_mention.index, order)), row)
        if (key := (found.identity, found.predicate, layout, when)) not in self._made:
            indices = tuple(found.indices[each] for each in order)
            store = Materialiser(self._rewriter).store(found.value, name, indices, span, when)
            self._rewriter.reserve(store.target.name)
            domain = tuple(sorted(indices, key=lambda index: not index.is_rectangular))
            target = with_aligned_rows(store.target, row)
            store = replace(store, target=target, indices=domain, predicate=found.predicate)
            self._made[key] = store, tuple(found.indices[each] for each in found.by_mention)
        store, indices = self._made[key]
        load = substitute(store.destination, dict(zip(indices, found.by_mention, strict=True)))
        # Scratch that may be absent costs a dot its quickest loads, so conditions on sizes go to the plan instead.
        return Cut(store, load, build.all_of((found.assumes, *(each for each in static if each not in by_options))))


def by_words(store: Equation, rewriter: Rewriter) -> Equation:
    """Splits the last index into a packed word and its fields, so that each word is loaded once."""
    last = store.subscripts[-1] if store.subscripts else None
    subscripts = (each for load in loads_in(store.value) for each in load.subscripts[-1:])
    runs = [run for op, index, run in filter(None, map(as_division, subscripts)) if op == "//" and index is last]
    if not isinstance(last, Index) or reduces(store.value) or not runs or runs[0] not in _FIELDS:
        return store
    return split_into_blocks(store, last, runs[0], rewriter) if last.is_rectangular else store
