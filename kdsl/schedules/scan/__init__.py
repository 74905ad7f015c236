"""The scan schedule, for kernels with states and for reducers over a prefix."""
