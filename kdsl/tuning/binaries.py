"""Compiles configurations for a target, with no GPU, and says what each takes."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from kdsl import runtime
from kdsl.runtime.binding import Binding
from kdsl.runtime.configs import Config
from kdsl.runtime.internals import compiler
from kdsl.tuning.assembly import instructions_in, is_matrix_instruction
from kdsl.tuning.keys import code_of, problem_of
from kdsl.tuning.pool import CompilePool
from kdsl.tuning.results import Footprint, Result, Verdict
from kdsl.tuning.store import Store


@dataclass(frozen=True)
class Compiled:
    config: Config
    fault: Result | None  # why the tuner would not run it
    footprint: Footprint | None  # None if it did not compile
    assembly: dict[str, str]  # by a file name for each launch


def compile_configs(
    built: runtime.Kernel, binding: Binding, configs: Iterable[tuple[Config, float]], pool: CompilePool
) -> Iterator[Compiled]:
    """Each comes with its deadline. They start compiling at once, and come back in order."""
    orders = [(c, [step.request for step in built.launches(binding, c).steps], deadline) for c, deadline in configs]
    for _, own, deadline in orders:
        for request in own:
            pool.submit(request, binding.gpu, deadline)

    def collect(config: Config, own: list[compiler.Request], deadline: float) -> Compiled:
        faults = [fault for request in own if (fault := pool.outcome(request, binding.gpu, deadline))]
        if failed := [fault for fault in faults if fault.verdict == Verdict.NO_COMPILE]:
            return Compiled(config, failed[0], None, {})
        binaries = [compiler.compile_request(request, binding.gpu.target) for request in own]  # from the disk cache
        listings = list(map(compiler.listing, binaries))
        used = list(map(compiler.resources, binaries))
        instructions = [each for listing in listings for each in instructions_in(listing.text, listing.language)]
        footprint = Footprint(
            max((each.registers for each in used), default=0),
            max((each.spilled_bytes for each in used), default=0),
            max((each.shared_bytes for each in used), default=0),
            any(map(is_matrix_instruction, instructions)),
            len(instructions),
            len(set(instructions)),
            sum(listing.binary_bytes for listing in listings),
        )
        assembly = {f"{r.function.__name__}.{each.language}": each.text for r, each in zip(own, listings, strict=True)}
        return Compiled(config, next(iter(faults), None), footprint, assembly)

    return itertools.starmap(collect, orders)


def keep_footprints(store: Store, built: runtime.Kernel, binding: Binding, compiled: Iterable[Compiled]) -> None:
    """Under the target's name, in place of a GPU's."""
    codes: dict[object, str] = {variant.name: code_of(variant) for variant in built.variants}
    rows = [(codes[each.config["variant"]], each.config, each.footprint) for each in compiled if each.footprint]
    store.add_footprints(replace(problem_of(built, binding), gpu=binding.gpu.architecture.name), rows)
