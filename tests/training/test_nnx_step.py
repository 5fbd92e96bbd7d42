"""`nnx_step`, against Flax's usual loop."""

import pickle
import signal
import subprocess
import sys
import time

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import P

import optx_safe as ox
from tests.helpers import assert_close, assert_same_bits, needs_jax, quick, random_like
from tests.spmd.meshes import mesh_of
from tests.training import plans
from tests.training.steps import TX, WIDTH, error

X = random_like(jnp.zeros((16, WIDTH)), 0)


@pytest.fixture
def models(nnx):
    small = nnx.initializers.normal(0.1)

    class Block(nnx.Module):
        def __init__(self, rngs, init=small):
            self.linear = nnx.Linear(WIDTH, WIDTH, kernel_init=init, rngs=rngs)
            self.norm = nnx.BatchNorm(WIDTH, momentum=0.7, rngs=rngs)
            self.dropout = nnx.Dropout(0.3, rngs=rngs)

        def __call__(self, x):
            return x + self.dropout(self.dropout(jnp.tanh(self.norm(self.linear(x)))))

    class Stack(nnx.Module):
        def __init__(self, rngs):
            keys = jax.random.split(rngs.dropout(), 3)
            self.blocks = nnx.vmap(lambda key: Block(nnx.Rngs(key)))(keys)

        def __call__(self, x):
            run = nnx.remat(lambda x, block: block(x))
            return nnx.scan(run, in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)(x, self.blocks)

    def adapted(rngs):
        ones = nnx.initializers.constant(0.1)
        lora = nnx.LoRALinear(WIDTH, WIDTH, lora_rank=4, b_initializer=ones, rngs=rngs)
        return nnx.Sequential(lora, Stack(rngs))

    def sharded(rngs):
        init = nnx.with_partitioning(small, (None, "model"))
        return nnx.Sequential(Block(rngs, init), Block(rngs, init))

    def made(name, tx=TX):
        makers = {"a list": lambda rngs: nnx.Sequential(Block(rngs), Block(rngs)), "a stack": Stack}
        model = (makers | {"LoRA": adapted, "sharded": sharded})[name](nnx.Rngs(0, dropout=1))
        return model, nnx.Optimizer(model, tx, wrt=nnx.LoRAParam if name == "LoRA" else nnx.Param)

    return made


def loss(model, x):
    return error(model(x))


def usual(nnx, loss_fn, count):
    @nnx.jit
    def step(model, optimizer, x, *args):
        gradient = nnx.value_and_grad(loss_fn, argnums=nnx.DiffState(0, optimizer.wrt))
        each = [gradient(model, x[i::count], *args) for i in range(count)]
        value, grads = jax.tree.map(lambda *terms: sum(terms) / count, *each)
        optimizer.update(model, grads)
        return {"loss": value}

    return step


def arrays(nnx, *nodes):
    def plain(x):
        return np.array(
            jax.random.key_data(x) if jnp.issubdtype(x.dtype, jax.dtypes.prng_key) else x
        )

    return [*map(plain, jax.tree.leaves(nnx.state(list(nodes))))]


def after_two_steps(nnx, step, model, optimizer, *args, x=X):
    losses = [step(model, optimizer, x * i, *args)["loss"] for i in (1, 2)]
    return losses, arrays(nnx, model, optimizer, *args)


CASES = [
    (x, n, way) for x in ("a list", "a stack", "LoRA") for n in (1, 4) for way in ("direct", "jit")
]


@pytest.mark.parametrize(
    ("name", "count", "way"),
    [pytest.param(*x.values[0], marks=x.marks) for x in quick(CASES, ("LoRA", 4, "direct"))],
)
def test_it_gives_what_the_usual_loop_gives(name, count, way, nnx, models, monkeypatch):
    plans.force("piece by piece" if way == "direct" else "default", monkeypatch)
    step = ox.nnx_step(loss, count=count)
    step = nnx.jit(step, donate_argnums=(0, 1)) if way == "jit" else step
    found = after_two_steps(nnx, step, *models(name))
    assert_close(found, after_two_steps(nnx, usual(nnx, loss, count), *models(name)), 2e-4, 1e-5)


@pytest.mark.slow
def test_streams_and_modules_among_the_arguments_go_on_too(nnx, models):
    def distilled(model, x, teacher, rngs):
        return error(model(x) - teacher(x + rngs.normal(x.shape)))

    found, expected = (
        after_two_steps(nnx, step, *models("a list"), models("a stack")[0], nnx.Rngs(5))
        for step in (ox.nnx_step(distilled, count=2), usual(nnx, distilled, 2))
    )
    assert_close(found, expected, 2e-4, 1e-5)


@pytest.mark.parametrize("count", quick([1, 2]))
def test_a_skipped_step_is_counted_and_leaves_the_statistics(count, nnx, models):
    model, optimizer = models("a list")
    step = ox.nnx_step(lambda *own: (loss(*own), {"rows": len(own[1])}), count=count, has_aux=True)
    step(model, optimizer, X)
    others = nnx.state(model, nnx.Not(nnx.RngState)), optimizer.opt_state
    before, draws = arrays(nnx, *others), arrays(nnx, nnx.state(model, nnx.RngCount))
    info = step(model, optimizer, X.at[0, 0].set(jnp.nan))
    assert info["skipped"] and optimizer.step[...] == 2
    assert info["aux"]["rows"].tolist() == [16 // count] * count
    assert_same_bits(
        arrays(nnx, nnx.state(model, nnx.Not(nnx.RngState)), optimizer.opt_state), before
    )
    assert arrays(nnx, nnx.state(model, nnx.RngCount)) == [x + 2 * count for x in draws]


def a_linear(nnx, tx=TX):
    model = nnx.Linear(WIDTH, WIDTH, rngs=nnx.Rngs(0))
    return model, nnx.Optimizer(model, tx, wrt=nnx.Param)


def test_it_writes_in_place_unless_something_else_holds_an_array(nnx):
    def places():
        return {x.unsafe_buffer_pointer() for x in jax.tree.leaves((model, optimizer.opt_state))}

    (model, optimizer), step = a_linear(nnx), ox.nnx_step(loss)
    clone, expected = nnx.clone(model), arrays(nnx, model)
    step(model, optimizer, X)
    assert_same_bits(arrays(nnx, clone), expected)
    for _ in range(2):
        before = places()
        step(model, optimizer, X)
        assert places() == before
    kernel = model.kernel[...]
    ox.nnx_step(loss, donate=True)(model, optimizer, X)
    assert kernel.is_deleted()


@pytest.mark.slow
def test_ctrl_c_waits_until_the_model_is_whole_again(nnx, monkeypatch):
    def interrupted(*arguments):
        signal.raise_signal(signal.SIGINT)
        update(*arguments)

    (model, optimizer), update = a_linear(nnx), nnx.update
    monkeypatch.setattr(nnx, "update", interrupted)
    with pytest.raises(KeyboardInterrupt):
        ox.nnx_step(loss)(model, optimizer, X)
        time.sleep(5)
    assert optimizer.step[...] == 1 and all(
        np.isfinite(x).all() for x in arrays(nnx, model, optimizer)
    )


@pytest.mark.slow
def test_a_failure_after_the_first_write_leaves_a_model_that_can_be_used(nnx, piece_by_piece):
    def failing(update):
        if update.ndim == 1:
            raise RuntimeError("on purpose")
        return update

    tx = optax.stateless_with_tree_map(lambda g, _: jax.pure_callback(failing, g, g))
    model = nnx.Sequential(
        nnx.Linear(WIDTH, WIDTH, rngs=nnx.Rngs(0)),
        nnx.Linear(WIDTH, WIDTH, use_bias=False, rngs=nnx.Rngs(1)),
    )
    before = arrays(nnx, model.layers[1])
    with pytest.raises(Exception, match="on purpose"):
        ox.nnx_step(loss, skip_nonfinite=False)(model, nnx.Optimizer(model, tx, wrt=nnx.Param), X)
    assert np.isfinite(loss(model, X)) and (arrays(nnx, model.layers[1])[0] != before[0]).any()


@pytest.mark.slow
@needs_jax("0.10.2")
@pytest.mark.parametrize("way", ["direct", "jit"])
def test_on_a_mesh_it_partitions_the_step_by_the_variables_annotations(way, nnx, models):
    tx = ox.quantize_state(optax.sgd(0.1, 0.9), bits=16)
    with jax.set_mesh(mesh_of(data=2, model=2)):
        x, step = jax.device_put(X, P("data")), ox.nnx_step(loss, count=2)
        model, optimizer = models("sharded", tx)
        assert step.plan(model, optimizer, x).left_to_xla is None
        if way == "jit":
            step = nnx.jit(step, donate_argnums=(0, 1))
            assert "manual_computation" in step.lower(model, optimizer, x).as_text()
        found = after_two_steps(nnx, step, model, optimizer, x=x)[0], arrays(nnx, model)
        assert model.layers[0].linear.kernel[...].sharding.spec == P(None, "model")
        model, optimizer = models("sharded", tx)
        losses = after_two_steps(nnx, usual(nnx, loss, 2), model, optimizer, x=x)[0]
    assert_close(found, (losses, arrays(nnx, model)), 1e-3, 1e-4)


@pytest.mark.slow
def test_under_jit_its_temporaries_are_those_of_train_step(nnx):
    def made():
        rngs = nnx.Rngs(0)
        model = nnx.Sequential(*(nnx.Linear(512, 512, rngs=rngs) for _ in range(16)))
        return model, nnx.Optimizer(model, TX, wrt=nnx.Param)

    step = nnx.jit(ox.nnx_step(loss), donate_argnums=(0, 1))
    memory = step.lower(*made(), jnp.ones((4, 512))).compile().memory_analysis()
    fresh = memory.output_size_in_bytes - memory.alias_size_in_bytes
    assert fresh + memory.temp_size_in_bytes < 4 * 4 * 512**2  # The gradient has 16 such matrices.


def test_what_it_cannot_carry_is_refused(nnx):
    def centred(model, x):
        model.centre[...] = 0.5 * model.centre[...] + x.mean()
        return loss(model, x - model.centre[...])

    def normalised(model, x):
        model.kernel[...] /= jnp.linalg.norm(model.kernel[...])
        return loss(model, x)

    def growing(model, x):
        model.seen = nnx.Variable(x.sum())
        return loss(model, x)

    model, optimizer = a_linear(nnx)
    model.centre = nnx.BatchStat(jnp.zeros(()))
    for loss_fn, text in [
        (centred, r"wait for the one before(?s:.*)model/centre(?s:.*)count=1"),
        (normalised, r"weights that are trained(?s:.*)model/kernel"),
        (growing, r"structure(?s:.*)model/seen"),
    ]:
        with pytest.raises(ValueError, match=f"^nnx_step: .*{text}"):
            ox.nnx_step(loss_fn, count=2).plan(model, optimizer, X)
    assert ox.nnx_step(centred).plan(model, optimizer, X).weights == WIDTH * (WIDTH + 1)
    with pytest.raises(TypeError, match=r"^nnx_step: .*nnx.Optimizer, and got Linear and tuple"):
        ox.nnx_step(loss)(model, (), X)
    with pytest.raises(ValueError, match=r"^nnx_step: .*count"):
        ox.nnx_step(loss, count=0)


def test_weights_that_only_pass_through_a_transformation_do_not_count_as_changed(nnx):
    def mapped(model, x):
        each = nnx.shard_map(
            lambda model, x: model(x), mesh=mesh, in_specs=(P(), P("data")), out_specs=P("data")
        )
        return nnx.cond(x.sum() > 0, loss, lambda *own: -loss(*own), model, each(model, x))

    mesh = mesh_of(data=4)
    assert ox.nnx_step(mapped, count=2).plan(*a_linear(nnx), X).weights == WIDTH * (WIDTH + 1)


def test_it_pickles(nnx):
    step = pickle.loads(pickle.dumps(ox.nnx_step(loss, count=3)))
    with pytest.raises(ox.ShapeError, match="a `count` of 3"):
        step.plan(*a_linear(nnx), X)


@pytest.mark.slow
def test_flax_is_imported_only_by_a_call():
    code = "import sys, optx_safe; optx_safe.nnx_step(abs); sys.exit('flax' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
