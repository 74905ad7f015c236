"""`tune` and `grad` items."""

from collections.abc import Mapping

from kdsl.diagnostics import error, suggest
from kdsl.semantics.dtypes import ValueType
from kdsl.semantics.elaborate import Elaborator, Place
from kdsl.semantics.expr import Const, Index, Knob, Tensor, walk
from kdsl.semantics.kernel import Gradient, Kernel, KnobSetting, Requirement, ScalarParameter, Tuning, Value
from kdsl.semantics.names import Meaning, Scope, check_distinct
from kdsl.semantics.signature import literal_value, static_value
from kdsl.syntax import tree


def check_tune(node: tree.Tune, kernel: Kernel, scope: Scope) -> Tuning:
    settings = [line for line in node.lines if isinstance(line, tree.Setting)]
    knobs = {}
    for setting in settings:
        if setting.name.text in knobs:
            raise error(f"knob '{setting.name.text}' is set twice", setting.span, "list its values in one line")
        values = tuple(dict.fromkeys(_knob_value(setting.name.text, value, scope) for value in setting.values))
        knobs[setting.name.text] = KnobSetting(setting.name.text, values, setting.span)
    indices = {n.name for equation in kernel.equations for n in walk(*equation.expressions) if isinstance(n, Index)}
    numeric = ["warps", "stages", *(f"{kind}.{index}" for kind in ("tile", "split") for index in sorted(indices))]
    known: dict[str, Meaning] = {name: Knob(name) for name in numeric}
    requirements = []
    for line in node.lines:
        if isinstance(line, tree.Require):
            inside = scope.new_child(known | _named_knobs(line.condition, knobs, scope))
            condition = static_value(Elaborator().condition(line.condition, Place(inside)), line.condition, "a require")
            requirements.append(Requirement(condition, " ".join(line.condition.span.text.split()), line.span))
    return Tuning(tuple(knobs.values()), tuple(requirements))


def _knob_value(knob: str, node: tree.Node, scope: Scope) -> Value:
    counted = knob in ("warps", "stages") or knob.startswith(("tile.", "split."))
    if not counted and isinstance(node, tree.Name) and node.text not in ("true", "false"):
        return node.text
    value = literal_value(node, scope, "a knob's value")
    if counted and (type(value) is not int or value < 1):
        raise error(f"{knob} must be a whole number, 1 or more", node.span, "for example: 4")
    if (knob == "warps" or knob.startswith("tile.")) and int(value) & (int(value) - 1):
        raise error(
            f"{knob} must be a power of two", node.span, f"use {1 << int(value).bit_length() - 1} or twice that"
        )
    return value


def _named_knobs(condition: tree.Node, knobs: Mapping[str, KnobSetting], scope: Scope) -> dict[str, Meaning]:
    """The meanings that `variant == row` needs: a knob whose values are names, and the name."""
    named = {"variant", *(name for name, knob in knobs.items() if isinstance(knob.values[0], str))}
    meanings: dict[str, Meaning] = {name: Knob(name, max(Const(k.values[0]).types)) for name, k in knobs.items()}
    for part in tree.descendants(condition):
        if isinstance(part, tree.Operation) and part.operator in ("==", "!="):
            words = [operand.text for operand in part.operands if isinstance(operand, tree.Name)]
            if named.intersection(words):
                meanings |= {word: Knob(word, ValueType.CHOICE) if word in named else Const(word) for word in words}
    return {
        name: meaning for name, meaning in meanings.items() if isinstance(meaning, Knob) or name not in scope.maps[0]
    }


def check_grad(node: tree.Grad, forward: Kernel, kernels: Mapping[str, Kernel], scope: Scope) -> Gradient:
    if not isinstance(node.backward, tree.Call):
        raise error("expected a call of the backward kernel", node.backward.span, "write BACKWARD(dy, x, ...)")
    callee = node.backward.function
    if callee.text not in kernels:
        raise error(
            f"unknown kernel '{callee.text}'", callee.span, suggest(callee.text, kernels, "define it in this file")
        )
    backward = kernels[callee.text]
    if any(tensor.role == "inout" for tensor in (*forward.inputs, *backward.inputs)):
        raise error("a kernel with an inout cannot take part in a grad", node.span, "write to an output")
    if len(node.upstream) != len(forward.outputs):
        hint = f"name one gradient for each of {', '.join(output.name for output in forward.outputs)}"
        raise error(f"'{forward.name}' has {len(forward.outputs)} outputs, not {len(node.upstream)}", node.span, hint)
    check_distinct([*node.upstream, *node.inputs], "gradients")
    own = [each.name for each in (*forward.parameters, *forward.outputs)]  # type: ignore[attr-defined]
    for name in node.upstream:
        if name.text in own:
            raise error(f"'{name.text}' is already a parameter or output", name.span, f"call it d{name.text}")
    inputs = {tensor.name: tensor for tensor in forward.inputs}
    taken = {name for gradient in forward.gradients for name in gradient.inputs}
    for name in node.inputs:
        if name.text not in inputs or ValueType.F32 not in inputs[name.text].element.value_types:
            hint = suggest(name.text, inputs, "only floating tensors have gradients")
            raise error(f"'{name.text}' is not a floating tensor parameter of '{forward.name}'", name.span, hint)
        if name.text in taken:
            raise error(f"'{name.text}' already has a grad", name.span, "remove it from one line")
    if len(node.inputs) != len(backward.outputs):
        message = f"'{backward.name}' returns {len(backward.outputs)} gradients, not {len(node.inputs)}"
        raise error(message, callee.span, "list one input for each of its outputs")
    tensors = [*inputs, *(output.name for output in forward.outputs), *(name.text for name in node.upstream)]
    arguments = _backward_arguments(node.backward, backward, own + tensors, tensors, scope)
    return Gradient(tuple(n.text for n in node.upstream), tuple(n.text for n in node.inputs), backward.name, arguments)


def _backward_arguments(
    call: tree.Call, backward: Kernel, known: list[str], tensors: list[str], scope: Scope
) -> tuple[str | tuple[Value], ...]:
    if len(call.args) > len(backward.parameters):
        raise error(f"'{backward.name}' takes {len(backward.parameters)} arguments", call.span, "remove the extra ones")
    for parameter in backward.parameters[len(call.args) :]:
        needed = isinstance(parameter, Tensor) or (isinstance(parameter, ScalarParameter) and parameter.default is None)
        if needed and not getattr(parameter, "optional", False):
            raise error(f"'{backward.name}' also needs '{parameter.name}'", call.span, "pass it")
    arguments: list[str | tuple[Value]] = []
    for arg, parameter in zip(call.args, backward.parameters, strict=False):
        text = arg.span.text
        if (text in tensors) != isinstance(parameter, Tensor):
            wanted = "a tensor" if isinstance(parameter, Tensor) else "a scalar or option"
            raise error(f"'{parameter.name}' must be {wanted}", arg.span, suggest(text, known, "check the order"))
        if text in known:
            arguments.append(text)
        else:
            is_choice = text in (getattr(parameter, "choices", None) or ())
            arguments.append((text if is_choice else literal_value(arg, scope, "this argument"),))
    return tuple(arguments)
