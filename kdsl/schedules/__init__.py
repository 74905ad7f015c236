"""Decides how a kernel runs: its launches, loops, tiles and knobs."""

from kdsl.schedules.plan import Plan
from kdsl.schedules.planner import plan_kernel

__all__ = ["Plan", "plan_kernel"]
