"""A format 2 package runs as it was built, on its own helpers. Nothing in `2/` is ever rebuilt."""

from pathlib import Path

from kdsl.runtime import tables
from kdsl.tuning.packages import built_kernel
from tests.formats.test_format_1 import check_results, check_table

STORED = Path(__file__).parent / "2/package"


def test_the_package_runs_with_its_table_and_is_not_rebuilt(home, device):
    built = built_kernel(STORED, "kept")
    check_results(built.function, device)
    check_table(built.function)
    (entry,) = tables.read_table(STORED / "tuned/interpreter.json").kernels["kept"]
    assert entry.code == built.digests["product"]
    assert list(home.iterdir()) == []
