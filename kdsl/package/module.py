"""One kernel's Python module: the function that users call, its Triton, and its description."""

import hashlib
import re
from dataclasses import dataclass

from kdsl.emit import contract, stream
from kdsl.emit.function import RESERVED, write_function
from kdsl.emit.names import Namer
from kdsl.emit.templates import template
from kdsl.emit.written import Writer, Written
from kdsl.package.description import describe_gradient, describe_launch, describe_signature, describe_variant
from kdsl.package.entry import make_entry
from kdsl.schedules.contract.wave_tail import TailLaunch
from kdsl.schedules.plan import Fusion, Launch, Plan, Variant
from kdsl.semantics import Program
from kdsl.semantics.names import python_name
from kdsl.transforms.loaded_bounds import launch_conditions

PACKAGE_FORMAT = 1
_MODULE_GLOBALS = (*RESERVED, *contract.MODULES, "torch", "runtime", "int", "bool", "str", "tuple", "__name__")
_PURPOSES = {
    "merge": "Merges the partial results",
    "copy": "Copies what will be overwritten",
    "redo": "Goes through the marked tiles again, keeping NaN and infinity out of the dots",
    "early": "Works out what a later launch needs whole",
}
_CHECK_SUMMARY = "Asserts that the subscripts are in range."
# By the type of a launch's body.
_WRITERS: dict[type, Writer] = {type(None): write_function, **stream.WRITERS, **contract.WRITERS}


@dataclass(frozen=True)
class Module:
    text: str
    function: str
    code: str  # changes when the Triton does, but not with comments


def render_module(plan: Plan, program: Program, spec: str) -> Module:
    kernel = plan.kernel
    namer = Namer(_MODULE_GLOBALS)
    function_name = namer.claim(python_name(kernel.name))
    for each in (*kernel.parameters, *kernel.outputs):
        namer.claim(python_name(each.name))
    entry = make_entry(kernel, function_name, namer.claim("KERNEL"))
    sources, variants = [], []
    checks: dict[Fusion, Written] = {}  # the variants share them
    has_work = launch_conditions(kernel.equations)
    for variant in plan.variants:
        functions: list[Written] = []
        for launch in variant.launches:
            if isinstance(launch.body, TailLaunch):
                functions.append(functions[-1])
            else:
                name = namer.claim("_".join(filter(None, (kernel.name, variant.name, launch.fusion.purpose))))
                functions.append(_WRITERS[type(launch.body)](plan, launch, name, _summary(variant, launch)))
                sources.append(functions[-1].source)
        launches = [describe_launch(*each, has_work) for each in zip(variant.launches, functions, strict=True)]
        for launch in (launch for launch in variant.checks if launch.fusion not in checks):
            checks[launch.fusion] = write_function(plan, launch, namer.claim(f"{kernel.name}_check"), _CHECK_SUMMARY)
        ahead = [describe_launch(launch, checks[launch.fusion], ()) for launch in variant.checks]
        variants.append(describe_variant(variant, launches, ahead))
    description = template("description.jinja").render(
        signature=describe_signature(plan),
        gradients=[describe_gradient(each, program.kernel(each.backward)) for each in kernel.gradients],
        variants=variants,
    )
    sources += [each.source for each in checks.values()]
    triton_code = "".join(re.sub(r"\n\s*#.*", "", source) for source in sources)
    code = hashlib.sha256(triton_code.encode()).hexdigest()[:12]
    text = template("module.py.jinja").render(
        spec=_as_first_comment(spec),
        uses_libdevice="libdevice." in triton_code,
        uses_gluon="@gluon." in triton_code,
        uses_language="kl." in triton_code,
        uses={name for name in (*contract.MODULES, "hopper") if re.search(rf"\b{name}\.\w+\(", triton_code)},
        entry=entry,
        functions=sources,
        format=PACKAGE_FORMAT,
        name=python_name(kernel.name),
        code=code,
        description=description,
    )
    return Module(text, function_name, code)


def _as_first_comment(path: str) -> str:
    """There, Python would take `coding=NAME` for the encoding of the whole module."""
    return re.sub(r"coding[:=]", "coding ", "".join(filter(str.isprintable, path)))


def _summary(variant: Variant, launch: Launch) -> str:
    written = ", ".join(
        dict.fromkeys(equation.target.name for equation in launch.fusion.equations if equation.target.role != "check")
    )
    if launch.fusion.purpose in _PURPOSES:
        return f"{_PURPOSES[launch.fusion.purpose]}. Writes {written}."
    if launch.body is None and any(each.body is not None for each in variant.launches):
        return f"Writes {written}."
    return f"{variant.summary.capitalize()}. Writes {written}."
