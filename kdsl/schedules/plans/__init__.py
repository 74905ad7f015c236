"""Plans of several stages: what earlier launches leave in scratch, in which layout, and the variants that result."""
