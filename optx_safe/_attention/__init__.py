"""Finding attention in the forward program of a loss, and running it in a kernel or in blocks.

```text
rewriting    goes through the program and its bodies, and replaces what it can
finding      follows products to a softmax and on to values, with `layouts` for their axes
look_alikes  says what has kept something from being attention
scoring      what a model does to its scores: factors, caps, masks and biases
idioms       those of them that mean something simpler, such as a subtracted maximum
constants    what is known of those while tracing; `masks` reads them as a band and a bias
site         one attention that is to be replaced, with `axes` for the role of each axis
ways         tries `in_a_kernel` and then `in_blocks`. Each may give a `refusal`
kernels      calls a kernel, and keeps rows with no key from it; `cudnn` is NVIDIA's
on_a_mesh    runs a kernel inside each shard of rows and heads
pairs        which pairs of blocks a mask leaves, with `block_operands` for one pair's mask
blocks       the loop over those pairs, forward and backward
```
"""
