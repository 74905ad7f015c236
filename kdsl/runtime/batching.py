"""`torch.vmap` of an op, one sample at a time. A kernel may mix its rows, so samples cannot join its `*M`."""

from collections.abc import Sequence
from typing import Any

import torch

from kdsl.runtime.autograd import as_results


def each_sample(op: Any, written: Sequence[int], batch: Any, dims: Sequence[int | None], *args: Any) -> tuple[Any, Any]:
    """The results and their batch dimensions. `written` has the positions of the inouts and buffers."""
    if not batch.batch_size:
        raise ValueError(f"{op}: vmap needs at least one sample")
    if any(args[at] is not None and dims[at] is None for at in written if at < len(args)):
        raise ValueError(f"{op}: under vmap, every tensor that is written must be batched")
    samples = [
        as_results(op(*(arg if dim is None else arg.select(dim, at) for arg, dim in zip(args, dims, strict=True))))
        for at in range(batch.batch_size)
    ]
    results = tuple(None if each[0] is None else torch.stack(each) for each in zip(*samples, strict=True))
    result_dims = tuple(None if each is None else 0 for each in results)
    return (results, result_dims) if len(results) > 1 else (results[0], result_dims[0]) if results else (None, None)
