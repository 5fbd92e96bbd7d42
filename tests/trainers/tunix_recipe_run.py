"""`examples/tunix_trainers.py` against the stock trainers. `make test-trainers` runs this."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
import qwix
from flax import nnx
from jax.sharding import AxisType
from tunix.models.qwen3 import model as qwen3
from tunix.sft import peft_trainer
from tunix.sft.dpo import dpo_trainer

import optx_safe as ox
from examples import tunix_trainers
from optx_safe._training import traced_step
from tests.helpers import assert_close

pytestmark = pytest.mark.usefixtures("lenient")
TX = optax.chain(optax.clip_by_global_norm(1.0), optax.sgd(0.1, 0.9))
ROWS, TOKENS, STEPS = 4, 16, 3


@pytest.fixture(autouse=True)
def _on_a_mesh():
    mesh = jax.make_mesh((2, 2), ("fsdp", "tp"), (AxisType.Auto,) * 2)
    with mesh, jax.set_mesh(mesh):
        yield


def model_inputs(example):
    """Each token sees only its own document."""
    documents = example["documents"]
    mask = jnp.tril(documents[:, :, None] == documents[:, None, :])
    return {
        "input_tokens": example["tokens"],
        "input_mask": example["is_target"],
        "positions": mask.sum(-1) - 1,
        "attention_mask": mask,
    }


def packed(seed):
    """The number of targets differs much between examples."""
    rng, shape = np.random.default_rng(seed), (ROWS, TOKENS)
    return {
        "tokens": rng.integers(0, 128, shape),
        "documents": np.cumsum(rng.random(shape) < 0.2, 1),
        "is_target": rng.random(shape) < (0.2, 0.9)[seed % 2],
    }


def preferences(seed):
    rng, shape = np.random.default_rng(seed), (ROWS, TOKENS // 2)
    ids = {f"{x}_ids": rng.integers(1, 128, shape) for x in ("prompt", "chosen", "rejected")}
    mask = np.arange(TOKENS // 2) < rng.integers(2, TOKENS // 2, (ROWS, 1))
    masks = {"prompt_mask": np.ones(shape, bool), "chosen_mask": mask, "rejected_mask": mask[::-1]}
    return dpo_trainer.TrainingInput(**ids, **masks)


def a_model(has_lora=False):
    sizes = {"num_layers": 2, "vocab_size": 128, "embed_dim": 64, "hidden_dim": 128, "head_dim": 16}
    config = dataclasses.replace(
        qwen3.ModelConfig.qwen3_0p6b(), num_heads=4, num_kv_heads=2, **sizes
    )
    model = qwen3.Qwen3(config, rngs=nnx.Rngs(0))
    rng = np.random.default_rng(0)

    def random(x):
        return jax.device_put(rng.normal(x.ndim == 1, 0.1, x.shape).astype(x.dtype), x.sharding)

    nnx.update(model, jax.tree.map(random, nnx.state(model, nnx.Param)))
    if not has_lora:
        return model
    provider = qwix.LoraProvider(module_path=".*q_proj|.*gate_proj|.*down_proj", rank=4, alpha=8.0)
    inputs = model_inputs(packed(0))
    arguments = inputs["input_tokens"], inputs["positions"], None, inputs["attention_mask"]
    return qwix.apply_lora_to_model(model, provider, *arguments, rngs=nnx.Rngs(1))


def trainer_of(kind, is_ours, tx=TX, **settings):
    settings = {"eval_every_n_steps": 2, "max_steps": STEPS} | settings
    model = a_model(has_lora=kind == "LoRA")
    if kind == "DPO":
        made = (tunix_trainers if is_ours else dpo_trainer).DPOTrainer
        return made(model, nnx.clone(model), tx, dpo_trainer.DPOTrainingConfig(**settings))
    made = (tunix_trainers if is_ours else peft_trainer).PeftTrainer
    trainer = made(model, tx, training_config=peft_trainer.TrainingConfig(**settings))
    return trainer.with_gen_model_input_fn(model_inputs)


def outcome(trainer, examples, metrics=("loss",)):
    trainer.train(examples, examples[:1])
    logged = [
        trainer.metrics_logger.get_metric_history("", name, mode)
        for name in metrics
        for mode in ("train", "eval")
    ]
    return trainer.train_steps, logged, jax.tree.leaves(nnx.state(trainer.model, nnx.Param))


@pytest.mark.parametrize("accumulation", [None, 2])
@pytest.mark.parametrize("kind", ["packed SFT", "LoRA", "DPO"])
def test_it_gives_the_stock_trainers_weights_and_metrics(kind, accumulation, monkeypatch):
    examples = [*map(preferences if kind == "DPO" else packed, range(8))]
    metrics = ("loss", "rewards/margin") if kind == "DPO" else ("loss",)
    plans, run = [], traced_step.TracedStep.run
    monkeypatch.setattr(
        traced_step.TracedStep,
        "run",
        lambda own, **how: plans.append(own.plan()) or run(own, **how),
    )
    found, expected = (
        outcome(
            trainer_of(kind, is_ours, gradient_accumulation_steps=accumulation), examples, metrics
        )
        for is_ours in (True, False)
    )
    assert_close(found, expected, rtol=2e-3, atol=2e-5)
    assert found[0] == STEPS and [plan.left_to_xla for plan in plans] == [None]


def test_examples_may_say_where_their_windows_end():
    examples = [packed(i) | {"is_update_step": np.array([i in (2, 3, 6)])} for i in range(8)]
    found, expected = (
        outcome(trainer_of("packed SFT", is_ours, max_seq_tokens_per_device=64), examples)
        for is_ours in (True, False)
    )
    assert_close(found, expected, rtol=2e-3, atol=2e-5)


def test_it_holds_no_sum_writes_in_place_and_resumes(tmp_path):
    def places():
        arrays = jax.tree.leaves(nnx.state((trainer.model, trainer.optimizer)))
        large = (x for x in arrays if x.size > 4096)
        return {shard.data.unsafe_buffer_pointer() for x in large for shard in x.addressable_shards}

    tx, examples = ox.quantize_state(optax.adamw(1e-3)), [*map(packed, range(8))]
    trainer = trainer_of("packed SFT", True, tx, gradient_accumulation_steps=2)
    assert not jax.tree.leaves(trainer.grad_accumulator.grads)
    seen = []
    trainer._post_process_train_step = lambda _: seen.append(places())
    expected = outcome(trainer, examples)[2]
    assert seen[0] == seen[1]

    options = ocp.CheckpointManagerOptions(save_interval_steps=1)
    saving = {"checkpoint_root_directory": str(tmp_path), "checkpointing_options": options}
    for steps in (1, STEPS):
        trainer = trainer_of(
            "packed SFT", True, tx, gradient_accumulation_steps=2, max_steps=steps, **saving
        )
        found = outcome(trainer, examples)[2]
    assert_close(found, expected, rtol=1e-5, atol=1e-6)


def test_what_it_cannot_honour_is_refused():
    trainer = trainer_of("packed SFT", True, gradient_accumulation_steps=2)
    with pytest.raises(ValueError, match="Pad them to one length"):
        trainer.train([packed(0), jax.tree.map(lambda x: x[:, :8], packed(1))])
    with pytest.raises(ValueError, match="use Tunix's own"):
        trainer.train([], skip_jit=True)
    trainer.is_managed_externally = True
    with pytest.raises(ValueError, match="use Tunix's own"):
        trainer.train([])
    with pytest.raises(ValueError, match="sets count itself"):
        tunix_trainers.PeftTrainer(step_settings={"count": 2})
