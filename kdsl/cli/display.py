"""What the commands' output has in common."""

from collections.abc import Mapping

from rich.console import Console
from rich.table import Table

# Names from specs are text, never markup.
console = Console(markup=False, highlight=False, emoji=False)


def table(*columns: str) -> Table:
    """A column whose title starts with '>' is aligned to the right."""
    result = Table(box=None, pad_edge=False)
    for title in columns:
        result.add_column(title.lstrip(">"), justify="right" if title.startswith(">") else "left", overflow="fold")
    return result


def show_config(config: Mapping[str, object]) -> str:
    return " ".join(
        [str(config.get("variant")), *(f"{name}={value}" for name, value in config.items() if name != "variant")]
    )
