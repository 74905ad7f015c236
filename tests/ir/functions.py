"""Small functions of the tile IR, built by hand."""

import textwrap
from unittest import mock

from kdsl import pipeline
from kdsl.codegen.printer import print_functions
from kdsl.ir import ops
from kdsl.ir.statements import Function, Store
from kdsl.ir.values import BOOL, F32, I32, POINTER, TRUE, Parameter, Type, lift
from kdsl.ir.verifier import verify


def parameter(name, role, dtype):
    """A pointer's role is "size", so that it has no tensor of a spec to bring strides with it."""
    return Parameter(Type(dtype), (), name, role, None, ())


X, Y = (parameter(name, "size", POINTER) for name in "xy")
N, FLAG = parameter("n", "scalar", I32), parameter("FLAG", "constexpr", BOOL)


def lanes(count, dimension=0, rank=1):
    return ops.lanes(lift(count), I32, dimension, rank)


def load(pointers, mask=TRUE):
    return ops.load(pointers, mask, F32)


def store(builder, value, pointers=Y):
    builder.add(Store(pointers, lift(value), TRUE))


def function_of(builder):
    return Function("f", "A test.", builder.body)


def compiled(builder):
    """It is verified before and after each pass."""
    verify(function := function_of(builder))
    for run in pipeline.PASSES.values():
        verify(function := run(function))
    return function


def body_of(builder):
    """The lines of its Triton, after the docstring."""
    return textwrap.dedent(next(print_functions(compiled(builder))).partition('"""\n')[2]).splitlines()


def verifying():
    """Has every launch that is compiled verified after each stage."""
    plain = pipeline.launch_stages

    def stages(*arguments):
        for stage, function in plain(*arguments):
            verify(function)
            yield stage, function

    return mock.patch.object(pipeline, "launch_stages", stages)
