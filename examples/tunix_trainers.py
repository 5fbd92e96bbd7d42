"""Tunix's trainers with `nnx_step`. Use them in the place of `PeftTrainer` and `DPOTrainer`.

The examples of one accumulation window become the micro-batches of one step.
So no sum of gradients is kept between calls, and a hook that runs for each example runs once.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from tunix.sft import peft_trainer, utils  # pyright: ignore[reportMissingImports]
from tunix.sft.dpo import dpo_trainer  # pyright: ignore[reportMissingImports]

import optx_safe

_FLAG = "is_update_step"  # With it, an example says whether it ends its window.


class _Window(list[Any]):
    """The examples of one step."""


class PeftTrainer(peft_trainer.PeftTrainer):
    """It takes the stock trainer's arguments, and `step_settings` for `nnx_step`."""

    def __init__(
        self, *args: Any, step_settings: Mapping[str, Any] | None = None, **kwargs: Any
    ) -> None:
        self._settings, self._length = dict(step_settings or {}), 1
        if taken := self._settings.keys() & {"count", "weight", "has_aux"}:
            raise ValueError(f"The trainer sets {min(taken)} itself. Use its TrainingConfig.")
        args = tuple(map(self._without_accumulation, args))
        super().__init__(*args, **{k: self._without_accumulation(x) for k, x in kwargs.items()})

    def train(self, train_ds: Iterable[Any], eval_ds: Any = None, skip_jit: bool = False) -> None:
        if skip_jit or self.data_hooks or self.is_managed_externally:
            raise ValueError(
                "This trainer compiles its step, and reads whole windows from `train_ds` itself. "
                "For skip_jit, data hooks or an outer loop, use Tunix's own."
            )
        # The stock loop then takes our functions as they are.
        super().train(_windows(train_ds, self._length), eval_ds, skip_jit=True)

    def jit_train_and_eval_step(self, *_: Any, **__: Any) -> tuple[Any, Any]:
        _, evaluate = super().jit_train_and_eval_step(skip_jit=False, cache_nnx_graph=False)
        step_of, weights_of = functools.cache(self._step_of), jax.jit(self._weights_of)

        def step(rows_first: Any, **_: Any) -> tuple[jax.Array, Any, jax.Array]:
            window = jax.tree.map(lambda x: jnp.moveaxis(x, 1, 0), rows_first)
            weights = weights_of(nnx.split(self.model), window)
            info = step_of(len(weights))(self.model, self.optimizer, (window, weights))
            self._each = [
                jax.tree.map(lambda x, i=i: x[i], info["aux"]) for i in range(len(weights))
            ]
            return info["loss"], _joined(info["aux"]), info["norm"]

        return step, evaluate

    def _without_accumulation(self, argument: Any) -> Any:
        """Otherwise the stock trainer would allocate a float32 sum for each weight."""
        if not isinstance(argument, peft_trainer.TrainingConfig):
            return argument
        self._length = argument.gradient_accumulation_steps or 1
        changes = {"gradient_accumulation_steps": None, "max_seq_tokens_per_device": None}
        return dataclasses.replace(argument, **changes)

    def _prepare_inputs(self, input_data: Any) -> Any:
        """The rows stay first, since the stock loop shards that axis."""
        prepare = super()._prepare_inputs
        if not isinstance(input_data, _Window):  # It is for evaluation.
            return prepare(input_data)
        examples = [*map(prepare, input_data)]
        shapes = {tuple(map(np.shape, jax.tree.leaves(example))) for example in examples}
        if len(shapes) > 1 or () in min(shapes):
            raise ValueError(
                f"The examples of one window need arrays of rows, in equal shapes: {shapes}. "
                "Pad them to one length."
            )
        return jax.tree.map(lambda *arrays: np.stack(arrays, 1), *examples)

    def _post_process_train_step(self, aux: Any) -> None:
        for own in self._each:
            is_output = isinstance(own, utils.LossOutput)
            super()._post_process_train_step(own.aux_metrics if is_output else own)

    def _outcome(self, model: Any, example: Any) -> tuple[Any, Any, Any]:
        """The loss's sum, what that is to be divided by, and what the stock loop logs."""
        out = self.loss_fn(model, **self.gen_model_input_fn(example))
        if isinstance(out, utils.LossOutput):
            return out.primary_loss.unreduced_sum, out.primary_loss.denominator, out
        return (out[0], 1, out[1]) if self._has_aux else (out, 1, None)

    def _weights_of(self, model: Any, window: Any) -> jax.Array:
        """They come from the examples alone, so the compiler drops the model."""

        def weight(example: Any) -> jax.Array:
            return jnp.asarray(self._outcome(nnx.merge(*model, copy=True), example)[1], "float32")

        return jax.lax.map(weight, window)

    def _step_of(self, count: int) -> Callable[..., dict[str, Any]]:
        def loss(model: Any, batch: Any) -> tuple[jax.Array, Any]:
            example, weight = jax.tree.map(lambda x: x[0], batch)
            total, _, logged = self._outcome(model, example)
            return total / jnp.where(weight == 0, 1, weight), logged

        settings = {"count": count, "weight": lambda batch: batch[1].sum(), "has_aux": True}
        return optx_safe.nnx_step(loss, **settings, **self._settings)


class DPOTrainer(PeftTrainer, dpo_trainer.DPOTrainer):
    """Its reference model runs as in the stock trainer."""


def _windows(examples: Iterable[Any], length: int) -> Iterator[_Window]:
    """As in the stock trainer, a last window that is not complete changes nothing."""
    window = _Window()
    for example in examples:
        is_a_dict = isinstance(example, dict)
        flag = example.get(_FLAG) if is_a_dict else getattr(example, _FLAG, None)
        if flag is not None:
            example = example | {_FLAG: None} if is_a_dict else example.replace(**{_FLAG: None})
        window.append(example)
        if len(window) == length if flag is None else np.asarray(flag).item():
            yield window
            window = _Window()


def _joined(each: Any) -> Any:
    """The metrics of the whole window."""
    if not isinstance(each, utils.LossOutput):
        return None

    def joined(metric: Any) -> Any:
        return jax.tree.map(jnp.sum, metric) if utils.is_weighted_metric(metric) else metric.mean(0)

    return jax.tree.map(joined, each, is_leaf=utils.is_weighted_metric)
