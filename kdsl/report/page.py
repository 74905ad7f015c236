"""Puts the report's page together."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import jinja2

import kdsl
from kdsl.report import analysis, plots
from kdsl.report.evidence import Evidence
from kdsl.report.lines import Lines
from kdsl.tuning.store import DEFAULT, ROOFLINE


@dataclass(frozen=True)
class Section:
    name: str
    doc: str | None
    lines: Lines
    evidence: Evidence


def render_page(title: str, sections: Sequence[Section]) -> str:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals |= {"plots": plots, "analysis": analysis, "DEFAULT": DEFAULT, "ROOFLINE": ROOFLINE}
    environment.filters |= {"median": statistics.median, "percent": "{:.0%}".format, "grouped": "{:,}".format}
    return environment.get_template("page.html.jinja").render(title=title, sections=sections, version=kdsl.__version__)
