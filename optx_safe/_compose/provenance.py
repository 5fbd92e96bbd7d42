"""Which parts of a new state are computed from the weights' values."""

from collections.abc import Callable

import jax

from optx_safe._base.trees import Tree


def depends_on_values(init: Callable[[Tree], Tree], params: Tree) -> set[int]:
    """The indices of those leaves of `init(params)` that more than shapes and dtypes go into."""
    jaxpr = jax.make_jaxpr(init)(params).jaxpr
    reached = {id(variable) for variable in jaxpr.invars}
    for equation in jaxpr.eqns:
        inputs = equation.invars
        if equation.params.get("name") == "sharded_like":
            inputs = inputs[:1]  # This function of ours takes only a layout from the weight.
        if any(id(variable) in reached for variable in inputs):
            reached |= {id(variable) for variable in equation.outvars}
    return {i for i, variable in enumerate(jaxpr.outvars) if id(variable) in reached}
