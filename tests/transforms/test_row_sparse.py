import json

import jax
import jax.numpy as jnp
import numpy as np
import optax
import optax.contrib
import pytest
from jax.experimental import sparse
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import optx_safe as ox
from tests.helpers import (
    ROOT,
    TRANSFORMATIONS,
    assert_close,
    assert_same_bits,
    collectives,
    enable_x64,
    make_step,
    needs_jax,
    random_like,
    train,
)

CASES = json.loads((ROOT / "tests/sparse_vectors.json").read_text())["cases"]
TABLE = random_like(jnp.zeros((200, 8)), 0)
ADAM = optax.adam(0.1)
INNERS = {
    "adadelta": (ox.adadelta(weight_decay=0.1), "float32"),
    "adamw": (optax.adamw(0.1), "float32"),
    "adagrad": (optax.adagrad(0.1), "float32"),
    "compensated": (ox.mixed_precision(ox.loss_scaling(ADAM, init_scale=2.0)), "float16"),
    "small": (
        ox.mixed_precision(
            ox.skip_spikes(ox.quantize_state(ADAM, min_size=1)), residual_dtype="int8"
        ),
        "bfloat16",
    ),
}
inners = pytest.mark.parametrize(("inner", "dtype"), INNERS.values(), ids=INNERS)


def rows(indices, seed=1, dtype="float32", width=8):
    indices = np.asarray(indices)
    return ox.Rows(indices, random_like(jnp.zeros((*indices.shape, width), dtype), seed))


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES, ids=lambda case: case["id"])
def test_tensorflows_trajectories(case, variant):
    build = ox.adadelta if case["kind"] == "sparse_adadelta" else ox.sgd
    with enable_x64(case["dtype"] == "float64"):
        tx, table = (
            ox.row_sparse(build(**case["hyper"])),
            jnp.asarray(case["params"], case["dtype"]),
        )
        state = tx.init(table)
        for grad, expected in zip(case["grads"], case["expected"], strict=True):
            values = jnp.asarray(grad["values"], table.dtype).reshape(-1, 2)
            table, state = train(
                tx, table, [ox.Rows(np.int32(grad["indices"]), values)], variant, state
            )
            assert_close(table, np.array(expected), case["rtol"], case["atol"])


@pytest.mark.slow
@inners
def test_with_every_row_listed_it_is_the_dense_step(inner, dtype):
    table, order = (
        random_like(jnp.zeros((16, 32), dtype), 0),
        np.random.default_rng(0).permutation(16),
    )
    grads = [random_like(table, seed) for seed in range(1, 4)]
    found, state = train(ox.row_sparse(inner), table, [ox.Rows(order, g[order]) for g in grads])
    assert_close((found, state.inner_state), train(inner, table, grads), atol=1e-6)


@pytest.mark.slow
@inners
def test_untouched_rows_keep_every_bit(inner, dtype):
    tx = ox.row_sparse(inner)
    before = train(tx, TABLE.astype(dtype), [rows(range(200), dtype=dtype)])
    after = train(tx, before[0], [rows([7, -1, 7, 200], dtype=dtype)], state=before[1])
    for old, new in zip(jax.tree.leaves(before), jax.tree.leaves(after), strict=True):
        if old.shape[:1] == (200,):
            assert_same_bits(np.delete(new, 7, 0), np.delete(old, 7, 0))
    assert (after[0][7] != before[0][7]).any()


def test_a_global_norm_sees_merged_rows_and_dense_leaves(variant):
    tx = ox.row_sparse(optax.chain(optax.clip_by_global_norm(1.0), ox.sgd(1.0)))
    grads = {
        "table": ox.Rows(np.array([1, 1, 9]), jnp.array([1, 2, np.nan])),
        "dense": 4.0,
        "out": None,
    }
    found, _ = train(tx, {"table": jnp.zeros(2), "dense": 0.0, "out": 0.0}, [grads], variant)
    assert_close(found, {"table": np.array([0, -0.6]), "dense": -0.8, "out": 0})


@pytest.mark.slow
@pytest.mark.parametrize(
    ("indices", "counts"),
    [
        (np.int8([[1, -128], [127, 1]]), {1: 2, 127: 1}),
        (np.uint8([255, 199]), {199: 1}),
        (np.uint32([2**32 - 1, 0]), {0: 1}),
        (np.int64([2**32 + 1, -(2**32), 3]), {3: 1}),
        (np.int32(5), {5: 1}),
        (np.zeros((0, 3), int), {}),
    ],
)
def test_any_indices_and_padding_with_its_nan(indices, counts):
    tx, expected = ox.row_sparse(ox.skip_nonfinite(ox.sgd(1.0, 0.9))), np.zeros((200, 1))
    expected[list(counts), 0] = [-count for count in counts.values()]
    values = np.float32(np.where(np.isin(indices, list(counts)), 1, np.nan))[..., None]
    with enable_x64(indices.dtype == np.int64):
        assert_close(
            train(tx, jnp.zeros((200, 1), "float32"), [ox.Rows(indices, values)])[0], expected
        )


def test_a_nan_in_a_real_row_is_skipped():
    tx = ox.row_sparse(ox.skip_nonfinite(ADAM))
    found, state = train(tx, TABLE, [ox.Rows(np.array([1, 2]), TABLE[:2].at[0, 0].set(np.nan))])
    assert_same_bits(found, TABLE)
    assert ox.metrics(state)["skipped"] == 1


def test_inside_a_guard_and_a_partition_and_without_params():
    params, grads = {"table": TABLE, "w": TABLE}, {"table": rows([3]), "w": TABLE}
    sparse_only = ox.row_sparse(ADAM)
    tx = ox.guard(optax.partition({0: sparse_only, 1: ox.sgd(1.0)}, {"table": 0, "w": 1}))
    updates = sparse_only.update(grads["table"], sparse_only.init(TABLE))[0]
    assert_close(
        train(tx, params, [grads])[0], {"table": ox.apply_updates(TABLE, updates), "w": 0 * TABLE}
    )
    stateless = ox.row_sparse(ox.sgd(1.0))
    with pytest.raises(ValueError, match="`params` is missing"):
        stateless.update(rows([3]), stateless.init(TABLE))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_apply_updates_and_the_accumulator_take_rows(dtype, variant):
    table, given = (
        jnp.ones(3, dtype),
        ox.Rows(np.array([2, -1, 2, 3]), jnp.array([1, np.nan, 2, np.nan], dtype)),
    )
    assert variant(ox.apply_updates)(table, given).tolist() == [1, 1, 4]
    acc = ox.accumulator()
    state = variant(acc.add)(acc.add(acc.init(table), table), given, weight=3)
    assert acc.take(state)[0].tolist() == [0.25, 0.25, 2.5]


@pytest.mark.parametrize(
    ("bad", "error", "text"),
    [
        (rows([1], dtype="float16"), ox.DtypeError, r"t +float16, (parameter is|init saw) float32"),
        (rows([1], width=7), ox.ShapeError, r"t +\(1, 7\), .* \(1, 8\)"),
        (rows([1])._replace(indices=np.array([1, 2])), ox.ShapeError, r"t +\(1, 8\), .* \(2, 8\)"),
        (rows([1.0]), ox.DtypeError, r"t +float32, the indices must be integers"),
        (rows([True]), ox.DtypeError, r"t +bool, the indices must be integers"),
    ],
)
def test_the_contract(bad, error, text):
    tx, acc, params = ox.row_sparse(ADAM), ox.accumulator(), {"t": TABLE}
    for call in (
        lambda grads: tx.update(grads, tx.init(params), params),
        lambda grads: tx.update(grads, tx.init(params)),
        lambda grads: ox.apply_updates(params, grads),
        lambda grads: acc.add(acc.init(params), grads),
    ):
        with pytest.raises(error, match=text):
            call({"t": bad})


@pytest.mark.parametrize("name", TRANSFORMATIONS)
def test_a_sparse_gradient_elsewhere_names_row_sparse(name):
    tx, params = TRANSFORMATIONS[name], {"e": TABLE[:2]}
    for grad in [sparse.BCOO.fromdense(TABLE[:2])] + [rows([1])] * (name != "row_sparse"):
        with pytest.raises(ox.StructureError, match=r"(?s)e +(Rows|BCOO).*row_sparse"):
            tx.update({"e": grad}, tx.init(params), params)


@pytest.mark.parametrize("inner", [ox.accumulate(ADAM, 2), optax.MultiSteps(ADAM, 2)])
def test_a_window_inside_is_refused(inner):
    with pytest.raises(ValueError, match=r"(?s)each micro-batch touches other rows.*accumulator"):
        ox.row_sparse(inner).init(TABLE)


@pytest.mark.parametrize(
    "inner", [optax.adafactor(0.1, min_dim_size_to_factor=4), optax.sm3(0.1), optax.novograd(0.1)]
)
def test_state_that_has_no_rows_is_refused(inner):
    with pytest.raises(ox.ShapeError, match=r"(?s)not element-wise.*t +state .*optax.partition"):
        train(ox.row_sparse(inner), {"t": TABLE[:8]}, [{"t": rows([1])}])


def test_an_index_beyond_32_bits_is_padding_without_x64(variant):
    grad = ox.Rows(np.array([2**32 + 5, 2, 5 - 2**32]), jnp.ones(3))
    for given in (grad, grad._replace(indices=np.uint64([2**32 + 5, 2, 2**63 + 5]))):
        found = train(ox.row_sparse(ox.sgd(1.0)), jnp.zeros(8), [given], variant)[0]
        assert np.flatnonzero(found).tolist() == [2]


def test_repeated_rows_are_summed_in_float32():
    table, grad = (
        jnp.zeros(2, jnp.bfloat16),
        ox.Rows(np.zeros(1024, int), jnp.ones(1024, jnp.bfloat16)),
    )
    assert train(ox.row_sparse(ox.sgd(1.0)), table, [grad])[0].tolist() == [-1024, 0]


def test_rows_of_a_narrow_table_get_a_header_each():
    tx = ox.row_sparse(ox.quantize_state(optax.trace(0.0), min_size=1))
    grads = [
        ox.Rows(np.array([i]), jnp.full((1, 8), size)) for i, size in enumerate([2.0**-60, 2.0**60])
    ]
    trace = ox.plain_state(train(tx, TABLE, grads)[1]).trace
    assert trace[:3, 0].tolist() == [2.0**-60, 2.0**60, 0]


CLIP = optax.clip_by_global_norm(1.0)


@pytest.mark.parametrize(
    "inner",
    [
        optax.lamb(0.1),
        optax.lars(0.1),
        optax.contrib.muon(0.1),
        optax.clip_by_block_rms(1.0),
        optax.adaptive_grad_clip(0.1),
        optax.chain(CLIP, optax.clip_by_block_rms(1.0), CLIP),
        ox.mixed_precision(ox.skip_nonfinite(optax.chain(ADAM, optax.scale_by_param_block_rms()))),
    ],
)
def test_a_statistic_of_the_table_is_refused(inner, broadcasting):
    tx, params = ox.row_sparse(inner), {"t": TABLE, "w": TABLE}
    with pytest.raises(
        ValueError, match=r"not element-wise.*\n +t +has Rows as its gradient\nGive"
    ):
        jax.eval_shape(tx.update, {"t": rows([1] * 8), "w": TABLE}, tx.init(params), params)


@pytest.mark.parametrize(
    "inner",
    [
        optax.chain(CLIP, ADAM),
        optax.chain(optax.adamw(0.1), CLIP),
        optax.chain(optax.centralize(), ADAM),
        optax.apply_if_finite(ADAM, 3),
        ox.skip_spikes(ox.quantize_state(optax.chain(CLIP, ADAM), min_size=1)),
        optax.chain(optax.snapshot("norm", optax.tree.norm), ADAM),
    ],
)
@pytest.mark.parametrize("names", ["t", "tw"])
def test_a_global_norm_or_a_statistic_of_one_row_is_no_alarm(inner, names):
    tx, params = ox.row_sparse(inner), dict.fromkeys(names, TABLE)
    updates = jax.eval_shape(tx.update, params | {"t": rows([1, 2])}, tx.init(params), params)[0]
    assert updates["t"].values.shape == (2, 8)


def test_a_foreign_window_is_refused_only_for_rows():
    tx = ox.row_sparse(optax.chain(optax.apply_every(2), ox.sgd(1.0)))
    assert_close(train(tx, 0 * TABLE, [TABLE] * 2)[0], -2 * TABLE)
    with pytest.raises(ValueError, match=r"(?s)gathers gradients over steps.*accumulator"):
        train(tx, TABLE, [rows([1])])


def compiled(inner, dtype, length, sharding=None):
    tx, table = ox.row_sparse(inner), jax.device_put(jnp.zeros((length, 8), dtype), sharding)
    step = jax.jit(make_step(tx), donate_argnums=(0, 1))
    return step.lower(table, tx.init(table), rows(range(16), dtype=dtype)).compile()


@pytest.mark.slow
@needs_jax("0.10.2")
@inners
def test_no_temporary_grows_with_the_table(inner, dtype, request):
    widens = dtype == "bfloat16" and jax.__version_info__ < (0, 12)
    reason = "These CPU compilers widen a bfloat16 table to scatter into it."
    request.applymarker(pytest.mark.xfail(widens, reason=reason, strict=True))
    sizes = [compiled(inner, dtype, n).memory_analysis().temp_size_in_bytes for n in (4000, 40_000)]
    assert sizes[0] == sizes[1]


@pytest.mark.slow
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=str)
@pytest.mark.parametrize("name", ["adadelta", "adamw", "compensated"])
def test_a_table_sharded_by_rows(name, kind):
    (inner, dtype), mesh = INNERS[name], jax.make_mesh((4,), ("x",), (kind,))
    tx, table, sharding = ox.row_sparse(inner), TABLE.astype(dtype), NamedSharding(mesh, P("x"))
    grads = [rows([0, 199, 77, -1, 77], seed, dtype) for seed in (1, 2)]
    with jax.set_mesh(mesh):
        found = train(tx, jax.device_put(table, sharding), grads)
        small, large = (compiled(inner, dtype, n, sharding) for n in (4000, 40_000))
    assert_close(found, train(tx, table, grads), atol=1e-6)
    assert found[0].sharding.is_equivalent_to(sharding, 2)
    assert collectives(small) == collectives(large)
    assert small.memory_analysis().temp_size_in_bytes == large.memory_analysis().temp_size_in_bytes


def test_audit_takes_rows():
    assert not ox.audit(ox.row_sparse(ADAM), TABLE, rows([1])).findings
    assert ox.audit(ADAM, TABLE, rows([1])).findings[0].kind == "gradient-mismatch"
