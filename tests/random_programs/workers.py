"""Checks programs in other processes, so that one which crashes or hangs costs only itself."""

import multiprocessing
import time
from multiprocessing.connection import wait

import torch

from tests.random_programs.checking import Outcome, check
from tests.random_programs.haste import hasten


def check_all(jobs, device, processes, deadline, patience):
    """Yields (label, program, outcome) for each (label, program), as they finish and until the deadline."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__])
    jobs, busy = iter(jobs), {}

    def give(worker):
        if (job := next(jobs, None)) is not None:
            worker = worker or _Worker(context, device)
            worker.give(job, patience)
            busy[worker.pipe] = worker
        elif worker is not None:
            worker.stop()

    try:
        for _ in range(processes):
            give(None)
        while busy and time.monotonic() < deadline:
            ready = wait(list(busy), timeout=0.5)
            for pipe in [each for each in busy if each in ready or time.monotonic() > busy[each].due]:
                worker = busy.pop(pipe)
                job, outcome = worker.job, worker.outcome()
                # After a fault a GPU's context may be unusable.
                if not worker.process.is_alive() or (outcome.fault and device == "cuda"):
                    worker = worker.stop()
                give(worker)
                yield *job, outcome
    finally:
        for worker in busy.values():
            worker.stop()


class _Worker:
    def __init__(self, context, device):
        self.pipe, other = context.Pipe()
        self.process = context.Process(target=_serve, args=(other, device), daemon=True)
        self.process.start()
        other.close()

    def give(self, job, patience):
        self.job, self.due = job, time.monotonic() + patience
        self.pipe.send(job[1])

    def outcome(self):
        try:
            if self.pipe.poll():
                return self.pipe.recv()
            fault = "it did not finish in time"
        except (EOFError, ConnectionError):
            self.process.join()
            fault = f"the process died with status {self.process.exitcode}"
        self.stop()
        return Outcome(fault=fault, program=self.job[1])

    def stop(self):
        self.process.kill()
        self.process.join()


def _serve(pipe, device):
    torch.set_num_threads(1)
    hasten()
    while True:
        pipe.send(check(pipe.recv(), device))
