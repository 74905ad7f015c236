"""What every patched layer has, and the tests of whether Transformers' code is still as it came."""

import functools
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any, ClassVar

from torch import nn
from transformers.activations import ACT2FN

from kdsl.integrations.transformers.families import Family
from kdsl.integrations.transformers.redirection import Redirection, is_stock
from kdsl.runtime.internals.modules import has_hooks

_ACTIVATIONS: dict[Any, str] = {
    type(ACT2FN["silu"]): "silu",
    type(ACT2FN["swish"]): "silu",
    type(ACT2FN["gelu"]): "gelu",
    type(ACT2FN["gelu_new"]): "gelu_tanh",
    type(ACT2FN["gelu_pytorch_tanh"]): "gelu_tanh",
}
# Other libraries replace these for the whole process, before this module is imported or after.
_STOCK_FORWARDS = {kind: kind.forward for kind in (*_ACTIVATIONS, nn.Linear) if is_stock(kind.forward)}


class Overlay:
    """Stands for an object, but for some attributes."""

    def __init__(self, underlying: Any, **attributes: Any) -> None:
        self.underlying = underlying
        for name, value in attributes.items():
            setattr(self, name, value)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.underlying, name)


class Layer:
    stock: ClassVar[Any]  # Transformers' class
    family: ClassVar[Family]
    modeling: ClassVar[Any]  # the Python module that the class is in
    redirection: ClassVar[Redirection]  # the stock forward, with the replacements
    kdsl_lengths = range(0)  # those that its first call compiles for

    @classmethod
    def serves(cls, family: Family) -> bool:
        return True

    @classmethod
    def replacements(cls, family: Family) -> Mapping[str, Callable[..., Any]]:
        """For functions of the modeling module, by name. Each is first passed the one that it replaces."""
        return {}


def subclass(layer: Any, stock: Any, family: Family, modeling: ModuleType, module: str) -> type:
    """Transformers, accelerate and quantisers go by a layer's class name and signature, so it keeps them."""

    @functools.wraps(stock.forward, assigned=("__doc__",), updated=())
    def forward(self: Any, *args: Any, **named: Any) -> Any:
        return layer.forward(self, *args, **named)

    redirection = Redirection(stock, modeling, layer.replacements(family))
    members = {"stock": stock, "family": family, "modeling": modeling, "redirection": redirection}
    made = type(stock.__name__, (layer, stock), {**members, "forward": forward, "__module__": module})
    _STOCK_FORWARDS.update({made: forward, stock: stock.forward} if is_stock(stock.forward) else {made: forward})
    return made


def lengths_of(layer: Any) -> range:
    """Those to compile ahead for. Training seldom meets more than a few."""
    return range(0) if layer.training else layer.kdsl_lengths


def has_stock_forward(kind: Any) -> bool:
    return kind.forward is _STOCK_FORWARDS.get(kind)


def is_bare(module: Any) -> bool:
    """Whether calling it would run its class's stock forward, and nothing else."""
    return has_stock_forward(type(module)) and "forward" not in module.__dict__ and not has_hooks(module)


def is_plain_linear(module: Any) -> bool:
    return type(module) is nn.Linear and is_bare(module)


def activation_of(module: Any) -> str | None:
    """Its name in the stock kernels, unless calling the module might do more."""
    return _ACTIVATIONS[type(module)] if type(module) in _ACTIVATIONS and is_bare(module) else None
