"""Reads sm90 assembly for writes to registers that a dot which has not been waited for may still read."""

import re
import subprocess

import triton


def early_writes(compiled):
    path = next(path for name, path in compiled.metadata_group.items() if name.endswith(".cubin"))
    text = subprocess.check_output([triton.knobs.nvidia.nvdisasm.path, "-c", path], text=True)
    lines = [re.sub(r"^\s*/\*\w+\*/\s*(@!?U?P\d+\s+)?", "", line) for line in text.splitlines()]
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
