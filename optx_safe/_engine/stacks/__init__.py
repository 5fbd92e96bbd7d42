"""Rewriting each scan over stacked layers, so that it can be run one layer at a time.

JAX turns such a scan into a pair. The forward one stacks every layer's residuals, and the backward
one reads them and stacks every layer's gradient. Here both read their weights by rows, on whichever
axis holds the layers, and the backward one hands out its gradients in the same way. The forward one
keeps its carries and the residuals that a plan names. The backward one computes the others again.
"""
