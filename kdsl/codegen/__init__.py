"""The tile IR as Triton text."""
