import collections
import importlib
import itertools
import os
import warnings
from pathlib import Path

# Compiling is most of the suite's time. Workers, child processes and later runs share the results.
os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(Path(__file__).parent.parent / ".jax_cache"))
os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")

import jax
import pytest

jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_numpy_rank_promotion", "raise")


def pytest_addoption(parser):
    parser.addoption("--sample", action="store_true", help="run one case in five of each test")


def pytest_collection_modifyitems(config, items):
    """For other releases of JAX. Temporaries change with each, so all those tests stay."""
    if config.getoption("--sample"):
        seen = collections.defaultdict(itertools.count)
        items[:] = [
            item
            for item in items
            if next(seen[item.function]) % 5 == 0 or item.path.name == "test_memory.py"
        ]


@pytest.fixture
def x64():
    from tests.helpers import enable_x64  # Not at the top: it must follow the settings above.

    with enable_x64():
        yield


@pytest.fixture
def nnx(request):
    """NNX imports private parts of JAX, so the newest JAX may be ahead of it."""
    if request.config.getoption("--sample"):
        return pytest.importorskip("flax.nnx", exc_type=ImportError)
    return importlib.import_module("flax.nnx")


@pytest.fixture
def lenient():
    """Optax's own code warns of deprecations and promotes ranks."""
    with warnings.catch_warnings(action="ignore"), jax.numpy_rank_promotion("allow"):
        yield


@pytest.fixture(params=["eager", "jit"])
def variant(request):
    return jax.jit if request.param == "jit" else lambda function: function


@pytest.fixture(autouse=True, scope="module")
def _bounded_memory():
    yield
    jax.clear_caches()
