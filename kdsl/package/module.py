"""One kernel's two modules: the function that users call with its Triton, and its launch description."""

import re
import textwrap
from dataclasses import dataclass, replace

from kdsl.emit import contract, stream
from kdsl.emit.function import RESERVED, write_function
from kdsl.emit.names import Namer
from kdsl.emit.templates import template
from kdsl.emit.written import Writer, Written
from kdsl.package import linker
from kdsl.package.description import describe_kernel, describe_launch, describe_variant
from kdsl.package.digest import short_digest, variant_digest
from kdsl.package.entry import make_entry
from kdsl.package.printing import WIDTH, Call, Name, statement
from kdsl.schedules.contract.wave_tail import TailLaunch
from kdsl.schedules.plan import Fusion, Launch, Plan, Variant
from kdsl.semantics import Program
from kdsl.semantics.names import python_name
from kdsl.transforms.loaded_bounds import launch_conditions

_MODULE_GLOBALS = (*RESERVED, "torch", "runtime", "int", "bool", "str", "tuple", "__name__")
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
    description: str  # the text of the other module
    function: str
    digests: dict[str, str]  # by variant
    helpers: set[linker.Global]  # those that it reaches


def render_module(plan: Plan, program: Program, spec: str, description_module: str) -> Module:
    kernel = plan.kernel
    namer = Namer((*_MODULE_GLOBALS, *linker.reserved_names()))
    function_name = namer.claim(python_name(kernel.name))
    for each in (*kernel.parameters, *kernel.outputs):
        namer.claim(python_name(each.name))
    kernel_variable, description_variable = namer.claim("KERNEL"), namer.claim("DESCRIPTION")
    functions, variants = _write_variants(plan, namer)
    source = linker.kernel_source(functions)
    digests = {own.name: variant_digest(each, source) for own, each in zip(plan.variants, variants, strict=True)}
    variants = [
        replace(each, keywords={"name": name, "digest": digests[name], **each.keywords})
        for name, each in zip(digests, variants, strict=True)
    ]
    used = {name for each in linker.reached(source.definitions.values()) for name in each.linked.globals}
    header, digest = _header(spec), short_digest(repr(digests))
    binding = Call("runtime.Kernel", (Name(function_name), Name(description_variable)), {"digest": digest})
    text = template("module.py.jinja").render(
        header=header,
        imports=[line for _, line in source.imports({name for module, name in used if module == source.name}, 1)],
        description_module=description_module,
        description=description_variable,
        entry=make_entry(kernel, function_name, kernel_variable),
        functions=functions,
        binding=statement(f"{kernel_variable} = ", binding),
    )
    description = statement("DESCRIPTION = ", describe_kernel(plan, program, variants, digest))
    description = template("launches.py.jinja").render(header=header, description=description)
    return Module(text, description, function_name, digests, used)


def _write_variants(plan: Plan, namer: Namer) -> tuple[list[str], list[Call]]:
    """The source of every Triton function, and each variant's description."""
    kernel, sources, variants = plan.kernel, [], []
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
    return sources + [each.source for each in checks.values()], variants


def _header(spec: str) -> str:
    """In a file's first two lines, Python would take `coding=NAME` for its encoding."""
    path = re.sub(r"coding[:=]", "coding ", "".join(filter(str.isprintable, spec)))
    text = f"Generated by kdsl from {path}. Edit neither this nor that copy, but the original, and run `kdsl build`."
    return textwrap.fill(text, WIDTH, initial_indent="# ", subsequent_indent="# ")


def _summary(variant: Variant, launch: Launch) -> str:
    written = ", ".join(
        dict.fromkeys(equation.target.name for equation in launch.fusion.equations if equation.target.role != "check")
    )
    if launch.fusion.purpose in _PURPOSES:
        return f"{_PURPOSES[launch.fusion.purpose]}. Writes {written}."
    if launch.body is None and any(each.body is not None for each in variant.launches):
        return f"Writes {written}."
    return f"{variant.summary.capitalize()}. Writes {written}."
