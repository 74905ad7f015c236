import gc
from collections import Counter

import pytest
import torch

from tests import stock_layer_models  # noqa: F401  (they join stock_models.MODELS)
from tests.building import Built, build_text


def pytest_addoption(parser):
    parser.addoption("--thorough", action="store_true", help="run every case of the sampled tests")


def pytest_collection_finish():
    # Full collections would walk all of PyTorch again and again, for a tenth of the tests' time.
    gc.freeze()
    gc.set_threshold(50_000)


def pytest_collection_modifyitems(config, items):
    if torch.cuda.is_available():
        return
    seen = Counter()
    for item in items:
        if item.get_closest_marker("gpu"):
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))
        elif (sampled := item.get_closest_marker("sampled")) and not config.getoption("--thorough"):
            if seen[item.function] % sampled.args[0]:
                item.add_marker(pytest.mark.skip(reason="needs --thorough"))
            seen[item.function] += 1


@pytest.fixture(autouse=True)
def home(tmp_path_factory, monkeypatch):
    """Keeps the user's own store and tables out of every test."""
    folder = tmp_path_factory.mktemp("home")
    monkeypatch.setenv("KDSL_HOME", str(folder))
    return folder


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    """Runs a test through the interpreter, and again on the GPU if there is one."""
    return request.param


@pytest.fixture(scope="session")
def build(tmp_path_factory):
    """Builds a spec's text into a package, once for each text."""
    built: dict[str, Built] = {}

    def build(text):
        if text not in built:
            built[text] = build_text(text, tmp_path_factory.mktemp("package"))
        return built[text]

    return build
