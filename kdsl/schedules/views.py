"""Views of a tensor that the copy engine (TMA) can move tiles of."""

from dataclasses import dataclass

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
        name, size = python_name(self.tensor.name), bytes_of(self.tensor)
        conditions = [f"aligned.{name}", f"{self.strides[-1]} == 1", f"{self.shape[-1]} > 0"]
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
