"""Cases that meet each way of failing, timed on the host."""

import functools
import importlib
import os
import time

import torch

from benchmarks.contest import OURS, Case, Contest, WrongResult, calling

PEERS = {
    "same: by addition": calling(lambda x: x + x, "x"),
    "different": calling(torch.neg, "x"),
    "missing": lambda _: importlib.import_module("no_such_peer"),
}


class Doubling(Contest):
    def __init__(self, ours, device):
        super().__init__(device, {"x": torch.arange(5.0)}, {OURS: calling(ours, "x"), **PEERS})

    def check(self):
        if self.run(OURS)[0].tolist() != [0, 2, 4, 6, 8]:
            raise WrongResult("not doubled")


def cases():
    kinds = {
        "right": lambda x: 2 * x,
        "wrong": lambda x: 3 * x,
        "crashes": lambda _: os._exit(3),
        "hangs": lambda _: time.sleep(600),
        "right too": lambda x: x * 2,
    }
    return [
        Case(label, "Toys", ("same",), functools.partial(Doubling, each), on_host=True) for label, each in kinds.items()
    ]
