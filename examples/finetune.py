"""Fine-tunes a GPT-2 model in about 5 bytes a weight. Run it again to resume."""

import argparse
import functools
import hashlib
import json
import sys
import time
from pathlib import Path
from typing import Any

import finetune_files as files
import gpt2
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
from tqdm import tqdm

import optx_safe

LENGTH, BATCH, MICRO_BATCHES, HELD_OUT, PEAK_RATE, SAVE_EVERY = 128, 4, 2, 16, 1e-4, 10


def optimizer(steps: int, plain: bool) -> optax.GradientTransformation:
    rate = optax.warmup_cosine_decay_schedule(PEAK_RATE / 10, PEAK_RATE, steps // 10, steps)
    adamw = optax.chain(
        optax.snapshot("norm", optax.tree.norm),
        optax.clip_by_global_norm(1.0),
        optax.inject_hyperparams(lambda rate: optax.adamw(rate, weight_decay=0.01))(rate),
    )
    if plain:
        return adamw
    return optx_safe.mixed_precision(
        optx_safe.skip_spikes(optx_safe.quantize_state(adamw), window=16),
        residual_dtype=jnp.int8,
        grad_dtype=jnp.float32,  # As microbatched_grad returns them.
    )


def main(model: str, text: Path | None, steps: int, out: Path, plain: bool) -> None:
    if steps < 1:
        sys.exit(f"The number of steps must be at least 1, got {steps}.")
    content = files.read_text(text)
    source, config, tokenizer, weights = files.read_model(model)
    rows = files.packed_rows(content, tokenizer, min(LENGTH, config.n_positions) + 1)
    if len(rows) < 2 * BATCH:
        sys.exit(
            f"The text is too short: it fills {len(rows)} rows of tokens, and needs {2 * BATCH}."
        )
    rows = np.random.default_rng(0).permutation(rows)
    held_out, rows = np.split(rows, [min(HELD_OUT, max(BATCH, len(rows) // (5 * BATCH) * BATCH))])
    digest = hashlib.sha256(content.encode()).hexdigest()
    files.claim(out, {"model": model, "text": digest, "number of steps": steps, "precision": plain})

    tx, loss = optimizer(steps, plain), functools.partial(gpt2.loss, config=config)

    @jax.jit
    def held_out_loss(weights: gpt2.Params) -> jax.Array:
        parts = held_out.reshape(-1, BATCH, held_out.shape[1])
        return jnp.average(
            jax.lax.map(lambda part: loss(weights, part), parts),
            weights=jax.vmap(gpt2.targets)(parts),
        )

    @jax.jit
    def start(weights: gpt2.Params) -> tuple[gpt2.Params, Any]:
        params = optax.tree.cast(weights, jnp.float32 if plain else jnp.bfloat16)
        return optx_safe.from_full_precision(weights, tx.init(params))

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def step(params: gpt2.Params, state: Any, batch: jax.Array) -> tuple[gpt2.Params, Any, Any]:
        value, grads = optx_safe.microbatched_grad(loss, MICRO_BATCHES, weight=gpt2.targets)(
            params, batch
        )
        updates, state = tx.update(grads, state, params)
        return (
            optx_safe.apply_updates(params, updates),
            state,
            {"loss": value} | optx_safe.metrics(state),
        )

    before, (params, state) = float(held_out_loss(weights)), start(weights)
    del weights
    report = optx_safe.audit(tx, jax.eval_shape(lambda: params))
    size = (report.param_bytes + report.state_bytes) / report.weights
    print(f"{report.weights:,} weights; with their optimizer state, {size:.2f} bytes per weight")

    options = ocp.CheckpointManagerOptions(max_to_keep=1, cleanup_tmp_directories=True)
    with ocp.CheckpointManager(out.resolve() / "checkpoints", options=options) as manager:
        if done := manager.latest_step() or 0:
            print(f"Resuming after step {done}")
            params, state = manager.restore(done, args=ocp.args.StandardRestore((params, state)))
        bar = tqdm(range(done + 1, steps + 1), initial=done, total=steps)
        for i in bar:
            # A batch depends on its step alone, so a resumed run sees the same ones.
            batch, began = np.random.default_rng(i).choice(rows, BATCH, replace=False), time.time()
            params, state, logged = step(params, state, batch)
            logged = {name: float(value) for name, value in logged.items()}
            bar.set_postfix(logged)
            with (out / "log.jsonl").open("a") as log:
                print(json.dumps(logged | {"step": i, "seconds": time.time() - began}), file=log)
            if i % SAVE_EVERY == 0 or i == steps:
                manager.save(i, args=ocp.args.StandardSave((params, state)))
                manager.wait_until_finished()  # The next step overwrites these arrays.

    weights = optx_safe.full_precision(params, state)
    files.export(weights, source, out / "model")
    print(f"Exported to {out / 'model'}")
    print(f"Held-out loss: {before:.3f} before, {held_out_loss(weights):.3f} after")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a hub name or a folder")
    parser.add_argument("--text", type=Path, help="a UTF-8 file (default: Python's own reference)")
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--out", type=Path, default=Path("finetuned"), help="a folder for results")
    parser.add_argument("--plain", action="store_true", help="use float32 Optax, for comparison")
    main(**vars(parser.parse_args()))
