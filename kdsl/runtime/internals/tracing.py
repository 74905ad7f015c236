"""What PyTorch's dispatcher and tracers need that it has no public name for."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch._compile import _disable_dynamo
from torch._functorch.utils import enable_single_level_autograd_function
from torch._subclasses import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensorMode
from torch.autograd import forward_ad
from torch.utils._device import DeviceContext

# Not zero under torch.export, make_fx and whatever else watches each op.
dispatch_modes: Callable[[], int] = torch._C._len_torch_dispatch_stack
_has_function_modes: Callable[[], bool] = torch._C._is_torch_function_mode_enabled
backward_pass: Callable[[], int] = torch._C._current_graph_task_id  # its number, or -1 outside one
is_jit_tracing: Callable[[], bool] = torch._C._is_tracing
is_transforming: Callable[[], bool] = torch._C._are_functorch_transforms_active  # under torch.func
is_any_autocast_enabled: Callable[[], bool] = torch._C._is_any_autocast_enabled
assert_on_device: Callable[[torch.Tensor, str], None] = torch._assert_async
untraced: Callable[[Callable[..., Any]], Callable[..., Any]] = _disable_dynamo  # the public one imports all of Dynamo

AUTOCAST_KEYS = ("AutocastCPU", "AutocastCUDA")
_AUTOCAST = torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastCPU).add(torch._C.DispatchKey.AutocastCUDA)


def is_watched() -> Any:
    """Whether a tracer, a transform or forward-mode AD must see each op."""
    return (
        dispatch_modes()
        or is_jit_tracing()
        or is_transforming()
        or forward_ad._current_level >= 0
        or (_has_function_modes() and are_functions_watched())
    )


def are_functions_watched() -> bool:
    """By a function mode, as under `make_fx(pre_dispatch=True)`. The one that sets a default device does not count."""
    return not all(isinstance(mode, DeviceContext) for mode in torch.overrides._get_current_function_mode_stack())


def is_shape_only(value: object) -> bool:
    return isinstance(value, FakeTensor) or (isinstance(value, torch.Tensor) and value.is_meta)


def has_own_ops(value: object) -> bool:
    """Whether it is a subclass or a wrapper that gives ops a meaning of its own, so that its memory says too little."""
    if not isinstance(value, torch.Tensor):
        return False
    handler = inspect.getattr_static(type(value), "__torch_function__")
    return (
        torch._C._dispatch_keys(value).has(torch._C.DispatchKey.Python)
        or handler not in (vars(torch.Tensor)["__torch_function__"], torch._C._disabled_torch_function_impl)
        or torch._C._functorch.is_functorch_wrapped_tensor(value)
        or torch._C._functorch.is_legacy_batchedtensor(value)
    )


def example_size(size: int | torch.SymInt) -> int | None:
    """What a size was in the call that is being traced, with no guard on it. None if it depends on data."""
    example: int | None = size.node.hint if isinstance(size, torch.SymInt) else size
    return example


def float_as_tensor(scalar: object) -> torch.Tensor | None:
    """A float that Dynamo traces as a symbol, in a tensor on the host. It would fix the value of one that an op takes.

    The traced backward passes on the tensor that the forward was given.
    """
    if isinstance(scalar, torch.Tensor):
        is_held = scalar.dtype == torch.float64 and scalar.dim() == 0 and scalar.is_cpu and not scalar.requires_grad
        return scalar if is_held else None
    if not isinstance(scalar, float) or not torch.compiler.is_dynamo_compiling() or torch.compiler.is_exporting():
        return None
    from torch.fx.experimental.symbolic_shapes import has_static_value

    return None if has_static_value(scalar) else torch.ones((), dtype=torch.float64, device="cpu") * scalar


def below_autograd(op: Any, keys: Any, args: Sequence[Any]) -> Any:
    with torch._C._AutoDispatchBelowAutograd():
        return op.redispatch(keys & torch._C._after_autograd_keyset, *args)


def below_autocast(op: Any, args: Sequence[Any]) -> Any:
    with torch._C._ExcludeDispatchKeyGuard(_AUTOCAST):
        return op(*args)


def apply_at_one_level(function: Any, *args: Any) -> Any:
    """Applies an autograd.Function inside an op, where torch.func brings each of its levels in turn."""
    with enable_single_level_autograd_function():
        return super(torch.autograd.Function, function).apply(*args)


@contextmanager
def outer_levels_recording() -> Iterator[None]:
    """A Function's forward turns off both modes of AD, and so would hide the op from the transforms outside it."""
    with torch.enable_grad(), forward_ad._set_fwd_grad_enabled(True):
        yield


def replace_when_compiled(op: Any, replacement: Callable[..., Any], library: torch.library.Library) -> None:
    """torch.compile and AOTInductor both functionalise a graph first. Eager modes and torch.export do not."""

    def rule(mode: Any, _op: Any, _types: Any, args: Sequence[Any], _kwargs: Any) -> Any:
        with mode:
            return replacement(*args)

    torch.library.register_torch_dispatch(op, FunctionalTensorMode, rule, lib=library)


def add_to_cache_keys(name: str, version: str) -> None:
    """PyTorch keys its caches of compiled graphs by the names of ops, and by this setting of the compiling thread."""
    from torch._inductor import config

    versions = config.unsafe_marked_cacheable_functions
    if versions.get(name) != version:
        config.unsafe_marked_cacheable_functions = dict(sorted((versions | {name: version}).items()))
