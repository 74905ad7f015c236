"""The tile IR: what one GPU program does, as statements over a graph of typed values."""
