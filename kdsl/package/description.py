"""A plan as the calls to `kdsl.runtime` that describe it."""

from typing import Any

from kdsl.analysis.autocast import multiplied_types
from kdsl.ir.statements import Function
from kdsl.ir.values import Role
from kdsl.lowering.checks import checker_count
from kdsl.package.dependence import output_sources
from kdsl.package.printing import Call
from kdsl.schedules.plan import KnobRange, Launch, Plan, Scratch, Variant
from kdsl.schedules.stream.body import GluonStream
from kdsl.schedules.tma import View
from kdsl.semantics import Program
from kdsl.semantics.dtypes import INT_ELEMENT, ValueType
from kdsl.semantics.expr import ONE, TRUE, Expr, Tensor
from kdsl.semantics.formula import Formula, Substitution, replaced, text
from kdsl.semantics.kernel import DerivedGradient, Gradient, Kernel, ScalarParameter
from kdsl.semantics.names import python_name

_SCALAR_TYPES = {ValueType.F32: "f32", ValueType.BOOL: "bool", ValueType.INT: "i32", ValueType.I64: "i64"}


def describe_kernel(plan: Plan, program: Program, digest: str) -> Call:
    """All but its variants."""
    kernel = plan.kernel
    return _call(
        "Description",
        name=python_name(kernel.name),
        digest=digest,
        signature=_signature(plan),
        multiplied=multiplied_types(kernel) or None,
        sources=list(output_sources(kernel)),
        gradients=[_gradient(each, program.kernel(each.backward)) for each in kernel.gradients],
        derived=kernel.derived and _derived(kernel.derived),
    )


def describe_variant(variant: Variant, launches: list[Call], checks: list[Call]) -> Call:
    """All but its digest, which is taken from this."""
    described = _call(
        "Variant",
        name=variant.name,
        applies=None if variant.applies is TRUE else text(variant.applies),
        preferred=text(variant.preferred),
        knobs=list(map(_knob, variant.knobs)),
        estimate=None if variant.estimate is None else text(variant.estimate),
        slabs=None if variant.slabs is ONE else text(variant.slabs),
        terms=[(text(term), text(value)) for term, value in variant.terms.items()],
        legal=_conditions(variant.legal),
        sensible=_conditions(variant.sensible),
        scratch=list(map(_scratch, variant.scratch)),
        checks=checks,
        launches=launches,
    )
    return described if variant.is_portable else described.including(is_portable=False)


def describe_launch(launch: Launch, function: Function, has_work: tuple[Expr, ...]) -> Call:
    def own(formula: Formula) -> str:
        return text(replaced(formula, launch.renames))

    def sources(*roles: Role) -> list[Any]:
        return [each.source for each in function.parameters if each.role in roles]

    def passed(tensor: Tensor) -> str:
        return python_name(launch.passed.get(tensor.name, tensor.name))

    def descriptor(view: View, when: Formula) -> Call:
        extents = {key: tuple(map(own, getattr(view, key))) for key in ("shape", "strides", "block")}
        return _call("Descriptor", passed(view.tensor), when=own(when), **extents, offset=own(view.offset))

    checkers = "0" if isinstance(launch.body, GluonStream) else own(checker_count(launch))
    return _call(
        "Launch",
        function.name,
        programs=own(launch.grid_size(has_work)),
        checkers=None if checkers == "0" else checkers,
        once=launch.once,
        is_rare=launch.fusion.purpose == "redo",
        warps=own(launch.warps),
        pdl=text(launch.starts_early),
        tensors=tuple(map(passed, sources("pointer"))),
        scalars=tuple(python_name(each.name) for each in sources("scalar")),
        values=tuple(map(own, sources("size", "count", "constexpr"))),
        descriptors=[descriptor(view, when) for view, when in sources("descriptor")],
        options=[(name, own(value)) for name, value in launch.options],
    )


def _signature(plan: Plan) -> Call:
    kernel = plan.kernel
    return _call(
        "Signature",
        types=[(python_name(each.name), each.choices) for each in kernel.type_variables],
        sizes=tuple(map(python_name, kernel.sizes)),
        tensors=[_tensor(tensor, plan.zeroed.get(tensor.name), {}) for tensor in kernel.tensors],
        scalars=list(map(_scalar, kernel.scalars)),
        options=[
            _call("Option", python_name(each.name), each.default, choices=each.choices, is_type=each.is_type)
            for each in kernel.options
        ],
        requirements=[(text(each.condition), each.message) for each in kernel.requirements + plan.requirements],
        magnitudes=list(dict.fromkeys(map(text, plan.magnitudes))),
    )


def _knob(knob: KnobRange) -> Call:
    others = [text(each) for each in dict.fromkeys(knob.alternatives) if each is not knob.default]
    flags = {"is_fragile": knob.is_fragile, "splits_batch": knob.splits_batch}
    return _call(
        "Knob", knob.name, knob.values, text(knob.default), alternatives=others, group=knob.group or None, **flags
    )


def _scalar(scalar: ScalarParameter) -> Call:
    name, default = python_name(scalar.name), None if scalar.default is None else text(scalar.default)
    return _call("Scalar", name, _SCALAR_TYPES[scalar.type], default=default, optional=scalar.optional)


def _gradient(gradient: Gradient, backward: Kernel) -> Call:
    arguments = tuple(
        (python_name(parameter.name), python_name(argument) if isinstance(argument, str) else argument)
        for parameter, argument in zip(backward.parameters, gradient.arguments, strict=False)
    )
    upstream, inputs = (tuple(map(python_name, names)) for names in (gradient.upstream, gradient.inputs))
    return _call("Gradient", upstream, inputs, python_name(backward.name), arguments)


def _derived(gradient: DerivedGradient) -> Call:
    def renamed(names: Any) -> Any:
        return python_name(names) if isinstance(names, str) else tuple(map(renamed, names))

    steps = [
        _call("BackwardStep", *renamed(each[:3]), scatters=each.scatters, read_for=renamed(each.read_for) or None)
        for each in gradient.steps
    ]
    names = {key: renamed(value) for key, value in gradient._asdict().items() if key != "steps"}
    return _call("DerivedGradient", **names, steps=steps)


def _conditions(conditions: tuple[Formula, ...]) -> list[str]:
    return [text(each) for each in dict.fromkeys(conditions) if each is not TRUE]


def _scratch(scratch: Scratch) -> Call:
    tensor, otherwise = scratch.tensor, scratch.otherwise and python_name(scratch.otherwise.name)
    strides = tuple(map(text, tensor.strides)) if tensor.strides else None
    return _tensor(tensor, TRUE if scratch.zeroed else None, scratch.renames, strides=strides, otherwise=otherwise)


def _tensor(tensor: Tensor, cleared: Formula | None, renames: Substitution, **more: object) -> Call:
    return _call(
        "Tensor",
        python_name(tensor.name),
        tensor.element.name if tensor.element == INT_ELEMENT else python_name(tensor.element.name),
        tuple(text(replaced(size, renames)) for size in tensor.shape),
        role=None if tensor.role == "input" else tensor.role,
        folded=tensor.folded,
        optional=tensor.optional,
        exists=None if tensor.condition is TRUE or tensor.optional else text(replaced(tensor.condition, renames)),
        cleared=None if cleared is None else text(cleared),
        **more,
    )


def _call(kind: str, /, *args: object, **unless_default: object) -> Call:
    keywords = {key: value for key, value in unless_default.items() if value not in (None, False, [])}
    return Call(f"runtime.{kind}", args, keywords)
