"""Illegal operations, carried beside values as codes until it is known whether a live point needs them."""

import torch
from torch import Tensor

from kdsl.diagnostics import error
from kdsl.reference.binding import Binding
from kdsl.semantics.expr import Expr, Load
from kdsl.semantics.printing import show

# A code is the number of a site, then the offending value, offset to be positive.
_VALUE_BITS = 44
_OFFSET = 2 ** (_VALUE_BITS - 1)


class Faults:
    def __init__(self, binding: Binding) -> None:
        self._binding = binding
        self._sites: dict[tuple[Expr, int], int] = {}

    def out_of_range(self, access: Load, dimension: int, subscript: Tensor) -> Tensor | None:
        size = self._binding.static(access.tensor.shape[dimension])
        return self._code((access, dimension), (subscript < 0) | (subscript >= size), subscript)

    def outside_state(self, read: Load, dimension: int, illegal: Tensor, subscript: Tensor) -> Tensor | None:
        return self._code((read, dimension), illegal, subscript)

    def zero_divisor(self, node: Expr, divisor: Tensor) -> Tensor | None:
        return self._code((node, 0), divisor == 0, divisor)

    def _code(self, site: tuple[Expr, int], illegal: Tensor, value: Tensor) -> Tensor | None:
        if not illegal.any():
            return None
        number = self._sites.setdefault(site, len(self._sites) + 1)
        return torch.where(illegal, (number << _VALUE_BITS) + _OFFSET + value.clamp(-_OFFSET, _OFFSET - 1), 0)

    def raise_if_any(self, codes: Tensor | None) -> None:
        if codes is None or (code := int(codes.max())) == 0:
            return
        number, value = divmod(code, 2**_VALUE_BITS)
        node, dimension = list(self._sites)[number - 1]
        kernel = self._binding.kernel
        span = kernel.origins[node].span if node in kernel.origins else kernel.span
        if not isinstance(node, Load):
            raise error(f"{show(node)} divides by zero", span, "guard it: a if condition else b")
        size = self._binding.static(node.tensor.shape[dimension])
        message = f"in {show(node)}, the subscript {show(node.subscripts[dimension])} is {value - _OFFSET}"
        hint = "guard the access, or keep the values that it loads in range; for made-up inputs, write 'in lo..hi'"
        limits = "the state's range" if node.tensor.role == "state" else f"0..{size}"
        raise error(f"{message}, outside {limits}", span, hint)
