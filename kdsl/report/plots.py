"""The report's plots, each as the text of an SVG."""

import io
import itertools
import math
import random
from collections.abc import Callable
from functools import wraps
from typing import Any, ParamSpec

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, PercentFormatter

from kdsl.report import analysis
from kdsl.report.evidence import Build, Run
from kdsl.tuning.store import DEFAULT, ROOFLINE

Arguments = ParamSpec("Arguments")

_INK, _FAINT, _ACCENT = "#1f2933", "#9aa5b1", "#0072b2"
_COLOURS = (_ACCENT, "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#6a3d9a")  # safe for colour blindness
_MARKERS = "osD^vP"
_LEGEND_COLUMNS = 5
_WIDE, _NARROW, _ROW, _LETTER = 9.0, 4.4, 0.3, 0.08  # inches
_LOOKS: dict[str, dict[str, Any]] = {
    DEFAULT: {"color": _FAINT, "marker": "o"},
    ROOFLINE: {"color": _INK, "marker": "|", "markeredgewidth": 3, "markersize": 12},
}
_STYLE: Any = {
    "svg.fonttype": "none",
    "svg.hashsalt": "kdsl",
    "text.parse_math": False,  # a name may hold a dollar sign
    "font.size": 9,
    "text.color": _INK,
    "axes.edgecolor": _FAINT,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "grid.color": "#e4e7eb",
    "legend.frameon": False,
}


def _as_svg(draw: Callable[Arguments, Figure]) -> Callable[Arguments, str]:
    @wraps(draw)
    def render(*args: Arguments.args, **kwargs: Arguments.kwargs) -> str:
        text = io.StringIO()
        with matplotlib.rc_context(_STYLE):
            metadata = dict.fromkeys(("Creator", "Date", "Format", "Type"))
            draw(*args, **kwargs).savefig(text, format="svg", metadata=metadata)
        return text.getvalue()[text.getvalue().index("<svg") :]

    return render


def _canvas(width: float, height: float) -> tuple[Figure, Any]:
    figure = Figure((width, height), layout="constrained")
    return figure, figure.subplots()


def _rows(labels: list[str], width: float, room: float = 0.7) -> tuple[Figure, Any]:
    """A row for each label, the first on top."""
    figure, axes = _canvas(width, room + _ROW * len(labels))
    axes.set_yticks(range(len(labels)), labels)
    axes.set_ylim(len(labels) - 0.5, -0.5)
    axes.tick_params(axis="y", length=0)
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.grid()
    return figure, axes


def _count_along(axes: Any) -> None:
    axes.set_xscale("log")
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.xaxis.set_major_formatter("{x:,g}")
    axes.xaxis.set_minor_formatter("")


@_as_svg
def speed_by_shape(runs: list[Run]) -> Figure:
    rivals = list(dict.fromkeys(name for run in runs for name in run.rivals))
    figure, axes = _rows([run.label for run in runs], _WIDE, 0.8 + 0.2 * math.ceil((len(rivals) + 1) / _LEGEND_COLUMNS))
    handles = [axes.axvline(1, color=_INK, linewidth=1)]
    peers = itertools.cycle(zip(_COLOURS, itertools.cycle(_MARKERS[1:]), strict=False))
    for name in rivals:
        found = [(run.rivals[name], row) for row, run in enumerate(runs) if name in run.rivals]
        look = _LOOKS.get(name) or dict(zip(("color", "marker"), next(peers), strict=True))
        speeds = [1 / each.slowness for each, _ in found]
        handles += axes.plot(speeds, [row for _, row in found], linestyle="none", alpha=0.85, **look)
    axes.set_xlim(0, max(1.1, axes.get_xlim()[1]))
    axes.set_xlabel("speed, against the tuned kernel's")
    figure.legend(handles, ["tuned", *rivals], loc="outside upper center", ncols=_LEGEND_COLUMNS)
    return figure


@_as_svg
def spread(runs: list[Run]) -> Figure:
    figure, axes = _rows([run.label for run in runs], _WIDE)
    jitter = random.Random(0)
    for row, run in enumerate(runs):
        speeds = [speed for speed in run.speeds if speed > 0]
        heights = [row + jitter.uniform(-0.3, 0.3) for _ in speeds]
        axes.plot(speeds, heights, "o", color=_ACCENT, alpha=0.35, markersize=3, markeredgewidth=0)
    axes.set_xlim(0, 1.02)
    axes.set_xlabel("speed of each configuration timed, against the best")
    return figure


@_as_svg
def knobs(importance: dict[str, float]) -> Figure:
    figure, axes = _rows(list(importance), _NARROW)
    axes.barh(range(len(importance)), importance.values(), 0.6, color=_ACCENT)
    axes.grid(False, axis="y")
    axes.set_xlabel("share of the variance in speed")
    return figure


@_as_svg
def convergence(runs: list[Run]) -> Figure:
    figure, axes = _canvas(_NARROW, 2.8)
    for run in runs:
        speeds = analysis.convergence(run)
        axes.step(range(1, len(speeds) + 1), speeds, where="post", color=_ACCENT, alpha=0.6, linewidth=1.2)
    axes.axhline(analysis.NEAR, color=_FAINT, linestyle="--", linewidth=1)
    _count_along(axes)
    axes.yaxis.set_major_formatter(lambda share, _: f"{100 * share:g}%")
    axes.set(xlabel="configurations tried", ylabel="best so far, for each shape", ylim=(None, 1.01))
    axes.grid()
    return figure


@_as_svg
def transfer(runs: list[Run]) -> Figure:
    shares, several = analysis.transfer(runs), len({run.gpu for run in runs}) > 1
    labels = [f"{run.gpu}, " * several + f"{run.label} ({number})" for number, run in enumerate(runs, 1)]
    figure, axes = _canvas(max(_WIDE, _LETTER * max(map(len, labels)) + _ROW * len(runs)), 0.8 + _ROW * len(runs))
    cells = [[math.nan if share is None else share for share in row] for row in shares]
    axes.pcolormesh(cells, cmap="Blues_r", vmin=0.4, vmax=1.05, edgecolors="white", linewidth=1)
    for row, own in enumerate(shares):
        for column, share in enumerate(own):
            text = "·" if share is None else f"{100 * share:.0f}" if share else "fails"
            colour = "white" if share is not None and share < 0.7 else _INK
            axes.text(column + 0.5, row + 0.5, text, ha="center", va="center", color=colour, fontsize=8)
    centres = [at + 0.5 for at in range(len(runs))]
    axes.set_yticks(centres, labels)
    axes.set_xticks(centres, [f"({number})" for number in range(1, len(runs) + 1)])
    axes.set(xlabel="given the winner of", xlim=(0, len(runs)), ylim=(len(runs), 0))
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)
    return figure


@_as_svg
def diversity(builds: list[Build]) -> Figure:
    figure = Figure((_WIDE, 3.0), layout="constrained")
    left, right = figure.subplots(1, 2, sharex=True)
    targets = list(dict.fromkeys(build.target for build in builds))
    for target, colour in zip(targets, itertools.cycle(_COLOURS), strict=False):
        found = [each for build in builds if build.target == target for each in build.footprints]
        counts = [each.instructions for each in found]
        look = {"color": colour, "alpha": 0.5, "markersize": 4, "markeredgewidth": 0}
        left.plot(counts, [each.distinct_instructions for each in found], "o", **look)
        right.plot(counts, [each.binary_bytes / 1024 for each in found], "o", **look)
    for axes, label in ((left, "distinct instructions"), (right, "machine code, KiB")):
        _count_along(axes)
        axes.set(xlabel="instructions", ylabel=label)
        axes.set_ylim(bottom=0)
        axes.grid()
    figure.legend(left.lines, targets, loc="outside upper center", ncols=len(targets), markerscale=2)
    return figure
