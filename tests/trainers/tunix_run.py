"""Tunix's `PeftTrainer` on four devices. `make test-trainers` runs this."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P
from tunix.sft import peft_trainer

import optx_safe as ox
from tests.helpers import assert_same_bits

pytestmark = pytest.mark.usefixtures("lenient")
ADAMW = optax.adamw(3e-3)
STACK = ox.mixed_precision(ox.quantize_state(ADAMW), residual_dtype=jnp.int8)
TOKENS = np.random.default_rng(0).integers(0, 64, (8, 16))


class Model(nnx.Module):
    def __init__(self, dtype):
        def init(key, shape, _):
            return (0.1 * jax.random.normal(key, shape)).astype("bfloat16").astype(dtype)

        init, rngs = nnx.with_partitioning(init, ("fsdp", "tp")), nnx.Rngs(0)
        self.embed = nnx.Embed(64, 64, embedding_init=init, rngs=rngs)
        self.head = nnx.Linear(64, 64, use_bias=False, kernel_init=init, rngs=rngs)


def loss(model, tokens):
    logits = model.head(model.embed(tokens[:, :-1])).astype(jnp.float32)
    return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()


def run(tx, dtype, steps, folder, micro_batches):
    mesh = jax.make_mesh((2, 2), ("fsdp", "tp"), (AxisType.Auto,) * 2)
    config = peft_trainer.TrainingConfig(
        eval_every_n_steps=100,
        max_steps=steps,
        gradient_accumulation_steps=micro_batches,
        checkpoint_root_directory=str(folder),
        checkpointing_options=ocp.CheckpointManagerOptions(save_interval_steps=5),
    )
    with mesh, jax.set_mesh(mesh):
        trainer = peft_trainer.PeftTrainer(Model(dtype), tx, config)
        trainer = trainer.with_loss_fn(loss).with_gen_model_input_fn(lambda x: {"tokens": x})
        began = trainer.train_steps
        trainer.train([TOKENS] * 100)
        return (
            began,
            float(loss(trainer.model, TOKENS)),
            jax.tree.leaves(nnx.state((trainer.model, trainer.optimizer))),
        )


@pytest.mark.parametrize("micro_batches", [None, 2])
def test_it_trains_as_adamw_does_and_resumes(micro_batches, tmp_path):
    expected = run(ADAMW, "float32", 20, tmp_path / "plain", micro_batches)[1]
    _, found, whole = run(STACK, "bfloat16", 20, tmp_path / "whole", micro_batches)
    assert expected < np.log(64) - 0.3 and abs(found - expected) < 0.02
    assert [leaf.sharding.spec for leaf in whole if leaf.dtype == jnp.uint8] == [
        P("fsdp", "tp")
    ] * 4

    saved = run(STACK, "bfloat16", 10, tmp_path / "resumed", micro_batches)[2]
    assert_same_bits(run(STACK, "bfloat16", 10, tmp_path / "resumed", micro_batches)[2], saved)
    # After a resume, Tunix's steps differ in their last bits, also with float32 AdamW.
    began, resumed, _ = run(STACK, "bfloat16", 20, tmp_path / "resumed", micro_batches)
    assert began == 10 and abs(resumed - found) < 1e-3
