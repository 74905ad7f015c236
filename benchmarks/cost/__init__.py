"""Measures many configurations on many shapes, and fits the cost model's coefficients to them."""
