"""Compiles configurations for a target, with no GPU, and says what each takes."""

import itertools
import random
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from kdsl import runtime
from kdsl.runtime.binding import Binding
from kdsl.runtime.configs import Config
from kdsl.runtime.internals import compiler
from kdsl.tuning.assembly import code_bytes, instructions_in, is_matrix_instruction
from kdsl.tuning.keys import problem_of
from kdsl.tuning.pool import CompilePool
from kdsl.tuning.results import Footprint, Result, Verdict
from kdsl.tuning.space import Space
from kdsl.tuning.store import Store

_AHEAD = 256  # configurations in the pool's queue; planning a whole space first would take minutes
_Order = tuple[Config, list[compiler.Request], float]


@dataclass(frozen=True)
class Compiled:
    config: Config
    fault: Result | None  # why the tuner would not run it
    footprint: Footprint | None  # None if it did not compile
    assembly: dict[str, str]  # by a file name for each launch


def whole_space(space: Space) -> list[Config]:
    """The default first."""
    return space.defaults[:1] + [config for config in space if config != space.default]


def sample_of(configs: list[Config], count: int) -> list[Config]:
    """The first, and others at random to make up the count. They are the same each time."""
    return configs[:1] + random.Random(0).sample(configs[1:], min(count, len(configs)) - 1)


def compile_configs(
    built: runtime.Kernel, binding: Binding, configs: Iterable[tuple[Config, float]], pool: CompilePool
) -> Iterator[Compiled]:
    """Each comes with its deadline. They start compiling at once, and come back in order."""

    def submit(config: Config, deadline: float) -> _Order:
        own = [step.request for step in built.launches(binding, config).steps]
        for request in own:
            pool.submit(request, binding.gpu, deadline)
        return config, own, deadline

    def collect(config: Config, own: list[compiler.Request], deadline: float) -> Compiled:
        faults = [fault for request in own if (fault := pool.outcome(request, binding.gpu, deadline))]
        if failed := [fault for fault in faults if fault.verdict == Verdict.NO_COMPILE]:
            return Compiled(config, failed[0], None, {})
        binaries = [compiler.compile_request(request, binding.gpu.target) for request in own]  # from the disk cache
        listings = list(map(compiler.listing, binaries))
        used = list(map(compiler.resources, binaries))
        usual = [each for each, request in zip(used, own, strict=True) if not request.is_rare]
        instructions = [each for listing in listings for each in instructions_in(listing.text, listing.language)]
        footprint = Footprint(
            max((each.registers for each in usual), default=0),
            max((each.spilled_bytes for each in usual), default=0),
            max((each.shared_bytes for each in used), default=0),
            any(map(is_matrix_instruction, instructions)),
            len(instructions),
            len(set(instructions)),
            sum(code_bytes(listing.binary) for listing in listings),
        )
        assembly = {f"{r.function.__name__}.{each.language}": each.text for r, each in zip(own, listings, strict=True)}
        return Compiled(config, next(iter(faults), None), footprint, assembly)

    def in_order(queued: deque[_Order]) -> Iterator[Compiled]:
        while queued:
            yield collect(*queued.popleft())
            queued.extend(itertools.islice(orders, 1))

    orders = itertools.starmap(submit, configs)
    return in_order(deque(itertools.islice(orders, _AHEAD)))


def keep_footprints(store: Store, built: runtime.Kernel, binding: Binding, compiled: Iterable[Compiled]) -> None:
    """Under the target's name, in place of a GPU's."""
    rows = [(built.digests[str(e.config["variant"])], e.config, e.footprint) for e in compiled if e.footprint]
    store.add_footprints(replace(problem_of(built, binding), gpu=binding.gpu.architecture.name), rows)
