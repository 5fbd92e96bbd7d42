import collections
import gc
import importlib
import itertools
import os
import warnings
from pathlib import Path

# Compiling is most of the suite's time. Workers, child processes and later runs share the results.
os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(Path(__file__).parent.parent / ".jax_cache"))
os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")

import jax
import jax.extend.backend
import pytest

gc.set_threshold(50_000)  # Tracing makes many objects that live long.
jax.config.update("jax_include_full_tracebacks_in_locations", False)
jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_numpy_rank_promotion", "raise")


def pytest_addoption(parser):
    parser.addoption("--sample", action="store_true", help="run one case in five of each test")


def _one_in(every):
    """A predicate that holds for the first case of each test, and then for one in `every`."""
    seen = collections.defaultdict(itertools.count)
    return lambda item: next(seen[item.function]) % every == 0


def _case(item, argument):
    return item.callspec.params.get(argument) if hasattr(item, "callspec") else None


@pytest.hookimpl(tryfirst=True)  # Before `-m` reads the markers.
def pytest_collection_modifyitems(config, items):
    """No case is dropped: what `make test` leaves out is marked slow, or counted as deselected."""
    if config.getoption("--sample"):
        sampled, kept, left_out = _one_in(5), [], []
        for item in items:
            # Temporaries change with each release of JAX, so all those tests stay.
            stays = sampled(item) or "temporar" in item.name or item.path.name == "test_memory.py"
            (kept if stays else left_out).append(item)
        config.hook.pytest_deselected(items=left_out)
        items[:] = kept
        return
    quick, quick_eager = _one_in(5), _one_in(3)
    for item in items:
        # An eager call compiles each operation on its own, and its jitted twin always runs.
        repeats_a_twin = _case(item, "variant") == "eager" and not quick_eager(item)
        if repeats_a_twin or (item.get_closest_marker("costly") and not quick(item)):
            item.add_marker(pytest.mark.slow)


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
def broadcasting():
    """Models promote ranks."""
    with jax.numpy_rank_promotion("allow"):
        yield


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
    """Files share many programs, so the caches are kept for as long as they are small."""
    yield
    if len(jax.extend.backend.get_backend().live_executables()) > 3000:
        jax.clear_caches()
