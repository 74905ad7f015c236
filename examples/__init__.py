"""Programs that use the stock kernels."""
