"""The variants of equations that have `top`, `argtop` or `cutoff`. All their launches are loop nests."""

from kdsl.analysis.contraction import is_matmul, streams_in
from kdsl.schedules.nest.knobs import make_variant
from kdsl.schedules.nest.variants import arrangements
from kdsl.schedules.plan import Missed, Variant
from kdsl.semantics.expr import Reduce, reducers_in
from kdsl.semantics.kernel import expressions_of
from kdsl.transforms.rewriter import Equations, Rewriter
from kdsl.transforms.selection import selections_in


def variants(equations: Equations, rewriter: Rewriter) -> list[Variant]:
    """There are none for equations with no selection."""
    if not selections_in(equations):
        return []
    return [make_variant(each) for each in arrangements(equations, rewriter) if each.name != "split"]


def dots_in(equations: Equations) -> list[Reduce]:
    return [*filter(is_matmul, reducers_in(*expressions_of(equations))), *streams_in(equations)]


def missed_dots(equations: Equations) -> Missed | None:
    dots = dots_in(equations) if selections_in(equations) else []
    return Missed(dots[0], "it shares a launch with a selection, which no plan could store apart") if dots else None
