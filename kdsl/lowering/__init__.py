"""Lowers a plan's launches to functions of the tile IR."""
