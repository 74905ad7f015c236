"""A default that does not compile gives way to the next best."""

from types import SimpleNamespace

import pytest
import triton

import kdsl
from kdsl import kernels
from kdsl.runtime import tables
from kdsl.runtime.internals import compiler, gpu
from kdsl.runtime.kernel import kernel_of
from tests.runtime.hopper import as_on_an_h100, empty


@pytest.fixture
def breaking(monkeypatch):
    """Makes Triton raise for some functions. It gives the names of those that Triton is asked for."""
    monkeypatch.setattr(tables, "table_paths", lambda _: [])
    monkeypatch.setattr(gpu, "_loaded", {})
    monkeypatch.setattr(gpu, "_launcher", lambda *_: None)
    monkeypatch.setattr(gpu, "build_launch_stub", lambda _: None)

    def start(error, when):
        asked = []

        def compile(source, **_):
            asked.append(source.fn.__name__)
            if when(source.fn):
                raise error
            return SimpleNamespace(asm={})

        monkeypatch.setattr(triton, "compile", compile)
        return asked

    with as_on_an_h100(lambda requests: gpu.launchers(requests, -1)):
        yield start
    compiler.failures.clear()


def prefill(length):
    return empty(4, 32, length, 128), empty(4, 8, length, 128), empty(4, 8, length, 128)


def is_portable(choice):
    return next(
        each for each in kernel_of(kernels.attention).variants if each.name == choice.config["variant"]
    ).is_portable


def test_a_hopper_default_gives_way_to_a_portable_one(breaking):
    asked = breaking(AttributeError("Gluon has changed"), lambda function: function.is_gluon())
    assert not is_portable(kdsl.which(kernels.attention, *prefill(4000)))
    with pytest.warns(RuntimeWarning, match=r"(?s)'hopper' does not compile.*Gluon has changed"):
        kernels.attention(*prefill(4000))
    count = len(asked)
    kernels.attention(*prefill(3968))
    assert len(asked) == count
    assert is_portable(kdsl.which(kernels.attention, *prefill(4000)))


def test_a_fault_of_the_machine_is_raised(breaking):
    breaking(OSError("no space left on device"), lambda function: function.is_gluon())
    with pytest.raises(OSError, match="no space left"):
        kernels.attention(*prefill(4000))
    assert not is_portable(kdsl.which(kernels.attention, *prefill(4000)))


@pytest.mark.filterwarnings("ignore:rms_norm")
def test_the_first_error_is_given_if_nothing_compiles(breaking):
    breaking(AssertionError("a broken install"), lambda _: True)
    with pytest.raises(RuntimeError, match=r"(?s)no configuration compiles for .*a broken install"):
        kernels.rms_norm(empty(8, 64), empty(64))


def test_batch_invariance_does_not_fall_back(breaking):
    asked = breaking(AssertionError("a broken install"), lambda _: True)
    with kdsl.batch_invariant(), pytest.raises(AssertionError, match="a broken install"):
        kernels.rms_norm(empty(8, 64), empty(64))
    assert len(asked) == 1
