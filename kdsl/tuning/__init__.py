"""Runs generated kernels: checks them against the reference, times them, and searches for their best configurations."""
