"""What a compiled step sends between devices, and what each of them holds."""

import jax
import jax.numpy as jnp
import optax
import pytest
from jax import P, lax

import optx_safe as ox
from tests.helpers import needs_jax, quick
from tests.spmd.meshes import KINDS, collectives, mesh_of, sent
from tests.training.steps import DESCENT, TX, blocks, compiled_peak, error, looked_up, scanned

pytestmark = needs_jax("0.10.2")  # For `get_mesh`.
VOCABULARY, WIDTH = 8192, 64


def split(spec, *sizes, dtype="float32"):
    return jax.ShapeDtypeStruct(
        sizes, dtype, sharding=jax.NamedSharding(jax.sharding.get_mesh(), spec)
    )


def arguments_of(tx, params, batch):
    """The state has an array like each weight, or none."""
    state = jax.tree.structure(jax.eval_shape(tx.init, params))
    return params, state.unflatten(jax.tree.leaves(params)[: state.num_leaves]), batch


def step_of(loss, arguments, tx=TX, is_told=True, **settings):
    shardings = jax.tree.map(lambda x: x.sharding, arguments) if is_told else None
    return ox.train_step(tx, loss, in_shardings=shardings, **settings)


def collectives_of(step, arguments):
    return collectives(jax.jit(step, donate_argnums=(0, 1)).lower(*arguments).compile())


def product(x, w):
    is_explicit = jax.sharding.get_abstract_mesh().explicit_axes
    return jnp.matmul(x, w, out_sharding=P("data") if is_explicit else None)


def language_model(params, tokens):
    logits = product(jnp.tanh(looked_up(params["table"], tokens[:, :-1])), params["head"])
    return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()


def of_a_language_model(spec):
    params = {"table": split(spec, VOCABULARY, WIDTH), "head": split(spec, WIDTH, VOCABULARY)}
    return arguments_of(TX, params, split(P("data"), 256, 65, dtype="int32"))


@pytest.mark.parametrize("is_told", [False, True])
@pytest.mark.parametrize("is_set", quick([False, True], False))
def test_tiles_on_an_automatic_mesh_gather_no_batch_and_compute_only_their_own_logits(
    is_told, is_set
):
    with jax.set_mesh(mesh := mesh_of(data=4)):
        arguments = of_a_language_model(P())
    with jax.set_mesh(mesh if is_set else None):
        step = step_of(language_model, arguments, is_told=is_told)
        compiled = jax.jit(step).lower(*arguments).compile()
    assert {own.name for own in collectives(compiled)} == {"all-reduce"}
    assert compiled.memory_analysis().temp_size_in_bytes < 4 * 64 * 64 * VOCABULARY


@pytest.mark.parametrize("kind", quick(KINDS, "Explicit"))
def test_a_weight_is_gathered_outside_its_tiles_and_its_gradient_is_reduced_once(kind):
    with jax.set_mesh(mesh_of(kind, data=4)):
        arguments = of_a_language_model(P("data"))
        step = step_of(language_model, arguments, skip_nonfinite=False)
        found, peak = collectives_of(step, arguments), compiled_peak(step, *arguments)
    assert peak < 4 * 64 * 64 * VOCABULARY  # Less than one device's logits.
    assert {own.times for own in found} == {1}
    # The head and the table are each gathered and reduced once at most.
    assert sent(found, "all-gather") <= 2 * WIDTH * VOCABULARY
    assert sent(found, "reduce") <= 1.01 * 2 * WIDTH * VOCABULARY / 4


def listed(params, x):
    for w in params:
        x += jnp.tanh(product(x, w))
    return error(x)


def stacked(params, x):
    return error(lax.scan(lambda x, w: (x + jnp.tanh(product(x, w)), None), x, params)[0])


def layers(is_stacked, spec, width=128, depth=6):
    if is_stacked:
        return stacked, split(P(None, *spec), depth, width, width)
    return listed, [split(spec, width, width)] * depth


@pytest.mark.parametrize("kind", quick(KINDS, "Auto"))
@pytest.mark.parametrize("is_stacked", [False, True])
def test_replicated_weights_add_up_their_gradient_once_a_step(is_stacked, kind):
    with jax.set_mesh(mesh_of(kind, data=4)):
        loss, params = layers(is_stacked, P())
        arguments = arguments_of(TX, params, split(P("data"), 256, 128))
        step = step_of(loss, arguments, count=8, max_norm=1.0, memory=10**9)
        found = collectives_of(step, arguments)
    assert {own.name for own in found} == {"all-reduce"}
    assert 6 * 128**2 <= sent(found) < 6 * 128**2 + 100


def test_so_do_replicas_inside_a_shard_map():
    step = ox.train_step(
        DESCENT,
        lambda *own: error(scanned(*own)),
        count=8,
        max_norm=1.0,
        memory=10**9,
        axis_name="data",
    )
    with jax.set_mesh(mesh_of(data=4)):
        arguments = arguments_of(DESCENT, split(P(), 6, 128, 128), split(P("data"), 256, 128))
        mapped = jax.shard_map(step, in_specs=(P(), P(), P("data")), out_specs=P())
        assert 6 * 128**2 <= sent(collectives_of(mapped, arguments)) < 6 * 128**2 + 100


@pytest.mark.parametrize("is_stacked", [False, True])
def test_fsdp_gathers_each_weight_at_most_twice_and_scatters_its_gradient_once(is_stacked):
    with jax.set_mesh(mesh_of(data=4)):
        loss, params = layers(is_stacked, P("data"))
        arguments = arguments_of(TX, params, split(P("data"), 256, 128))
        found = collectives_of(step_of(loss, arguments, skip_nonfinite=False), arguments)
    assert 6 * 128**2 <= sent(found, "all-gather") <= 2 * 6 * 128**2
    assert sent(found, "reduce-scatter") == 6 * 128**2 / 4
    assert sent(found, "all-reduce") < 100 and not sent(found, "all-to-all")


def test_tensor_parallelism_gathers_no_weight():
    def loss(params, x):
        for up, down in params:
            x += jnp.tanh(x @ up) @ down
        return error(x)

    with jax.set_mesh(mesh_of(model=4)):
        params = [(split(P(None, "model"), 128, 512), split(P("model"), 512, 128))] * 3
        arguments = arguments_of(TX, params, split(P(), 64, 128))
        found = collectives_of(step_of(loss, arguments, memory=10**9), arguments)
    # One sum for each block forward, and one for each but the first backward.
    assert {own.name for own in found} == {"all-reduce"}
    assert 5 * 64 * 128 <= sent(found) < 5 * 64 * 128 + 100


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("memory", quick(["least", 10**9], "least"))
def test_a_plan_counts_one_devices_temporaries_and_errs_high(kind, memory):
    with jax.set_mesh(mesh_of(kind, data=4)):
        loss, params = layers(False, P("data"), 1024, 12)
        arguments = arguments_of(DESCENT, params, split(P("data"), 64, 1024))
        step = step_of(loss, arguments, DESCENT, memory=memory)
        planned, compiled = step.plan(*arguments).peak_bytes, compiled_peak(step, *arguments)
    assert compiled <= planned <= 1.4 * compiled


@pytest.mark.parametrize("spec", quick([P("data"), P(None, "data"), P()], P("data")), ids=str)
def test_a_large_table_is_stepped_in_blocks(spec):
    """Its whole gradient is four times a shard, and so is the table when it is gathered."""

    def loss(params, tokens):
        table, *ws = params
        logits = blocks(ws, table[tokens[:, :-1]]) @ table.T
        return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()

    with jax.set_mesh(mesh_of(data=4)):
        params = [split(spec, 2**17, 256), *[split(spec, 256, 256)] * 2]
        arguments = arguments_of(DESCENT, params, split(P("data"), 4, 33, dtype="int32"))
        step = step_of(loss, arguments, DESCENT)
        plan, compiled = step.plan(*arguments), compiled_peak(step, *arguments)
    assert compiled - plan.held_bytes < (1.5 if spec else 0.5) * 4 * 2**25
    assert compiled <= plan.peak_bytes


def test_the_links_count_in_a_plans_time():
    with jax.set_mesh(mesh_of(data=4)):
        loss, params = layers(False, P("data"), 512, 4)
        arguments = arguments_of(DESCENT, params, split(P("data"), 4, 512))
        plan = ox.train_step(DESCENT, loss, memory=10**9).plan(*arguments)
    # Each matrix is gathered and scattered, at a CPU's 5 GB/s. That is over a third of it all.
    assert 1 < plan.seconds / (8 * 4 * 512**2 / 5e9) < 3
