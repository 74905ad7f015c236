"""A copy of a layer's forward that calls other functions of its module. The module, which all models share, stays."""

import functools
import inspect
import sys
from collections.abc import Callable, Mapping
from types import CellType, FunctionType, ModuleType
from typing import Any

from torch import nn

_OWN_PACKAGES = ("torch", "transformers", "kernels")  # Transformers wraps some layers and functions with the last


def is_stock(function: Any) -> bool:
    """Goes by the code's own globals, since `functools.wraps` copies a function's name and module."""
    package = getattr(function, "__globals__", {}).get("__name__", "").partition(".")[0]
    return package in _OWN_PACKAGES and (not hasattr(function, "__wrapped__") or is_stock(function.__wrapped__))


def _as_function(value: Any) -> Any:
    """Where the `kernels` package is installed, it wraps some functions in an `nn.Module`."""
    if not isinstance(value, nn.Module) or not is_stock(forward := type(value).forward):
        return value
    wrapped = inspect.getclosurevars(forward).nonlocals.values()
    return next((each for each in wrapped if isinstance(each, FunctionType)), value)


class Redirection:
    """A function that another library has replaced, or that this version of Transformers lacks, is left alone."""

    def __init__(self, stock: Any, modeling: ModuleType, replacements: Mapping[str, Callable[..., Any]]) -> None:
        self._stock, self._modeling, self._own = stock, modeling, stock.forward
        stock_names = (name for name in replacements if is_stock(_as_function(vars(modeling).get(name))))
        self._replacements = {name: replacements[name] for name in stock_names}
        self._seen: dict[str, Any] = {}  # the globals that the copy goes by
        self._copy = self._own
        if self._replacements:
            # Dynamo finds a function's globals by importing the module that they name.
            self._twin = ModuleType(f"{__name__}_{stock.__name__}")
            vars(self._twin).update(vars(modeling), __name__=self._twin.__name__)
            sys.modules[self._twin.__name__] = self._twin
            self._copy = self._copied(self._own)

    def forward(self, layer: Any, *args: Any, **named: Any) -> Any:
        """The class's own forward runs instead, if that or anything that it uses has been replaced since."""
        is_current = all(getattr(self._modeling, name, None) is each for name, each in self._seen.items())
        function = self._copy if is_current and self._stock.forward is self._own else self._stock.forward
        return function(layer, *args, **named)

    def _copied(self, function: Any) -> Any:
        """A decorator's wrapper has the function in its closure."""
        if not isinstance(function, FunctionType):
            return function
        is_the_modules = function.__globals__ is vars(self._modeling)
        for name in function.__code__.co_names if is_the_modules else ():
            self._follow(name)
        closure = function.__closure__ and tuple(map(self._copied_cell, function.__closure__))
        scope = vars(self._twin) if is_the_modules else function.__globals__
        copy = FunctionType(function.__code__, scope, function.__name__, function.__defaults__, closure)
        copy.__kwdefaults__ = function.__kwdefaults__
        return copy

    def _copied_cell(self, cell: CellType) -> CellType:
        return CellType(self._copied(cell.cell_contents)) if self._wraps_own(cell.cell_contents) else cell

    def _wraps_own(self, value: Any) -> bool:
        return isinstance(value, FunctionType) and inspect.unwrap(value).__globals__ is vars(self._modeling)

    def _follow(self, name: str) -> None:
        if name in self._seen or name not in vars(self._modeling):
            return
        self._seen[name] = vars(self._modeling)[name]
        function = _as_function(self._seen[name])
        calls = inspect.unwrap(function).__code__.co_names if self._wraps_own(function) else ()
        if name in self._replacements:
            setattr(self._twin, name, functools.partial(self._replacements[name], self._seen[name]))
        elif not self._replacements.keys().isdisjoint(calls):
            setattr(self._twin, name, self._copied(function))
