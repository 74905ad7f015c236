"""The contract schedule's launches as Triton functions."""

from kdsl.emit.contract.context import MODULES
from kdsl.emit.contract.function import write_contraction, write_merge
from kdsl.emit.contract.hopper import write_specialised
from kdsl.emit.written import Writer
from kdsl.schedules.contract.hopper import HopperGemm
from kdsl.schedules.contract.model import Contraction, SplitKMerge

__all__ = ["MODULES", "WRITERS"]

WRITERS: dict[type, Writer] = {Contraction: write_contraction, SplitKMerge: write_merge, HopperGemm: write_specialised}
