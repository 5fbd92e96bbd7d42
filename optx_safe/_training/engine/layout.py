"""When and how each weight is stepped, given the pieces of the loss and the optimizer's leaves."""

from optx_safe._ir import flow
from optx_safe._ir.program import Var, scan_counts
from optx_safe._ir.slicing import WHOLE
from optx_safe._training.engine.pieces import Piece, Pieces, Stack
from optx_safe._training.engine.updates import Updates

# A leaf is large if it has at least so many weights, and this share of them all.
_LARGE, _LARGE_SHARE = 2**20, 1 / 50


class Layout:
    """It decides from types alone.

    Attributes:
        users: For each weight that gets a gradient, the pieces that give it one, in order.
        layered: The axis of layers, for each weight that only one stack reads, layer by layer.
        stepped_by_layer: Those of them whose optimizer treats each layer alone.
        differentiated_pieces: Those before the last that have a backward pass.
    """

    def __init__(self, loss: Pieces, updates: Updates) -> None:
        self.loss, self.updates = loss, updates
        self._all_weights = sum(var.size for var in updates.weights.values())
        self.users: dict[Var, list[Piece]] = {}
        for piece in loss.pieces:
            for weight in piece.weights:
                self.users.setdefault(weight, []).append(piece)

        self.layered: dict[Var, int] = {}
        for weight, (piece, *others) in self.users.items():
            axes = [axis for var, axis in piece.needs if var is weight]
            if isinstance(piece, Stack) and not others and len(axes) == 1 and axes != [WHOLE]:
                self.layered[weight] = axes[0]
        self.stepped_by_layer = {
            var for var, axis in self.layered.items() if updates.leaves[var].treats_rows_alone(axis)
        }
        self.differentiated_pieces = [
            piece
            for piece in loss.pieces[:-1]
            if not loss.roles.differentiable.isdisjoint(piece.outputs)
        ]

    def is_shared(self, weight: Var) -> bool:
        return len(self.users[weight]) > 1

    def has_a_cotangent(self, var: Var) -> bool:
        return var in self.loss.roles.activations and var in self.loss.roles.differentiable

    def is_stepped_in_blocks(self, weight: Var) -> bool:
        is_large = weight.size >= max(_LARGE, _LARGE_SHARE * self._all_weights)
        # On a mesh, a block of rows could be on other devices.
        on_one_device = weight.aval.sharding.mesh.size <= 1
        return is_large and on_one_device and self.updates.leaves[weight].treats_rows_alone(0)

    def differentiable_in(self, stack: Stack) -> set[Var]:
        """The activations that `stack` reads, and its carries, if a gradient flows through them."""
        scan, roles = stack.ops[0], self.loss.roles
        constants, _ = scan_counts(scan)
        useful: set[int] = set()
        for output, positions in zip(scan.outputs, flow.dependencies(scan, True), strict=True):
            if output in roles.differentiable:
                useful |= positions
        found = {need.var for need in stack.needs if self.has_a_cotangent(need.var)}
        for i, carry in enumerate(stack.carries):
            sources = [scan.inputs[position] for position in flow.dependencies(scan, True)[i]]
            if constants + i in useful and not roles.differentiable.isdisjoint(sources):
                found.add(carry)
        return found
