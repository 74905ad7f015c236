"""Stand-ins for a GPU. They check candidates for real, through the interpreter, and make up the times."""

import math
import multiprocessing
import os
import signal
import time
from dataclasses import replace

import torch

from kdsl.tuning.executor import CheckedExecutor
from tests.targets import nvidia_target


class Pretend(CheckedExecutor):
    """`faults` says what happens in a variant. `log` is a file that gets a line for each candidate timed."""

    def __init__(self, costs, faults=None, name="interpreter", log=None):
        super().__init__(torch.device("cpu"))
        self._costs, self._faults, self._name, self._log = costs, faults or {}, name, log

    def describe(self):
        return replace(super().describe(), name=self._name)

    def open(self, job):
        opened = super().open(job)
        return replace(opened, binding=replace(opened.binding, gpu=self.describe()))

    def time(self, config, hopeless):
        match self._faults.get(config["variant"]):
            case "abort":
                os.abort()
            case "hang":
                time.sleep(600)
            case signal.Signals() as number:  # for the tuner, while this candidate runs
                os.kill(multiprocessing.parent_process().pid, number)
                time.sleep(600)
            case "raise":
                raise RuntimeError("CUDA error: an illegal memory access was encountered\nAdvice follows.")
        if self._log is not None:
            with open(self._log, "a") as file:
                print(self._name, config, file=file)
        return self.race([config])[0]

    def race(self, configs):
        """The best tile is 16 long."""
        return [self._costs[each["variant"]] + abs(math.log2(each.get("tile.n", 16) / 16)) for each in configs]


class PretendByRows(Pretend):
    def __init__(self, costs_by_rows, name="interpreter"):
        super().__init__({}, name=name)
        self._costs_by_rows = costs_by_rows

    def open(self, job):
        opened = super().open(job)
        self._costs = self._costs_by_rows[opened.binding.values["M"]]
        return opened


class ReplaysForNode(Pretend):
    """A Ray node's GPU, which its environment names, as in A1. Candidates are really compiled for it, as an sm80."""

    def __init__(self, costs_by_model, log):
        node = os.environ["STAND_IN_GPU"]
        model = node[0]
        super().__init__(costs_by_model[model], name=model)
        self._where = f"{model} {node} {multiprocessing.parent_process().pid}"
        self._cluster_log = log

    def describe(self):
        return replace(super().describe(), target=nvidia_target(80))

    def time(self, config, hopeless):
        with open(self._cluster_log, "a") as file:
            print(self._where, config, file=file)
        return super().time(config, hopeless)
