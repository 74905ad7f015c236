"""The Triton type that a value is computed in."""

from kdsl.emit.parameters import Parameters
from kdsl.semantics.expr import BOOL, F32, I64, INT, ZERO, Expr, Op, Reduce, element_of
from kdsl.semantics.printing import call


def dtype_of(node: Expr, parameters: Parameters) -> str:
    fixed = {F32: "tl.float32", I64: "tl.int64", BOOL: "tl.int1", INT: parameters.int_type}
    if node.types in fixed:
        return fixed[node.types]
    dtypes = [parameters.int_type]
    for source in _typed_sources(node):
        element = element_of(source)
        dtypes.append(fixed[source.types] if element is None else parameters.element(element))
    return call("kl.widest", *dict.fromkeys(dtypes)).text


def identity_of(reducer: Reduce, parameters: Parameters) -> str:
    """What a lane outside the domain contributes."""
    if reducer.kind in ("sum", "sum_of_exp"):
        return "0.0" if reducer.types == F32 else "0"
    if reducer.kind == "prod":
        return "1.0" if reducer.types == F32 else "1"
    if reducer.types == F32:
        return 'float("-inf")' if reducer.kind == "max" else 'float("inf")'
    return f"kl.{'lowest' if reducer.kind == 'max' else 'highest'}({dtype_of(reducer, parameters)})"


def _typed_sources(node: Expr) -> list[Expr]:
    """The values whose types decide that of a node with several."""
    found: dict[Expr, None] = {}
    pending, seen = [node], {node}
    while pending:
        part = pending.pop()
        if element_of(part) is not None or len(part.types) == 1:
            found[part] = None
            continue
        if isinstance(part, Op) and part.op == "wide":
            found[Op("wide", (ZERO,))] = None
        operands = (part.body,) if isinstance(part, Reduce) else part.children
        pending += [each for each in operands if each not in seen and each.types != BOOL]
        seen.update(operands)
    return list(found)
