"""The engine of `train_step`: a compiler pass from a loss and an optimizer to a lean step.

```text
roles      what each value of the traced loss is
stacks     which scans run over layers
ordering   the loss's operations, in the order in which they meet the weights
cutting    where to cut them
pieces     what each piece reads and hands on
updates    the traced optimizer, one leaf at a time
layout     when and how each weight is stepped
passes     one piece, forward or backward, over the micro-batches
layers     the same for a stack, one layer at a time
stepping   one leaf's step, written only if it is finite
schedule   the whole step, as one call after another
plan       the report of all this
```
"""
