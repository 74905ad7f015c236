"""A plan as the calls to `kdsl.runtime` that describe it."""

from typing import Any

from kdsl.emit.bounds import checker_count
from kdsl.emit.templates import python_literal
from kdsl.emit.written import Written
from kdsl.schedules.plan import Launch, Plan, Variant
from kdsl.schedules.stream.body import HopperStream
from kdsl.semantics.dtypes import INT_ELEMENT, ValueType
from kdsl.semantics.expr import TRUE, Expr, Tensor
from kdsl.semantics.formula import Formula, Substitution, replaced, text
from kdsl.semantics.kernel import Gradient, Kernel
from kdsl.semantics.names import python_name

_SCALAR_TYPES = {ValueType.F32: "f32", ValueType.BOOL: "bool", ValueType.INT: "i32", ValueType.I64: "i64"}


def describe_signature(plan: Plan) -> dict[str, list[str]]:
    kernel, requirements = plan.kernel, plan.kernel.requirements + plan.requirements
    return {
        "types": [python_literal((python_name(each.name), each.choices)) for each in kernel.type_variables],
        "sizes": [python_literal(python_name(size)) for size in kernel.sizes],
        "tensors": [_tensor(tensor, plan.zeroed.get(tensor.name), {}) for tensor in kernel.tensors],
        "scalars": [
            _call(
                "Scalar",
                python_name(each.name),
                _SCALAR_TYPES[each.type],
                default=each.default and text(each.default),
                optional=each.optional,
            )
            for each in kernel.scalars
        ],
        "options": [
            _call("Option", python_name(each.name), each.default, choices=each.choices, is_type=each.is_type)
            for each in kernel.options
        ],
        "requirements": [python_literal((text(each.condition), each.message)) for each in requirements],
        "magnitudes": [python_literal(each) for each in dict.fromkeys(map(text, plan.magnitudes))],
    }


def describe_variant(variant: Variant, launches: list[dict[str, Any]], checks: list[dict[str, Any]]) -> dict[str, Any]:
    return {
        "name": variant.name,
        "applies": text(variant.applies),
        "preferred": text(variant.preferred),
        "needs_table": variant.needs_table,
        "knobs": [
            _call("Knob", knob.name, knob.values, text(knob.default), is_fragile=knob.is_fragile)
            for knob in variant.knobs
        ],
        "terms": [python_literal((text(term), text(value))) for term, value in variant.terms.items()],
        "legal": _conditions(variant.legal),
        "sensible": _conditions(variant.sensible),
        "scratch": [_tensor(each.tensor, TRUE if each.zeroed else None, each.renames) for each in variant.scratch],
        "launches": launches,
        "checks": checks,
    }


def describe_launch(launch: Launch, function: Written, has_work: tuple[Expr, ...]) -> dict[str, Any]:
    def own(formula: Formula) -> str:
        return text(replaced(formula, launch.renames))

    descriptors = [
        _call(
            "Descriptor",
            python_name(view.tensor.name),
            own(when),
            *(tuple(map(own, each)) for each in (view.shape, view.strides, view.block)),
            own(view.offset),
        )
        for view, when in function.descriptors
    ]
    return {
        "function": function,
        "arguments": list(map(own, function.formulas)),
        "programs": own(launch.grid_size(has_work)),
        "checkers": "0" if isinstance(launch.body, HopperStream) else own(checker_count(launch)),
        "once": launch.once,
        "is_rare": launch.fusion.purpose == "redo",
        "warps": own(launch.warps),
        "overlaps": text(launch.starts_early),
        "options": [python_literal((name, own(value))) for name, value in launch.options],
        "descriptors": descriptors,
    }


def describe_gradient(gradient: Gradient, backward: Kernel) -> str:
    arguments = tuple(
        (python_name(parameter.name), python_name(argument) if isinstance(argument, str) else argument)
        for parameter, argument in zip(backward.parameters, gradient.arguments, strict=False)
    )
    upstream, inputs = (tuple(map(python_name, names)) for names in (gradient.upstream, gradient.inputs))
    return _call("Gradient", upstream, inputs, python_name(backward.name), arguments)


def _conditions(conditions: tuple[Formula, ...]) -> list[str]:
    return [python_literal(text(each)) for each in dict.fromkeys(conditions) if each is not TRUE]


def _tensor(tensor: Tensor, cleared: Formula | None, renames: Substitution) -> str:
    return _call(
        "Tensor",
        python_name(tensor.name),
        tensor.element.name if tensor.element == INT_ELEMENT else python_name(tensor.element.name),
        tuple(text(replaced(each, renames)) for each in tensor.shape),
        role=None if tensor.role == "input" else tensor.role,
        folded=tensor.folded,
        optional=tensor.optional,
        exists=None if tensor.condition is TRUE or tensor.optional else text(replaced(tensor.condition, renames)),
        cleared=None if cleared is None else text(cleared),
    )


def _call(name: str, *args: object, **unless_default: object) -> str:
    keywords = (f"{key}={python_literal(value)}" for key, value in unless_default.items() if value not in (None, False))
    return f"runtime.{name}({', '.join([*map(python_literal, args), *keywords])})"
