"""Random legal configurations for a call."""

from kdsl.runtime import configs
from kdsl.tuning.space import Space

_MOST_INTERPRETED_PROGRAMS = 32  # the interpreter's cost is by the program
LARGE_TILES = {"gpu.tile": 32768}  # and by the tile, whatever its size


def to_interpret(trial, rng):
    """One for each variant that serves the call, from all that are legal, however senseless.

    The variant that the call would get comes first, and the others in any order.
    """
    known, variants = trial.binding.known, trial.built.variants
    own = configs.default_config(variants, known)["variant"]
    for variant in sorted(rng.sample(variants, len(variants)), key=lambda each: each.name != own):
        if (config := configs.variant_default(variant, known | LARGE_TILES)) is None:
            continue
        config = _with_drawn_stages(variant, config, known | LARGE_TILES, rng)
        most = max(_programs(trial, config), _MOST_INTERPRETED_PROGRAMS)
        for knob in rng.sample(variant.knobs, len(variant.knobs)):
            # On small shapes it is small tiles and splits that take the paths which large shapes take.
            is_count = knob.name.startswith(("tile.", "split."))
            changed = {**config, knob.name: rng.choice(knob.values[: rng.choice((2, 4, 99)) if is_count else None])}
            if configs.is_legal(variant, changed, known) and _programs(trial, changed) <= most:
                config = changed
        yield config


def _with_drawn_stages(variant, config, known, rng):
    """An earlier stage's other knobs suit only its own variant, so they start from that one's defaults."""
    drawn = {knob.name: rng.choice(knob.values) for knob in variant.knobs if knob.name.startswith("variant_")}
    changed = configs.with_defaults(variant, drawn, known) if drawn else config
    return changed if configs.is_legal(variant, changed, known) else config


def to_compile(trial, rng):
    """Just one, and of a Hopper variant if one serves the call. It is near one that the tuner would try."""
    known = trial.binding.known
    offered = [each for each in trial.built.variants if configs.variant_default(each, known) is not None]
    variant = rng.choice([each for each in offered if not each.is_portable] or offered)
    default = configs.variant_default(variant, known)
    config = default if rng.random() < 0.25 else Space((variant,), known).draw(rng) or default
    for _ in range(rng.choice((0, 1, 3))):
        legal = [each for each in configs.neighbours(variant, config) if configs.is_legal(variant, each, known)]
        config = rng.choice(legal or [config])
    return config


def _programs(trial, config):
    return sum(step.programs for step in trial.built.launches(trial.binding, config).steps)
