"""The stream schedule's launches as Triton functions."""

from kdsl.emit.written import Writer

WRITERS: dict[type, Writer] = {}
