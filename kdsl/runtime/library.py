"""Names and schemas in torch.library."""

import itertools
import re
from typing import Any

import torch

from kdsl.runtime.description import Signature

STOCK_PACKAGE = "kdsl.kernels"

# The schema parser's own words, and the attributes that `torch.ops` and its namespaces have already.
_RESERVED = {
    "Ellipsis",
    "NoneType",
    "name",
    "self",
    "higher_order",
    "load_library",
    "import_module",
    "loaded_libraries",
}
IN_TENSOR = ".tensor"  # ends the name of a parameter that holds a float, in place of that scalar
MOST_PARAMETERS = 64
_SCALAR_TYPES = {"f32": "float", "bool": "bool", "i32": "SymInt", "i64": "SymInt"}
_libraries: dict[str, torch.library.Library] = {}  # an op lasts as long as its library


def claim(package: str, name: str) -> tuple[torch.library.Library, str]:
    """A library in which the name is free. A package that is imported again gets a numbered namespace."""
    wanted, name = "kdsl" if package == STOCK_PACKAGE else _identifier(package.replace(".", "_")), _identifier(name)
    candidates = itertools.chain([wanted], (f"{wanted}_{number}" for number in itertools.count(2)))
    namespace = next(each for each in candidates if not hasattr(getattr(torch.ops, each), name))
    if namespace not in _libraries:
        _libraries[namespace] = torch.library.Library(namespace, "FRAGMENT")
    return _libraries[namespace], name


def define(library: torch.library.Library, name: str, schema: str) -> Any:
    library.define(name + schema, tags=(torch.Tag.pt2_compliant_tag,))
    packet, _, overload = name.partition(".")
    return getattr(getattr(getattr(torch.ops, library.ns), packet), overload or "default")


def schema_of(signature: Signature, parameters: tuple[str, ...]) -> str:
    """An output among the parameters is a buffer. None stands for any default."""
    types: dict[str, str] = {}
    for at, tensor in enumerate(signature.tensors):
        may_be_absent = tensor.optional or tensor.role == "output"
        types[tensor.name] = "Tensor" + f"(a{at}!)" * (tensor.role != "input") + "?" * may_be_absent
    for scalar in signature.scalars:
        types[scalar.name] = _SCALAR_TYPES[scalar.type] + "?" * (scalar.optional or scalar.default is not None)
        types[scalar.name + IN_TENSOR] = "Tensor?"
    types |= {option.name: f"{type(option.default).__name__}?" for option in signature.options}
    required = max((at + 1 for at, name in enumerate(parameters) if not types[name].endswith("?")), default=0)
    listed = (f"{types[name]} {_identifier(name)}" + "=None" * (at >= required) for at, name in enumerate(parameters))
    results = ["Tensor"] * len(signature.outputs)
    return f"({', '.join(listed)}) -> ({', '.join(results)})"


def _identifier(name: str) -> str:
    plain = re.sub(r"\W|^\d", lambda found: f"u{ord(found[0]):04x}", name, flags=re.ASCII)
    return f"{plain}_" if plain in _RESERVED or plain.startswith("_") else plain
