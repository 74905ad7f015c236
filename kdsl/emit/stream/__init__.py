"""The stream schedule's launches as Triton functions."""

from kdsl.emit.stream.hopper import write_hopper
from kdsl.emit.stream.portable import write_portable
from kdsl.emit.written import Writer
from kdsl.schedules.stream.body import HopperStream, PortableStream

WRITERS: dict[type, Writer] = {PortableStream: write_portable, HopperStream: write_hopper}
