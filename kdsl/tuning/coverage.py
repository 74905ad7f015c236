"""Picks the calls and configurations that take each variant over several tiles, and down each path of its launches."""

import ast
import functools
import math
import random
from collections.abc import Hashable, Iterator
from dataclasses import dataclass

from kdsl.reference.cases import changed
from kdsl.runtime import configs
from kdsl.runtime.configs import Config
from kdsl.runtime.description import Formula, Knob, Value, Variant
from kdsl.runtime.formula import Values, evaluate
from kdsl.semantics import Case, Kernel, build
from kdsl.semantics.expr import Index, Size, walk
from kdsl.semantics.formula import dotted_name, text
from kdsl.semantics.kernel import expressions_of
from kdsl.tuning.thresholds import Calls, uses_knobs, value_at, without_knobs

_MOST_TILES = 32  # of all indices together, beyond the two that each gets
_ALIGNMENT = 16
_DRAWS = 12
_SETUP = 64  # what a run costs beside its programs, in programs
# They are for Triton's compiler, and change nothing in the text of a kernel.
_COMPILER_KNOBS = ("warps", "stages", "registers")


@dataclass(frozen=True)
class Run:
    case: Case
    config: Config
    is_wide: bool = False  # it takes 64-bit addresses, as if it had a huge tensor


def with_few_rows(calls: Calls, case: Case) -> Case:
    """Two of each size that only multiplies the number of rows, which leaves room for others to be large."""
    in_rows = _row_lengths(calls.kernel)
    for name in calls.kernel.sizes:
        if in_rows and name not in in_rows and (fewer := changed(calls.kernel, case, {name: 2})) is not None:
            case = min(case, fewer, key=calls.elements)
    return case


def with_several_tiles(calls: Calls, variant: Variant, case: Case) -> Case:
    """Sizes grow until each index has three of its smallest tiles, so far as the variant still serves the call."""
    # A length that is one size goes first, since the products that have it may then be long enough.
    extents = sorted(_extents(calls.kernel, variant).items(), key=lambda e: len(calls.sizes_in(variant, e[1] or "0")))
    for number, (knob, extent) in enumerate(extents):
        known, wanted = calls.binding(case).known, 2 * int(knob.values[0]) + 1 + 2 * number * (knob.values[0] != 1)
        if extent is not None and evaluate(extent, without_knobs(variant, known)) < wanted:
            grown = []
            for name in calls.sizes_in(variant, extent):
                start, step = int(case.values[name]), calls.step(case, name)
                values = range(start, start + 16 * wanted * step, step)
                enough = (each for each in values if (value_at(variant, extent, known, name, each) or 0) >= wanted)
                grown.append(changed(calls.kernel, case, {name: next(enough, start)}))
            served = (each for each in filter(None, grown) if each.values != case.values)
            case = min((each for each in served if calls.serves(variant, each)), key=calls.elements, default=case)
    return case


def with_round_sizes(calls: Calls, variant: Variant, case: Case) -> Case:
    """Rows that TMA can read, and tiles with no lane to spare."""
    in_rows = _row_lengths(calls.kernel)
    for name in calls.kernel.sizes:
        value = int(case.values[name])
        if value > _ALIGNMENT or name in in_rows:
            rounded = changed(calls.kernel, case, {name: value + -value % _ALIGNMENT})
            case = rounded if rounded is not None and calls.serves(variant, rounded) else case
    return case


def covering_runs(calls: Calls, variant: Variant, cases: list[tuple[Case, bool]]) -> Iterator[Run]:
    """Of cases, each with whether it is wide. Each run is the one that takes the most new paths for its programs."""
    rng, extents = random.Random(variant.name), _extents(calls.kernel, variant)
    candidates: list[tuple[Run, set[Hashable], int]] = []
    for case, is_wide in cases:
        known = (binding := calls.binding(case)).known
        longest = max((int(case.values[name]) for name in calls.kernel.sizes), default=1)
        lengths = {k: evaluate(each, without_knobs(variant, known)) if each else longest for k, each in extents.items()}
        if (tiled := _in_several_tiles(variant, known, lengths)) is None:
            continue
        for draw in range(_DRAWS):
            keeps_tiles = draw < _DRAWS // 2
            config = _drawn(variant, tiled, known, rng, keeps_tiles)
            paths = set(_paths(variant, config, known))
            if keeps_tiles:
                splits = [(name, value != 1) for name, value in config.items() if name.startswith("split.")]
                paths |= {("several tiles", each) for each in (case.label, is_wide, *splits)}
            programs = sum(each.programs for each in calls.built.launches(binding, config).steps)
            candidates.append((Run(case, config, is_wide), paths, programs))
    taken: set[Hashable] = set()
    while candidates:
        run, paths, _ = max(candidates, key=lambda each: len(each[1] - taken) / (each[2] + _SETUP))
        if paths <= taken:
            return
        taken |= paths
        yield run


def _row_lengths(kernel: Kernel) -> set[str]:
    """The sizes of the last dimensions, but not of a list, a table of subscripts, or an optional argument."""
    matrices = (each for each in kernel.inputs if len(each.shape) > 1 and not each.optional)
    lengths = (each.shape[-1] for each in matrices if each.drawn_from is None or not each.drawn_from[1].is_integer)
    return {each.name for each in walk(*lengths) if isinstance(each, Size)}


@functools.cache
def _extents(kernel: Kernel, variant: Variant) -> dict[Knob, Formula | None]:
    """The length that each tile knob divides up. None for a range that is loaded."""
    indices = (each for each in walk(*expressions_of(kernel.equations)) if isinstance(each, Index))
    lengths = {dotted_name(f"tile.{each.name}"): build.length(each) for each in indices}
    extents: dict[Knob, Formula | None] = {}
    for knob in (each for each in variant.knobs if each.name.startswith("tile.")):
        length = lengths.get(knob.name)
        written = text(length) if length is not None and length.is_static else None
        extents[knob] = _fitted(variant, knob.default) or written
    return extents


def _fitted(variant: Variant, default: Formula) -> Formula | None:
    """The length that a default fits its tile to, unless that is a guess. One that has knobs is a limit."""
    for node in ast.walk(ast.parse(default, mode="eval")):
        match node:
            case ast.Call(ast.Name("fit"), [length, _]) if not uses_knobs(variant, ast.unparse(length)):
                return None if isinstance(length, ast.Constant) else ast.unparse(length)
    return None


def _in_several_tiles(variant: Variant, known: Values, lengths: dict[Knob, int]) -> Config | None:
    """Two tiles of each index, and then three or more of the longest ones."""
    if (config := configs.variant_default(variant, known)) is None:
        return None
    for count in (1, 2):
        for knob in sorted(lengths, key=lambda each: -lengths[each]):
            fitting = [each for each in knob.values if count * int(each) < lengths[knob]]
            for tile in fitting[-1:] or knob.values[:1]:
                finer: Config = {**config, knob.name: tile}
                tiles = math.prod(-(-length // int(finer[each.name])) for each, length in lengths.items())
                if (count == 1 or tiles <= _MOST_TILES) and configs.is_legal(variant, finer, known):
                    config = finer
    return config


def _drawn(variant: Variant, config: Config, known: Values, rng: random.Random, keeps_tiles: bool) -> Config:
    for knob in rng.sample(variant.knobs, len(variant.knobs)):
        values: tuple[Value, ...] = knob.values
        if knob.name.startswith("tile."):
            at = values.index(config[knob.name])
            values = values[at : at + (1 if keeps_tiles else 3)]
        elif knob.name.startswith("split."):
            values = values[:3]
        drawn = {**config, knob.name: rng.choice(values)}
        if not knob.name.startswith(_COMPILER_KNOBS) and drawn != config and configs.is_legal(variant, drawn, known):
            config = drawn
    return config


def _paths(variant: Variant, config: Config, known: Values) -> Iterator[Hashable]:
    """Each launch that runs with each truth value that it is passed, and each choice among words."""
    values = configs.with_knobs(variant, config, {**known, "call.int": "i32"})
    yield from (pair for pair in config.items() if isinstance(pair[1], str))
    for number, launch in enumerate(variant.launches):
        if evaluate(launch.programs, values):
            yield number
            for each in (*launch.values, *(descriptor.when for descriptor in launch.descriptors)):
                if isinstance(value := evaluate(each, values), bool):
                    yield number, each, value
