"""Sweeps as functions of the tile IR."""
