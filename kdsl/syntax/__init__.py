"""Spec text to a tree with source spans."""

from kdsl.syntax.parser import parse
from kdsl.syntax.source import find_path, make_source, read_source

__all__ = ["find_path", "make_source", "parse", "read_source"]
