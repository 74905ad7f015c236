"""Writes the manual's figures from the stored results. Needs no GPU.

A page asks for a table with `<!-- figures: VIEW on CARD -->`, and ends it with `<!-- end -->`.
"""

import itertools
import re
import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path

from benchmarks import results
from benchmarks.results import Results, fastest_of_families

ROOT = Path(__file__).parent.parent
PAGES = (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
_BLOCK = re.compile(r"(<!-- figures: (\w+) on (.+?) -->\n).*?(<!-- end -->)", re.DOTALL)
_MOST_PEER_COLUMNS = 5
# The parts that each view of means draws on, and the groups that it shows if not all.
OVERVIEWS = {
    "headline": (
        ("examples", "attention", "gemm", "rows", "gradients", "training", "selection", "whole_models", "defaults"),
        (
            "Examples and first drafts",
            "Attention of 12 real models",
            "Prefill against FlashAttention-3",
            "`int4_linear` against its fastest peer",
            "Row kernels of widths 197, 768, 7168 and 50257",
            "Training causal attention",
            "Training step",
            "Sampling",
            "Qwen3-30B-A3B's MoE layer",
            "Qwen3-30B-A3B's decode step",
            "Each stock kernel, on shapes drawn from real models",
        ),
    ),
    "serving": (
        ("decode", "gemm", "recurrences", "defaults"),
        (
            "Latent decode",
            "Paged decode, bf16 cache",
            "`linear`, on shapes drawn from real models",
            "fp8 products, on shapes drawn from real models",
            "`block_scaled_linear` against its fastest peer",
            "`gated_delta_rule`, forward",
            "Each stock kernel, on shapes drawn from real models",
        ),
    ),
}

Row = Mapping[str, str]  # by heading


def rewritten(page: str, folder: Path = results.FOLDER) -> str:
    """A table stays as it is until all its parts have results on its card."""

    def block(match: re.Match[str]) -> str:
        start, view, card, end = match.groups()
        parts, groups = OVERVIEWS.get(view, ((view,), ()))
        runs = [run for part in parts if (run := results.read(folder, part, card))]
        if len(runs) < len(parts):
            return match[0]
        return f"{start}{overview(runs, groups) if view in OVERVIEWS else report(runs[0])}\n{end}"

    return _BLOCK.sub(block, page)


def report(run: Results) -> str:
    """Every figure of one part."""
    cases = run.get("cases", [])
    means = [_mean_row(group) for group in _groups(cases) if len(group) > 1]
    tables = run.get("tables") or [means, _case_rows(cases)]
    notes = [f"- {case['label']}: {case['note']}" for case in cases if case.get("note")]
    return _paragraphs(_setting([run]), *map(_markdown, tables), "\n".join([*notes, *problems(run)]))


def overview(runs: Sequence[Results], shown: Sequence[str] = ()) -> str:
    groups = _groups([case for run in runs for case in run["cases"] if not shown or case["group"] in shown])
    return _paragraphs(_setting(runs), _markdown(list(map(_mean_row, groups))))


def problems(run: Results) -> list[str]:
    """A line for each case that failed, and for each reason that a peer was not run."""
    cases, missed = run.get("cases", []), dict[tuple[str, str], list[str]]()
    for case in cases:
        for reason in case.get("not_run", {}).items():
            missed.setdefault(reason, []).append(case["label"])
    return [f"- {case['label']} failed: `{case['failure']}`" for case in cases if "failure" in case] + [
        f"- {name} was not run on {labels[0] if len(labels) == 1 else f'{len(labels)} shapes'}: `{why}`"
        for (name, why), labels in missed.items()
    ]


def _setting(runs: Sequence[Results]) -> str:
    """Parts that were measured with different versions show each."""
    versions = dict.fromkeys(f"{name} {version}" for run in runs for name, version in run["versions"].items())
    budgets = dict.fromkeys(f" Each shape was tuned for {run['tune']:g} s." for run in runs if run.get("tune"))
    return f"Measured on {runs[0]['card']}, with {runs[0]['cores']} cores, {', '.join(versions)}.{''.join(budgets)}"


def _groups(cases: Sequence[Results]) -> list[list[Results]]:
    return [list(group) for name, group in itertools.groupby(cases, lambda case: case["group"]) if name]


def _mean_row(cases: Sequence[Results]) -> Row:
    """Against the fastest of the group's peers that ran, and named after those."""
    ratios, tuned, ran = [], [], set[str]()
    for case in cases:
        times = fastest_of_families(case.get("microseconds", {}))
        if peers := times.keys() & case["against"]:
            fastest = min(times[name] for name in peers)
            ratios.append(fastest / times["kdsl"])
            tuned += [fastest / times["tuned"]] if "tuned" in times.keys() - peers else []
            ran |= peers
    names = [name for name in cases[0]["against"] if name in ran or not ran]
    row = {
        "Work": cases[0]["group"],
        "Against": ("the fastest of " if len(names) > 1 else "") + ", ".join(names),
        "Shapes": str(len(cases)) if len(ratios) == len(cases) else f"{len(ratios)} of {len(cases)}",
        "Speed-up": f"{statistics.geometric_mean(ratios):.2f}" if ratios else "not run",
        "At worst": f"{min(ratios):.2f}" if len(ratios) > 1 else "",
    }
    # A mean over fewer shapes could not be compared with the untuned one.
    return row | ({"Tuned": f"{statistics.geometric_mean(tuned):.2f}"} if tuned and len(tuned) == len(ratios) else {})


def _case_rows(cases: Sequence[Results]) -> list[Row]:
    timed = [(case, fastest_of_families(case["microseconds"])) for case in cases if "microseconds" in case]
    peers = list(dict.fromkeys(name for _, times in timed for name in times if name != "kdsl"))
    rows: list[Row] = []
    for case, times in timed:
        ours = times.pop("kdsl")
        cells = {results.family_of(name): "not run" for name in case["not_run"]}
        cells |= {name: f"{_microseconds(taken)} ({taken / ours:.2f})" for name, taken in times.items()}
        if len(peers) > _MOST_PEER_COLUMNS:
            cells = {"Others": "; ".join(f"{name} {cell}" for name, cell in cells.items())}
        else:
            cells = dict.fromkeys(peers, "") | cells
        rows.append({"Case": case["label"], "kdsl, µs": _microseconds(ours), **cells, **case["figures"]})
    return rows


def _microseconds(taken: float) -> str:
    return f"{taken:.2f}" if taken < 10 else f"{taken:.1f}" if taken < 1000 else f"{taken:.0f}"


def _markdown(rows: Sequence[Row]) -> str:
    headings = list(dict.fromkeys(heading for row in rows for heading in row))
    lines = [headings, ["---"] * len(headings), *([row.get(each, "") for each in headings] for row in rows)]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines) if rows else ""


def _paragraphs(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))
