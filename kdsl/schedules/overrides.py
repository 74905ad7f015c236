"""Applies a spec's `tune` block to the variants that its schedule offers."""

from dataclasses import replace

from kdsl.diagnostics import Diagnostic, error, suggest, warning
from kdsl.schedules.formulas import formula, knob_name
from kdsl.schedules.plan import KnobRange, Variant
from kdsl.semantics.expr import Const, Expr, Knob, Op, rewrite, walk
from kdsl.semantics.kernel import KnobSetting, Requirement, Tuning


def apply_tuning(variants: list[Variant], tuning: Tuning) -> tuple[list[Variant], list[Diagnostic]]:
    known = {"variant", *(knob.name for variant in variants for knob in variant.knobs)}
    settings = {knob_name(setting.name): setting for setting in tuning.knobs}
    warnings = [
        warning(
            f"this kernel has no knob '{setting.name}', so it is ignored",
            setting.span,
            suggest(name, known, f"its knobs are {', '.join(sorted(known))}"),
        )
        for name, setting in settings.items()
        if name not in known
    ]
    if "variant" in settings:
        wanted, names = settings["variant"], [variant.name for variant in variants]
        hint = f"its variants are {', '.join(names)}"
        if not set(names).intersection(wanted.values):
            raise error("this kernel has none of these variants", wanted.span, hint)
        warnings += [
            warning(f"this kernel has no variant '{v}'", wanted.span, hint) for v in wanted.values if v not in names
        ]
        portable = next(variant.name for variant in variants if not variant.needs_table)
        variants = [variant for variant in variants if variant.name in wanted.values]
        if all(variant.needs_table for variant in variants):
            message = f"'{variants[0].name}' is never a default, so a call fails unless it is pinned or tuned"
            warnings.append(warning(message, wanted.span, f"list '{portable}' too"))
    return [_narrow(variant, settings, tuning.requirements) for variant in variants], warnings


def _narrow(variant: Variant, settings: dict[str, KnobSetting], requirements: tuple[Requirement, ...]) -> Variant:
    knobs = tuple(_with_values(knob, settings[knob.name]) if knob.name in settings else knob for knob in variant.knobs)
    conditions = (_in_terms_of(variant, requirement.condition) for requirement in requirements)
    return replace(
        variant, knobs=knobs, legal=(*variant.legal, *(formula(each) for each in conditions if each is not None))
    )


def _with_values(knob: KnobRange, setting: KnobSetting) -> KnobRange:
    if type(knob.values[0]) is int:
        return replace(knob, values=tuple(sorted(map(int, setting.values))))
    for value in setting.values:
        if value not in knob.values:
            raise error(
                f"{knob.name} cannot be {value}",
                setting.span,
                f"pick from {', '.join(map(str, knob.values))}",
            )
    return replace(knob, values=setting.values)


def _in_terms_of(variant: Variant, condition: Expr) -> Expr | None:
    """A held index has the tile that holds it, and any other missing count is 1. None if the condition is moot."""
    own = {knob.name for knob in variant.knobs}
    held: dict[str, list[Expr]] = {}
    for launch in variant.launches:
        for index in (index for index in launch.fusion.indices if index in launch.fusion.held):
            held.setdefault(f"tile.{index.name}", []).append(Op("next_power_of_2", (Op("-", (index.hi, index.lo)),)))

    def supply(_old: Expr, node: Expr) -> Expr:
        if not isinstance(node, Knob) or knob_name(node.name) in own:
            return node
        if node.name == "variant":
            return Const(variant.name)
        return held[node.name][0] if node.name in held else Const(1) if node.is_integer else node

    result = rewrite(condition, supply)
    return None if any(isinstance(n, Knob) and knob_name(n.name) not in own for n in walk(result)) else result
