import inspect
import re

import jax
import jax.numpy as jnp
import optax
import optax.contrib
import pytest

import optx_safe as ox
from tests.helpers import ROOT, assert_same_bits, make_step, random_like, train

PARAMS = {"b": jnp.array([0.5, -1.0, 2.0]), "w": jnp.linspace(-1, 1, 12).reshape(4, 3)}


def loss(params, *_, **__):
    return sum(jnp.sum(jnp.cos(leaf)) for leaf in jax.tree.leaves(params))


def exported_factories():
    """Every public function that returns a transformation, so that new ones are covered too."""
    unannotated = {"nadam", "nadamw", "scale_by_factored_rms", "MultiSteps"}
    for module in (optax, optax.contrib):
        for name, value in inspect.getmembers(module, callable):
            annotated = inspect.isfunction(value) and not name.startswith("_")
            returns = str(inspect.signature(value).return_annotation) if annotated else ""
            if name in unannotated or "GradientTransformation" in returns:
                yield name, value


FACTORIES = dict(exported_factories())
FACTORIES.pop("measure_with_ema", None)  # It returns a measurement for `monitor`, not updates.
INNER = optax.sgd(0.1, 0.9)
LABELS = {"b": "first", "w": "second"}
# A value for each required argument.
REQUIRED = {
    **dict.fromkeys(["inner", "optimizer", "base_optimizer", "fast_optimizer"], INNER),
    **dict.fromkeys(["adv_optimizer", "opt"], INNER),
    **dict.fromkeys(
        ["sync_period", "every_k_schedule", "max_consecutive_errors", "seed", "key"], 2
    ),
    "mask": {"b": True, "w": False},
    "freeze_mask": {"b": True, "w": False},
    "transforms": {"first": INNER, "second": optax.adam(0.1)},
    "param_labels": LABELS,
    "step_size_fn": optax.constant_schedule(0.1),
    "should_transform_fn": lambda step: step % 2 == 0,
    "measure_name": "norm",
}
SPECIAL = {
    "chain": lambda: optax.chain(optax.clip(1.0), INNER),
    "named_chain": lambda: optax.named_chain(("inner", INNER)),
    "stateless": lambda: optax.stateless(lambda g, p: g),
    "stateless_with_tree_map": lambda: optax.stateless_with_tree_map(lambda g, p: g * p),
    "with_extra_args_support": lambda: optax.with_extra_args_support(INNER),
    "snapshot": lambda: optax.snapshot("norm", optax.tree.norm),
    "inject_hyperparams": lambda: optax.inject_hyperparams(optax.adam)(0.1),
    "inject_stateful_hyperparams": lambda: optax.inject_stateful_hyperparams(optax.sgd)(0.1),
    "scale_by_muon": lambda: optax.masked(
        optax.contrib.scale_by_muon(
            weight_dimension_numbers={
                "b": optax.MaskedNode(),
                "w": optax.contrib.MuonDimensionNumbers(),
            }
        ),
        {"b": False, "w": True},
    ),
    "scale_by_backtracking_linesearch": lambda: optax.scale_by_backtracking_linesearch(3),
    "scale_by_zoom_linesearch": lambda: optax.scale_by_zoom_linesearch(3),
}
EXTRA_ARGS = {
    "value": ["polyak_sgd", "scale_by_polyak", "momo", "momo_adam", "reduce_on_plateau"],
    "search": ["lbfgs", "scale_by_backtracking_linesearch", "scale_by_zoom_linesearch"],
}


def build(name):
    if name in SPECIAL:
        return SPECIAL[name]()
    required = [
        p.name
        for p in inspect.signature(FACTORIES[name]).parameters.values()
        if p.default is p.empty or p.name in ("learning_rate", "key")
    ]
    return FACTORIES[name](**{argument: REQUIRED.get(argument, 0.1) for argument in required})


def run(name, wrap, dtype=jnp.float32, execute=jax.jit):
    params = optax.tree.cast(PARAMS, dtype)
    tx, grads = wrap(build(name)), random_like(params, 0)
    extra = {}
    if name in EXTRA_ARGS["value"]:
        extra = {"value": loss(params)}
    elif name in EXTRA_ARGS["search"]:
        extra = {"value": loss(params), "grad": grads, "value_fn": loss}
    elif name == "sophia":
        extra = {"obj_fn": loss}
    elif name == "lookahead":
        params = optax.LookaheadParams.init_synced(params)
    elif name in ("dpsgd", "differentially_private_aggregate"):
        grads = jax.tree.map(lambda g: jnp.stack([g, 2 * g]), grads)

    def two_steps(grads, params):
        first, state = tx.update(grads, tx.init(params), params, **extra)
        return first, tx.update(grads, state, params, **extra)

    return execute(two_steps)(grads, params)


def test_the_search_finds_the_optimizers():
    assert {"adam", "lbfgs", "lookahead", "dpsgd", "sam", "schedule_free"} <= FACTORIES.keys()


@pytest.mark.parametrize("name", FACTORIES)
@pytest.mark.slow
def test_no_false_alarm_and_the_same_bits(name, lenient):
    first, (second, state) = run(name, ox.guard)
    plain_first, (plain_second, plain_state) = run(name, lambda tx: tx)
    found, expected = jax.tree.map(
        lambda x: jax.random.key_data(x) if jnp.issubdtype(x.dtype, jax.dtypes.prng_key) else x,
        ((first, second, state.inner_state), (plain_first, plain_second, plain_state)),
    )
    assert_same_bits(found, expected)


def listed_as_drifting():
    text = (ROOT / "docs/debugging.md").read_text()
    section = text.split("## What it finds in Optax")[1].split("\n## ")[0]
    return set(re.findall(r"`(?:contrib\.)?(\w+)`", "".join(re.findall(r"(?m)^\|.*?\|", section))))


def traced(function):
    return lambda *args: jax.eval_shape(function, *args)


@pytest.mark.slow
@pytest.mark.parametrize("name", FACTORIES)
def test_the_manual_lists_what_drifts_in_bfloat16(name, lenient):
    if name not in listed_as_drifting():
        assert run(name, ox.guard, jnp.bfloat16, traced)
        return
    with pytest.raises(ox.DtypeError, match="fault is in this stage"):
        run(name, ox.guard, jnp.bfloat16, traced)
    assert run(name, lambda tx: ox.guard(ox.mixed_precision(tx)), jnp.bfloat16, traced)


@pytest.mark.skipif(not hasattr(optax, "monitor"), reason="this Optax has no monitor")
def test_monitor_grows_its_state_and_belongs_outside():
    monitor = optax.monitor({"norm": optax.tree.norm})
    with pytest.raises(ox.StructureError, match=r"measurements/norm +unexpected"):
        train(ox.guard(monitor), PARAMS, [PARAMS])
    assert train(optax.chain(monitor, ox.guard(INNER)), PARAMS, [PARAMS])[1][0].measurements["norm"]


def test_the_guard_adds_no_operation():
    def operations(tx):
        text = jax.jit(make_step(tx)).lower(PARAMS, tx.init(PARAMS), PARAMS).as_text()
        return re.findall(r"stablehlo\.\w+", text)

    assert operations(ox.guard(optax.adamw(0.1))) == operations(optax.adamw(0.1)) != []


def stage(updates=lambda x: x, state=lambda x: x):
    return optax.GradientTransformation(
        optax.tree.zeros_like, lambda g, s, p=None: (updates(g), state(s))
    )


@pytest.mark.parametrize("params", [PARAMS, None])
@pytest.mark.parametrize("side", ["updates", "state"])
@pytest.mark.parametrize(
    ("change", "error", "text"),
    [
        (lambda t: t | {"b": t["b"].astype("float16")}, ox.DtypeError, "b +float16"),
        (lambda t: t | {"b": t["b"][None]}, ox.ShapeError, r"b +\(1, 3\)"),
        (lambda t: {"w": t["w"]}, ox.StructureError, "b +missing"),
    ],
)
def test_a_misbehaving_stage_is_named(change, error, text, side, params, variant):
    tx = optax.chain(optax.clip(1.0), ox.guard(stage(**{side: change}), name="mine"))
    pattern = f"(?s)^guard 'mine'.*{side}.* it returned.*{text}.*fault is in this stage"
    with pytest.raises(error, match=pattern):
        variant(tx.update)(PARAMS, tx.init(PARAMS), params)


def test_a_declared_gradient_dtype_is_no_alarm():
    tx = ox.guard(
        optax.chain(optax.clip(9.0), ox.mixed_precision(ox.sgd(1.0), grad_dtype="float16"))
    )
    assert train(tx, jnp.zeros(()), [jnp.float16(2)])[0] == -2


@pytest.mark.parametrize("rounding", ["compensated", "nearest"])
@pytest.mark.parametrize("second", [jnp.bfloat16, jnp.float16, None])
@pytest.mark.parametrize("outer", [ox.guard, ox.skip_nonfinite])
def test_gradient_dtypes_declared_group_by_group(outer, second, rounding):
    declared = {"first": jnp.bfloat16, "second": second}
    groups = {
        name: ox.mixed_precision(ox.sgd(1.0), grad_dtype=dtype, rounding=rounding)
        for name, dtype in declared.items()
    }
    tx, ones = outer(optax.partition(groups, LABELS)), optax.tree.ones_like(PARAMS)
    grads = {name: one.astype(declared[LABELS[name]] or one.dtype) for name, one in ones.items()}
    assert_same_bits(train(tx, ones, [grads])[0], optax.tree.zeros_like(PARAMS))
    with pytest.raises(ox.DtypeError, match=r"b +float32, declared bfloat16"):
        train(tx, ones, [grads | {"b": ones["b"]}])
