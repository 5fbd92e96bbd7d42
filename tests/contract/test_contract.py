"""What every transformation refuses, and what it must not."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optx_safe as ox
from optx_safe._contract import checks
from tests.helpers import TRANSFORMATIONS, assert_close, assert_same_bits, random_like, train

PARAMS = {"a": jnp.array([1.0, 2.0]), "b": jnp.array([3.0, 4.0])}
AROUND_OPTAX = {
    "guard-adamw": ox.guard(optax.adamw(0.1)),
    "accumulate-adamw": ox.accumulate(optax.adamw(0.1), 2),
    "mixed-lamb": ox.mixed_precision(optax.lamb(0.1)),
    "skip-adamw": ox.skip_nonfinite(optax.adamw(0.1)),
    "chain": optax.chain(ox.scale_by_adadelta(), ox.sgd(0.1, 0.9)),
}
EVERYTHING = TRANSFORMATIONS | AROUND_OPTAX
WITHOUT_PARAMS = {
    name: TRANSFORMATIONS[name]
    for name in ["adadelta", "scale_by_adadelta", "sgd-dampened", "accumulate", "skip_nonfinite"]
} | {"guard-adam": ox.guard(optax.adam(0.1)), "scaled": ox.loss_scaling(optax.adam(0.1))}


@pytest.fixture(params=EVERYTHING)
def tx(request):
    return EVERYTHING[request.param]


@pytest.mark.parametrize("params", [PARAMS, None])
def test_the_message_for_a_float16_gradient(params, variant):
    tx = ox.adadelta(rho=0.95, eps=1e-8)
    grads = optax.tree.full_like(PARAMS, 0.2, jnp.float16)
    with pytest.raises(ox.DtypeError) as caught:
        variant(tx.update)(grads, tx.init(PARAMS), params)
    assert str(caught.value) == (
        "adadelta: 2 of 2 gradients differ in dtype from the parameters\n"
        "  a   float16, parameter is float32\n"
        "  b   float16, parameter is float32\n"
        "Compute the gradients in float32, or declare the mix: "
        "mixed_precision(tx, grad_dtype=jnp.float16)."
    )


def test_error_classes():
    assert issubclass(ox.MismatchError, AssertionError)
    for error, builtin in [
        (ox.DtypeError, TypeError),
        (ox.ShapeError, ValueError),
        (ox.StructureError, ValueError),
    ]:
        assert issubclass(error, ox.MismatchError) and issubclass(error, builtin)


MISMATCHES = [
    ({**PARAMS, "b": jnp.ones(2, "float16")}, ox.DtypeError, r"b +float16, parameter is float32"),
    ({**PARAMS, "b": jnp.ones(2, "int32")}, ox.DtypeError, r"b +int32, parameter is float32"),
    ({**PARAMS, "b": jnp.ones((2, 1))}, ox.ShapeError, r"(?s)b .*\(2,\).*|\(2, 1\)"),
    ({**PARAMS, "b": jnp.ones(1)}, ox.ShapeError, r"\(1,\)"),
    ({"a": PARAMS["a"], "c": PARAMS["b"]}, ox.StructureError, r"(?s)b +missing.*c |c +missing"),
    (jnp.ones(2), ox.StructureError, r"`grads`"),
    ({"a": PARAMS["a"]}, ox.StructureError, r"`grads`"),
]


@pytest.mark.slow
@pytest.mark.parametrize(("grads", "error", "text"), MISMATCHES)
def test_mismatch_with_params(tx, grads, error, text, variant):
    with pytest.raises(error, match=text):
        variant(tx.update)(grads, tx.init(PARAMS), PARAMS)


@pytest.mark.parametrize("name", WITHOUT_PARAMS)
@pytest.mark.parametrize(("grads", "error", "text"), MISMATCHES)
def test_mismatch_without_params(name, grads, error, text, variant):
    tx = WITHOUT_PARAMS[name]
    with pytest.raises(error, match=text) as caught:
        variant(tx.update)(grads, tx.init(PARAMS))
    assert "fault is in this stage" not in str(caught.value)


def test_plain_sgd_knows_dtypes_without_params():
    tx = ox.sgd(0.1)
    with pytest.raises(ox.DtypeError, match=r"float32, parameter is bfloat16"):
        tx.update(jnp.ones(3), tx.init(jnp.ones(3, jnp.bfloat16)))


def test_shape_message_has_the_path_and_both_shapes():
    with pytest.raises(ox.ShapeError, match=r"x/0 +\(3, 1\), parameter is \(3,\)"):
        train(ox.sgd(0.1), {"x": [jnp.ones(3)]}, [{"x": [jnp.ones((3, 1))]}])


def test_other_containers_are_named():
    with pytest.raises(ox.StructureError, match="tuple of 1, expected list of 1"):
        train(ox.sgd(0.1), {"x": [1.0]}, [{"x": (1.0,)}])


@pytest.mark.parametrize("name", TRANSFORMATIONS)
def test_swapped_arguments(name):
    tx = TRANSFORMATIONS[name]
    with pytest.raises(ox.StructureError, match=r"(?s)`state` is a dict.*order of the arguments"):
        tx.update(tx.init(PARAMS), PARAMS, PARAMS)


def test_messages_stay_short():
    params = {f"layer{i}": np.float32(0) for i in range(1000)}
    tx = ox.sgd(0.1)
    for grads in [jax.tree.map(np.float16, params), {f"other{i}": 0.0 for i in range(1000)}]:
        with pytest.raises(ox.MismatchError, match=r"and \d+ more") as caught:
            tx.update(grads, tx.init(params), params)
        assert len(str(caught.value)) < 900


def test_integer_gradient_for_integer_parameter(tx):
    with pytest.raises(ox.DtypeError, match=r"steps +int32, parameter is int32"):
        train(tx, {"steps": jnp.int32(10)}, [{"steps": jnp.int32(1)}])


def test_parameters_cast_after_init(tx):
    half = optax.tree.cast(PARAMS, jnp.bfloat16)
    with pytest.raises(ox.DtypeError, match=r"a +bfloat16, init saw float32"):
        tx.update(half, tx.init(PARAMS), half)


@pytest.mark.parametrize(
    "name", sorted(set(EVERYTHING) - {"sgd", "int8-residual", "quantized", "8-bit-stack"})
)
def test_state_that_was_cast_is_refused(name):
    tx = EVERYTHING[name]
    state = jax.tree.map(
        lambda x: x.astype(jnp.bfloat16) if x.dtype == jnp.float32 else x, tx.init(PARAMS)
    )
    with pytest.raises(ox.DtypeError, match=r"bfloat16, init builds float32"):
        jax.jit(tx.update)(PARAMS, state, PARAMS)


def test_disabling_chex_turns_off_only_tree_checks():
    chex.disable_asserts()
    try:
        assert train(ox.sgd(1.0, 0.9), jnp.ones(()), [jnp.float16(0.5)])[0] == 0.5
        with pytest.raises(ValueError, match="rho"):
            ox.adadelta(rho=2)
        with pytest.raises(ox.ShapeError):
            ox.check_state(ox.adadelta(), ox.adadelta().init(jnp.ones(2)), jnp.ones(3))
        with pytest.raises(ox.DtypeError):
            ox.assert_same_float_dtype([1.0, jnp.float16(1)])
        with pytest.raises(ox.DtypeError):
            ox.loss_scaling(ox.sgd(1.0)).init(jnp.float16(1))
    finally:
        chex.enable_asserts()


def test_chex_is_shown_the_dtypes_shapes_and_structures(tx, monkeypatch):
    state, seen = tx.init(PARAMS), []
    monkeypatch.setattr(chex, "assert_equal", lambda *pair: seen.extend(pair))
    jax.eval_shape(lambda: tx.update(PARAMS, state, PARAMS))
    assert not any(isinstance(value, bool) for value in seen)
    assert {np.dtype("float32"), (2,), jax.tree.structure(PARAMS)} <= set(seen)


def test_init_takes_abstract_parameters(tx):
    params = {"w": jnp.ones(3, jnp.bfloat16), "b": jnp.ones(2)}
    assert_same_bits(tx.init(jax.eval_shape(lambda: params)), tx.init(params))


@pytest.mark.slow
@pytest.mark.parametrize("name", TRANSFORMATIONS)
def test_parameters_may_be_references(name):
    tx, params = TRANSFORMATIONS[name], {"w": jnp.ones(2, jnp.bfloat16)}
    refs = jax.tree.map(jax.new_ref, params)
    expected = tx.update(params, tx.init(params), params)
    assert_same_bits(tx.update(params, tx.init(refs), refs), expected)
    assert_close(jax.jit(tx.update)(params, tx.init(refs), refs), expected)


def test_passing_checks_name_no_paths(tx, monkeypatch):
    state = tx.init(PARAMS)
    monkeypatch.setattr(jax.tree_util, "keystr", None)
    monkeypatch.setattr(checks, "message", None)
    assert jax.eval_shape(tx.update, PARAMS, state, PARAMS)[0].keys() == PARAMS.keys()


@pytest.mark.slow
@pytest.mark.parametrize("params", [{}, (), jnp.ones((0, 3)), {"m": optax.MaskedNode(), "w": 1.0}])
def test_odd_trees(tx, params):
    found, _ = train(tx, params, [params] * 2)
    assert jax.tree.map(jnp.shape, found) == jax.tree.map(jnp.shape, params)


@pytest.mark.slow
def test_python_and_numpy_leaves_are_what_jax_makes_of_them(tx, variant):
    params = {"python": 1.0, "numpy": np.ones(2), "weak": jnp.asarray(1.0), "scalar": np.float32(1)}
    arrays = jax.tree.map(lambda x: jnp.asarray(x, jnp.float32), params)
    state = jax.tree.map(np.asarray, tx.init(params))
    assert_close(train(tx, params, [params] * 3, variant, state), train(tx, arrays, [arrays] * 3))


@pytest.mark.slow
def test_frozen_leaves_have_no_state_and_do_not_change(tx):
    frozen = {"n": jnp.int32(10), "on": jnp.array([True]), "key": jax.random.key(0)}
    grads = jax.grad(lambda p: (p["a"] * p["b"]).sum(), allow_int=True)(PARAMS | frozen)
    params = PARAMS | frozen | {"act": jnp.tanh}
    found, state = train(tx, params, [grads | {"act": None}] * 3, variant=lambda f: f)
    expected, plain_state = train(tx, PARAMS, [{k: grads[k] for k in PARAMS}] * 3)
    assert all(found[name] is params[name] for name in [*frozen, "act"])
    assert_close({k: found[k] for k in PARAMS}, expected)
    assert len(jax.tree.leaves(state)) == len(jax.tree.leaves(plain_state))


@pytest.mark.slow
def test_integer_leaf_passes_through_optax_apply_updates(tx, variant):
    def step(params):
        grads = jax.grad(lambda p: p["w"] ** 2, allow_int=True)(params)
        return optax.apply_updates(params, tx.update(grads, tx.init(params), params)[0])

    assert_same_bits(variant(step)({"w": 1.0, "n": jnp.int32(10)})["n"], jnp.int32(10))


@pytest.mark.slow
def test_none_freezes_a_float_leaf_for_one_step(tx, variant):
    params, state = train(tx, PARAMS, [random_like(PARAMS, seed) for seed in range(6)])
    grads = {"a": PARAMS["a"], "b": None}
    # Six steps have closed any window, and three more close the next.
    found, new = train(tx, params, [grads] * 3, variant, state)
    assert (found["b"] == params["b"]).all() and (found["a"] != params["a"]).any()
    ox.check_state(tx, new, params)
    for (path, old), leaf in zip(
        jax.tree.leaves_with_path(state), jax.tree.leaves(new), strict=True
    ):
        name = jax.tree_util.keystr(path)
        if name.endswith("['b']") and "acc_grads" not in name:
            assert_same_bits(leaf, old)


def test_none_without_params_around_optax():
    tx = ox.guard(optax.adam(0.1))
    updates, state = tx.update({"a": PARAMS["a"], "b": None}, tx.init(PARAMS))
    assert updates["b"] is None
    assert_same_bits(state.inner_state[0].mu["b"], jnp.zeros(2))


def test_map_params_finds_exactly_the_per_parameter_state(tx):
    params = {"w": jnp.ones((3, 5), jnp.bfloat16)}
    state = tx.init(params)

    def is_codes(node):
        return isinstance(node, ox.Codes)

    marked = optax.tree.map_params(
        tx, lambda _, name: name, state, {"w": "marked"}, is_leaf=is_codes
    )
    for before, after in zip(
        jax.tree.leaves(state, is_codes), jax.tree.leaves(marked), strict=True
    ):
        assert isinstance(after, str) == (is_codes(before) or before.shape == (3, 5))


def test_momentum_state_is_refused_by_plain_sgd():
    with pytest.raises(ox.StructureError, match=r"trace/a +unexpected"):
        ox.sgd(0.1).update(PARAMS, ox.sgd(0.1, 0.9).init(PARAMS))
