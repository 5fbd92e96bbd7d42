"""Every question about what another optimizer does. None of the answers goes by a name.

```text
question                              ask                          if it cannot tell
whose is this state?                  ownership.owners             nobody's: it is left alone
which gradients does it expect?       expected_grads.grad_dtypes   the stage checks them itself
does it join steps?                   joins.of_leaves              yes, if it cannot see inside
does it join the rows of a leaf?      joins.between_rows           yes, if it cannot see inside
what must stay wide?                  must_stay_wide.by_update     `update` asks again
do keywords reach its windows?        roll_call.windows_reached    no, and a flush is refused
does a schedule count micro-batches?  schedules.too_fast           no finding
what do a few steps show?             dry_run.run                  `audit` says so
```

The first two read the state. The last runs the optimizer. The roll call traces it with a keyword,
and the rest read one `TracedUpdate`.
"""
