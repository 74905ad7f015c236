import functools
import re
from contextlib import closing
from html.parser import HTMLParser

import pytest

from kdsl.cli import report
from kdsl.diagnostics import SpecError
from kdsl.report import analysis
from kdsl.report.evidence import Run, gather
from kdsl.runtime.tables import Shape
from kdsl.tuning import driver
from kdsl.tuning.devices import local_devices
from kdsl.tuning.jobs import Job
from kdsl.tuning.packages import built_kernel
from kdsl.tuning.results import Footprint
from kdsl.tuning.space import key_of
from kdsl.tuning.store import Comparison, Store
from tests.building import build_text
from tests.tuning.executors import PretendByRows

MARKUP = "</svg><script>alert($1$)</script>"
SPEC = f"""
kernel centre(
    x: f32[M, N]
) -> (y: f32[M, N]):
    "{MARKUP}"
    # A comment.
    y[m, n] = x[m, n] - mean(n: x[m, n])

kernel untuned(x: f32[N]) -> (y: f32[N]):
    y[n] = x[n]

workload centre rows:
    M in {{3, 4}}
    N = 50

tune centre:
    variant in {{row, looped}}
    tile.m in {{4}}
    tile.n in {{16}}
    warps in {{1}}
    stages in {{1}}
    cache in {{default}}
"""
COSTS = {3: {"row": 4, "looped": 2}, 4: {"row": 3, "looped": 12}}


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.links, self.texts = [], [], []
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for name, value in attributes if name.endswith(("href", "src"))]

    def handle_data(self, data):
        self.texts += [data.strip()] * bool(data.strip())


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    """A package, and the store of tuning it."""
    folder = build_text(SPEC, tmp_path_factory.mktemp("package")).folder
    jobs = [Job((folder / "specs/spec.kspec",), folder, "centre", f"rows M={rows}") for rows in COSTS]
    path = tmp_path_factory.mktemp("store") / "store"
    with local_devices([functools.partial(PretendByRows, COSTS, name=MARKUP)], compiles_ahead=False) as devices:
        driver.tune_jobs(jobs, devices, driver.Settings(store=path), driver.Listener())
    with closing(Store(path)) as store:
        problem, code, config, _ = store.measurements_of("centre")[0]
        store.add_comparison(problem, Comparison(MARKUP, 8.0, 2.0), Comparison("roofline", 1.0, 2.0))
        store.add_footprints(problem, [(code, config, Footprint(32, 0, 0, False, 1234, 56, 8192))])
    return folder, path


def evidence(folder, path):
    with closing(Store(path)) as store:
        return gather(built_kernel(folder, "centre"), store)


def test_the_figures_are_those_that_were_measured(tuned):
    found = evidence(*tuned)
    assert [(run.label, run.best, run.rivals["default"].slowness) for run in found.runs] == [
        ("M=3", 2, 2),
        ("M=4", 3, 1),
    ]
    assert analysis.transfer(found.runs) == [[1, 0.5], [0.25, 1]]
    assert list(map(analysis.tried_until_near, found.runs)) == [2, 1]
    assert not found.is_stale


def test_measurements_of_older_code_are_marked(tuned, tmp_path):
    assert evidence(build_text(SPEC.replace("- mean", "+ mean"), tmp_path).folder, tuned[1]).is_stale


def test_the_knob_that_matters_is_found():
    times = {
        key_of({"variant": "row", "warps": warps, "cache": cache}): 10.0 + warps + (cache == "b") / 100
        for warps in (1, 2, 4, 8, 16, 32)
        for cache in "abc"
    }
    importance = analysis.knob_importance([Run("gpu", Shape({}, {}, []), times=times)])
    assert next(iter(importance)) == "warps"
    assert importance["warps"] > 0.9


def test_the_page_stands_alone_and_names_stay_text(tuned, tmp_path):
    pytest.importorskip("matplotlib")
    report.run(tuned[0], None, tmp_path / "report.html", tuned[1])
    text = (tmp_path / "report.html").read_text(encoding="utf-8")
    page = Page(text)
    assert (page.tags.count("svg"), page.tags.count("script"), page.tags.count("h2")) == (5, 0, 1)
    assert all(link.startswith("#") for link in page.links)
    assert not re.search(r"url\((?!#)|@import", text)
    assert {MARKUP, f"Speed on {MARKUP}", "1,234 to 1,234", "untuned"} <= set(page.texts)
    assert any(each.startswith(f"{MARKUP} 5 lines of spec became") for each in page.texts)
    assert "which knobs matter takes 12 timed configurations" in text


def test_mistakes_get_a_message(tuned, tmp_path):
    pytest.importorskip("matplotlib")
    with pytest.raises(SpecError, match="did you mean 'centre'"):
        report.run(tuned[0], ["center"], tmp_path / "report.html", tuned[1])
    with pytest.raises(SpecError, match="there is no store at"):
        report.run(tuned[0], None, tmp_path / "report.html", None)
    with pytest.raises(SpecError, match=r"cannot write .*: Is a directory"):
        report.run(tuned[0], ["untuned"], tmp_path, tuned[1])
