import collections
import gc
import importlib
import os
import random
import warnings
from pathlib import Path

# Compiling is most of the suite's time. Workers, child processes and later runs share the results.
os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(Path(__file__).parent.parent / ".jax_cache"))
os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
os.environ.setdefault("OPTX_SAFE_VERIFY", "1")

import jax
import jax.extend.backend
import pytest

gc.set_threshold(50_000)  # Tracing makes many objects that live long.
jax.config.update("jax_include_full_tracebacks_in_locations", False)
jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_numpy_rank_promotion", "raise")


def pytest_addoption(parser):
    parser.addoption(
        "--other-release", action="store_true", help="run only what can differ on another JAX"
    )
    parser.addoption(
        "--sample", type=int, help="run only an eighth of each slow sweep, chosen by this number"
    )


def _reads_programs(item):
    """These read JAX's own programs, whose primitives and parameters change between releases."""
    return item.path.parent.name in ("ir", "spmd", "engine", "attention", "planning", "training")


# Their quicker cases run on every release, but compile too much for `make test`.
_WHOLE_STEPS = {
    f"test_{name}.py"
    for name in (
        "effects",
        "layerwise_step",
        "library_code",
        "random_programs",
        "sharded_llamas",
        "tiles",
        "train_step_losses",
        "train_step_optimizers",
        "unusual_programs",
        "unusual_steps",
        "whole_steps",
    )
}


def _can_differ(item, seen):
    """Besides those: what the compiler allocates, and one case of each test for JAX's interface."""
    if "temporar" in item.name or item.path.name == "test_memory.py":
        return True
    if item.get_closest_marker("slow"):
        return False
    is_first = item.function not in seen
    seen.add(item.function)
    return is_first or _reads_programs(item)


# The manual, released files and the compilers' known faults are never left out.
_NEVER_SAMPLED = "test_docs.py", "test_compatibility.py", "release", "test_library_code.py"
_SAMPLES = 8


def _sampled(items, sample):
    """By whether each is kept. A sweep is the slow cases of one test, of which one always runs."""
    sweeps = collections.defaultdict(list)
    for item in items:
        if item.get_closest_marker("slow") and not any(x in item.nodeid for x in _NEVER_SAMPLED):
            sweeps[item.function].append(item)
    dropped = set()
    for cases in sweeps.values():
        random.Random(0).shuffle(cases)  # Or a sample could miss one value of a parameter.
        dropped.update(set(cases) - set(cases[sample % min(len(cases), _SAMPLES) :: _SAMPLES]))
    return {True: [item for item in items if item not in dropped], False: list(dropped)}


def _keep(chosen, config, items):
    config.hook.pytest_deselected(items=chosen[False])
    items[:] = chosen[True]


@pytest.hookimpl(tryfirst=True)  # Before `-m` reads the markers.
def pytest_collection_modifyitems(config, items):
    if config.getoption("--other-release"):
        seen, chosen = set(), {True: [], False: []}
        for item in items:
            chosen[_can_differ(item, seen)].append(item)
        _keep(chosen, config, items)
    for item in items:
        # An eager call compiles each operation on its own, and its jitted twin always runs.
        # A direct call of `train_step` is no such twin.
        variant = item.callspec.params.get("variant") if hasattr(item, "callspec") else None
        if (variant == "eager" and not _reads_programs(item)) or item.path.name in _WHOLE_STEPS:
            item.add_marker(pytest.mark.slow)
    if (sample := config.getoption("--sample")) is not None:
        _keep(_sampled(items, sample), config, items)


@pytest.fixture
def x64():
    from tests.helpers import enable_x64  # Not at the top: it must follow the settings above.

    with enable_x64():
        yield


@pytest.fixture
def nnx(request):
    """NNX imports private parts of JAX, so the newest JAX may be ahead of it."""
    if request.config.getoption("--other-release"):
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
