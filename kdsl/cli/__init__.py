"""The `kdsl` command."""

from kdsl.cli.app import main

__all__ = ["main"]
