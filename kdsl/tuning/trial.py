"""A built kernel on made-up inputs, with what the reference expects of it."""

import functools
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from kdsl import reference, runtime
from kdsl.runtime.binding import Binding
from kdsl.runtime.call import Call
from kdsl.runtime.configs import Config
from kdsl.runtime.kernel import Arguments
from kdsl.runtime.layout import Layout
from kdsl.semantics import Kernel
from kdsl.semantics.names import python_name

_POISON = 0x7F  # as bytes, a NaN in e4m3 and e5m2, and an unlikely integer
_FNUZ_NAN = 0x80


class Trial:
    def __init__(
        self,
        kernel: Kernel,
        built: runtime.Kernel,
        inputs: Mapping[str, Any],
        buffers: Mapping[str, Layout] | None = None,
    ) -> None:
        """`buffers` lays out the outputs that a caller passes. The others are contiguous."""
        self.kernel, self.built, self.inputs = kernel, built, inputs
        binding, laid_out = built.bind(self.arrange(inputs)), (buffers or {}).items()
        self.binding = replace(binding, layouts=binding.layouts | {python_name(name): each for name, each in laid_out})
        self._prepared: tuple[Config, Call] | None = None

    def arrange(self, inputs: Mapping[str, Any]) -> Arguments:
        return self.built.arrange({python_name(name): value for name, value in inputs.items()})

    @functools.cached_property
    def expected(self) -> reference.Expectation:
        return reference.expect(self.kernel, self.inputs)

    def prepare(self, config: Config) -> Call:
        """A call that is given its outputs. The last one is kept, so what was checked is what is timed."""
        if self._prepared is None or self._prepared[0] != config:
            self._prepared = dict(config), self.built.prepare(self._binding_with_outputs, config)
        return self._prepared[1]

    def mismatch(self, config: Config) -> str | None:
        return self.expected.mismatch(self.run(config))

    def run(self, config: Config) -> dict[str, torch.Tensor]:
        """Runs on copies of the inouts and on poisoned outputs, so no earlier run can hide a hole."""
        written = self._written()
        self.prepare(config)(*self.arrange({**self.inputs, **written})[:2])
        return written

    def poisoned_outputs(self) -> dict[str, torch.Tensor]:
        layouts = {each.name: self.binding.layouts.get(python_name(each.name)) for each in self.kernel.outputs}
        return {name: _poisoned(each, self.binding.device) for name, each in layouts.items() if each}

    def _written(self) -> dict[str, torch.Tensor]:
        inouts = (t.name for t in self.kernel.inputs if t.role == "inout" and self.inputs.get(t.name) is not None)
        return {name: same_layout_copy(self.inputs[name]) for name in inouts} | self.poisoned_outputs()

    @functools.cached_property
    def _binding_with_outputs(self) -> Binding:
        return self.built.bind(self.arrange({**self.inputs, **self._written()}))


def same_layout_copy(tensor: torch.Tensor) -> torch.Tensor:
    return Layout.of(tensor).filled(tensor)


def copy_inputs(inputs: Mapping[str, Any]) -> dict[str, Any]:
    return {name: same_layout_copy(each) if isinstance(each, torch.Tensor) else each for name, each in inputs.items()}


def _poisoned(layout: Layout, device: torch.device) -> torch.Tensor:
    poison = _poison(layout.shape, layout.dtype, device)
    return poison if Layout.of(poison) == layout else layout.filled(poison)


def _poison(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    if dtype.is_floating_point and dtype.itemsize > 1:
        return torch.full(shape, torch.nan, dtype=dtype, device=device)
    if dtype.is_floating_point:
        nan = _FNUZ_NAN if str(dtype).endswith("fnuz") else _POISON
        return torch.full(shape, nan, dtype=torch.uint8, device=device).view(dtype)
    return torch.full(shape, _POISON, dtype=dtype, device=device)
