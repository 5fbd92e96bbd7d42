"""Running a stage whose state is partly in codes."""

from collections.abc import Callable
from typing import Any

import jax
from jax import lax

from optx_safe._base.coded import Codes, is_codes
from optx_safe._base.dtypes import is_traced
from optx_safe._base.trees import Leaves, Tree
from optx_safe._contract.step import Step
from optx_safe._inner.inner import Inner
from optx_safe._inspection import ownership
from optx_safe._ir import platforms
from optx_safe._numerics import codes, devices
from optx_safe._numerics.leaf_order import LeafOrder
from optx_safe._numerics.noise import Seeds
from optx_safe._stages import walk


def update(inner: Inner, step: Step, state: Tree, seeds: jax.Array) -> tuple[Leaves, Tree]:
    """Decodes `state`, runs `inner`, and encodes the result. `seeds` has a row for each leaf."""
    stored, treedef = jax.tree.flatten(state, is_leaf=is_codes)
    coded = {i: leaf for i, leaf in enumerate(stored) if is_codes(leaf)}
    if not coded:
        return inner.update(step, state)
    bits = {i: codes.dtype_and_bits(node)[1] for i, node in coded.items()}

    def run(coded: dict[int, Codes]) -> tuple[Leaves, Leaves]:
        wide = [codes.decode(coded[i]) if i in coded else leaf for i, leaf in enumerate(stored)]
        updates, new = inner.update(step, treedef.unflatten(wide))
        return updates, jax.tree.leaves(new)

    def headers_of(new: Leaves) -> dict[int, jax.Array]:
        return {i: codes.header_for(new[i], coded[i].header, bits=bits[i]) for i in coded}

    has_branches = any(stage.ran for _, stage in walk.nodes(state))
    if has_branches or not any(map(is_traced, jax.tree.leaves(coded))):
        updates, new = run(coded)
        headers = headers_of(new)
        if has_branches:  # An array may have passed through untouched.
            headers = {i: codes.with_marks(header, new[i]) for i, header in headers.items()}
    else:
        updates, new, headers = _with_headers(jax.jit(run), headers_of, coded)

    order, indices = LeafOrder(), treedef.unflatten(range(len(stored)))
    for owner, owned in enumerate(ownership.owned_leaves(step.tree(updates), state, indices)):
        own = [i for i in owned if i in coded]
        if updates[owner] is None:
            for i in own:
                new[i] = coded[i]
        elif own:
            # The update reads the old codes. Unless it is stored first, the CPU copies them all.
            updates[owner], waiting = order.hold(updates[owner])
            for i in own:
                header = devices.resharded_like(headers[i], coded[i].header)
                new[i] = codes.encode(new[i], header, Seeds.of(seeds, i), waiting, bits=bits[i])
                order.done(*new[i].codes.values())
    return updates, treedef.unflatten(new)


def _with_headers(
    run: Any, headers_of: Callable[..., Tree], coded: Tree
) -> tuple[Leaves, Leaves, Tree]:
    """Headers take one pass over the new values, and codes a second.

    Between the two, the GPU compiler stores the values in float32. Behind a barrier it does not
    see that they are the same, and computes them twice from the codes, which moves far less.
    """
    updates, new = run(coded)
    if run.trace(coded).jaxpr.effects:  # Such as printing, which must happen once.
        return updates, new, headers_of(new)

    def on_gpu() -> Tree:
        again = lax.optimization_barrier(coded)
        return headers_of(run(again)[1])

    headers = platforms.tuned(cuda=on_gpu, rocm=on_gpu, default=lambda: headers_of(new))
    return updates, new, headers
