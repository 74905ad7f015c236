"""Lists the kernels whose binaries, grids or arguments differ between two commits. It needs no GPU."""
