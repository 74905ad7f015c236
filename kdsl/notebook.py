"""The `%%kspec` cell of IPython and Jupyter."""

import sys
from typing import TYPE_CHECKING

from kdsl.diagnostics import error
from kdsl.loading import build_text

if TYPE_CHECKING:
    from IPython.core.interactiveshell import InteractiveShell


def load_ipython_extension(shell: "InteractiveShell") -> None:
    """Adds the `%%kspec` cell. `%load_ext kdsl` calls this."""

    def kspec(line: str, cell: str) -> None:
        """Builds the cell as a spec, and defines a function for each of its kernels."""
        if line.partition("#")[0].strip():
            raise error(f"%%kspec takes no arguments, but has '{line}'", None, "start the spec on the next line")
        module, warnings = build_text("\n" + cell, "<cell>")  # the magic is the cell's first line
        for warning in warnings:
            print(warning, end="\n\n", file=sys.stderr)
        shell.push({name: getattr(module, name) for name in module.__all__})

    shell.register_magic_function(kspec, "cell")
