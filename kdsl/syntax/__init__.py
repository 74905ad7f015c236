"""Spec text to a tree with source spans."""

from kdsl.syntax.parser import parse
from kdsl.syntax.source import make_source, read_source

__all__ = ["make_source", "parse", "read_source"]
