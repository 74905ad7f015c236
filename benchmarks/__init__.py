"""Measurements against other libraries. Nothing in kdsl imports these."""
