"""How a persistent kernel's producer hands work to its consumers, and they tell it what to do again."""

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from ..._kdsl_device.hopper.mma import FLAT_LAYOUT, as_rows
from ..._kdsl_device.hopper.ring import make_barriers, slot_and_phase
from kdsl.runtime.internals.gluon_names import barrier

STEPS_LAYOUT = gl.constexpr(gl.BlockedLayout([1, 1], [1, 32], [2, 2], [1, 0]))  # of a block mask's rows by 64 steps


@gluon.jit
def next_work(turn: gl.tensor, counter: gl.tensor, is_dynamic: gl.tensor) -> gl.tensor:
    """From an atomic counter, or else in snake order, which evens out tiles that come longest first."""
    programs, program = gl.num_programs(0), gl.program_id(0)
    work = turn * programs + gl.where(turn & 1 == 0, program, programs - 1 - program)
    if counter is not None:  # noqa: SIM102 (this one is decided at compile time)
        if is_dynamic != 0:
            work = take_work(counter)
    return work


@gluon.jit
def take_work(counter: gl.tensor) -> gl.tensor:
    """Each program starts with the work that has its own number."""
    return gl.num_programs(0) + gl.atomic_add(counter, 1, sem="relaxed")


@gluon.jit
def make_work_queue(INT: gl.constexpr, FIELDS: gl.constexpr, SLOTS: gl.constexpr = 4) -> Any:
    """A ring of work descriptors. It needs no `free` barriers: a shorter ring of tiles holds the producer back."""
    descriptors = gl.allocate_shared_memory(INT, [SLOTS, FIELDS], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    return descriptors, make_barriers(SLOTS, 1)


@gluon.jit
def post(queue: gl.tuple, number: gl.tensor, fields: gl.tuple) -> None:
    slot, _ = slot_and_phase(queue, number)
    place = gl.arange(0, queue[0].shape[1], gl.BlockedLayout([queue[0].shape[1]], [32], [4], [0]))
    descriptor = place.to(queue[0].dtype) * 0
    for field in gl.static_range(len(fields)):
        descriptor = gl.where(place == field, fields[field], descriptor)
    queue[0].index(slot).store(descriptor.to(queue[0].dtype))
    barrier()
    mbarrier.arrive(queue[1].index(slot))


@gluon.jit
def read(queue: gl.tuple, number: gl.tensor, COUNT: gl.constexpr) -> Any:
    slot, phase = slot_and_phase(queue, number)
    mbarrier.wait(queue[1].index(slot), phase)
    LAYOUT: gl.constexpr = gl.BlockedLayout([queue[0].shape[1]], [32], [4], [0])  # every thread has all of it
    descriptor, place = queue[0].index(slot).load(LAYOUT), gl.arange(0, queue[0].shape[1], LAYOUT)
    fields = ()
    for field in gl.static_range(COUNT):
        fields += (gl.sum(gl.where(place == field, descriptor, 0), 0),)  # type: ignore[assignment]
    return fields


@gluon.jit
def make_flags(CONSUMERS: gl.constexpr) -> Any:
    """One for each consumer, and a barrier that all have been set."""
    flags = gl.allocate_shared_memory(gl.int32, [CONSUMERS, 4], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    return flags, make_barriers(1, CONSUMERS)


@gluon.jit
def set_flag(flags: gl.tuple, CONSUMER: gl.constexpr, rows: gl.tensor) -> None:
    """To whether any of the rows is true."""
    flags[0].index(CONSUMER).store(gl.zeros([4], gl.int32, FLAT_LAYOUT) + gl.max(rows.to(gl.int32), 0))
    barrier()
    mbarrier.arrive(flags[1].index(0))


@gluon.jit
def any_flag(flags: gl.tuple) -> gl.tensor:
    mbarrier.wait(flags[1].index(0), 0)
    LAYOUT: gl.constexpr = gl.BlockedLayout([4], [32], [4], [0])  # every thread has all of it
    found = flags[0].index(0).load(LAYOUT)
    CONSUMERS: gl.constexpr = flags[0].shape[0]
    for consumer in gl.static_range(1, CONSUMERS):
        found |= flags[0].index(consumer).load(LAYOUT)
    return gl.max(found, 0) != 0


@gluon.jit
def flag_nan(sums: gl.tensor, is_wanted: gl.tensor, flag: gl.tensor) -> gl.tensor:
    """Which of the wanted rows may have a NaN. If any, `flag` gets this program's number."""
    even, odd = gl.split(sums.reshape(sums.shape[0], sums.shape[1] // 2, 2))
    LAYOUT: gl.constexpr = sums.type.layout
    total = as_rows(gl.sum(even * odd, 1), LAYOUT)  # one instruction for two elements
    has_nan = (total != total) & is_wanted
    gl.store(flag + has_nan.to(gl.int32) * 0, gl.program_id(0), has_nan)
    return has_nan


@gluon.jit
def runs_to_redo(flag: gl.tensor, start: gl.tensor, end: gl.tensor, RUN: gl.tensor) -> gl.tensor:
    """How many runs of rows a tile has, if this program flagged it. A flag left over from another call does no harm."""
    runs = (end - 1) // RUN - start // RUN + 1
    return gl.where(gl.load(flag) == gl.program_id(0), runs, 0)
