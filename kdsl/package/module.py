"""One kernel's two modules: the function that users call with its Triton, and its launch description."""

import re
import textwrap
from collections.abc import Mapping
from typing import NamedTuple

from kdsl.codegen.printer import print_functions
from kdsl.codegen.templates import template
from kdsl.codegen.wrapping import WIDTH, wrap
from kdsl.ir.names import RESERVED, Namer
from kdsl.ir.statements import Function
from kdsl.package import linker
from kdsl.package.description import describe_kernel, describe_launch, describe_variant
from kdsl.package.digest import short_digest, variant_digest
from kdsl.package.entry import make_entry
from kdsl.package.printing import Call, Name, statement
from kdsl.package.sharing import with_shared_pieces
from kdsl.pipeline import compile_launch, launch_name
from kdsl.schedules.contract.wave_tail import TailLaunch
from kdsl.schedules.plan import Fusion, Plan
from kdsl.semantics import Program
from kdsl.semantics.names import python_name
from kdsl.transforms.loaded_bounds import launch_conditions

_MODULE_GLOBALS = (*RESERVED, "torch", "runtime", "int", "bool", "str", "tuple", "__name__")


class Module(NamedTuple):
    text: str
    description: str  # the text of the other module
    function: str
    export: Call  # what a package that imports it lazily has to know
    digests: dict[str, str]  # by variant
    helpers: set[linker.Global]  # those that it reaches


def render_module(plan: Plan, program: Program, entry: Mapping[str, str]) -> Module:
    """`entry` is the kernel's in the manifest."""
    kernel = plan.kernel
    namer = Namer((*_MODULE_GLOBALS, *linker.reserved_names()))
    function_name = namer.claim(python_name(kernel.name))
    for each in (*kernel.parameters, *kernel.outputs):
        namer.claim(python_name(each.name))
    kernel_variable, description_variable = namer.claim("KERNEL"), namer.claim("DESCRIPTION")
    functions, variants = _compile_variants(plan, namer)
    source = linker.kernel_source(functions)
    digests = {own.name: variant_digest(each, source) for own, each in zip(plan.variants, variants, strict=True)}
    for name, variant in zip(digests, variants, strict=True):
        variant.keywords = {"name": name, "digest": digests[name], **variant.keywords}
    used = {name for each in linker.reached(source.definitions.values()) for name in each.linked.globals}
    header, digest = _header(entry["spec"]), short_digest(repr(digests))
    binding = Call("runtime.Kernel", (Name(function_name), Name(description_variable)), {"digest": digest})
    text = template("module.py.jinja").render(
        header=header,
        imports=[line for _, line in source.imports({name for module, name in used if module == source.name}, 1)],
        description_module=entry["description"],
        description=description_variable,
        entry=make_entry(kernel, function_name, kernel_variable),
        functions=map(wrap, functions),
        binding=statement(f"{kernel_variable} = ", binding),
    )
    described = describe_kernel(plan, program, digest)
    parameters = tuple(python_name(each.name) for each in kernel.parameters)
    export = Call("runtime.Export", (entry["module"], function_name, parameters, described.including(variants=())))
    return Module(text, _description_text(header, described, variants), function_name, export, digests, used)


def _description_text(header: str, described: Call, variants: list[Call]) -> str:
    pieces, names = with_shared_pieces(variants, reserved=["DESCRIPTION"])
    pieces.append(("DESCRIPTION", described.including(variants=tuple(names))))
    statements = [statement(f"{name} = ", value) for name, value in pieces]
    return template("launches.py.jinja").render(header=header, statements=statements)


def _compile_variants(plan: Plan, namer: Namer) -> tuple[list[str], list[Call]]:
    """The source of every Triton function, and each variant's description."""
    kernel, variants, has_work = plan.kernel, [], launch_conditions(plan.kernel.equations)
    functions: dict[object, Function] = {}
    checks: dict[Fusion, Function] = {}  # the variants share them
    for variant in plan.variants:
        launches, code = [], None
        for launch in variant.launches:
            code = code if isinstance(launch.body, TailLaunch) else launch.code
            if code not in functions:
                functions[code] = compile_launch(plan, variant, launch, namer.claim(launch_name(plan, variant, launch)))
            launches.append(describe_launch(launch, functions[code], has_work))
        for launch in (launch for launch in variant.checks if launch.fusion not in checks):
            checks[launch.fusion] = compile_launch(plan, variant, launch, namer.claim(f"{kernel.name}_check"))
        ahead = [describe_launch(launch, checks[launch.fusion], ()) for launch in variant.checks]
        variants.append(describe_variant(variant, launches, ahead))
    return [text for each in (*functions.values(), *checks.values()) for text in print_functions(each)], variants


def _header(spec: str) -> str:
    """In a file's first two lines, Python would take `coding=NAME` for its encoding."""
    path = re.sub(r"coding[:=]", "coding ", "".join(filter(str.isprintable, spec)))
    text = f"Generated by kdsl from {path}. Edit neither this nor that copy, but the original, and run `kdsl build`."
    return textwrap.fill(text, WIDTH, initial_indent="# ", subsequent_indent="# ")
