"""`make device` must pass when all is well, and fail for each feature that is broken."""

import importlib

import jax
import pytest

import optx_safe as ox
from benchmarks import device
from benchmarks.device_checks import CHECKS

pytestmark = pytest.mark.slow
NO_RESIDUAL = "_numerics.compensation._carried", lambda _: lambda weight, *_, **__: 0 * weight
NO_CLIPPING = "_training.whole_update._scaled", lambda _: lambda grad, factor: grad
NO_SECOND_BLOCK = "_attention.blocks._added", lambda f: lambda x, y, start: f(x, y, 0 * start)
# For each check, a function of the package, and how to break it.
BREAKS = {
    "Adadelta": (
        "_transforms.optimizers.adadelta._leaf",
        lambda f: lambda c, e_g, e_x, *xs: f(c, e_g, 0 * e_x, *xs),
    ),
    "SGD": (
        "_transforms.optimizers.sgd._leaf",
        lambda f: lambda c, *xs: f(c._replace(lookahead=None), *xs),
    ),
    "accumulate": (
        "_transforms.accumulation.window.checked_weight",
        lambda f: lambda who, _, dtype: f(who, 1, dtype),
    ),
    "bfloat16, float32 residual": NO_RESIDUAL,
    "bfloat16, int8 residual": NO_RESIDUAL,
    "bfloat16, stochastic": ("_numerics.noise.uniform", lambda f: lambda *xs: 0.9 * f(*xs)),
    "float16": NO_RESIDUAL,
    "loss scaling": ("_transforms.skipping.skip_nonfinite._all_finite", lambda _: lambda _: True),
    "8-bit state": ("_numerics.noise.dither", lambda f: lambda *xs: 0 * f(*xs)),
    "8-bit state, small gradients": (
        "_numerics.codes.header_for",
        lambda f: lambda *xs, bits: f(*xs, bits=bits) & 0x7FF1 | 2,
    ),
    "row_sparse": ("_numerics.rows.merged", lambda _: lambda rows, length: ox.Rows(*rows)),
    "train_step under jit": NO_CLIPPING,
    "train_step called directly": NO_CLIPPING,
    "train_step in tiles": (
        "_ir.turns.rows_of",
        lambda f: lambda x, turn, *xs: f(x, 0 * turn, *xs),
    ),
    "causal attention": NO_SECOND_BLOCK,
    "attention with padding": NO_SECOND_BLOCK,
}


@pytest.mark.parametrize("name", CHECKS)
def test_a_check_passes_and_then_notices_a_broken_feature(name, monkeypatch):
    error, tolerance = CHECKS[name]
    assert error() < tolerance
    path, broken = BREAKS[name]
    module, function = f"optx_safe.{path}".rsplit(".", 1)
    module = importlib.import_module(module)
    monkeypatch.setattr(module, function, broken(getattr(module, function)))
    jax.clear_caches()
    try:
        assert not error() < tolerance
    finally:
        jax.clear_caches()


def test_a_recipe_that_runs_out_of_memory_keeps_its_row_and_the_table(monkeypatch, capsys):
    def results(name):
        return (
            {"failure": "out of memory"}
            if name == "Hand-tuned Optax"
            else {"error": 0, "ms": 7, "peak": 5}
        )

    assert device.in_own_process("no such recipe") == {"failure": "exit status 1"}
    monkeypatch.setattr(device, "in_own_process", results)
    device.main()
    printed = capsys.readouterr().out
    assert "| Hand-tuned Optax | out of memory | - |" in printed
    assert printed.count("| 7 | 5.0 |") == 2
