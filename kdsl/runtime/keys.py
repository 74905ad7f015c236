"""The two keys that find a warm call. Each call makes them, so they are written out for its signature, with no loop."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from kdsl.runtime.binding import has_null_storage
from kdsl.runtime.description import Signature
from kdsl.runtime.transcription import Transcriber, tuple_text

Key = tuple[Any, ...]
# From tensors, scalars, options and the modes in force. The second key is the views. The first has all else that a
# check, the choice of configuration or the compiled code depends on.
Keys = Callable[[Sequence[Any], Sequence[Any], Sequence[Any], Key], tuple[Key, Key]]

_BEYOND_ANY_OFFSET = 2**40
# The address comes first, so that a proxy fails before torch.fx records anything. Few are low enough for the last test.
_FACTS = (
    "(at := address({0})) % 16, type({0}), {0}.dtype, {0}.device, {0}.requires_grad, {0}.is_neg(), "
    f"at < {_BEYOND_ANY_OFFSET} and has_null_storage({{0}})"
)
_VIEW = "({0}.shape, {0}.stride())"


def keys_for(signature: Signature) -> Keys:
    """It raises AttributeError, TypeError or RuntimeError for arguments that have to be traced or refused."""
    may_be_absent = tuple(each.optional or each.role == "output" for each in signature.tensors)
    return _written_out(may_be_absent, len(signature.scalars), len(signature.options))


@functools.cache
def _written_out(may_be_absent: tuple[bool, ...], scalar_count: int, option_count: int) -> Keys:
    counts = {"tensors": len(may_be_absent), "scalars": scalar_count, "options": option_count}
    names = {group: [f"{group}{at}" for at in range(count)] for group, count in counts.items()}
    facts = ["modes", "options", *(f"type({name})" for name in names["scalars"] + names["options"])]
    views = []
    for name, is_optional in zip(names["tensors"], may_be_absent, strict=True):
        own_facts, view = _FACTS.format(name), _VIEW.format(name)
        facts.append(f"None if {name} is None else ({own_facts})" if is_optional else own_facts)
        views.append(f"None if {name} is None else {view}" if is_optional else view)
    writer = Transcriber()
    writer.globals |= {"address": torch.Tensor.data_ptr, "has_null_storage": has_null_storage}
    unpacking = (f"{tuple_text(own)} = {group}" for group, own in names.items())
    return writer.define(f"{', '.join(names)}, modes", [*unpacking, f"return {tuple_text(facts)}, {tuple_text(views)}"])
