"""What the commands' output has in common."""

import json
from collections.abc import Mapping

from rich.console import Console
from rich.table import Table

JSON_FORMAT = 1
# Names from specs are text, never markup.
console = Console(markup=False, highlight=False, emoji=False)
error_console = Console(markup=False, highlight=False, emoji=False, stderr=True)


def table(*columns: str) -> Table:
    """A column whose title starts with '>' is aligned to the right."""
    result = Table(box=None, pad_edge=False)
    for title in columns:
        result.add_column(title.lstrip(">"), justify="right" if title.startswith(">") else "left", overflow="fold")
    return result


def print_json(**fields: object) -> None:
    print(json.dumps({"format": JSON_FORMAT, **fields}, indent=1, allow_nan=False))


def show_config(config: Mapping[str, object]) -> str:
    return " ".join(
        [str(config.get("variant")), *(f"{name}={value}" for name, value in config.items() if name != "variant")]
    )
