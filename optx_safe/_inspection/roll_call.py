"""Whether keywords reach the windows in a state. A foreign wrapper on the way may drop them."""

import contextlib
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import jax

from optx_safe._base import keywords
from optx_safe._base.trees import Tree
from optx_safe._stages import walk


class Answer(NamedTuple):
    all_reached: bool
    axes: tuple[Hashable, ...]  # Of the replicas of those reached. No state stores these names.


def windows_reached(update: Callable[..., Any], state: Tree) -> Answer:
    """`update(**keywords)` makes the call. Each window answers a private keyword, and returns."""
    windows, answers = walk.windows(state), []
    if windows:
        # A stage that lists its keywords raises this. Any other cause shows in the real call.
        with contextlib.suppress(TypeError):
            jax.eval_shape(
                lambda: update(**{keywords.ROLL_CALL: keywords.Listener(answers.append)})
            )
    return Answer(len(answers) >= len(windows), sum(answers, ()))
