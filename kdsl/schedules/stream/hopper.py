"""The Hopper stream variant: which kernels and calls it suits, and its knobs."""

from dataclasses import replace

from kdsl.analysis.operands import element_in_attention, stored_operand
from kdsl.schedules.nest.knobs import overlap_knob
from kdsl.schedules.plan import KnobRange, Scratch, Variant
from kdsl.schedules.stream import geometry
from kdsl.schedules.stream.body import HopperStream, Stream
from kdsl.schedules.stream.estimates import hopper_estimate
from kdsl.schedules.stream.geometry import KEY_BYTES, QUERY_BYTES, ROWS, WIDTH, WORKS
from kdsl.schedules.stream.tma import find_tma_loads
from kdsl.schedules.tma import fact, stride_of
from kdsl.semantics import build
from kdsl.semantics.dtypes import Element
from kdsl.semantics.expr import F32, FALSE, ZERO, Const, Expr, Index, Reduce, Tensor, Term, walk
from kdsl.semantics.formula import Formula, config, equal, gpu, minimum, type_name, where
from kdsl.semantics.polynomial import Polynomial, polynomial
from kdsl.transforms.rewriter import Rewriter

QUERY_SLOTS = Term("stream.query_slots")
_ROWS = Const(128)  # two warp groups of 64
_SPARE_BYTES = 2048  # barriers, and what the warp groups pass to one another
_IS_DYNAMIC = equal(config.grid, "dynamic")


def hopper_variant(stream: Stream, rewriter: Rewriter) -> Variant | None:
    if not _suits_the_kernel(stream) or (suits_the_call := _suits_the_call(stream)) is None:
        return None
    columns = geometry.column_knob(stream)
    tiles = geometry.tile_sizes(stream, _ROWS, with_rest=False) | {stream.row: _ROWS // 2}
    by_tma = find_tma_loads(stream, tiles, with_rest=False)
    counter = Tensor(rewriter.fresh_name("tile_counter"), Element.fixed("i32"), (), "scratch")
    flags = Tensor(rewriter.fresh_name("redo_flags"), Element.fixed("i32"), (WORKS,), "scratch")
    works = geometry.tile_count(stream, _ROWS) * geometry.batch_count(stream)
    launch = geometry.launch_of(HopperStream(stream, by_tma, counter, flags), tiles, Const(4), minimum(works, gpu.sms))
    group, distinct_groups = geometry.group_knob(stream, 8)
    loads, loads_are_legal = geometry.loads_knob(by_tma)
    # A static schedule saves clearing a counter, but how evenly it loads the programs changes with every length.
    is_one_wave = works <= 2 * gpu.sms
    is_balanced = _IS_DYNAMIC | is_one_wave | (stream.segments is None)
    # Beside the queries: the keys and values, and what each group's results pass through.
    taken = config.stages * columns * KEY_BYTES + _ROWS * minimum(WIDTH, 128) + _SPARE_BYTES
    slots = minimum(2, (gpu.shared_bytes - taken) // (_ROWS * QUERY_BYTES))
    estimate = hopper_estimate(stream, tiles, geometry.uses_tma(by_tma))
    return Variant(
        "hopper",
        "one warp group loads, and two compute, working out weights while their products run",
        (replace(launch, options=(("maxnreg", Const(168)),), estimate=estimate),),
        (
            Scratch(replace(counter, condition=_IS_DYNAMIC), zeroed=True),
            Scratch(replace(flags, condition=stream.may_leak)),
        ),
        (
            KnobRange(columns, (32, 64, 128, 256), where(KEY_BYTES <= 512, 128, 64)),
            KnobRange(config.stages, (2, 3, 4), Const(2)),
            KnobRange(config.weights, ("under", "after"), Const("under")),  # a group's own matmul with the values
            KnobRange(config.grid, ("static", "dynamic"), where(is_one_wave, "static", "dynamic"), is_fragile=True),
            group,
            *loads,
            overlap_knob(),
        ),
        geometry.terms(stream, tiles, by_tma, with_rest=False) | {QUERY_SLOTS: slots, WORKS: works},
        (QUERY_SLOTS >= 1, 2 * WIDTH + 3 * columns <= 896, loads_are_legal),
        (ROWS >= 32, (columns >= 64) | (WIDTH > 128), distinct_groups, is_balanced),
        preferred=FALSE,
        applies=suits_the_call & geometry.fits_in_a_tile(stream),
        is_portable=False,
    )


def _suits_the_kernel(stream: Stream) -> bool:
    """Whether it has rows, and one matmul each side of one tile of weights."""
    if not stream.rows.indices or stream.held or stream.has_holes or any(each.accumulates for each in stream.equations):
        return False
    if stream.may_leak is not FALSE and not stream.can_store_twice:
        return False
    if any(len(each) != 1 for each in (stream.passes, stream.dots, stream.products, stream.weights)):
        return False
    (weights,) = stream.weights
    if any(isinstance(node, Reduce) and node is not stream.dots[0].node for node in walk(weights.rest)):
        return False
    others = (each for each in weights.sums if each.feature is None)
    is_plain = all(each.value is None and each.node.types == F32 for each in others) and not stream.products[0].scale
    return is_plain and stream.features == (stream.products[0].feature,)


def _suits_the_call(stream: Stream) -> Formula | None:
    """When the operands are of one 16-bit type, and can be copied to shared memory as they are. None if never."""
    (dot,), (weights,) = stream.dots, stream.weights
    features = {dot.main.query: dot.main.feature, **stream.keys_and_values(with_rest=False)}
    tensors: dict[Tensor, None] = {}
    for node, feature in features.items():
        load = stored_operand(node)
        if load is None or not _starts_aligned(load.subscripts[-1], feature):
            return None
        tensors[load.tensor] = None
    elements = [*map(element_in_attention, features), *(each.element for each in tensors)]
    elements += [] if weights.may_round else [element_in_attention(weights.rest)]
    if any({"f16", "bf16"}.isdisjoint(each.choices) for each in elements):
        return None
    first, *others = map(type_name, elements)
    conditions = [equal(gpu.capability, 90), equal(first, "f16") | equal(first, "bf16")]
    conditions += [equal(each, first) for each in others]
    # A copy is of 16 bytes only if the compiler knows that every row starts and ends at a multiple of 16 elements.
    for length in map(build.length, features.values()):
        conditions += [length > 32, length <= 256, equal(length % 16, 0)]
    for tensor in tensors:
        *outer, last = (stride_of(tensor, place) for place in range(len(tensor.shape)))
        conditions += [fact("aligned", tensor), equal(last, 1), *(equal(each % 16, 0) for each in outer)]
    return build.all_of(conditions)


def _starts_aligned(subscript: Expr, feature: Index) -> bool:
    """Whether the subscript starts at a multiple of 16, as `d` and `h * D + d` do if D is one."""
    rest = polynomial(subscript) - polynomial(feature)
    if feature.lo is not ZERO or any(feature in atom.axes for atom in rest.atoms):
        return False
    steps = polynomial(feature.hi), Polynomial.constant(16)
    return all(any(map(term.is_multiple_of, steps)) for term in rest.summands())
