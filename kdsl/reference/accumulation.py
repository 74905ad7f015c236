"""How much accuracy a reducer may lose, which depends on the hardware that the language lets it use."""

from dataclasses import dataclass

import torch

from kdsl.reference.approx import ROUNDOFF
from kdsl.reference.binding import Binding
from kdsl.reference.elements import FP8
from kdsl.semantics.expr import Cast, Expr, Load, Op, Reduce, Select

FP8_TERMS_BEFORE_F32 = 128
_FP8_LOSS_PER_TERM = 2.0**-15  # fp8 tensor cores keep 13 bits of fraction, and truncate


@dataclass(frozen=True)
class Accumulation:
    tensor_cores: bool = False
    fp8_terms: float = 0  # how many terms may be added in a narrow accumulator
    # The relative and absolute errors of rounding one of attend's weights, the greatest of which is 1.
    weight_roundoff: float = 0
    weight_floor: float = 0

    def relative_error(self, count: torch.Tensor) -> torch.Tensor:
        """The error as a share of the sum of the terms' magnitudes.

        Rounding to nearest errs both ways, so errors grow as the root of the count, and a little faster once
        small terms vanish beside the total. The worst case, one roundoff a term, would hide a whole skipped
        tile of a long row. Tensor cores truncate, so their errors do add up.
        """
        count = count.double()
        linear = 8 + count / 2 if self.tensor_cores else count / 64
        error = (8 + 2 * count.sqrt() + linear) * ROUNDOFF
        if self.fp8_terms:
            error = error + (count.clamp(max=self.fp8_terms) + 32) * _FP8_LOSS_PER_TERM
        return error


def accumulation_of(node: Reduce, binding: Binding) -> Accumulation:
    if node.value is not None:
        return _for_attend(_factors(node.value, binding), binding)
    factors = _factors(node.body, binding)
    roles = [factor.axes - set(node.indices) for factor in factors]
    has_rows_and_columns = any(rows - columns and columns - rows for rows in roles for columns in roles)
    if node.kind == "logsumexp" or not has_rows_and_columns:
        return Accumulation()
    if sum(_dtype(factor, binding) in FP8 for factor in factors) < 2:
        return Accumulation(tensor_cores=True)
    return Accumulation(True, fp8_terms=float("inf") if node.kind == "fast_sum" else FP8_TERMS_BEFORE_F32)


def _for_attend(factors: list[Expr], binding: Binding) -> Accumulation:
    roundoff, floor = 0.0, torch.finfo(torch.float32).smallest_normal  # like any result, a weight may be flushed
    for factor in factors:
        if isinstance(factor, Op) and factor.op == "tf32":
            roundoff = max(roundoff, 2.0**-10)
        elif (dtype := _dtype(factor, binding)).is_floating_point:
            limits = torch.finfo(dtype)
            roundoff, floor = max(roundoff, limits.eps / 2), max(floor, limits.smallest_normal * limits.eps / 2)
    return Accumulation(True, 0, roundoff, floor)


def _factors(node: Expr, binding: Binding) -> list[Expr]:
    """The operands of a product. The compiler may move scales and masks out of it."""
    return [part for part in binding.nodes(node, below=_operands) if not _operands(part)]


def _operands(node: Expr) -> tuple[Expr, ...]:
    if isinstance(node, Select):
        return node.then, node.otherwise
    return node.args if isinstance(node, Op) and node.op in ("*", "/", "neg", "float") else ()


def _dtype(node: Expr, binding: Binding) -> torch.dtype:
    if isinstance(node, Load | Cast):
        return binding.dtype(node.tensor.element if isinstance(node, Load) else node.element)
    return torch.float32
