"""Whether anything stands between a module, or a tensor, and PyTorch's own kernels."""

import torch
import torch.nn.functional as F
from torch import nn
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad
from torch.jit._trace import is_tracing
from torch.nn.modules import module as every_module

from kdsl.runtime.internals.tracing import are_functions_watched

_PLAIN_TENSORS = (torch.Tensor, nn.Parameter, FakeTensor, FunctionalTensor)


def has_hooks(module: nn.Module) -> bool:
    """Its own, or those that are registered for every module."""
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or every_module._global_forward_hooks
        or every_module._global_forward_pre_hooks
        or every_module._global_backward_hooks
        or every_module._global_backward_pre_hooks
    )


def is_plain_tensor(value: object) -> bool:
    """Not sharded, quantised, sparse or nested. A tracer's stand-in for such a tensor counts."""
    if not isinstance(value, torch.Tensor) or type(value) not in _PLAIN_TENSORS:
        return False
    return value.layout == torch.strided and not value.is_nested


def are_functions_intercepted() -> bool:
    """By `torch.func`, forward-mode AD, `torch.jit.trace`, a function mode, or a replacement in `nn.functional`."""
    if torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0 or is_tracing():
        return True
    # Context parallelism replaces the first, and DeepSpeed the second.
    if F.scaled_dot_product_attention is not torch._C._nn.scaled_dot_product_attention:
        return True
    if F.linear is not torch._C._nn.linear:
        return True
    return not torch.compiler.is_compiling() and are_functions_watched()
