"""Passes from a function of the tile IR to another. kdsl/pipeline.py has their order."""
