"""Traced functions as programs that can be read, rewritten and run. It knows nothing of training.

```text
program       the one form of graph: variables, operations, loops, and what is live in it
rules, axes   what each primitive does, in one table
tracing       from a Python function to a program
evaluation    from a program back to JAX, with `turns` for loops and `fences` for tasks
verify        whether a program is well formed
building      writing new programs, with `loops` for their loops
pruning       the part of a program that some results need
rewriting     opening calls, and changing bodies
deferring     taking out all that depends on some values
replays       merging what a checkpoint computes twice
slicing       following an axis through a program; `row_loops` puts what it finds in a loop
tiling        such loops for large values
conditionals  keeping large values inside the branches that need them
reductions    keeping reductions out of the fusions that a CPU gets wrong
windows       taking a slice before the product that makes a large value
picks         a pick's gradient as a select; `operands` swaps those of a weight's gradient
cost/         the bytes and the seconds that a program needs, by the figures in `targets`
contexts      meshes and memory spaces; `platforms` guesses the device
printing      a program as text
fingerprint   telling when two programs are the same
outline       a program reduced to what is computed from what, for `_inspection`
call_by_call  running a traced function as separately compiled calls
```
"""
