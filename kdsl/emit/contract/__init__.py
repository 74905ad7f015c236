"""The contract schedule's launches as Triton functions."""

from kdsl.emit.contract.context import HELPERS
from kdsl.emit.contract.function import write_contraction, write_merge
from kdsl.emit.written import Writer
from kdsl.schedules.contract.model import Contraction, Merge

__all__ = ["HELPERS", "WRITERS"]

WRITERS: dict[type, Writer] = {Contraction: write_contraction, Merge: write_merge}
