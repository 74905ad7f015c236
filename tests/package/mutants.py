"""Mangles the project's own specs, and takes each through the whole build.

python -m tests.package.mutants FIRST_SEED COUNT [REGEX]

With REGEX, only kernels that contain it are mangled.
"""

import ast
import functools
import random
import re
import signal
import sys
import traceback
from collections import Counter
from pathlib import Path

from kdsl.diagnostics import SpecError
from kdsl.package import render_package
from kdsl.semantics import load_text

ROOT = Path(__file__).parents[2]
TOKEN = re.compile(r'"[^"\n]*"|\d+\.\d+|\w+|\.\.|\*\*|//|\?\?|->|[<>=!+]=|<<|>>|\n *|\S')
WORDS = """0 1 2 -1 64 2147483648 9223372036854775807 1e999 0.5 true inf i8 i64 bool float e4m3 sum max min mean argmax
logsumexp attend exp abs floor tf32 cdiv not in if const inout unique T.max f32[] 9**9**9 state from grad""".split()  # noqa: SIM905
OPERATORS = "+ - * / // % ** << >> & | ^ < <= >= == != ?? and or".split()  # noqa: SIM905
KINDS = [
    ["sum", "fast_sum", "mean", "max", "min", "argmax", "logsumexp", "prod"],
    ["top", "argtop", "cutoff", "attend"],
    ["let", "state"],
    ["f32", "f16", "bf16", "e4m3", "i8", "u8", "i32", "i64", "bool"],
    ["exp", "log", "sqrt", "tanh", "abs", "floor", "f16", "i32", "tf32", "detach", "uniform"],
    ["cdiv", "maximum", "minimum", "uniform"],
    ["=", "+="],
    OPERATORS,
]
HANG_SECONDS = 20


@functools.cache
def originals() -> list[str]:
    """Each kernel with its backward kernels and other items, under the defs that it may need."""
    found = []
    alone = sorted([*ROOT.glob("tests/**/*.kspec"), *ROOT.glob("examples/**/*.kspec")])
    for files in [sorted(ROOT.glob("specs/*.kspec")), *([path] for path in alone)]:
        text = re.sub(r"#.*|^use .*", "", "".join(path.read_text(encoding="utf-8") for path in files), flags=re.M)
        items = re.findall(r"^((\w+) (\w+).*\n(?:[\s)].*\n|\n)*)", re.sub(r"\n\s*\n", "\n", text), re.M)
        for name in (name for _, kind, name in items if kind == "kernel"):
            unit = [item for item, kind, owner in items if owner == name and kind != "def"]
            for item in unit:
                called = re.findall(r"\w+", item)
                kinds = ("def", "kernel") if item.startswith("grad") else ("def",)
                needed = {owner: each for each, kind, owner in items if kind in kinds and owner in called}
                unit += [each for each in needed.values() if each not in unit]
            found.append("".join(unit))
    return found


def mutate(text: str, rng: random.Random) -> str:
    """Mostly swaps like for like, so that the mutant gets as far as the schedules."""
    tokens = list(TOKEN.finditer(text))
    token, chance = rng.choice(tokens), rng.random()
    old, end = token[0], token.end()
    own = [each[0] for each in tokens if each[0].isalnum() and each[0].isupper() == old.isupper()]
    alike = [each for each in own if (len(each) == 1) == (len(old) == 1)]
    word = rng.choice(alike if alike and rng.random() < 0.7 else WORDS)
    if chance < 0.03:
        new = rng.choice(
            ["", old * 2, rng.choice(tokens)[0], chr(rng.randrange(0x250)), chr(rng.randrange(0x2000, 0x2070))]
        )
    elif chance < 0.06:
        lines = text.split("\n")
        line = lines.pop(rng.randrange(len(lines)))
        for _ in range(rng.randrange(3)):
            lines.insert(rng.randrange(len(lines) + 1), line)
        return "\n".join(lines)
    elif kinds := [kind for kind in KINDS if old in kind]:
        new = rng.choice(rng.choice(kinds))
    elif old.isalnum() and not re.match(r"\s*[(<:]", text[end:]) and text[token.start() - 1] != "\n":
        loads = re.findall(r"\w+\[[^][]*\]", text)
        if load := re.match(r"\w+\[[^][]*\]", text[token.start() :]):
            old, end, word = load[0], token.start() + load.end(), rng.choice([word, *loads])
        other, function = rng.choice([*own, *loads]), rng.choice(KINDS[2])
        combined = f"({old} {rng.choice(OPERATORS)} {word})"
        new = rng.choice([word, word, combined, combined, f"{function}({old})", f"({old} if {other} > 1 else {word})"])
    else:
        return mutate(text, rng)
    return text[: token.start()] + new + text[end:]


def mutant(seed: int, only: str = "") -> str:
    rng = random.Random(seed)
    text = rng.choice([each for each in originals() if re.search(only, each)])
    for _ in range(rng.choice([1, 1, 2])):
        text = mutate(text, rng)
    return text


def builds(text: str) -> bool:
    """Whether the spec builds to valid Python. Any other outcome must be errors with a place and a hint."""
    try:
        package = render_package(load_text(text))
    except SpecError as failure:
        for fault in failure.diagnostics:
            assert fault.span is not None and fault.hint, fault
            assert 1 <= fault.span.line <= text.count("\n") + text.count("\r") + 2, fault
            assert "^" in str(fault)
        return False
    for name, source in package.files.items():
        if name.endswith(".py"):
            compile(ast.parse(source.encode()), name, "exec")
    return True


def main(first: int, count: int, only: str = "") -> None:
    signal.signal(signal.SIGVTALRM, signal.default_int_handler)
    outcomes: Counter[str] = Counter()
    for seed in range(first, first + count):
        signal.setitimer(signal.ITIMER_VIRTUAL, HANG_SECONDS)
        try:
            outcomes["built" if builds(mutant(seed, only)) else "refused"] += 1
        except (Exception, KeyboardInterrupt):
            outcomes["failed"] += 1
            print(f"seed {seed}:\n{mutant(seed, only)}\n{traceback.format_exc(-4)}", flush=True)
    print(dict(outcomes))
    sys.exit(outcomes["failed"] > 0)


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]), *sys.argv[3:])
