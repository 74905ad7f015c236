"""Imported by the server that forks the workers and compilers, so that each starts with this done."""

from kdsl.runtime.internals.compiler import warm_up
from kdsl.tuning import executor, pool  # noqa: F401

warm_up()
