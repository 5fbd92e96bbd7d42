"""Fine-tunes a GPT-2 or Llama model with `train_step`, on all devices. Run it again to resume."""

import argparse
import functools
import hashlib
import math
import shutil
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import finetune_devices as devices
import finetune_files as files
import gpt2
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
from model_files import Model, open_model
from tqdm import tqdm

import optx_safe

HELD_OUT, PEAK_RATE, SAVE_EVERY = 16, 1e-4, 10


class Batches(NamedTuple):
    length: int = 128  # In tokens. A model that has fewer positions gets shorter rows.
    rows: int = 4
    micro_batches: int = 2
    memory: int | None = None  # The step's budget, in bytes.

    def settings(self) -> dict[str, int | None]:
        """What a resumed run must repeat. A default is `None`, as in runs that had no choice."""
        names = {"length": "length", "rows": "batch", "micro_batches": "number of micro-batches"}
        own, usual = self._asdict(), self._field_defaults
        return {name: None if own[key] == usual[key] else own[key] for key, name in names.items()}


def recipe(
    model: Model, steps: int, plain: bool, is_older: bool, batches: Batches
) -> tuple[Any, Callable[..., Any]]:
    """The optimizer, and a step that returns the parameters, the state and what to log."""
    rate = optax.warmup_cosine_decay_schedule(PEAK_RATE / 10, PEAK_RATE, steps // 10, steps)
    adamw = optax.inject_hyperparams(lambda rate: optax.adamw(rate, weight_decay=0.01))(rate)
    loss = functools.partial(model.family.loss, config=model.config)
    count = devices.in_turn(batches.micro_batches)
    # Micro-batches are summed in float32.
    halved = functools.partial(
        optx_safe.mixed_precision, residual_dtype=jnp.int8, grad_dtype=jnp.float32
    )
    if not plain and not (is_older and model.family is gpt2):
        tx = halved(optx_safe.quantize_state(adamw))
        return tx, optx_safe.train_step(
            tx,
            loss,
            count=count,
            weight=gpt2.targets,
            max_norm=1.0,
            donate=True,
            memory=batches.memory,
        )

    tx = optax.chain(optax.snapshot("norm", optax.tree.norm), optax.clip_by_global_norm(1.0), adamw)
    if not plain:  # An older GPT-2 run resumes with the optimizer whose state it saved.
        tx = halved(optx_safe.skip_spikes(optx_safe.quantize_state(tx), window=16))

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def step(params: Any, state: Any, batch: jax.Array) -> tuple[Any, Any, dict[str, Any]]:
        gradient = optx_safe.microbatched_grad(loss, count, weight=gpt2.targets)
        value, grads = gradient(params, batch)
        updates, state = tx.update(grads, state, params)
        return optx_safe.apply_updates(params, updates), state, {"loss": value}

    return tx, step


def held_out_loss(model: Model, rows: files.Rows) -> float:
    parts = rows[:, None]  # One row at a time, since rows may be long.

    @jax.jit
    def mean(weights: Any) -> jax.Array:
        losses = jax.lax.map(lambda part: model.family.loss(weights, part, model.config), parts)
        return jnp.average(losses, weights=jax.vmap(gpt2.targets)(parts))

    return float(mean(model.weights(jnp.float32, devices.sharding_of)))


def checkpoints(out: Path, largest_array: int) -> ocp.CheckpointManager:
    # Left alone, Orbax would copy all arrays from the device, and then write them all at once.
    limit = math.ceil(1.01 * largest_array / 1e9)
    handler = ocp.PyTreeCheckpointHandler(
        save_device_host_concurrent_gb=limit, save_concurrent_gb=limit, restore_concurrent_gb=limit
    )
    registry = ocp.handlers.DefaultCheckpointHandlerRegistry()
    for kind in (ocp.args.PyTreeSave, ocp.args.PyTreeRestore):
        registry.add(None, kind, handler)
    options = ocp.CheckpointManagerOptions(max_to_keep=1, cleanup_tmp_directories=True)
    folder = out.resolve() / "checkpoints"
    return ocp.CheckpointManager(folder, options=options, handler_registry=registry)


def train(
    model: Model,
    rows: files.Rows,
    steps: int,
    out: Path,
    plain: bool,
    is_older: bool,
    save_every: int,
    batches: Batches,
) -> tuple[Any, Any]:
    """The parameters, and as much of the state as `full_precision` needs."""
    tx, step = recipe(model, steps, plain, is_older, batches)

    def start(weights: Any) -> tuple[Any, Any]:
        params = optax.tree.cast(weights, jnp.float32 if plain else jnp.bfloat16)
        if plain or jax.tree.all(jax.tree.map(lambda a, b: a.dtype == b.dtype, weights, params)):
            return params, tx.init(params)
        return optx_safe.from_full_precision(weights, tx.init(params))

    like = jax.eval_shape(start, model.abstract_weights())
    shardings = jax.tree.map_with_path(devices.sharding_of, like)
    # Otherwise Orbax restores to the devices that saved the run.
    like = jax.tree.map(lambda x, own: x.update(sharding=own), like, shardings)
    sizes = [leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(like)]
    count = sum(leaf.size for leaf in jax.tree.leaves(like[0]))
    print(
        f"{count:,} weights; with their optimizer state, {sum(sizes) / count:.2f} bytes per weight"
    )

    with checkpoints(out, max(sizes)) as manager:
        if done := manager.latest_step() or 0:
            print(f"Resuming after step {done}")
            layout = ocp.checkpoint_utils.construct_restore_args(like)
            params, state = manager.restore(done, args=ocp.args.PyTreeRestore(like, layout))
        else:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "Some donated buffers")  # Those of another dtype.
                started = jax.jit(start, donate_argnums=0, out_shardings=shardings)
                params, state = started(model.weights(sharding_of=devices.sharding_of))
        bar = tqdm(range(done + 1, steps + 1), initial=done, total=steps)
        for i in bar:
            # A batch depends on its step alone, so a resumed run sees the same ones.
            batch = np.random.default_rng(i).choice(rows, batches.rows, replace=False)
            began = time.time()
            params, state, info = step(params, state, devices.spread(batch, batches.micro_batches))
            logged = {name: float(x) for name, x in (info | optx_safe.metrics(state)).items()}
            bar.set_postfix(logged)
            files.log(out, logged | {"step": i, "seconds": time.time() - began})
            if not math.isfinite(logged["loss"]):
                sys.exit(f"The loss of step {i} is {logged['loss']}. Nothing was exported.")
            if i % save_every == 0 or i == steps:
                manager.save(i, args=ocp.args.PyTreeSave((params, state)))
                manager.wait_until_finished()  # The next step overwrites these arrays.
    return params, () if plain else state._replace(inner_state=())


def true_weights(params: Any, state: Any) -> Iterator[tuple[Any, jax.Array]]:
    """One leaf at a time, since all of them in float32 may not fit."""

    @functools.partial(jax.jit, static_argnums=0)
    def leaf(index: int, params: Any, state: Any) -> jax.Array:
        return jax.tree.leaves(optx_safe.full_precision(params, state))[index]

    for index, (path, _) in enumerate(jax.tree.leaves_with_path(params)):
        yield path, leaf(index, params, state)


def main(
    model: str,
    text: Path | None,
    steps: int,
    out: Path,
    plain: bool,
    save_every: int = SAVE_EVERY,
    **shape: Any,
) -> None:
    batches = Batches(**shape)
    if min(batches[:3]) < 1 or batches.rows % batches.micro_batches:
        sys.exit("All sizes must be above 0, and the micro-batches must divide the batch.")
    if min(steps, save_every) < 1:
        sys.exit(f"The number of steps must be at least 1, got {min(steps, save_every)}.")
    content, saved = files.read_text(text), files.saved_settings(out)
    # Older runs recorded less, and resume as they began.
    by_line = saved is not None and "copy of the model" not in saved
    is_older = saved is not None and "tying" not in saved
    source = open_model(model, trust_tying=is_older)
    digest = hashlib.sha256(content.encode()).hexdigest()
    settings = {"model": model, "text": digest, "number of steps": steps, "precision": plain}
    settings |= batches.settings()
    if not by_line:
        settings["copy of the model"] = source.digest()
    if not is_older:
        settings["tying"] = source.config.tie_word_embeddings

    length = min(batches.length, source.config.max_position_embeddings) + 1
    rows = files.packed_rows(content, source.tokenizer, length, by_line)
    if len(rows) < 2 * batches.rows:
        sys.exit(f"The text is too short: it fills {len(rows)} rows, and needs {2 * batches.rows}.")
    if rows.max() >= source.config.vocab_size:
        sys.exit(f"The tokenizer gives token {rows.max()}, which {model} has no row for.")
    rows = np.random.default_rng(0).permutation(rows)
    a_fifth = max(1, len(rows) // (5 * batches.rows)) * batches.rows
    held_out, rows = np.split(rows, [min(HELD_OUT, a_fifth)])
    files.claim(out, settings)

    before, unfinished = held_out_loss(source, held_out), out / "model.partial"
    shutil.rmtree(unfinished, ignore_errors=True)
    source.export(
        true_weights(*train(source, rows, steps, out, plain, is_older, save_every, batches)),
        unfinished,
    )
    after = held_out_loss(open_model(str(unfinished)), held_out)
    if not math.isfinite(after):
        shutil.rmtree(unfinished)
        sys.exit(f"The held-out loss is {after}. Nothing was exported.")
    shutil.rmtree(out / "model", ignore_errors=True)
    unfinished.rename(out / "model")
    print(f"Exported to {out / 'model'}")
    print(f"Held-out loss: {before:.3f} before, {after:.3f} after")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a hub name or a folder")
    parser.add_argument("--text", type=Path, help="a UTF-8 file (default: Python's own reference)")
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--out", type=Path, default=Path("finetuned"), help="a folder for results")
    parser.add_argument("--save-every", type=int, default=SAVE_EVERY, help="steps between saves")
    usual = Batches()
    parser.add_argument("--length", type=int, default=usual.length, help="tokens in a row")
    parser.add_argument("--batch", type=int, default=usual.rows, dest="rows", help="rows in a step")
    parser.add_argument("--micro-batches", type=int, default=usual.micro_batches)
    parser.add_argument("--memory", type=lambda gb: int(float(gb) * 1e9), help="a budget, in GB")
    parser.add_argument("--plain", action="store_true", help="use float32 Optax, for comparison")
    main(**vars(parser.parse_args()))
