"""The Python function that users call: its signature and docstring."""

import textwrap
from typing import NamedTuple

from kdsl.codegen.wrapping import WIDTH
from kdsl.ir.names import python_literal
from kdsl.package.printing import Call, Name, statement
from kdsl.semantics.dtypes import ValueType
from kdsl.semantics.expr import TRUE, Const, Tensor
from kdsl.semantics.kernel import Kernel, OptionParameter, Parameter, ScalarParameter
from kdsl.semantics.names import python_name
from kdsl.semantics.printing import show

_PYTHON_TYPES = {ValueType.F32: "float", ValueType.BOOL: "bool", ValueType.INT: "int", ValueType.I64: "int"}


class Entry(NamedTuple):
    name: str
    parameters: list[str]
    returns: str
    doc: str
    body: str


def make_entry(kernel: Kernel, name: str, kernel_variable: str) -> Entry:
    parameters = []
    defaults_began = False
    for parameter in kernel.parameters:
        annotation, default = _annotation_and_default(parameter)
        if default is None and defaults_began:  # Python insists on one; the call still refuses None
            annotation, default = f"{annotation} | None", "None"
        defaults_began |= default is not None
        parameters.append(f"{python_name(parameter.name)}: {annotation}" + (f" = {default}" if default else ""))
    if kernel.outputs:
        parameters += ["*", *(f"{python_name(output.name)}: torch.Tensor | None = None" for output in kernel.outputs)]
    groups = (kernel.tensors, kernel.scalars, kernel.options)
    call = Call(kernel_variable, tuple(tuple(Name(python_name(each.name)) for each in group) for group in groups))
    return Entry(name, parameters, _returns(kernel), _docstring(kernel), statement("return ", call, depth=1))


def _annotation_and_default(parameter: Parameter) -> tuple[str, str | None]:
    match parameter:
        case Tensor():
            return ("torch.Tensor | None", "None") if parameter.optional else ("torch.Tensor", None)
        case OptionParameter():
            annotation = "str | torch.dtype" if parameter.is_type else type(parameter.default).__name__
            return annotation, python_literal(parameter.default)
        case ScalarParameter(default=Const(value)):
            return _PYTHON_TYPES[parameter.type], python_literal(value)
        case ScalarParameter() if parameter.optional or parameter.default is not None:
            return f"{_PYTHON_TYPES[parameter.type]} | None", "None"
    return _PYTHON_TYPES[parameter.type], None


def _returns(kernel: Kernel) -> str:
    always = sum(output.condition is TRUE for output in kernel.outputs)
    counts = sorted(range(always, len(kernel.outputs) + 1), key=lambda count: count == 0)  # None goes last
    choices = [{0: "None", 1: "torch.Tensor"}.get(n, f"tuple[{', '.join(['torch.Tensor'] * n)}]") for n in counts]
    if len(") -> :" + (annotation := " | ".join(choices))) <= WIDTH:
        return annotation
    return f"(\n{textwrap.fill(annotation, WIDTH, initial_indent='    ', subsequent_indent='    ')}\n)"


def _docstring(kernel: Kernel) -> str:
    lines = [kernel.doc or f"The {kernel.name} kernel.", "", "Args:"]
    lines += [f"    {python_name(parameter.name)}: {describe(parameter)}" for parameter in kernel.parameters]
    if kernel.outputs:
        lines += ["", "Returns, or writes into the buffers passed as:"]
        lines += [f"    {python_name(output.name)}: {describe(output)}" for output in kernel.outputs]
    if kernel.type_variables:
        lines += ["", "Types:", *(f"    {each.name}: {', '.join(each.choices)}" for each in kernel.type_variables)]
    text = "\n".join(line.rstrip() for line in "\n".join(lines).split("\n"))
    text = text.replace("\\", "\\\\").replace('"""', '\\"\\"\\"')
    text = "".join(each if each.isprintable() or each == "\n" else " " for each in text)
    return "\n".join(map(_wrapped, text.split("\n")))


def _wrapped(line: str) -> str:
    """Only at spaces, so that no word or escape is cut. The first line comes after the quotes."""
    indent = line[: len(line) - len(line.lstrip())] * 2
    width = WIDTH - len('    """')
    return textwrap.fill(line, width, subsequent_indent=indent, break_long_words=False, break_on_hyphens=False)


def describe(parameter: Parameter) -> str:
    match parameter:
        case Tensor():
            sizes = ", ".join(map(show, parameter.shape))
            notes = {
                "updated in place": parameter.role == "inout",
                "optional": parameter.optional,
                f"only if {show(parameter.condition)}": parameter.role == "output" and parameter.condition is not TRUE,
                "with no entry in use twice": parameter.unique,
                f"rising from 0 to at most {show(parameter.splits or TRUE)}": parameter.splits is not None,
            }
            shape = f"{parameter.element.name}[{'*' * parameter.folded}{sizes}]"
            return ", ".join([shape, *(note for note, applies in notes.items() if applies)])
        case OptionParameter():
            choices = f", one of {', '.join(map(str, parameter.choices))}" if parameter.choices else ""
            return f"a compile-time option{choices}"
    default = "" if parameter.default is None else f", {show(parameter.default)} by default"
    return _PYTHON_TYPES[parameter.type] + (", optional" if parameter.optional else default)
