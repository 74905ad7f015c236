"""Plans kernels in another process, since one may take seconds and the server must go on answering."""

import asyncio
import logging
import multiprocessing
import os
from collections.abc import Collection, Iterator
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from dataclasses import replace
from typing import NamedTuple

from kdsl.diagnostics import Diagnostic, SpecError
from kdsl.editor.units import Unit, UnitText
from kdsl.gradients import with_gradients
from kdsl.package.estimates import warnings_of
from kdsl.package.summary import headline, summarise
from kdsl.processes import end_with_parent
from kdsl.runtime.targets import TARGETS
from kdsl.schedules import plan_kernel
from kdsl.semantics import Kernel, load_text

_TARGET = TARGETS["sm90"]  # as for a build's warnings
_NICENESS = 10


class Planned(NamedTuple):
    summary: tuple[str, ...] = ()
    knobs: tuple[str, ...] = ()
    variants: tuple[str, ...] = ()
    diagnostics: tuple[Diagnostic, ...] = ()  # their spans are in the unit's text


class Planner:
    def __init__(self) -> None:
        self._pool = _start_pool()
        self._plans: dict[tuple[UnitText, str | None], asyncio.Task[Planned]] = {}

    async def plan(self, unit: Unit) -> Planned:
        """Of a unit that has a kernel. The work is kept even if the caller stops waiting."""
        if (key := (unit.text, unit.name)) not in self._plans:
            self._plans[key] = asyncio.create_task(self._run(unit))
        return await asyncio.shield(self._plans[key])

    def finished(self, unit: Unit) -> Planned:
        task = self._plans.get((unit.text, unit.name))
        return task.result() if task is not None and task.done() else Planned()

    def diagnostics(self, unit: Unit) -> Iterator[Diagnostic]:
        """Those known so far."""
        for each in self.finished(unit).diagnostics:
            if each.span is not None:
                start = unit.to_document(each.span.start)
                yield replace(each, span=unit.document.span(start, start + len(each.span.text)))

    def keep_only(self, units: Collection[Unit]) -> None:
        wanted = {(unit.text, unit.name) for unit in units}
        self._plans = {key: task for key, task in self._plans.items() if key in wanted or not task.done()}

    def close(self) -> None:
        for worker in multiprocessing.active_children():  # nobody waits for the plan that it is making
            worker.terminate()
        self._pool.shutdown(cancel_futures=True)

    async def _run(self, unit: Unit) -> Planned:
        try:
            return await asyncio.wrap_future(self._pool.submit(_plan, unit.text, unit.name or ""))
        except Exception as failure:  # a fault of the planner must not end the session
            logging.exception("could not plan %s", unit.name)
            if isinstance(failure, BrokenExecutor):
                self._pool = _start_pool()
            return Planned((f"{unit.name} could not be planned: {failure}",))


def _start_pool() -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _start_worker)


def _start_worker() -> None:
    end_with_parent()
    os.nice(_NICENESS)


def _plan(unit: UnitText, name: str) -> Planned:
    """Of the kernel, and of the backward kernels that are derived from it."""
    program = load_text(unit.text, unit.path)
    try:
        plans = [
            plan_kernel(each) for each in with_gradients(program).kernels if name in (each.name, each.derived_from)
        ]
    except SpecError as failure:
        return Planned(diagnostics=tuple(_in_unit(each, program.kernel(name)) for each in failure.diagnostics))
    return Planned(
        tuple(line for each in plans for line in (headline(each), *summarise(each, _TARGET.card, _TARGET.values))),
        ("variant", *dict.fromkeys(knob.name for variant in plans[0].variants for knob in variant.knobs)),
        tuple(variant.name for variant in plans[0].variants),
        tuple(_in_unit(warning, each.kernel) for each in plans for warning in warnings_of(each)),
    )


def _in_unit(diagnostic: Diagnostic, kernel: Kernel) -> Diagnostic:
    """One from a used file is shown at the kernel, and one from a derived kernel at its `grad` line."""
    is_there = diagnostic.span is not None and diagnostic.span.source == kernel.span.source
    return diagnostic if is_there else replace(diagnostic, span=kernel.span)
