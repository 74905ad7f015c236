"""Evaluates a typed kernel in PyTorch at high precision, makes valid inputs for it, and checks results."""

from kdsl.reference.cases import small_cases
from kdsl.reference.evaluation import evaluate
from kdsl.reference.expectation import Expectation, expect
from kdsl.reference.inputs import make_inputs

__all__ = ["Expectation", "evaluate", "expect", "make_inputs", "small_cases"]
