"""All that is chosen about a step, as plain data. No decision changes a result."""

from typing import Literal, NamedTuple

from optx_safe._engine.stacks.pairs import Keeping
from optx_safe._engine.tables import Table
from optx_safe._ir.program import Var
from optx_safe._ir.tiling import Sizes

Cuts = frozenset[Var]  # A piece ends with each operation that makes one of these.
# How one task runs: in tiles, or in blocks of a leaf's rows if it is a job, or else whole.
Way = Sizes | Literal["in blocks"] | None


class Form(NamedTuple):
    """How the gradient is rewritten before it is cut."""

    has_stacks: bool = True  # Otherwise each scan stays as JAX has made it.
    keepings: tuple[Keeping, ...] = ()  # For each pair of loops.
    layer_groups: int | None = None  # Each stack gets about so many turns, of several layers.
    tables: tuple[Table, ...] = ()  # Those whose gradients are computed in blocks.


class Decisions(NamedTuple):
    """With a `Way` for each of its tasks, they make a schedule."""

    form: Form
    cuts: Cuts
    # So many runs of pieces each take one micro-batch at a time. With `None`, each piece does.
    groups: int | None = None
    # The gradients of this piece and of all later ones are held, so that later passes skip them.
    first_held: int | None = None
    held_layers: int = 0  # And those of so many turns of a stack in the piece before.
    kept: frozenset[Var] = frozenset()  # The residuals outside loops that are not computed again.
