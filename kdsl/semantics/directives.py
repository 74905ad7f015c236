"""Checks `tune` and `grad` items."""

import re
from collections.abc import Mapping

from kdsl.diagnostics import count, error, suggest
from kdsl.semantics import limits
from kdsl.semantics.dtypes import ValueType
from kdsl.semantics.elaborate import Elaborator
from kdsl.semantics.expr import Const, Index, Knob, Tensor, walk
from kdsl.semantics.graph import descend
from kdsl.semantics.kernel import (
    Gradient,
    GradientRequest,
    Kernel,
    KnobSetting,
    OptionParameter,
    Requirement,
    Tuning,
    Value,
    takes_none,
)
from kdsl.semantics.names import Def, FunctionChoice, Meaning, Place, Scope, check_distinct
from kdsl.semantics.signature import literal_value, static_value
from kdsl.syntax import tree

_NAMED_KNOBS = ("variant", "cache", "order", "overlap", "loads", "grid", "weights", "empty", "operands")
_COUNTED_KNOBS = ("merge", "warps", "stages", "group", "registers")
_STAGES = ("", *(f"_{n + 1}" for n in range(limits.MOST_EARLIER_STAGES)))  # what the knobs of a plan's stages end in


def kernel_named(name: tree.Name, kernels: Mapping[str, Kernel]) -> Kernel:
    if name.text not in kernels:
        raise error(f"unknown kernel '{name.text}'", name.span, suggest(name.text, kernels, "define it in this file"))
    return kernels[name.text]


def check_tune(node: tree.Tune, kernel: Kernel, scope: Scope) -> Tuning:
    limits.check_tune(node)
    settings = [line for line in node.lines if isinstance(line, tree.Setting)]
    knobs = {}
    for setting in settings:
        if setting.name.text in knobs:
            raise error(f"knob '{setting.name.text}' is set twice", setting.span, "list its values in one line")
        values = tuple(dict.fromkeys(_knob_value(setting.name.text, value, scope) for value in setting.values))
        knobs[setting.name.text] = KnobSetting(setting.name.text, values, setting.span)
    indices = {n.name for equation in kernel.equations for n in walk(*equation.expressions) if isinstance(n, Index)}
    numeric = [*_COUNTED_KNOBS, *(f"{kind}.{index}" for kind in ("tile", "split") for index in sorted(indices))]
    known: dict[str, Meaning] = {name + stage: Knob(name + stage) for name in numeric for stage in _STAGES}
    requirements = []
    for line in node.lines:
        if isinstance(line, tree.Require):
            inside = scope.new_child(known | _named_knobs(line.condition, knobs, scope))
            condition = static_value(Elaborator().condition(line.condition, Place(inside)), line.condition, "a require")
            requirements.append(Requirement(condition, line.condition.span.one_line, line.span))
    return Tuning(tuple(knobs.values()), tuple(requirements))


def _knob_value(knob: str, node: tree.Node, scope: Scope) -> Value:
    kind = re.sub(r"_\d+$", "", knob)
    counted = kind in _COUNTED_KNOBS or knob.startswith(("tile.", "split."))
    if not counted and isinstance(node, tree.Name) and node.text not in ("true", "false"):
        return node.text
    value = literal_value(node, scope, "a knob's value")
    if counted and (type(value) is not int or value < 1):
        raise error(f"{knob} must be a whole number, 1 or more", node.span, "for example: 4")
    if (kind in ("merge", "warps") or knob.startswith("tile.")) and int(value) & (int(value) - 1):
        below = 1 << int(value).bit_length() - 1
        raise error(f"{knob} must be a power of two", node.span, f"use {below} or twice that")
    return value


def _named_knobs(condition: tree.Node, knobs: Mapping[str, KnobSetting], scope: Scope) -> dict[str, Meaning]:
    """The meanings that `variant == row` needs: a knob whose values are names, and the name."""
    named = {name + stage for name in _NAMED_KNOBS for stage in _STAGES}
    named |= {name for name, knob in knobs.items() if isinstance(knob.values[0], str)}
    meanings: dict[str, Meaning] = {name: Knob(name, max(Const(k.values[0]).types)) for name, k in knobs.items()}
    for part in tree.descendants(condition):
        if isinstance(part, tree.Operation) and part.operator in ("==", "!="):
            words = [operand.text for operand in part.operands if isinstance(operand, tree.Name)]
            if any(word in named and word not in scope.maps[0] for word in words):
                meanings |= {word: Knob(word, ValueType.CHOICE) if word in named else Const(word) for word in words}
    return {name: each for name, each in meanings.items() if isinstance(each, Knob) or name not in scope.maps[0]}


def check_derive(node: tree.Derive, forward: Kernel, scope: Scope) -> GradientRequest:
    _check_no_inout(node, forward)
    if forward.request is not None:
        raise error(f"'{forward.name}' already has a derived gradient", node.span, "list all the inputs in one line")
    check_distinct(list(node.inputs or ()), "gradients")
    _check_inputs(node.inputs or (), forward)
    choices = (scope[each.name] for each in forward.options)
    functions = [function for each in choices if isinstance(each, FunctionChoice) for _, function in each.functions]
    used = descend((each for each in functions if isinstance(each, Def)), _defs_in)
    definitions = {each.node.name.text: each.node.span.text.rstrip() for each in reversed(used)}
    return GradientRequest(tuple(name.text for name in node.inputs or ()), definitions, node.span)


def _defs_in(function: Def) -> list[Def]:
    names = (each.text for each in tree.descendants(function.node.body) if isinstance(each, tree.Name))
    return [each for each in map(function.scope.get, names) if isinstance(each, Def)]


def _check_no_inout(node: tree.Node, *kernels: Kernel) -> None:
    if any(tensor.role == "inout" for kernel in kernels for tensor in kernel.inputs):
        raise error("a kernel with an inout cannot take part in a grad", node.span, "write to an output")


def _check_inputs(names: tuple[tree.Name, ...], forward: Kernel) -> dict[str, Tensor]:
    """Returns the forward's inputs by name."""
    inputs = {tensor.name: tensor for tensor in forward.inputs}
    taken = {*forward.gradient_inputs, *(forward.request.inputs if forward.request else ())}
    for name in names:
        if name.text not in inputs or ValueType.F32 not in inputs[name.text].element.value_types:
            hint = suggest(name.text, inputs, "only floating tensors have gradients; declare a learned scalar as f32[]")
            raise error(f"'{name.text}' is not a floating tensor parameter of '{forward.name}'", name.span, hint)
        if name.text in taken:
            raise error(f"'{name.text}' already has a grad", name.span, "remove it from one line")
    return inputs


def check_grad(node: tree.Grad, forward: Kernel, kernels: Mapping[str, Kernel], scope: Scope) -> Gradient:
    if not isinstance(node.backward, tree.Call):
        raise error("expected a call of the backward kernel", node.backward.span, "write BACKWARD(dy, x, ...)")
    callee = node.backward.function
    backward = kernel_named(callee, kernels)
    _check_no_inout(node, forward, backward)
    if len(node.upstream) > len(forward.outputs):
        message = f"'{forward.name}' has {count(len(forward.outputs), 'output')}, not {len(node.upstream)}"
        hint = f"name the gradients of {', '.join(output.name for output in forward.outputs)}, in that order"
        raise error(message, node.upstream[len(forward.outputs)].span, hint)
    check_distinct([*node.upstream, *node.inputs], "gradients")
    own = [each.name for each in forward.parameters + forward.outputs]
    for name in node.upstream:
        if name.text in own:
            raise error(f"'{name.text}' is already a parameter or output", name.span, f"call it d{name.text}")
    inputs = _check_inputs(node.inputs, forward)
    if len(node.inputs) != len(backward.outputs):
        message = f"'{backward.name}' returns {count(len(backward.outputs), 'gradient')}, not {len(node.inputs)}"
        raise error(message, callee.span, "list one input for each of its outputs")
    for name, gradient in zip(node.inputs, backward.outputs, strict=True):
        _check_rank(name, inputs[name.text], gradient)
    tensors = {tensor.name: tensor for tensor in forward.tensors}
    tensors |= {name.text: output for name, output in zip(node.upstream, forward.outputs, strict=False)}
    arguments = _backward_arguments(node.backward, backward, [*own, *tensors], tensors, scope)
    _check_shared(node.backward, forward, backward)
    return Gradient(tuple(n.text for n in node.upstream), tuple(n.text for n in node.inputs), backward.name, arguments)


def _backward_arguments(
    call: tree.Call, backward: Kernel, known: list[str], tensors: Mapping[str, Tensor], scope: Scope
) -> tuple[str | tuple[Value | None], ...]:
    if len(call.args) > len(backward.parameters):
        message = f"'{backward.name}' takes {count(len(backward.parameters), 'argument')}"
        raise error(message, call.args[len(backward.parameters)].span, "remove the extra ones")
    for parameter in backward.parameters[len(call.args) :]:
        if not isinstance(parameter, OptionParameter) and not takes_none(parameter):
            raise error(f"'{backward.name}' also needs '{parameter.name}'", call.span, "pass it")
    arguments: list[str | tuple[Value | None]] = []
    for arg, parameter in zip(call.args, backward.parameters, strict=False):
        text = arg.span.text
        if text == "none" and text not in known and takes_none(parameter):
            arguments.append((None,))
            continue
        if (text in tensors) != isinstance(parameter, Tensor):
            wanted = "a tensor" if isinstance(parameter, Tensor) else "a scalar or option"
            raise error(f"'{parameter.name}' must be {wanted}", arg.span, suggest(text, known, "check the order"))
        if isinstance(parameter, Tensor):
            _check_rank(arg, tensors[text], parameter)
        if text in known:
            arguments.append(text)
        else:
            is_choice = isinstance(parameter, OptionParameter) and text in (parameter.choices or ())
            arguments.append((text if is_choice else literal_value(arg, scope, "this argument"),))
    return tuple(arguments)


def _check_shared(call: tree.Call, forward: Kernel, backward: Kernel) -> None:
    """Refuses to leave out a parameter that both kernels have: the backward would silently use its own default."""
    shared = {each.name for each in forward.parameters}
    for parameter in backward.parameters[len(call.args) :]:
        if parameter.name in shared:
            other = "none" if takes_none(parameter) else "a literal"
            message = f"both kernels have '{parameter.name}', but this call of '{backward.name}' leaves it out"
            raise error(message, call.span, f"pass {parameter.name}, or {other} if the backward must not follow it")


def _check_rank(node: tree.Node, own: Tensor, other: Tensor) -> None:
    if len(own.shape) != len(other.shape) and not own.folded and not other.folded:
        message = f"'{node.span.text}' has {count(len(own.shape), 'dimension')}"
        raise error(f"{message}, but '{other.name}' has {len(other.shape)}", node.span, "check the order")
