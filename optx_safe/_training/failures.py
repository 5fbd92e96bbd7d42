"""Handing the weights back from a direct call that fails after it has used some of them up."""

from collections.abc import Sequence
from typing import Any

import jax

from optx_safe._base.errors import message
from optx_safe._base.trees import path_name
from optx_safe._training.forms import Form


class _Lost:
    """In the place of an array of which neither the old nor the new value exists."""


def hand_back(who: str, error: BaseException, form: Form, arrays: Sequence[Sequence[Any]]) -> None:
    """For each array of the arguments, `arrays` has its new value, if any, and then its old one."""
    newest = [next(filter(_is_usable, options), _Lost()) for options in arrays]
    found = dict(zip(("params", "state"), form.filled(newest), strict=False))
    lost = [path for path, leaf in jax.tree.leaves_with_path(found) if isinstance(leaf, _Lost)]
    vars(error).update(jax.tree.map(lambda x: None if isinstance(x, _Lost) else x, found))
    error.add_note(
        f"{who}: the step had used up some of its arguments when it failed. "
        "The weights and the state are in this exception's `params` and `state`. "
        "Some leaves have taken the step."
    )
    if lost:
        headline = f"{who}: the failed call took these arrays with it, and they are None there"
        rows = [(path_name(path), "is lost") for path in lost]
        error.add_note(message(headline, rows, "Restore them from a checkpoint.", limit=len(rows)))


def _is_usable(array: Any) -> bool:
    """The result of a call that has failed raises when it is read."""
    try:
        return array is not None and jax.block_until_ready(array) is not None
    except RuntimeError:
        return False
