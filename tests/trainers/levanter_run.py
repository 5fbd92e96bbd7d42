"""Levanter's `Trainer` with FSDP on four devices. `make test-trainers` runs this."""

import itertools

import equinox as eqx
import haliax as hax
import jax
import jax.numpy as jnp
import jmp
import numpy as np
import optax
import pytest
from levanter.checkpoint import CheckpointerConfig
from levanter.distributed import DistributedConfig
from levanter.models.gpt2 import Gpt2Config
from levanter.models.lm_model import LmExample
from levanter.tracker import NoopConfig
from levanter.trainer import Trainer, TrainerConfig

import optx_safe as ox
from tests.helpers import assert_same_bits

pytestmark = pytest.mark.usefixtures("lenient")
ADAMW = optax.adamw(3e-3)
STACK = ox.mixed_precision(ox.quantize_state(ADAMW), residual_dtype=jnp.int8)
MODEL = Gpt2Config(max_seq_len=16, hidden_dim=64, num_layers=2, num_heads=2)
TOKENS = np.random.default_rng(0).integers(0, 64, (8, 16), np.int32)


def loss(model, example, key=None):
    return model.compute_next_token_loss(example, key=key).scalar()


def run(tx, dtype, steps, folder):
    config = TrainerConfig(
        id="run",
        mp=jmp.get_policy(f"p={dtype},c=float32,o=float32"),
        train_batch_size=len(TOKENS),
        num_train_steps=steps,
        tracker=NoopConfig(),
        log_dir=folder / "logs",
        checkpointer=CheckpointerConfig(base_path=str(folder)),
        distributed=DistributedConfig(initialize_jax_distributed=False),
        require_accelerator=False,
        log_jaxprs=False,
        log_xla_hlo=False,
    )
    with Trainer(config, tx, loss) as trainer:
        key, tokens = jax.random.PRNGKey(0), hax.named(TOKENS, ("batch", "position"))
        state = trainer.initial_state(
            key, model_init=lambda: MODEL.build(hax.Axis("vocab", 64), key=key)
        )
        began = int(state.step)
        info = trainer.train(state, itertools.repeat(hax.vmap(LmExample.causal, "batch")(tokens)))
        return (
            began,
            info.loss,
            jax.tree.leaves(eqx.filter((info.state.model, info.state.opt_state), eqx.is_array)),
        )


def test_it_trains_as_adamw_does_and_resumes(tmp_path):
    expected = run(ADAMW, "float32", 20, tmp_path / "plain")[1]
    _, found, whole = run(STACK, "bfloat16", 20, tmp_path / "whole")
    assert expected < np.log(64) - 1 and abs(found - expected) < 0.05
    codes = [leaf for leaf in whole if leaf.dtype == jnp.uint8]
    assert codes and not any(leaf.sharding.is_fully_replicated for leaf in codes)
    assert any(leaf.sharding.shard_shape(leaf.shape)[-1] < leaf.shape[-1] for leaf in codes)

    run(STACK, "bfloat16", 10, tmp_path / "resumed")
    began, _, resumed = run(STACK, "bfloat16", 20, tmp_path / "resumed")
    assert began == 10
    assert_same_bits(resumed, whole)
