"""Launches to Triton functions."""
