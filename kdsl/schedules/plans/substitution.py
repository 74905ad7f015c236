"""A variant with other formulas in place of some knobs and terms. Its launches keep their code."""

import functools
from dataclasses import replace

from kdsl.schedules.plan import Variant
from kdsl.semantics.formula import Substitution, replaced, text


def substituted(variant: Variant, changes: Substitution) -> Variant:
    """A knob or a term that the variant itself has is renamed."""
    change = functools.partial(replaced, changes=changes)

    def after(renames: Substitution) -> Substitution:
        earlier = set(map(text, renames))
        kept = {old: new for old, new in changes.items() if text(old) not in earlier}
        return kept | {old: change(new) for old, new in renames.items()}

    return replace(
        variant,
        launches=tuple(
            replace(each, renames=after(each.renames), starts_early=change(each.starts_early))
            for each in variant.launches
        ),
        scratch=tuple(replace(each, renames=after(each.renames)) for each in variant.scratch),
        knobs=tuple(each.renamed(changes) for each in variant.knobs),
        terms={changes.get(term, term): change(value) for term, value in variant.terms.items()},
        legal=tuple(map(change, variant.legal)),
        sensible=tuple(map(change, variant.sensible)),
        preferred=change(variant.preferred),
        applies=change(variant.applies),
        estimate=None if variant.estimate is None else change(variant.estimate),
    )
