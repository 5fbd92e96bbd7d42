"""From the gradient of one micro-batch and an optimizer's update to the schedule of a whole step.

JAX differentiates the whole loss. The engine only reorders, recomputes and tiles that program.

```text
passes      the order in which the rewrites below are run
gradient    the differentiated loss, with each weight's gradient as a list of terms
fresh_noise gives each micro-batch its own random numbers
wide_sums   makes its sums float32, with `wide_carries` for those that loops carry
on_a_mesh   gives the gradient and the update as each device runs them
ragged      makes a loop of each `ragged_dot`
stacks/     has a scan over layers keep only its carries, and read its weights by rows
tables      computes a large table's gradient in blocks
forward     orders the forward operations
pieces      the forward and the backward work of each piece
update      takes the optimizer's update apart by leaf and by pass; `rows` runs a leaf in turns
decisions   what `_planning` chooses, as data
lowering    from decisions to a schedule
schedule    writes the tasks of a step, with `micro_batches`, `layers` and `sums` for their parts
```
"""
