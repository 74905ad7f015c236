"""Says how two binaries differ, from their SASS or AMDGCN."""

import re
import subprocess
import tempfile
from collections import Counter

from tests.replay.records import Binary, cached, digest

_LABEL = re.compile(r"\.L\w+")
_SHORTEST_LOOP = 8  # instructions; a shorter one only spins on a barrier


def listing(binary: Binary) -> list[str]:
    """Its instructions and the labels that they jump to, numbered in order."""
    text = cached(digest(binary.cubin), lambda: _sass(binary.cubin)) if binary.cubin else binary.assembly
    lines = (" ".join(re.sub(r"/\*.*?\*/|//.*|;.*", "", line).split()) for line in text.splitlines())
    code = [line for line in lines if re.match(r"\.L\w+:$|[@A-Z]|[a-z]+_\w+(?: |$)", line) and line != "NOP"]
    targets = {label for line in code if not line.endswith(":") for label in _LABEL.findall(line)}
    code = [line for line in code if not line.endswith(":") or line[:-1] in targets]
    numbers = {line[:-1]: f".L{at}" for at, line in enumerate(line for line in code if line.endswith(":"))}
    return [_LABEL.sub(lambda label: numbers.get(label[0], label[0]), line) for line in code]


def difference(old: Binary, new: Binary) -> tuple[str, str] | None:
    """Its kind, and the details."""
    if not (old.resources and new.resources):
        states = ("compiles" if each.resources else each.assembly.splitlines()[-1][:200] for each in (old, new))
        return ("compile error", " -> ".join(states)) if old.resources or new.resources else None
    if (old.assembly, old.resources) == (new.assembly, new.resources):
        return None
    before, after = listing(old), listing(new)
    changes = [f"{name} {n} -> {new.resources[name]}" for name, n in old.resources.items() if n != new.resources[name]]
    if before == after:
        return ("same instructions, other resources", ", ".join(changes)) if changes else None
    counts = _opcodes(before), _opcodes(after)
    loops = [[_opcodes(loop) for loop in _innermost_loops(each)] for each in (before, after)]
    if _without(_PARAMETER, before) == _without(_PARAMETER, after):
        kind = "same instructions, other parameter offsets"
    elif Counter(_without(_REGISTER, before)) == Counter(_without(_REGISTER, after)):
        kind = "same instructions in another order or other registers"
    elif counts[0] == counts[1]:
        kind = "same opcodes, other operands"
    else:
        changes.insert(0, f"instructions {counts[0].total()} -> {counts[1].total()}")
        kind = "other instructions, " + ("innermost loops' opcodes equal" if any(loops) else "no loop")
    if loops[0] != loops[1]:
        kind = "other instructions in the innermost loops"
        changes.append("loops " + " -> ".join(str([loop.total() for loop in each]) for each in loops))
    return kind, ", ".join(changes)


_PARAMETER = re.compile(r"(?<=c\[0x0\])\[0x\w+\]|(?<=^s_load_dword).*")
_REGISTER = re.compile(rf"{_PARAMETER.pattern}|\b(?:U?[RP]|[svaB])\d+\b|\b[sva]\[\d+:\d+\]|\.reuse|\.L\d+")


def _sass(cubin: bytes) -> str:
    import triton  # slow, and seldom needed

    with tempfile.NamedTemporaryFile() as file:
        file.write(cubin)
        file.flush()
        text = subprocess.check_output([triton.knobs.nvidia.nvdisasm.path, "-c", file.name], text=True)
    name = re.findall(r"\.text\.(\w+)", text)[0]
    return text.replace(name, "kernel")


def _without(pattern: re.Pattern[str], code: list[str]) -> list[str]:
    return [pattern.sub("", line) for line in code]


def _opcodes(code: list[str]) -> Counter[str]:
    return Counter(line.split()[line.startswith("@")] for line in code if not line.endswith(":"))


def _innermost_loops(code: list[str]) -> list[list[str]]:
    labels = {line[:-1]: at for at, line in enumerate(code) if line.endswith(":")}
    # A barrier's wait is placed after the last exit, and jumps back from there.
    end = max((at for at, line in enumerate(code) if line.endswith("EXIT")), default=len(code))
    jumps = [(labels.get(label, at), at) for at, line in enumerate(code[:end]) for label in _LABEL.findall(line)]
    loops = {first: last for first, last in jumps if last - first >= _SHORTEST_LOOP}
    inner = [(a, b) for a, b in loops.items() if not any(a < c and d <= b for c, d in loops.items())]
    return [code[first : last + 1] for first, last in inner]
