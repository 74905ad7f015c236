"""Canonical forms, so that the spellings of one meaning reach the schedules as the same equations."""
