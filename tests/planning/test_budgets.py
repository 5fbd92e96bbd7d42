"""What `memory` buys, and whether the compiler stays within it."""

import functools
import itertools
import types

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import optx_safe as ox
from benchmarks.plain_llama import Llama
from examples.llama import Config
from optx_safe._planning import budget
from optx_safe._planning.search import Planner
from tests.helpers import quick
from tests.training.steps import (
    TX,
    blocks,
    compiled_peak,
    error,
    layer,
    plan_of,
    rms_norm,
    scanned,
    shape,
)

LIST, STACK = [shape(256, 256)] * 12, shape(12, 256, 256)
MATRIX = 4 * 256 * 256
WIDE = Config(32_000, 1024, 4096, 8, 8)


def listed(params, x):
    return error(blocks(params, x))


def stacked(params, x):
    return error(scanned(params, x))


def planner_of(monkeypatch, *arguments, **settings):
    """So that many budgets take only one trace."""
    planners, chosen = [], budget.chosen
    monkeypatch.setattr(
        budget, "chosen", lambda own, *rest: planners.append(own) or chosen(own, *rest)
    )
    plan_of(*arguments, **settings)
    return planners[0]


def llama(is_stacked, rows, tokens, config=WIDE, **written):
    model = Llama(config, is_stacked=is_stacked, **written)
    return model.loss, model.shapes(), shape(rows, tokens + 1, dtype="int32")


SWEEPS = {
    "a stack": (stacked, STACK, shape(512, 256), 1),
    "a list": (listed, LIST, shape(512, 256), 1),
    "few rows": (stacked, STACK, shape(8, 256), 1),
    # On a GPU, narrower layers are faster to compute again than to keep, and have only one plan.
    "micro-batches of a stack": (stacked, shape(12, 2048, 2048), shape(32_768, 2048), 8),
    "micro-batches of a list": (listed, LIST, shape(1024, 256), 8),
    "a stacked Llama": (*llama(True, 4, 1024), 1),
    "a Llama in a list": (*llama(False, 4, 1024), 1),
    "a Llama in micro-batches": (*llama(True, 8, 1024), 4),
}


@pytest.mark.parametrize("platform", quick(["cpu", "gpu"], "gpu"))
@pytest.mark.parametrize("name", quick(SWEEPS, "a stack", "micro-batches of a list"))
def test_more_memory_is_never_slower(name, platform, monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: platform)
    *problem, count = SWEEPS[name]
    planner = planner_of(monkeypatch, TX, *problem, count=count, max_norm=1.0)
    least, most = planner.leanest.fewest_bytes, planner.fastest(np.inf).peak
    assert planner.fastest(least - 1) is None
    budgets = np.linspace(least, most, 60)
    plans = [*map(planner.fastest, budgets)]
    assert all(plan.peak <= memory for plan, memory in zip(plans, budgets, strict=True))
    assert all(a.seconds >= b.seconds for a, b in itertools.pairwise(plans))
    assert len({plan.seconds for plan in plans}) >= 3


@pytest.mark.parametrize(("loss", "params"), [(listed, LIST), (stacked, STACK)])
def test_any_share_of_the_layers_holds_its_gradient_or_keeps_its_residuals(loss, params):
    def work(rows, more):
        plan = functools.partial(plan_of, TX, loss, params, shape(rows, 256), max_norm=1.0)
        return plan(memory=plan().peak_bytes + more * MATRIX).work

    # With few rows residuals are small. A second pass adds two thirds, to spare 12 matrices.
    assert 1.15 < work(32, 7) < 1.6 and work(32, 100) == 1
    # Here each layer's residual is 8 matrices. To compute all of them again adds a third.
    assert 1.08 < work(2048, 48) < 1.25 and work(2048, 300) == 1


def in_chunks(params, x):
    chunk = jax.checkpoint(lambda rows: error(jnp.tanh(rows @ params[0])))
    return lax.map(chunk, blocks(params[1:], x).reshape(4, -1, 256)).mean()


CHECKPOINTED = {
    "a list": (
        lambda p, x: error(functools.reduce(jax.checkpoint(layer), p, x)),
        LIST,
        shape(512, 256),
    ),
    "a stack": (
        lambda p, x: error(lax.scan(jax.checkpoint(lambda x, w: (layer(x, w), None)), x, p)[0]),
        STACK,
        shape(512, 256),
    ),
    "chunks of the loss": (in_chunks, LIST[:2], shape(512, 256)),
    "attention": llama(
        True, 1, 2048, Config(512, 128, 256, 3, 2), dtype="float32", is_checkpointed=True
    ),
}


@pytest.mark.parametrize("name", quick(CHECKPOINTED, "a stack", "chunks of the loss"))
def test_a_checkpoint_gives_way_to_a_budget(name):
    lean, fast = (plan_of(TX, *CHECKPOINTED[name], memory=memory) for memory in ("least", 1e12))
    assert lean.work > 1.1 and fast.work == 1 and fast.seconds < lean.seconds


def on_a_device_of(size, monkeypatch):
    stats = {"bytes_limit": size, "bytes_in_use": size // 2}
    device = types.SimpleNamespace(memory_stats=lambda: stats)
    monkeypatch.setattr(jax, "local_devices", lambda **_: [device])


def test_the_default_takes_half_of_what_the_leanest_plan_leaves_free(monkeypatch):
    plan = functools.partial(plan_of, TX, stacked, STACK, shape(512, 256), max_norm=1.0)
    least = plan(memory="least")
    assert plan() == least  # A CPU reports no size.
    on_a_device_of(least.peak_bytes + 20 * MATRIX, monkeypatch)
    assert plan(memory="least") == least
    # The budget of "least" is up to 1% above its peak, which is most of a matrix.
    lean, fast = (plan(memory=least.peak_bytes + more * MATRIX) for more in (10, 10.5))
    assert fast.seconds <= plan().seconds <= lean.seconds < least.seconds
    on_a_device_of(least.peak_bytes // 2, monkeypatch)
    assert plan() == least


@pytest.mark.parametrize(("donate", "more"), [(True, 15), (False, 6)])
def test_a_direct_call_that_keeps_its_arguments_leaves_room_for_them(donate, more, monkeypatch):
    """The weights and the momentum are 24 matrices."""
    arguments = STACK, jax.eval_shape(TX.init, STACK), shape(512, 256)
    step = ox.train_step(TX, stacked, donate=donate)
    least, budgets, fastest = step.plan(*arguments).peak_bytes, [], Planner.fastest
    on_a_device_of(least + 30 * MATRIX, monkeypatch)
    monkeypatch.setattr(Planner, "fastest", lambda *own: budgets.append(own[1]) or fastest(*own))
    step._direct.prepared(*arguments, (), {})
    assert (budgets[0] - least) / MATRIX == pytest.approx(more, abs=0.5)


def test_another_word_than_least_is_refused():
    with pytest.raises(ValueError, match=r'^train_step: `memory` must be .* or "least", not .80GB'):
        ox.train_step(TX, listed, memory="80GB")


def refusal(tx, loss, params, batch, **settings):
    with pytest.raises(ValueError, match=r"^train_step: `memory` is 1 MB") as caught:
        plan_of(tx, loss, params, batch, memory=10**6, **settings)
    return str(caught.value)


def test_too_small_a_budget_is_refused_with_the_least_that_would_do():
    least = int(refusal(TX, listed, LIST, shape(64, 256)).split("memory=")[1].split()[0])
    assert plan_of(TX, listed, LIST, shape(64, 256), memory=least).peak_bytes == least


def test_the_peak_of_the_least_plan_is_accepted_as_a_budget():
    """Here it is lower than that of any plan which keeps no residual."""

    def gated(params, x):
        for gate, up, down in params:
            h = rms_norm(x)
            x += (jax.nn.silu(h @ gate) * (h @ up)) @ down
        return error(x)

    problem = TX, gated, [(shape(64, 256), shape(64, 256), shape(256, 64))] * 4, shape(16, 512, 64)
    peak = plan_of(*problem, max_norm=1.0, memory="least").peak_bytes
    assert plan_of(*problem, max_norm=1.0, memory=peak).peak_bytes == peak


def test_a_refusal_names_the_piece_at_fault_and_only_what_can_help():
    def loss(params, x):
        return error(jnp.fft.rfft(blocks(params["body"], x) @ params["head"]).real)

    params = {"body": LIST, "head": shape(256, 8192)}
    eight_bits = ox.quantize_state(optax.adam(0.1))
    text = refusal(eight_bits, loss, params, shape(1, 2048, 256))
    assert "head) sets the peak" in text and "fft has no rule" in text
    assert "`count`" not in text and "8-bit" not in text and "shorter" in text
    assert "raise `count`" in refusal(eight_bits, loss, params, shape(4, 2048, 256), count=2)
    text = refusal(optax.adam(0.1), listed, LIST * 4, shape(4, 256))
    assert "8-bit" in text and "`count`" not in text


def gelu_blocks(params, x, norm=rms_norm):
    for up, down in params:
        x += jax.nn.gelu(norm(x) @ up) @ down
    return error(x)


def state_spaces(params, x):
    def joined(early, late):
        return early[0] * late[0], early[1] * late[0] + late[1]

    for gate, w in params:
        x += lax.associative_scan(joined, (jax.nn.sigmoid(x @ gate), x @ w), axis=1)[1]
    return error(x)


def linear_attention(params, x):
    for own in params:
        q, k, v = (jax.nn.elu(x @ w) + 1 for w in own)
        x += jnp.einsum("btk,btkv->btv", q, jnp.cumsum(k[..., None] * v[..., None, :], 1))
    return error(x)


half = functools.partial(shape, dtype="bfloat16")
SMALL = Config(8192, 256, 1024, 3, 4)
FILLED = {
    "six blocks": (TX, gelu_blocks, [(shape(256, 1024), shape(1024, 256))] * 6, shape(1024, 256)),
    "few rows": (
        optax.adam(0.1),
        gelu_blocks,
        [(shape(512, 2048), shape(2048, 512))] * 6,
        shape(64, 512),
    ),
    "a stacked Llama": (TX, *llama(True, 4, 256, SMALL, dtype="float32")),
    "a Llama in bfloat16": (ox.mixed_precision(TX), *llama(False, 2, 256, SMALL)),
    "blocks in bfloat16": (
        ox.mixed_precision(TX),
        functools.partial(gelu_blocks, norm=jax.nn.standardize),
        [(half(64, 256), half(256, 64))] * 4,
        half(16, 512, 64),
    ),
    "associative scans": (TX, state_spaces, [[shape(64, 64)] * 2] * 3, shape(8, 512, 64)),
}


@pytest.mark.slow
@pytest.mark.parametrize("more", [0.1, 0.7, 100])
@pytest.mark.parametrize("name", FILLED)
def test_the_compilers_temporaries_stay_within_a_budget(name, more):
    tx, loss, params, batch = FILLED[name]
    least = plan_of(tx, loss, params, batch, max_norm=1.0)
    memory = least.peak_bytes + more * (least.peak_bytes - least.held_bytes)
    step, arguments = (
        ox.train_step(tx, loss, max_norm=1.0, memory=memory),
        (params, jax.eval_shape(tx.init, params), batch),
    )
    assert compiled_peak(step, *arguments) <= step.plan(*arguments).peak_bytes <= memory


def test_temporaries_stay_within_a_budget_that_would_just_hold_the_plan_without_cuts():
    params, batch = [[shape(32, 32)] * 3] * 3, shape(4, 512, 32)
    uncut = plan_of(TX, linear_attention, params, batch, max_norm=1.0, memory=1e12)
    step = ox.train_step(TX, linear_attention, max_norm=1.0, memory=uncut.peak_bytes)
    assert len(uncut.pieces) == 1
    assert compiled_peak(step, params, jax.eval_shape(TX.init, params), batch) <= uncut.peak_bytes
