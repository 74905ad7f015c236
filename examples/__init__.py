"""Kernels from real models, and a program that uses the stock ones."""
