"""Bounds checks: a kernel asserts that the subscripts it evaluates are in range, and that its `splits` hold.

The checks come from the spec, not from a schedule's loads, which may read ahead, skip or clamp. So they are the same
for every variant, and an entry that the spec never reads cannot fail one.
"""
