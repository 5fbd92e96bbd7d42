"""The keywords that stages pass down. Keywords pass through `optax.chain`, as states pass up."""

import dataclasses
import difflib
import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.export

from optx_safe._base import hyperparams as hyper
from optx_safe._base.trees import Path

# How to set each of a window's keywords so that it changes nothing.
_SET = {
    "weight": "weight=1",
    "flush": "flush=0",
    "local_step": "local_step=state.gradient_step",
    "discard": "discard=0",
}
# A `LeftOut`, when zeros have to stand in for `None` gradients on the way through foreign stages.
LEFT_OUT = "_optx_safe_left_out"
# A `Listener`, in an abstract call. Each window that it reaches tells it the axes of its replicas,
# and returns.
ROLL_CALL = "_optx_safe_roll_call"
# A `Listener` that each stage tells its description and the updates that it returns.
UPDATE_LISTENER = "_optx_safe_update_listener"
# Present if a `quantize_state` further out has made the codes of one inside it wide.
DECODED = "_optx_safe_decoded"

Keywords = Mapping[str, Any]


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class LeftOut:
    paths: frozenset[Path]


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, eq=False)
class Listener:
    """It passes into a jitted `update`, which is traced again for each new one."""

    tell: Callable[..., None]


def checked_weight(who: str, weight: Any, dtype: Any) -> jax.Array:
    if jax.export.is_symbolic_dim(weight):
        weight = jax.numpy.asarray(weight)
    hyper.check_number(who, "weight", weight, hyper.NON_NEGATIVE, kinds="biufV")
    return jax.numpy.asarray(weight, dtype)


def checked_flag(who: str, name: str, value: Any) -> jax.Array:
    hyper.check_flag(who, name, value)
    return jax.numpy.asarray(value, bool)


def refuse_misspellings(
    who: str, unknown: Iterable[str], unset: Sequence[str], inner_update: Callable[..., Any]
) -> None:
    """Refuses an `unknown` keyword that looks like one of those that are `unset`."""
    for name in unknown:
        alike = [known for known in unset if known[0] == name[:1].lower()]
        meant = difflib.get_close_matches(name.lower(), alike, n=1, cutoff=0.8)
        if meant and name not in inspect.signature(inner_update).parameters:
            raise TypeError(
                f"{who}: it would ignore `{name}=`. Did you mean `{meant[0]}=`?\n"
                f"If `{name}=` is for another stage, pass {_SET[meant[0]]} too."
            )
