"""kdsl's tuner against Helion's, on attention with no mask, from cold caches."""

import functools
import time
from pathlib import Path
from typing import Any

import torch

from benchmarks import results
from benchmarks.attention import PEERS
from benchmarks.contest import OURS, Call, Inputs
from benchmarks.helion_kernel import attention_kernel
from benchmarks.kernel_contest import KernelContest
from benchmarks.subjects import Subject
from benchmarks.tuner import cold_caches, search
from kdsl.tuning import driver
from kdsl.tuning.work import operations_of

_BUDGET = 60  # seconds for each tuner
_COMMON, _SHAPE = "T = bf16; G = 32; R = 1; D = 128; E = 128; J = I; causal = false", "B = 4; I = 4096"


def _arguments(inputs: Inputs) -> tuple[torch.Tensor, ...]:
    return tuple(inputs[name].flatten(0, 1) for name in "qkv")


def _helion(bound: Any, config: Any, inputs: Inputs) -> Call:
    return functools.partial(bound.compile_config(config), *_arguments(inputs))


def run(out: Path) -> None:
    with cold_caches() as room:
        subject = Subject(room, "attention", _COMMON, [_SHAPE])
        settings = driver.Settings(budget=_BUDGET - 10, store=room / "store")  # the rest is for starting and the final
        seconds = {OURS: search(subject, (_SHAPE,), settings).seconds[_SHAPE]}
        contest = KernelContest(
            subject.kernel, subject.cases[_SHAPE], "cuda", {"cuDNN": PEERS["cuDNN"]}, subject.package
        )
        bound, started = attention_kernel(_BUDGET).bind(_arguments(contest.inputs)), time.monotonic()
        contest.contenders["Helion"] = functools.partial(_helion, bound, bound.autotune(_arguments(contest.inputs)))
        seconds["Helion"] = time.monotonic() - started
        contest.contenders["Helion, untuned"] = functools.partial(_helion, bound, bound.config_spec.default_config())
        contest.warm_up()
        contest.check()
        operations = operations_of(subject.kernel, contest.inputs) or 0
        rates = {name: f"{operations / taken / 1e6:.0f}" for name, taken in contest.race().items()}
    rates |= {name: f"not run: `{why}`" for name, why in contest.not_run.items()}
    spent = {name: f"{each:.0f}" for name, each in seconds.items()}
    table = [{"": name, "Seconds of tuning": spent.get(name, ""), "TFLOP/s": rate} for name, rate in rates.items()]
    card = torch.cuda.get_device_name()
    results.write(out, "helion", card, results.setting(card, {"Helion": "helion"}) | {"tables": [table]})
