"""Counts lines, leaving out blank ones and comments."""

import itertools
from dataclasses import dataclass
from pathlib import Path

from kdsl.semantics import Kernel


@dataclass(frozen=True)
class Lines:
    spec: int  # the kernel's own definition
    generated: int  # its module


def count_lines(text: str) -> int:
    return sum(line.strip()[:1] not in ("", "#") for line in text.splitlines())


def lines_of(kernel: Kernel, module: Path) -> Lines:
    first, *rest = kernel.span.source.text.splitlines()[kernel.span.line - 1 :]
    definition = [first, *itertools.takewhile(lambda line: not line[:1].isalpha(), rest)]
    return Lines(count_lines("\n".join(definition)), count_lines(module.read_text(encoding="utf-8")))
