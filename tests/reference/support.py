import functools
from pathlib import Path

import torch

from kdsl.reference import evaluate, expect, make_inputs
from kdsl.semantics import Case, Kernel, load_files, load_text

STOCK = load_files(sorted((Path(__file__).parents[2] / "specs").glob("*.kspec")))
NAN, INF = float("nan"), float("inf")


@functools.cache
def kernel_of(signature: str, *lines: str) -> Kernel:
    return load_text("\n    ".join([f"kernel k{signature}:", *lines]) + "\n").kernels[0]


def tensors(kernel: Kernel, arguments: dict) -> dict:
    """Lists become tensors of the declared type."""
    names = {"f32": torch.float32, "i32": torch.int32, "i64": torch.int64, "bool": torch.bool, "bf16": torch.bfloat16}
    elements = {each.name: each.element.name for each in kernel.inputs}
    return {
        name: torch.tensor(value, dtype=names[elements[name]]) if isinstance(value, list) else value
        for name, value in arguments.items()
    }


def run(signature: str, *lines: str, **arguments) -> list:
    """The kernel's one result, which its own check must accept."""
    kernel = kernel_of(signature, *lines)
    arguments = tensors(kernel, arguments)
    results = evaluate(kernel, arguments)
    assert expect(kernel, arguments).mismatch(results) is None
    (result,) = results.values()
    return (result.double() if result.is_floating_point() else result).tolist()


def stock_inputs(name: str, *given: str, seed: int = 0, **values) -> dict:
    kernel = STOCK.kernel(name)
    defaults = {each.name: each.choices[0] for each in kernel.type_variables}
    defaults |= {each.name: each.default for each in kernel.options}
    return make_inputs(kernel, Case("test", defaults | values, frozenset(given)), seed=seed)


def same(a: list, b: list) -> bool:
    """Equality under which NaN equals NaN."""
    return torch.allclose(torch.tensor(a).double(), torch.tensor(b).double(), rtol=0, atol=0, equal_nan=True)
