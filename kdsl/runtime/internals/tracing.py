"""Keeps torch.compile out of a launch, which it cannot trace. It runs the call between two graphs."""

from collections.abc import Callable
from typing import Any

from torch._compile import _disable_dynamo


@_disable_dynamo  # the public form would import the whole of Dynamo now
def untraced(function: Callable[..., Any], *args: Any) -> Any:
    return function(*args)
