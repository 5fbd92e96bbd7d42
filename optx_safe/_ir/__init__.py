"""Traced functions as programs that can be read, rewritten and run. It knows nothing of training.

```text
program       the one form of graph: variables, operations, loops
rules, axes   what each primitive does, in one table
tracing       from a Python function to a program
evaluation    from a program back to JAX, with `turns` for loops and `fences` for tasks
building      writing new programs, with `loops` for their loops
pruning       the part of a program that some results need
rewriting     opening calls, and merging values that are computed twice
slicing       computing a program a few rows at a time; `tiling` does that for its large values
conditionals  keeping large values inside the branches that need them
cost          the bytes and the matrix products that a program needs
printing      a program as text
fingerprint   telling when two programs are the same
outline       a program reduced to what is computed from what, for `_inspection`
call_by_call  running a traced function as separately compiled calls
```
"""
