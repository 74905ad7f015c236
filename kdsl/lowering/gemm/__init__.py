"""The contract schedule's launches: GEMMs with any operands and epilogue."""
