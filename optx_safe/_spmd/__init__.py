"""From a program on whole arrays to the one that each device of a mesh runs on its shards.

The new program has its collectives as operations. So the engine counts them, and moves them, as it
does any other. Everything here is traced inside a `shard_map` over the whole mesh.

```text
splits       how a value is spread over the devices
moves        the collectives that lead from one split to another
signatures   along which axes each operation can be split
choosing     how to split one operation
propagation  the split of each value, from those of a program's inputs
shards       one operation on its shards
partition    the whole program on its shards
running      from shards back to JAX's arrays
```

Any choice of splits gives the same result, up to rounding. A bad one only moves more data.
"""
