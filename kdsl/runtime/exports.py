"""A large package imports each kernel's modules when it is first asked for. Its ops are all defined at once."""

import functools
import importlib
import sys
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from kdsl.runtime.description import Description, Export
from kdsl.runtime.kernel import Kernel, kernel_of
from kdsl.runtime.ops import Operator


class LazyExports:
    """The `__getattr__` of such a package."""

    def __init__(self, package: str, *exports: Export) -> None:
        self._package, self._namespace = package, vars(sys.modules[package])
        self._exports = {each.description.name: each for each in exports}
        # An exported program or an AOTInductor package looks for its ops by name, and asks the package for nothing.
        self._operators = {
            name: Operator(package, each.description, each.parameters, functools.partial(self.kernel, name))
            for name, each in self._exports.items()
        }

    def __call__(self, name: str) -> Callable[..., Any]:
        if (export := self._exports.get(name)) is None:
            raise AttributeError(f"module '{self._package}' has no attribute '{name}'")
        module = importlib.import_module(f"{self._package}.{export.module}")
        function: Callable[..., Any] = self._namespace.setdefault(name, getattr(module, export.function))
        return function

    def names(self) -> list[str]:
        """The package's `__dir__`."""
        return sorted({*self._namespace, *self._exports})

    def descriptions(self) -> list[Description]:
        """Without their variants."""
        return [each.description for each in self._exports.values()]

    def operator_of(self, description: Description, parameters: tuple[str, ...]) -> Operator:
        """For a kernel whose module is being imported, which may have been rebuilt since the package was."""
        export = self._exports.get(description.name)
        if export is None or (export.description, export.parameters) != (replace(description, variants=()), parameters):
            fault = f"'{description.name}' has been rebuilt since {self._package} was imported"
            raise ImportError(f"{fault}; start Python again, or import the package afresh")
        return self._operators[description.name]

    def kernel(self, name: str) -> Kernel:
        return kernel_of(self(name))
