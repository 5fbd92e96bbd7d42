"""NNX keeps state by changing the model, and in a pure function such a change is lost."""

from collections.abc import Iterable
from typing import Any

import jax

from optx_safe._base.boxes import is_flax
from optx_safe._base.errors import message
from optx_safe._base.trees import Path, Tree, path_name

# Weights are replaced by the step, the draws of a stream are checked apart, and the rest is output.
_NOT_STATE = ("Param", "RngState", "Intermediate", "Perturbation")


class Watch:
    """The variables in some trees, as they are before a loss runs."""

    def __init__(self, *trees: Tree) -> None:
        self._variables = []
        for path, node in jax.tree.leaves_with_path(trees, lambda x: is_flax(x, "Variable")):
            if is_flax(node, "Variable"):
                self._variables.append((path[1:], node, jax.tree.leaves(node)))

    def streams(self) -> list[tuple[Path, Any]]:
        """The keys and the counts of random streams, as they were."""
        return [(path, old[0]) for path, node, old in self._variables if is_flax(node, "RngState")]

    def counts(self) -> list[tuple[Path, Any]]:
        """The counts of random streams, as they are now."""
        return [
            (path, jax.tree.leaves(node)[0])
            for path, node, _ in self._variables
            if is_flax(node, "RngCount")
        ]

    def changes(self) -> list[tuple[Path, Any]]:
        """The new value of each variable that holds state, such as a running mean."""
        found = []
        for path, node, old in self._variables:
            if not is_flax(node, *_NOT_STATE):
                for new in jax.tree.leaves(node):
                    if not any(new is one for one in old):
                        found.append((path, new))
        return found


def refuse_lost_changes(who: str, paths: Iterable[Path]) -> None:
    if rows := [(path_name(path), "is changed by the loss") for path in paths]:
        remedy = (
            "Return the new state, as in `return loss, nnx.state(model, nnx.BatchStat)` with "
            "has_aux=True, and put its mean over the micro-batches back with nnx.update. "
            "To keep it fixed, call model.eval()."
        )
        raise ValueError(message(f"{who}: these changes to the model would be lost", rows, remedy))


def refuse_lost_counts(who: str, paths: Iterable[Path]) -> None:
    if rows := [
        (path_name(path), "is drawn from, but its new count would be lost") for path in paths
    ]:
        remedy = (
            "Pass a new key in each step, and call nnx.reseed(model, dropout=key) in the loss, "
            "naming each stream. In a stack of layers, give each its own: "
            "nnx.reseed(layer, dropout=jax.random.fold_in(key, layer_number)). "
            "Or return the streams in `aux`, and carry them on."
        )
        headline = f"{who}: every step would get the same random numbers"
        raise ValueError(message(headline, rows, remedy))
