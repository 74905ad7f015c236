"""Rewrites from equations to equations."""
