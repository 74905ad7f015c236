"""No command writes over a user's file."""

import pytest

from kdsl.tuning.store import Store
from tests.cli.conftest import SPEC
from tests.package.test_package import contents

REPORT = "report --kernel double --store store -o "


@pytest.fixture
def built(kdsl, tmp_path):
    kdsl("build mine.kspec --kernel double")
    Store(tmp_path / "store").close()


@pytest.mark.parametrize("output", [".", "lib", "lib/inner"])
def test_a_package_among_its_specs_builds_the_same_twice(kdsl, tmp_path, output):
    (tmp_path / "lib/more.kspec").write_text("kernel same(x: f32[N]) -> (y: f32[N]):\n    y[n] = x[n]\n")
    first, second = ((kdsl(f"build . -o {output}"), contents(tmp_path)) for _ in range(2))
    assert first == second
    assert first[0] == (0, f"built 3 kernels in {output}\n")


def test_build_stops_at_an_edit_unless_it_may_back_it_up(kdsl, built, tmp_path):
    (tmp_path / "generated/_double.py").write_text("# mine")
    status, printed = kdsl("build mine.kspec")
    assert status == 1 and "will not overwrite generated/_double.py" in printed
    status, printed = kdsl("build mine.kspec --backup")
    (kept,) = tmp_path.glob("generated/.kdsl-backup-*")
    assert status == 0 and f"generated/{kept.name}" in printed
    assert (kept / "_double.py").read_text() == "# mine"
    assert kdsl("build .") == (0, "built 2 kernels in generated\n")


@pytest.mark.parametrize("name", ["mine.kspec", "store", "generated/_double.py", "page.html", "soft", "hard"])
def test_a_report_replaces_no_other_file(kdsl, built, tmp_path, name):
    (tmp_path / "page.html").write_text("<!doctype html>\n<title>Mine</title>\n")
    (tmp_path / "soft").symlink_to("mine.kspec")
    (tmp_path / "hard").hardlink_to(tmp_path / "store")
    before = (tmp_path / name).read_bytes()
    status, printed = kdsl(REPORT + name)
    assert status == 1 and f"will not overwrite {name}, which does not have kdsl's digest" in printed
    assert (tmp_path / name).read_bytes() == before


@pytest.mark.parametrize(
    ("line", "name"),
    [
        (REPORT + "page.html", "page.html"),
        ("compile mine.kspec --kernel double --target sm80 --assembly out", "out/*/*/*/*.ptx"),
        ("compile mine.kspec --kernel double --target gfx942 --assembly out", "out/*/*/*/*.amdgcn"),
    ],
)
def test_an_output_is_replaced_until_it_is_edited(kdsl, built, tmp_path, line, name):
    assert (kdsl(line)[0], kdsl(line)[0]) == (0, 0)
    (path,) = tmp_path.glob(name + "*")
    text = path.read_text()
    for edited in (text.replace("double", "mine", 1), text + "a note\n"):
        path.write_text(edited)
        status, printed = kdsl(line)
        assert (status, "was edited" in printed, path.read_text()) == (1, True, edited)


@pytest.mark.parametrize("text", [SPEC, "x"])
def test_no_file_is_made_into_a_store(kdsl, built, tmp_path, text):
    (tmp_path / "notes").write_text(text)
    assert kdsl("store merge store --store notes")[0] == 1
    assert (tmp_path / "notes").read_text() == text
