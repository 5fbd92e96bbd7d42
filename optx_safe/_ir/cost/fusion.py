"""Which values XLA is expected to write to memory, and which it computes inside their readers."""

import math
from collections.abc import Iterable, Mapping, Sequence

import jax

from optx_safe._base.dtypes import FLOAT32, is_trainable
from optx_safe._ir.cost.products import flops
from optx_safe._ir.loops import bodies_of
from optx_safe._ir.platforms import branch_for, depends_on_the_platform, platform_of
from optx_safe._ir.program import Op, Program, Rows, Var, once_for_each_program
from optx_safe._ir.rewriting import Inliner, is_call
from optx_safe._ir.rules import rule_of
from optx_safe._ir.targets import Target, target_of

COPY_OF_ROWS = "copy_of_rows"
_PASSES = 1.5  # Over a value that is stored for two readers, for each of them.


def device_bytes(var: Var) -> int:
    """On one device of an explicit mesh."""
    if var.is_on_the_host:
        return 0
    if not var.nbytes or var.is_ref:
        return var.nbytes
    sharding = var.aval.sharding
    if sharding.mesh.explicit_axes:
        spec = sharding.spec.update(unreduced=frozenset(), reduced=frozenset())
        return var.nbytes // math.prod(sharding.mesh.shape[x] for x in jax.tree.leaves(tuple(spec)))
    return var.nbytes


@once_for_each_program
def as_compiled(program: Program) -> Program:
    """With its calls opened, and with only this platform's branches."""
    if not any(is_call(op) or depends_on_the_platform(op) for op in program.ops):
        return program
    return _OnOnePlatform(platform_of(program.inputs)).rewritten(program)


class _OnOnePlatform(Inliner):
    def __init__(self, platform: str) -> None:
        super().__init__()
        self._platform = platform

    def expand(self, op: Op) -> Sequence[Var]:
        if body := branch_for(op, self._platform):
            return self.inline(body, op.inputs[1:])
        return super().expand(op)


def turns_of(op: Op) -> list[Program]:
    """The bodies of a loop, with an operation for each copy of some rows in or out."""
    assert op.loop is not None
    found = []
    for program, body in zip(op.bodies, bodies_of(op), strict=True):
        read = frozenset(port.inner for port in body.ins if port.rows)
        hows = tuple((out.inner, isinstance(out.how, Rows)) for out in body.outs)
        found.append(_with_copies(program, read, hows))
    return found


@once_for_each_program
def _with_copies(body: Program, read: frozenset[Var], hows: Sequence[tuple[Var, bool]]) -> Program:
    """Rows are taken when they are first needed, and written back at once."""
    inputs = [var.fresh() if var in read else var for var in body.inputs]
    taking = {var: Op(COPY_OF_ROWS, [], [var]) for var in body.inputs if var in read}
    writing = {var: Op(COPY_OF_ROWS, [var], []) for var, is_by_rows in hows if is_by_rows}
    results = [var for var, is_by_rows in hows if not is_by_rows]
    if target_of(body.inputs).holds_all_rows:
        ops = [*taking.values(), *body.ops, *writing.values()]
        return as_compiled(Program(inputs, ops, [*results, *taking]))
    ops = []
    for op in body.ops:
        ops += [taking.pop(var) for var in op.inputs if var in taking]
        ops += [op, *(writing.pop(var) for var in op.outputs if var in writing)]
    ops += [own for var, own in taking.items() if var in writing]
    return as_compiled(Program(inputs, [*ops, *writing.values()], results))


def stored(program: Program) -> frozenset[Var]:
    """The results that get a buffer."""
    return _fused(program)[0]


def buffers_behind(variables: Iterable[Var], program: Program) -> set[Var]:
    """Those that are read to get these values."""
    return _buffers(variables, _fused(program)[1])


def _buffers(variables: Iterable[Var], behind: Mapping[Var, set[Var]]) -> set[Var]:
    return set().union(*(behind.get(var, (var,)) for var in variables if not var.is_literal))


@once_for_each_program
def _fused(program: Program) -> tuple[frozenset[Var], dict[Var, set[Var]]]:
    """The stored results, and for each other one the buffers that it is computed from."""
    found, behind, target = set(program.outputs), {}, target_of(program.inputs)
    for op in program.ops:
        sources = _buffers(op.inputs, behind)
        is_an_alias = _only_renames(op) and op.inputs[0] not in behind
        for var in op.outputs:
            readers = set(program.readers.get(var, ()))
            is_fused = _fuses(op, target) and not _ends_a_kernel(op, target)
            is_fused = is_fused and all(_fuses_into(op, x, target, program) for x in readers)
            if is_fused and len(readers) > 1:
                is_fused = _is_repeated(op, var, sources, program)
            if (is_fused or is_an_alias) and var not in found:
                behind[var] = sources
            else:
                found.add(var)
    return frozenset(found), behind


def _only_renames(op: Op) -> bool:
    return op.name == "squeeze" or (op.name == "reshape" and op.params.get("dimensions") is None)


def _fuses(op: Op, target: Target) -> bool:
    return rule_of(op).fuses or (target.fuses_freely and op.name == "concatenate")


def _ends_a_kernel(op: Op, target: Target) -> bool:
    """A CPU stores what it has spread out with zeros, as each level of an associative scan does."""
    if target.fuses_freely or op.name != "pad":
        return False
    return any(between for _, _, between in op.params["padding_config"])


def _fuses_into(maker: Op, reader: Op, target: Target, program: Program) -> bool:
    if reader.name == "dot_general":
        return maker.name == "transpose" and len(maker.inputs[0].shape) == 2
    if rule_of(reader).reduction:  # A CPU hands it to a library, which reads from memory.
        return target.fuses_freely and (
            bool(flops(program)) or _has_few_rows(reader, target, program)
        )
    return _fuses(reader, target) or reader.name in ("reduce", "accumulate")


def _has_few_rows(reduction: Op, target: Target, program: Program) -> bool:
    size = reduction.inputs[0].size
    is_wide = any(var.size == size and var.dtype == FLOAT32 for var in program.inputs)
    return reduction.outputs[0].size * (8 if is_wide else 1) <= target.cached_rows


def _is_repeated(op: Op, var: Var, sources: Iterable[Var], program: Program) -> bool:
    """Whether each of several readers computes it for itself."""
    is_cheap = rule_of(op).is_layout or all(x.size < var.size for x in op.inputs)
    if is_cheap or not is_trainable(var.dtype):
        return True
    if not target_of(program.inputs).fuses_freely:
        return False
    return not flops(program) or sum(source.nbytes for source in sources) < _PASSES * var.nbytes
