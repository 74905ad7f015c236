"""Repeats the study in "GPU Performance Portability needs Autotuning" (arXiv 2505.03780)."""
