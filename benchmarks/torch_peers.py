"""PyTorch's optimizers on the same work, if PyTorch is installed."""

import importlib
import importlib.util
from typing import Any

from benchmarks.timing import WINDOW, Runner, Shapes

INSTALLED = importlib.util.find_spec("torch") is not None


def runners(shapes: Shapes) -> dict[str, Runner]:
    if not INSTALLED:
        return {}
    torch = importlib.import_module("torch")

    def runner(optimizer: Any, compiled: bool = False, **settings: Any) -> Runner:
        params = [torch.randn(shape, requires_grad=True) for shape in shapes]
        for param in params:
            param.grad = 0.01 * torch.randn_like(param)
        step = optimizer(params, **settings).step
        if compiled:
            step()  # Creates the state, so that the compiled step need not.
            step = torch.compile(step)
        return _repeated(step, WINDOW)

    return {
        "PyTorch Adadelta, eager": runner(torch.optim.Adadelta),
        "PyTorch Adadelta, compiled": runner(torch.optim.Adadelta, compiled=True),
        "PyTorch momentum SGD, fused": runner(torch.optim.SGD, lr=0.1, momentum=0.9, fused=True),
    }


def sparse_adam(shape: tuple[int, int], indices: Any, values: Any) -> Runner:
    torch = importlib.import_module("torch")
    table = torch.ones(shape, requires_grad=True)
    table.grad = torch.sparse_coo_tensor(indices[None], values, shape, check_invariants=True)
    return _repeated(torch.optim.SparseAdam([table]).step, 200)


def _repeated(step: Any, times: int) -> Runner:
    def run() -> int:
        for _ in range(times):
            step()
        return times

    return run
