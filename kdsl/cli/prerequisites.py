"""What commands need before they start: workloads or a GPU."""

import torch

from kdsl.cli import specs
from kdsl.diagnostics import error, warning
from kdsl.semantics import Kernel


def with_workloads(kernels: tuple[Kernel, ...], command: str) -> tuple[Kernel, ...]:
    def hint(kernel: Kernel) -> str:
        return f"add a block 'workload {kernel.name} LABEL:' that sets {', '.join(kernel.sizes) or 'its types'}"

    ready = tuple(kernel for kernel in kernels if kernel.cases)
    if not ready:
        raise error(f"'{kernels[0].name}' has no workload to {command}", kernels[0].span, hint(kernels[0]))
    specs.report(
        warning(f"'{k.name}' has no workload, so it is skipped", k.span, hint(k)) for k in kernels if not k.cases
    )
    return ready


def require_gpu(command: str) -> None:
    if not torch.cuda.is_available():
        hint = "build, check, compile and explain work without one, and bench --against compares results"
        raise error(f"kdsl {command} needs a GPU, and PyTorch finds none", None, hint)
