"""Views of a tensor that the copy engine (TMA) can move tiles of."""

from collections.abc import Sequence
from dataclasses import dataclass

from kdsl.analysis.operands import type_bytes
from kdsl.schedules.formulas import operand, times
from kdsl.schedules.plan import Formula
from kdsl.semantics.expr import Tensor
from kdsl.semantics.names import python_name

MOST_DIMENSIONS = 5


@dataclass(frozen=True)
class View:
    """In elements, outermost first. Outside `shape`, a load gives zeros and a store does nothing."""

    tensor: Tensor
    shape: tuple[Formula, ...]
    strides: tuple[Formula, ...]
    block: tuple[Formula, ...]
    offset: Formula = "0"

    @property
    def legal(self) -> Formula:
        """Whether a call's layout allows it. A tile must also start at a multiple of 16 bytes in its row."""
        size = bytes_of(self.tensor)
        conditions = [is_aligned(self.tensor), f"{self.strides[-1]} == 1", f"{self.shape[-1]} > 0"]
        conditions += [f"({self.offset}) * {size} % 16 == 0"] if self.offset != "0" else []
        conditions += [
            f"describable({length}, {stride}, {size})"
            for length, stride in zip(self.shape[:-1], self.strides[:-1], strict=True)
        ]
        return " and ".join(conditions)


def stride_of(tensor: Tensor, dimension: int) -> Formula:
    """0 for a dimension of one element, and -1 for leading dimensions that no one stride can stand for."""
    kind = "folded" if tensor.folded and dimension == 0 else "stride"
    return f"{kind}{len(tensor.shape) - dimension}.{python_name(tensor.name)}"


def bytes_of(tensor: Tensor) -> Formula:
    return f"bytes.{python_name(tensor.name)}"


def is_aligned(tensor: Tensor) -> Formula:
    return f"aligned.{python_name(tensor.name)}"


def span_of(tensor: Tensor) -> Formula:
    return f"span.{python_name(tensor.name)}"


def scratch_facts(tensors: Sequence[Tensor], with_spans: bool = False) -> dict[str, Formula]:
    """What a call says of its arguments' layouts, as terms for tensors that it allocates."""
    facts: dict[str, Formula] = {}
    for tensor in tensors:
        sizes = [operand(size) for size in tensor.shape]
        facts |= {is_aligned(tensor): "True", bytes_of(tensor): type_bytes(tensor.element)}
        facts |= {stride_of(tensor, at): times(sizes[at + 1 :]) for at in range(len(sizes))}
    return facts | {span_of(tensor): times(map(operand, tensor.shape)) for tensor in tensors if with_spans}
