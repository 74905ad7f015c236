"""The stream schedule's launches as Triton functions."""

from kdsl.emit.stream.hopper import write_hopper
from kdsl.emit.stream.portable import write_portable
from kdsl.emit.written import Writer
from kdsl.schedules.stream.body import Hopper, Portable

WRITERS: dict[type, Writer] = {Portable: write_portable, Hopper: write_hopper}
