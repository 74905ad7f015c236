"""Imported by the server that forks the workers and compilers, so that each starts with this done."""

from kdsl.processes import ending_if_orphaned

with ending_if_orphaned():  # the server first looks for its parent after these, which take seconds
    from kdsl.runtime.internals.compiler import warm_up
    from kdsl.tuning import executor, pool  # noqa: F401

    warm_up()
