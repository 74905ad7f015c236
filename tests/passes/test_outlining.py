from kdsl.codegen.printer import print_functions
from kdsl.ir.builder import Builder
from tests.ir.functions import N, X, body_of, compiled, load, store


def test_a_region_is_passed_the_variables_and_parameters_that_it_uses_and_returns_its_results():
    builder = Builder()
    total, other = builder.variable("total", N), builder.variable("other", N * 2)
    with builder.region("step", "Adds.", [total]):
        builder.assign(total, total + load(X))
    store(builder, total + other)
    assert body_of(builder)[2] == "total = f_step(total, x)"
    assert list(print_functions(compiled(builder)))[1].endswith("    total += tl.load(x)\n    return total\n")


def test_regions_of_one_name_and_nested_ones_are_all_functions():
    builder = Builder()
    for summary in ("First.", "Second."):
        with builder.region("part", summary), builder.region("inner", "Stores."):
            store(builder, N)
    names = [text.split("def ")[1].partition("(")[0] for text in print_functions(compiled(builder))]
    assert names == ["f", "f_part", "f_part_inner", "f_part_2", "f_part_2_inner"]


def test_a_pipeline_calls_its_consumer_once_for_each_warp_group():
    builder = Builder()
    ring = builder.define("ring", load(X)).variable
    producer, consumer = lambda: builder.call("fill", ring), lambda number: builder.call("drain", ring, number)
    builder.pipeline([ring], ("Fills.", producer), ("Drains.", consumer), 2, N)
    assert [line.strip() for line in body_of(builder)[3:8]] == [
        "(f_producer, (ring,)),",
        "(f_consumer, (0, ring)),",
        "(f_consumer, (1, ring)),",
        "],",
        "[4, 4],",
    ]
