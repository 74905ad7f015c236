"""Whether every read of some fusions sees memory as it was on entry, and scratch once it is complete.

Within a program, all loads of a tile come before a barrier and all its stores after. Loops that only reduce
come before loops that store. What is left to check is other programs, later iterations and later launches.
"""

import functools
from collections.abc import Iterable

from kdsl.schedules.plan import Fusion, Strided
from kdsl.semantics.accesses import Access, reads_of, write_of
from kdsl.semantics.aliasing import shared_indices
from kdsl.semantics.expr import Index, loads_in, reducers_in, walk
from kdsl.semantics.kernel import Equation
from kdsl.semantics.prover import Prover
from kdsl.transforms.rewriter import Equations

Conflict = tuple[Access, frozenset[Index]]


def conflicts(readers: Equations, writers: Equations, prover: Prover) -> list[Conflict]:
    """Each read that may touch what a write does, with the indices that the two then agree on."""
    in_place = [each for each in writers if each.target.role == "inout"]
    return [found for reader in readers for writer in in_place for found in _conflicts(reader, writer, prover)]


@functools.lru_cache(maxsize=256)
def _conflicts(reader: Equation, writer: Equation, prover: Prover) -> tuple[Conflict, ...]:
    found = []
    for read in reads_of(reader):
        if read.tensor == writer.target and (shared := shared_indices(read, write_of(writer), prover)) is not None:
            shared -= set(read.inner)
            parts = {part for index in shared if isinstance(index, Strided) for part in index.part.axes}
            found.append((read, shared | parts))
    return tuple(found)


def reads_scratch(reader: Equation, writers: Iterable[Equation]) -> bool:
    scratch = {each.target for each in writers if each.target.role == "scratch"}
    return bool(scratch) and any(load.tensor in scratch for load in loads_in(*reader.expressions))


def is_race_free(fusions: tuple[Fusion, ...], prover: Prover) -> bool:
    for position, fusion in enumerate(fusions):
        unfinished = [each for later in fusions[position:] for each in later.equations]
        if any(reads_scratch(each, (other for other in unfinished if other is not each)) for each in fusion.equations):
            return False
        if any(conflicts(later.equations, fusion.equations, prover) for later in fusions[position + 1 :]):
            return False
        found = conflicts(fusion.equations, fusion.equations, prover)
        nests = {fusion.looped(equation) for equation in fusion.equations} - {()}
        if (found and len(nests) > 1) or not all(shared.issuperset(fusion.grid) for _, shared in found):
            return False
        looping = tuple(equation for equation in fusion.equations if fusion.looped(equation))
        for read, shared in conflicts(looping, looping, prover):
            if _is_inside_loops(read, fusion) and not shared.issuperset(fusion.looped(read.equation)):
                return False
    return True


def _is_inside_loops(read: Access, fusion: Fusion) -> bool:
    looped = set(fusion.looped(read.equation))
    if not read.inner:
        return not looped.isdisjoint(read.load.reach)
    repeated = [each for each in reducers_in(*read.equation.expressions) if not looped.isdisjoint(each.reach)]
    return read.load in walk(*repeated)
