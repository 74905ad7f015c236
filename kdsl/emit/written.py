"""A launch's Triton function, and what the runtime must pass to it."""

from collections.abc import Callable
from dataclasses import dataclass

from kdsl.emit.parameters import Parameters
from kdsl.schedules.plan import Launch, Plan
from kdsl.schedules.tma import View
from kdsl.semantics.formula import Formula
from kdsl.semantics.names import python_name


@dataclass(frozen=True)
class Written:
    name: str
    source: str
    # In the order of its parameters, with each tensor's strides after the scalars.
    tensors: list[str]
    scalars: list[str]
    formulas: list[Formula]
    descriptors: list[tuple[View, Formula]]


Writer = Callable[[Plan, Launch, str, str], Written]  # also given the function's name and summary


def written(name: str, source: str, parameters: Parameters) -> Written:
    return Written(
        name,
        source,
        [python_name(tensor.name) for tensor in parameters.tensors],
        [python_name(scalar.name) for scalar in parameters.scalars],
        [*parameters.runtime.values(), *parameters.constants.values()],
        list(parameters.descriptors),
    )
