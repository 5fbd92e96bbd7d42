"""Which values XLA is expected to write to memory."""

from optx_safe._base.dtypes import is_trainable
from optx_safe._ir.cost.products import work
from optx_safe._ir.platforms import platform_of
from optx_safe._ir.program import Op, Program, Var, once_for_each_program
from optx_safe._ir.rules import rule_of


@once_for_each_program
def stored(program: Program) -> frozenset[Var]:
    """The values that XLA is expected to write to memory, and not to fuse into their readers."""
    stored = set(program.outputs)
    # Where there is no product, as in an update, a GPU computes a value again for each reader.
    repeats = platform_of(program.inputs) != "cpu" and not work(program).flops
    for op in program.ops:
        rule = rule_of(op)
        for var in op.outputs:
            readers = program.readers.get(var, ())
            is_cheap = rule.is_layout or all(x.size < var.size for x in op.inputs)
            is_repeated = repeats or is_cheap or not is_trainable(var.dtype)
            is_fused = rule.fuses and all(_fuses(op, reader) for reader in readers)
            if not is_fused or (len(set(readers)) > 1 and not is_repeated):
                stored.add(var)
    return frozenset(stored)


def _fuses(maker: Op, reader: Op) -> bool:
    if reader.name == "dot_general":
        return maker.name == "transpose" and len(maker.inputs[0].shape) == 2
    if rule_of(reader).reduction:  # A CPU hands it to a library, which reads from memory.
        return platform_of(reader.inputs) != "cpu"
    return rule_of(reader).fuses or reader.name in ("reduce", "accumulate")


def buffers_of(op: Op, program: Program) -> set[Var]:
    behind = _behind(program)
    return set(op.outputs).union(*(behind.get(var, (var,)) for var in op.inputs))


@once_for_each_program
def _behind(program: Program) -> dict[Var, frozenset[Var]]:
    """For each fused value, the stored ones that it is computed from."""
    written, found = stored(program), {}
    for op in program.ops:
        for var in op.outputs:
            if var not in written:
                found[var] = frozenset().union(*(found.get(x, (x,)) for x in op.inputs))
    return found
