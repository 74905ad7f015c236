"""Aligned copies of the operands that a call passes in a layout which suits neither TMA nor vector loads.

Strides are arguments, so a launch takes such a copy in the operand's place with no code of its own. The knob `operands`
says whether to make the copies, and the estimate sets it.
"""

from collections.abc import Iterator
from dataclasses import replace

from kdsl.analysis.operands import is_always_given, stored
from kdsl.analysis.subscripts import every_element
from kdsl.cost.model import Estimate, Limit, fitted, in_microseconds, rate
from kdsl.diagnostics import Span
from kdsl.schedules.contract.hopper import HopperGemm
from kdsl.schedules.contract.model import Contraction
from kdsl.schedules.nest.tiling import tile_fusion
from kdsl.schedules.plan import Fusion, KnobRange, Launch, Scratch, Variant
from kdsl.schedules.plans.substitution import substituted
from kdsl.schedules.stream.body import GluonStream, PortableStream
from kdsl.schedules.tma import fact, keeps_alignment, scratch_facts, stride_of
from kdsl.semantics import build
from kdsl.semantics.dtypes import ValueType
from kdsl.semantics.expr import FALSE, TRUE, Const, Expr, Index, Knob, Load, Tensor, Term, loads_in
from kdsl.semantics.formula import Formula, equal, fit, replaced, type_bytes, where
from kdsl.semantics.kernel import Equation, Value
from kdsl.transforms.rewriter import Rewriter
from kdsl.transforms.scratch import aligned_length, scratch_like, with_aligned_rows

OPERANDS = Knob("operands", ValueType.CHOICE)
_TILE, _TRANSPOSE_EDGE = 2048, 64  # elements


def with_aligned_operands(variant: Variant, span: Span, rewriter: Rewriter) -> Variant:
    misfits: dict[Tensor, Formula] = {}
    for load, may_transpose in (each for launch in variant.launches for each in _operands(launch)):
        if load.tensor.role == "input" and is_always_given(load) and len(load.subscripts) > 1:
            misfits[load.tensor] = misfits.get(load.tensor, FALSE) | ~_suits(load.tensor, may_transpose)
    if not misfits:
        return variant
    copies = {each: _copy_of(each, equal(OPERANDS, "aligned") & when, rewriter) for each, when in misfits.items()}
    facts = {old: new for tensor, copy in copies.items() for old, new in _facts(tensor, copy)}
    names = {each: Term(f"operands.{each.name}") for each in facts}

    def under(setting: Value, formula: Formula) -> Formula:
        """A condition that is tested before any knob is set."""
        while (expanded := replaced(formula, variant.terms)) is not formula:
            formula = expanded
        return formula if setting == "given" else replaced(replaced(formula, facts), {OPERANDS: Const(setting)})

    own, passed = substituted(variant, names), {tensor.name: copy.name for tensor, copy in copies.items()}
    serves, is_needed = under("given", variant.applies), build.any_of(misfits.values())
    default, group = where(serves, "given", "aligned"), next((e.group for e in own.knobs if e.alternatives), "")
    knob = KnobRange(OPERANDS, ("given", "aligned"), default, alternatives=(where(is_needed, "aligned", default),))
    return replace(
        own,
        launches=(
            *(_copy_launch(tensor, copy, span) for tensor, copy in copies.items()),
            *(replace(each, passed=passed) for each in own.launches),
        ),
        scratch=(*(Scratch(copy, otherwise=tensor) for tensor, copy in copies.items()), *own.scratch),
        knobs=(replace(knob, group=group), *own.knobs),
        terms={**scratch_facts([*copies.values()]), **{names[old]: new for old, new in facts.items()}, **own.terms},
        legal=(*own.legal, own.applies),
        sensible=(*own.sensible, equal(OPERANDS, "given") | is_needed),
        preferred=build.any_of(under(each, variant.preferred) for each in knob.values),
        applies=under("aligned", variant.applies),
    )


def _operands(launch: Launch) -> Iterator[tuple[Load, Formula]]:
    """The loads that go straight to a dot, each with when it may have its last two dimensions the other way round."""
    body = launch.body.contraction if isinstance(launch.body, HopperGemm) else launch.body
    if isinstance(body, Contraction):
        for loop in body.k_loops:
            for load in filter(None, (stored(each.value) for dot in loop.dots for each in (dot.left, dot.right))):
                is_k_last = bool(load.subscripts) and not load.subscripts[-1].axes.isdisjoint(loop.axis.members)
                yield load, type_bytes(load.tensor.element) > 1 if is_k_last else TRUE
    elif isinstance(body, PortableStream | GluonStream):
        queries = (piece.query for piece in body.stream.feature_tiles(with_rest=False))
        loads = filter(None, map(stored, (*queries, *body.stream.keys_and_values(with_rest=False))))
        yield from ((load, FALSE) for load in loads if not _is_gathered(load))


def _is_gathered(load: Load) -> bool:
    """As a paged cache is, of which a call reads only a part."""
    return any(each.tensor.splits is None for each in loads_in(*load.subscripts, skipping=load.axes))


def _suits(tensor: Tensor, may_transpose: Formula) -> Formula:
    *outer, second, last = (stride_of(tensor, at) for at in range(len(tensor.shape)))
    is_usual = equal(last, 1) & keeps_alignment(second, tensor)
    is_transposed = may_transpose & equal(second, 1) & keeps_alignment(last, tensor)
    steps = (keeps_alignment(each, tensor) for each in outer)
    return build.all_of((fact("aligned", tensor), is_usual | is_transposed, *steps))


def _copy_of(tensor: Tensor, exists: Formula, rewriter: Rewriter) -> Tensor:
    """Its rows' padding is written too, since a mask that ends inside a vector makes stores several times slower."""
    copy = scratch_like(tensor, rewriter.fresh_name(f"{tensor.name}_aligned"), tensor.element)
    padded = replace(copy, shape=(*tensor.shape[:-1], aligned_length(tensor.shape[-1])))
    return replace(with_aligned_rows(padded, 0), condition=exists)


def _facts(tensor: Tensor, copy: Tensor) -> Iterator[tuple[Term, Formula]]:
    """Each fact of the tensor's layout, with that of whichever is passed."""
    own = scratch_facts([copy], with_spans=True)
    pairs = [(fact(kind, tensor), fact(kind, copy)) for kind in ("aligned", "span")]
    pairs += [(stride_of(tensor, at), stride_of(copy, at)) for at in range(len(tensor.shape))]
    return ((old, where(copy.condition, own[new], old)) for old, new in pairs)


def _copy_launch(tensor: Tensor, copy: Tensor, span: Span) -> Launch:
    indices = every_element(copy)
    equation = Equation(replace(copy, condition=TRUE), indices, Load(tensor, indices), indices, TRUE, False, span)
    fusion, tiling = tile_fusion(Fusion("align", (equation,), indices))
    tiles: dict[Index, Formula] = {}
    room: Expr = where(equal(stride_of(tensor, len(indices) - 1), 1), _TILE, _TRANSPOSE_EDGE)
    for index in (each for each in reversed(indices) if each in tiling.dimensions):
        tiles[index] = fit(index.hi, room)
        room = _TILE // build.product(tiles.values())
    moved = 2 * fitted.planner_copy * build.product(tensor.shape) * type_bytes(tensor.element) / rate.memory
    limit = Limit(f"it copies '{tensor.name}', whose rows are not contiguous multiples of 16 bytes", moved)
    estimate = Estimate(in_microseconds(fitted.planner_copy_launch) + moved, (limit,))
    return Launch(fusion, tiling, tiles, Const(4), when=copy.condition, estimate=estimate)
