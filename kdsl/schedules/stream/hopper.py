"""The Hopper stream variant: which kernels and calls it suits, and its knobs."""

from dataclasses import replace

from kdsl.analysis.operands import element_of, stored_operand, type_name
from kdsl.schedules.formulas import extent, times
from kdsl.schedules.nest.knobs import with_merges
from kdsl.schedules.plan import Formula, KnobRange, Scratch, Variant
from kdsl.schedules.stream import geometry
from kdsl.schedules.stream.body import HopperStream, Stream
from kdsl.schedules.stream.geometry import KEY_BYTES, QUERY_BYTES, ROWS, WIDTH, WORKS
from kdsl.schedules.stream.tma import find_copies, streamed_operands
from kdsl.schedules.tma import stride_of
from kdsl.semantics.dtypes import Element, ValueType
from kdsl.semantics.expr import F32, FALSE, ZERO, Const, Expr, Index, Knob, Op, Reduce, Tensor, walk
from kdsl.semantics.names import python_name
from kdsl.semantics.polynomial import Polynomial, polynomial
from kdsl.transforms.rewriter import Rewriter

_ROWS = 128  # two warp groups of 64
_SPARE_BYTES = 2048  # barriers, and what the warp groups pass to one another
_IS_DYNAMIC = Op("==", (Knob("grid", ValueType.CHOICE), Const("dynamic")))


def hopper_variant(stream: Stream, rewriter: Rewriter) -> Variant | None:
    suits_the_call = _suits_the_call(stream) if _suits_the_kernel(stream) else None
    if suits_the_call is None:
        return None
    columns = geometry.column_knob(stream)
    tiles = geometry.tile_sizes(stream, str(_ROWS), with_rest=False) | {stream.row: str(_ROWS // 2)}
    copies = find_copies(stream, streamed_operands(stream, with_rest=False), tiles)
    claimed = Tensor(rewriter.fresh_name("claimed"), Element.fixed("i32"), (), "scratch")
    marks = Tensor(rewriter.fresh_name("marks"), Element.fixed("i32"), (Knob(WORKS),), "scratch")
    works = times((geometry.tile_count(stream, str(_ROWS)), geometry.batch_count(stream)))
    launch = geometry.launch_of(HopperStream(stream, copies, claimed, marks), tiles, "4", f"min({works}, gpu.sms)")
    launches, overlap = with_merges(replace(launch, options=(("maxnreg", "168"),)), (), rewriter)
    group, distinct_groups = geometry.group_knob(stream, 8)
    loads, loads_are_legal = geometry.loads_knob(copies)
    # Dealing tiles out saves clearing a counter, but how evenly that loads the programs changes with every length.
    is_one_wave = f"{works} <= 2 * gpu.sms"
    can_be_dealt = [] if stream.segments is None else [f"config.grid == 'dynamic' or {is_one_wave}"]
    # Beside the queries: the keys and values, and what each group's results pass through.
    taken = f"config.stages * {columns} * {KEY_BYTES} + {_ROWS} * min({WIDTH}, 128) + {_SPARE_BYTES}"
    slots = f"min(2, (gpu.shared_bytes - ({taken})) // ({_ROWS} * {QUERY_BYTES}))"
    return Variant(
        "hopper",
        "one warp group loads, and two compute, working out weights while their products run",
        launches,
        (
            Scratch(replace(claimed, condition=_IS_DYNAMIC), zeroed=True),
            Scratch(replace(marks, condition=stream.may_leak)),
        ),
        (
            KnobRange(columns, (32, 64, 128, 256), f"128 if {KEY_BYTES} <= 512 else 64"),
            KnobRange("stages", (2, 3, 4), "2"),
            KnobRange("weights", ("under", "after"), "'under'"),  # a group's own product with the values
            KnobRange("grid", ("static", "dynamic"), f"'static' if {is_one_wave} else 'dynamic'", is_fragile=True),
            group,
            *loads,
            *overlap,
        ),
        geometry.terms(stream, tiles, copies, with_rest=False) | {"stream.query_slots": slots, WORKS: works},
        ("stream.query_slots >= 1", f"2 * {WIDTH} + 3 * {columns} <= 896", *loads_are_legal),
        (f"{ROWS} >= 32", f"{columns} >= 64 or {WIDTH} > 128", distinct_groups, *can_be_dealt),
        "False",
        f"{suits_the_call} and {geometry.fits_in_a_tile(stream)}",
        needs_table=True,
    )


def _suits_the_kernel(stream: Stream) -> bool:
    """It has rows, and one product each side of one tile of weights."""
    if not stream.rows.indices or stream.held or stream.has_holes or any(each.accumulates for each in stream.equations):
        return False
    if stream.may_leak is not FALSE and not stream.can_store_twice:
        return False
    if (len(stream.passes), len(stream.dots), len(stream.products), len(stream.passes[0].weights)) != (1, 1, 1, 1):
        return False
    if any(
        isinstance(node, Reduce) and node is not stream.dots[0].node for node in walk(stream.passes[0].weights[0].rest)
    ):
        return False
    others = (each for each in stream.passes[0].weights[0].sums if each.feature is None)
    is_plain = all(each.value is None and each.node.types == F32 for each in others) and not stream.products[0].scale
    return is_plain and stream.features == (stream.products[0].feature,)


def _suits_the_call(stream: Stream) -> Formula | None:
    """When the operands are of one half type, and can be copied to shared memory as they are. None if never."""
    (dot,), (weights,) = stream.dots, stream.passes[0].weights
    features = {dot.main.query: dot.main.feature, **streamed_operands(stream, with_rest=False)}
    tensors: dict[Tensor, None] = {}
    for node, feature in features.items():
        load = stored_operand(node)
        if load is None or not _runs_from_a_whole_vector(load.subscripts[-1], feature):
            return None
        tensors[load.tensor] = None
    elements = [*map(element_of, features), *(each.element for each in tensors)]
    elements += [] if weights.may_round else [element_of(weights.rest)]
    if any({"f16", "bf16"}.isdisjoint(each.choices) for each in elements):
        return None
    first, *others = dict.fromkeys(map(type_name, elements))
    conditions = [
        "gpu.capability == 90",
        f"({first} == 'f16' or {first} == 'bf16')",
        *(f"{each} == {first}" for each in others),
    ]
    # A copy is of 16 bytes only if the compiler knows that every row starts and ends at a multiple of 16 elements.
    for length in dict.fromkeys(map(extent, features.values())):
        conditions += [f"32 < {length}", f"{length} <= 256", f"({length}) % 16 == 0"]
    for tensor in tensors:
        *outer, last = (stride_of(tensor, place) for place in range(len(tensor.shape)))
        conditions += [f"aligned.{python_name(tensor.name)}", f"{last} == 1", *(f"{each} % 16 == 0" for each in outer)]
    return " and ".join(conditions)


def _runs_from_a_whole_vector(subscript: Expr, feature: Index) -> bool:
    """As `d` and `h * D + d` do, given that the feature's length is a multiple of 16."""
    rest = polynomial(subscript) - polynomial(feature)
    if feature.lo is not ZERO or any(feature in atom.axes for atom in rest.atoms):
        return False
    return all(
        term.is_multiple_of(polynomial(feature.hi)) or term.is_multiple_of(Polynomial.constant(16))
        for term in rest.summands()
    )
