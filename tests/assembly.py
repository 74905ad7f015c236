"""Reads sm90 assembly for the ways in which the assembler has been seen to spoil a dot."""

import functools
import operator
import re
import subprocess

import triton


def assembly(compiled):
    """Its labels and instructions, each with the predicate that it has."""
    path = next(path for name, path in compiled.metadata_group.items() if name.endswith(".cubin"))
    text = subprocess.check_output([triton.knobs.nvidia.nvdisasm.path, "-c", path], text=True)
    return [re.sub(r"^\s*/\*\w+\*/\s*", "", line) for line in text.splitlines()]


def early_writes(lines):
    """Writes to registers that a dot which has not been waited for may still read."""
    lines = [re.sub(r"^@\S+\s+", "", line) for line in lines]
    labels = {line.rstrip(":"): at for at, line in enumerate(lines) if line.startswith(".L")}
    last_exit = max(at for at, line in enumerate(lines) if line.startswith("EXIT"))  # waits jump back from past it
    jumps = ((re.match(r"BRA.*`\((\.L\w+)\)", line), at) for at, line in enumerate(lines[:last_exit]))
    return [write for jump, at in jumps if jump for write in _in_loop(lines[labels[jump[1]] : at])]


def _in_loop(body):
    groups, open_group = [], set()
    for line in body * 2:
        if dot := re.match(r"\wGMMA\S* R\d+, (?:R(\d+),)?", line):
            open_group.update(range(int(dot[1]), int(dot[1]) + 4) if dot[1] else ())
            if "gsb0" in line:
                groups, open_group = [*groups, open_group], set()
        elif wait := re.match(r"WARPGROUP.DEPBAR.LE gsb0, 0x(\d)", line):
            groups = groups[len(groups) - int(wait[1]) :] if len(groups) > int(wait[1]) else groups
        elif (write := re.match(r"(?!ST)\S+ R(\d+)", line)) and int(write[1]) in open_group.union(*groups):
            yield line


def unset_operands(lines):
    """Dots whose left operand has a register that no line above them writes."""
    named, unset = set(), []
    for line in lines:
        if dot := re.search(r"GMMA\S* R\d+, R(\d+),", line):
            unset += [line] * any(int(dot[1]) + offset not in named for offset in range(4))
        wide = re.search(r"(?:64x(\d+)x\S*|(LDSM|\.128)\S*|(\.64|\.WIDE|CS2R)\S*) R(\d+)", line)
        if wide:
            named.update(range(int(wide[4]), int(wide[4]) + (int(wide[1]) // 2 if wide[1] else 4 if wide[2] else 2)))
        if write := re.match(r"(?:@\S+\s+)?(?!ST)\S+ (?:P\w, )?R(\d+)", line):
            named.add(int(write[1]))
    return unset


def stray_descriptors(lines):
    """Dots that take a factor's layout, the upper half of its descriptor, from something other than constants."""
    unknowns = {number: {("unset", number)} for number in range(64)}  # that each uniform register is made from
    stray = []
    for at, line in enumerate(lines):
        if dot := re.search(r"GMMA\S* R\d+, (R\d+, )?gdesc\[UR(\d+)\]", line):
            stray += [line] * any(unknowns[int(dot[2]) + offset] for offset in ((3,) if dot[1] else (1, 3)))
        elif write := re.match(r"(?:@\S+\s+)?(\w+)(\S*) (?:P\d, )?UR(\d+), (.*)", line):
            operation, suffix, target, operands = write.groups()
            for half in range(2 if ".64" in suffix or ".WIDE" in suffix else 1):
                sources = [unknowns[int(each) + half] for each in re.findall(r"\bUR(\d+)", operands)]
                if operation == "ULOP3" and ", 0x3c," in operands:  # three of these swap two registers
                    made_from = functools.reduce(operator.xor, sources, set())
                elif operation in ("UMOV", "UIADD3", "ULOP3", "R2UR"):  # a thread's own register is trusted
                    made_from = set().union(*sources)
                else:
                    made_from = {(at, half)}
                unknowns[int(target) + half] = made_from
    return stray
