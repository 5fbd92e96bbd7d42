"""An attention runs in a kernel if it can, or else in blocks, or else as it is written."""

from typing import NamedTuple

from optx_safe._attention import axes, cudnn, in_a_kernel, in_blocks
from optx_safe._attention.axes import Roles
from optx_safe._attention.kernels import Kernel
from optx_safe._attention.look_alikes import LookAlike
from optx_safe._attention.refusal import RefusedError
from optx_safe._attention.site import Site
from optx_safe._ir.program import Var

AS_WRITTEN = "as written"


class Summary(NamedTuple):
    what: str
    how: str
    why: str = ""  # Why it is not in a kernel.


def write(site: Site, kernel: Kernel | None) -> tuple[Var | None, Summary]:
    """The new result, if there is one."""
    if axes.is_split_across_devices(site.attention, site.roles):
        return None, left(site.roles, "the mesh splits more than whole rows and heads")
    if site.has_a_second_product:
        return None, left(site.roles, "a second product goes into its scores")
    reasons = []
    for way in (lambda: in_a_kernel.write(site, kernel), lambda: in_blocks.write(site)):
        try:
            result, how = way()
        except RefusedError as refusal:
            reasons.append(str(refusal))
        else:
            return result, Summary(_size(site.roles.matrices, *site.roles.lengths), how, *reasons)
    return None, left(site.roles, ", and ".join(reasons))


def left(roles: Roles, why: str) -> Summary:
    return Summary(_size(roles.matrices, *roles.lengths), AS_WRITTEN, why)


def of_a_look_alike(look_alike: LookAlike) -> Summary | None:
    """A small one is more likely a router than attention."""
    (scores,) = look_alike.scoring.outputs
    *_, shorter, longer = 1, 1, *sorted(scores.shape)
    if shorter < cudnn.SHORTEST:
        return None
    why = f"its `{look_alike.obstacle}` is no part of plain attention, as with dropout or sinks"
    return Summary(_size(scores.size // shorter // longer, shorter, longer), AS_WRITTEN, why)


def _size(matrices: int, queries: int, keys: int) -> str:
    return f"{matrices:,} x {queries:,} queries x {keys:,} keys"
