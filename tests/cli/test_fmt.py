import errno
import os

import pytest

UNTIDY = 'kernel k(x:f32[N])->(y:f32[N]):  # caf\u00e9\n  """A\n  b."""\n  y[n]=x[n]\n'
TIDY = 'kernel k(x: f32[N]) -> (y: f32[N]):  # caf\u00e9\n    """A\n  b."""\n    y[n] = x[n]\n'


@pytest.fixture
def spec(kdsl, tmp_path):
    (path := tmp_path / "lib/k.kspec").write_bytes(UNTIDY.encode())
    return path


def test_check_changes_nothing_and_fmt_satisfies_it(kdsl, spec):
    assert kdsl("fmt --check .") == (1, "would format lib/k.kspec\n1 of 3 files would change\n")
    assert spec.read_bytes() == UNTIDY.encode()
    assert kdsl("fmt . lib/k.kspec") == (0, "formatted lib/k.kspec\n1 of 3 files changed\n")
    assert kdsl("fmt --check .") == (0, "0 of 3 files would change\n")


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("bom", "encoding"),
    [
        *((bom, encoding) for bom in ("", "\ufeff") for encoding in ("utf-8", "utf-16-le", "utf-16-be")),
        *(("\ufeff", encoding) for encoding in ("utf-32-le", "utf-32-be")),
        ("", "cp1252"),
    ],
)
def test_the_encoding_and_line_endings_stay(kdsl, spec, bom, encoding, line_end):
    spec.write_bytes((bom + UNTIDY.replace("\n", line_end)).encode(encoding))
    assert kdsl("fmt lib")[0] == 0
    assert spec.read_bytes() == (bom + TIDY.replace("\n", line_end)).encode(encoding)


def test_a_link_and_the_mode_stay(kdsl, spec, tmp_path):
    spec.chmod(0o640)
    (tmp_path / "link.kspec").symlink_to(spec)
    assert kdsl("fmt link.kspec")[0] == 0
    assert (tmp_path / "link.kspec").is_symlink()
    assert (spec.read_bytes(), spec.stat().st_mode & 0o777) == (TIDY.encode(), 0o640)


def test_a_file_that_does_not_parse_is_left_and_stops_no_other(kdsl, spec):
    (broken := spec.with_name("broken.kspec")).write_text("def f(x)=x+\n")
    status, printed = kdsl("fmt lib missing.kspec")
    assert status == 1
    assert "lib/broken.kspec:1:12" in printed
    assert "cannot read missing.kspec" in printed
    assert (broken.read_text(), spec.read_bytes()) == ("def f(x)=x+\n", TIDY.encode())


def test_a_full_disk_leaves_the_file_whole(kdsl, spec, monkeypatch):
    def fail(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", fail)
    status, printed = kdsl("fmt lib")
    assert status == 1
    assert "cannot write lib/k.kspec: No space left" in printed
    assert spec.read_bytes() == UNTIDY.encode()
    assert sorted(each.name for each in spec.parent.iterdir()) == ["defs.kspec", "k.kspec"]


def test_a_packages_copies_are_left_alone(kdsl, spec, tmp_path):
    kdsl("build lib/k.kspec")
    assert kdsl("fmt .")[0] == 0
    assert "format the original" in kdsl("fmt generated")[1]
    assert (tmp_path / "generated/specs/k.kspec").read_bytes() == UNTIDY.encode()
    assert kdsl("build lib/k.kspec")[0] == 0
