"""Choosing the fastest schedule that fits, by what `_ir.cost` says of each.

```text
budget     what `memory` means on this device
search     tries some ways to start, and climbs a ladder from each
starts     the lean decisions from which ladders start, with their `cuts` and their `blocks`
ladders    from a start to ever faster decisions, by the seconds that each byte saves
residuals  which residuals are worth keeping, at each price of a byte
drafts     the cost of some decisions, and the best way to run each of their tasks
```

No start and no ladder depends on the budget. So more memory only adds to the plans that fit.
"""
