"""Applies a spec's `tune` block to the variants that its schedule offers."""

from dataclasses import replace

from kdsl.diagnostics import Diagnostic, error, suggest, warning
from kdsl.schedules.plan import KnobRange, Variant
from kdsl.semantics import build
from kdsl.semantics.expr import ONE, TRUE, Const, Knob, walk
from kdsl.semantics.formula import Formula, dotted_name, next_power_of_2, replaced
from kdsl.semantics.kernel import KnobSetting, Requirement, Tuning


def apply_tuning(variants: list[Variant], tuning: Tuning) -> tuple[list[Variant], list[Diagnostic]]:
    known = {"variant", *(knob.name for variant in variants for knob in variant.knobs)}
    settings = {dotted_name(setting.name): setting for setting in tuning.knobs}
    warnings = []
    for name, setting in settings.items():
        if name not in known:
            hint = suggest(name, known, f"its knobs are {', '.join(sorted(known))}")
            warnings.append(warning(f"this kernel has no knob '{setting.name}', so it is ignored", setting.span, hint))
    if "variant" in settings:
        wanted, names = settings["variant"], [variant.name for variant in variants]
        hint = f"its variants are {', '.join(names)}"
        if not set(names).intersection(wanted.values):
            raise error("this kernel has none of these variants", wanted.span, hint)
        absent = (name for name in wanted.values if name not in names)
        warnings += [warning(f"this kernel has no variant '{name}'", wanted.span, hint) for name in absent]
        portable = next(variant.name for variant in variants if variant.is_portable)
        variants = [variant for variant in variants if variant.name in wanted.values]
        if not any(variant.is_portable for variant in variants):
            message = f"'{variants[0].name}' is not portable, so a call that it does not serve fails"
            warnings.append(warning(message, wanted.span, f"list '{portable}' too"))
    return [_narrow(variant, settings, tuning.requirements) for variant in variants], warnings


def _narrow(variant: Variant, settings: dict[str, KnobSetting], requirements: tuple[Requirement, ...]) -> Variant:
    knobs = tuple(_with_values(knob, settings[knob.name]) if knob.name in settings else knob for knob in variant.knobs)
    conditions = (_in_terms_of(variant, requirement.condition) for requirement in requirements)
    return replace(variant, knobs=knobs, legal=(*variant.legal, *conditions))


def _with_values(knob: KnobRange, setting: KnobSetting) -> KnobRange:
    if type(knob.values[0]) is int:
        return replace(knob, values=tuple(sorted(map(int, setting.values))))
    for value in setting.values:
        if value not in knob.values:
            hint = f"pick from {', '.join(map(str, knob.values))}"
            raise error(f"{knob.name} cannot be {value}", setting.span, hint)
    return replace(knob, values=setting.values)


def _in_terms_of(variant: Variant, condition: Formula) -> Formula:
    """Where the variant lacks a knob, a held index's tile is its length, another count is 1, and a choice is moot."""
    own = {knob.name for knob in variant.knobs}
    fixed: dict[str, Formula] = {"variant": Const(variant.name)}
    for fusion in (launch.fusion for launch in variant.launches):
        for index in filter(fusion.held.__contains__, fusion.indices):
            fixed.setdefault(f"tile.{index.name}", next_power_of_2(build.length(index)))
    missing = [node for node in walk(condition) if isinstance(node, Knob) and dotted_name(node.name) not in own]
    if not all(knob.is_integer or knob.name in fixed for knob in missing):
        return TRUE
    return replaced(condition, {knob: fixed.get(knob.name, ONE) for knob in missing})
