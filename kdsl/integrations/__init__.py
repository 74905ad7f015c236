"""The stock kernels behind other libraries' interfaces. Each module is imported by its own name."""
