"""How long `kdsl lsp` takes to answer an edit to a spec of over 300 lines. Needs no GPU."""

import re
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from benchmarks import results
from benchmarks.editor_client import Editor

_SPECS = [Path(__file__).parent.parent / f"specs/{name}.kspec" for name in ("attention", "cache")]
_EDITS = 21


def _in_turn(pattern: str, replacement: str) -> Callable[[str, int], str]:
    """The n-th edit changes one match, and puts n in it, so that the server has never seen that text."""

    def edit(text: str, n: int) -> str:
        matches = list(re.finditer(pattern, text, re.MULTILINE))
        found = matches[n % len(matches)]
        return text[: found.start()] + found.expand(replacement.format(n=n + 2)) + text[found.end() :]

    return edit


_OUTPUT = r"^( +o\[.*\] = )"
# Each with whether it makes an error.
EDITS = {
    "A change to an equation": (_in_turn(_OUTPUT, r"\g<1>{n} * "), False),
    "An unknown name in an equation": (_in_turn(_OUTPUT, r"\g<1>unknown_{n} * "), True),
    "An unclosed bracket": (_in_turn(_OUTPUT, r"\g<1>({n} * "), True),
    "A change to a workload": (_in_turn(r"^    R = 4$", "    R = {n}"), False),
    "A new line above every kernel": (_in_turn(r"\A", "# {n}\n"), False),
    "A change to every kernel at once": (lambda text, n: re.sub(r"\bD\b", f"D{n}", text), False),
}


def measure(editor: Editor, path: Path, text: str, edits: int) -> list[dict[str, str]]:
    """From sending the text to getting its errors. Kernels are being planned meanwhile, as in an editor."""
    rows = []
    for label, (edit, is_wrong) in EDITS.items():
        walls, cpus = [], []
        for n in range(edits):
            start, used = time.perf_counter(), editor.cpu_seconds()
            found = editor.edit(path, edit(text, n))
            walls.append(time.perf_counter() - start)
            cpus.append(editor.cpu_seconds() - used)
            if any(each.severity == 1 for each in found) != is_wrong:
                raise AssertionError(f"{label}: {found}")
            time.sleep(0.4 * (n % 3 == 0))  # a pause starts the planner
        figures = {"Median": statistics.median(walls), "Longest": max(walls), "Most CPU time": max(cpus)}
        rows.append({"Edit": label} | {f"{name}, ms": f"{1000 * seconds:.0f}" for name, seconds in figures.items()})
    return rows


def run(out: Path) -> None:
    text = "\n".join(path.read_text(encoding="utf-8") for path in _SPECS)
    with tempfile.TemporaryDirectory() as folder:
        editor, path = Editor(Path(folder)), Path(folder, "edited.kspec")
        editor.edit(path, text)
        table = measure(editor, path, text, _EDITS)
        editor.close()
    results.write(out, "editing", results.CPU, results.setting(results.CPU) | {"tables": [table]})
