"""Meshes of the tests' four devices, and what a compiled program sends between them."""

import re
from typing import NamedTuple

import jax
import numpy as np
from jax import P

from benchmarks import clock

KINDS = "Auto", "Explicit"


def mesh_of(kind="Auto", **sizes):
    kinds = (getattr(jax.sharding.AxisType, kind),) * len(sizes)
    return jax.make_mesh(tuple(sizes.values()), tuple(sizes), kinds)


def shardings_of(tree):
    """An array that is on no mesh yet is to be on all devices."""
    return jax.tree.map(lambda x: getattr(x.sharding, "spec", P()), tree)


class Collective(NamedTuple):
    name: str
    shape: tuple[int, ...]  # Of its result, on one device.
    dtype: str
    times: int  # In a step.

    @property
    def size(self):
        return int(np.prod(self.shape))


def collectives(compiled):
    """With one entry for each array of a combined one."""
    bodies = clock._bodies(compiled.as_text())

    def inside(name, times):
        for own in bodies[name].values():
            called = re.findall(clock._NAME, own.attributes.partition("metadata=")[0])
            turns = int(own.attribute(r'"known_trip_count":\{"n":"(\d+)"') or 1)
            if own.operation.startswith(clock._COLLECTIVES):
                for dtype, shape in re.findall(r"(\w+)\[([\d,]*)\]", own.type):
                    yield Collective(own.operation, tuple(clock._numbers(shape)), dtype, times)
            for body in filter(bodies.__contains__, called):
                yield from inside(body, times * turns)

    return list(inside("ENTRY", 1))


def sent(found, name=""):
    """The elements in the results of those collectives that have this in their name."""
    return sum(own.times * own.size for own in found if name in own.name)
