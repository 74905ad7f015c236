"""The part that needs no GPU: the size of each space, the diversity of its code, and lines of source."""

import re
from contextlib import closing
from dataclasses import asdict
from importlib import resources
from typing import Any
from unittest import mock

import jinja2

from benchmarks.subjects import Subject, caption
from kdsl.codegen import templates
from kdsl.package import render_package
from kdsl.report.lines import count_lines, lines_of
from kdsl.runtime.internals import gpu
from kdsl.runtime.targets import TARGETS
from kdsl.tuning.binaries import compile_configs, sample_of, whole_space
from kdsl.tuning.pool import COMPILE_DEADLINE, CompilePool

_TARGETS = ("sm80", "sm90", "gfx90a")


def survey(subject: Subject, sample: int) -> dict[str, Any]:
    """Compiles the default and a random sample of the first shape's space."""
    shape, case = next(iter(subject.cases.items()))
    targets = {}
    with closing(CompilePool()) as pool:
        for target in _TARGETS:
            binding = subject.binding(case, gpu.typical(TARGETS[target]))
            space = whole_space(subject.space(binding))
            chosen = sample_of(space, sample)
            compiled = compile_configs(subject.built, binding, [(each, COMPILE_DEADLINE) for each in chosen], pool)
            fitting = [asdict(each.footprint) for each in compiled if each.footprint and not each.fault]
            targets[target] = {"space": len(space), "compiled": len(chosen), "footprints": fitting}
            print(subject.kernel.name, target, f"{len(fitting)} of {len(chosen)} fit", flush=True)
    lines = asdict(lines_of(subject.kernel, subject.package / f"_{subject.kernel.name}.py"))
    return {"shape": caption(shape), "targets": targets, "lines": lines | {"templates": _template_lines(subject)}}


def _template_lines(subject: Subject) -> int:
    """Of the templates that rendering this kernel uses, and of those that they name."""
    templates.template.cache_clear()
    real = jinja2.Environment.get_template
    with mock.patch.object(jinja2.Environment, "get_template", autospec=True, side_effect=real) as spy:
        render_package(subject.program, (subject.kernel,))
    names, total = list(dict.fromkeys(call.args[1] for call in spy.call_args_list)), 0
    for name in names:
        text = resources.files("kdsl.templates").joinpath(name).read_text(encoding="utf-8")
        names += [each for each in dict.fromkeys(re.findall(r'"([\w./]+\.jinja)"', text)) if each not in names]
        total += count_lines(re.sub(r"\{#.*?#\}", "", text, flags=re.DOTALL))
    return total
