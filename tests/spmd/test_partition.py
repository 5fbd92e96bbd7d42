"""Programs on shards give what they give on whole arrays, however those are split."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax

from optx_safe._ir.program import Program, all_ops
from optx_safe._ir.tracing import trace
from optx_safe._ir.verify import verify
from optx_safe._spmd import moves, running
from optx_safe._spmd.choosing import Operand
from optx_safe._spmd.partition import partitioned
from optx_safe._spmd.splits import NotPartitionedError, Split
from tests.helpers import assert_close, quick, random_like
from tests.spmd.meshes import mesh_of

MESH = mesh_of(a=2, b=2)
SPECS = [
    P(),
    *(P(*own) for own in itertools.permutations([None, "a", "b"], 2)),
    *(P(*[None] * axis, names) for axis in (0, 1) for names in (("a", "b"), ("b", "a"))),
]
X, Y = random_like([jnp.zeros((72, 72))] * 2, 0)
IDS = np.random.default_rng(0).integers(0, 72, (72, 2)).astype("int32")
KEY = np.uint32([1, 2])


def on_shards(function, specs, wanted=None):
    """The program of one device for `function(X, Y)`, and the specs of its ends."""
    whole, _ = trace(function, X, Y)
    whole = Program(whole.inputs, whole.ops, whole.outputs)

    def partition():
        inputs = [Operand(Split.of(spec, X.shape), not i) for i, spec in enumerate(specs)]
        goals = [
            wanted and Split.of(wanted, x.shape) if len(x.shape) > 1 else None
            for x in whole.outputs
        ]
        program, splits = partitioned(whole, inputs, goals, inputs[0].split.used[:1])
        verify(program)
        return program, [split.spec for split in splits]

    return running.inside(MESH, partition)


def results(function, specs, wanted):
    program, outputs = on_shards(function, specs, wanted)
    ends = dict(zip([*program.outputs, *program.inputs], [*outputs, *specs], strict=True))
    return running.run(MESH, program, ends, (X, Y))


def layers(x, y):
    def layer(carry, w):
        carry = jnp.tanh(carry * w[0] + w[1] + carry @ y / 9)
        return carry, carry.sum(0)

    carry, sums = lax.scan(layer, x, y[:8].reshape(4, 2, 72))
    return carry + sums[-1]


def pooled(x, y):
    images, kernels = x.reshape(8, 9, 9, 8), y[:8].reshape(3, 3, 8, 8)
    features = lax.conv_general_dilated(
        images, kernels, (1, 1), "SAME", None, None, ("NHWC", "HWIO", "NHWC")
    )
    each = lax.conv_general_dilated(
        features, kernels[:, :, :1], (1, 1), "SAME", None, None, ("NHWC", "HWIO", "NHWC"), 8
    )
    return lax.reduce_window(each, -jnp.inf, lax.max, (1, 3, 3, 1), (1, 3, 3, 1), "VALID") / 30


def mapped(x, y):
    def body(x, y):
        total = lax.psum(x.sum(0), "a")
        return x * lax.axis_index("a") + total / 9 + lax.all_gather(y, "b", tiled=True)[:36]

    return jax.shard_map(body, mesh=MESH, in_specs=(P("a"), P("b")), out_specs=P("a", "b"))(x, y)


def gradient(function):
    return jax.grad(lambda x, y: jnp.sin(function(x, y)).mean(), (0, 1))


DIFFERENTIATED = {
    "products": lambda x, y: jnp.tanh(x @ y / 9) @ y.T + x @ x.T / 9,
    "a softmax": lambda x, y: jax.nn.softmax(x + y, 0) + jax.nn.softmax(x * y, 1),
    "reshapes": lambda x, y: (x.reshape(8, 9, 6, 12).swapaxes(0, 2).ravel() * y.ravel()).reshape(
        4, -1
    ),
    "windows": lambda x, y: jnp.concatenate(
        [jnp.pad(x[:, 1:], ((0, 0), (1, 0))), y[::-1].cumsum(0) / 9]
    ),
    "a lookup": lambda x, y: y[IDS].sum(1) * x + x[IDS[:, 0], IDS[:, 1]],
    "a lookup out of range": lambda x, y: (
        y.at[2 * IDS - 30].get(mode="fill", fill_value=3)[:, 0] * x
    ),
    "picks": lambda x, y: jnp.take_along_axis(x * y, x.argmax(1, keepdims=True), 1),
    "a scan": layers,
    "a conditional": lambda x, y: lax.cond(x.sum() > 0, jnp.add, lambda x, y: x @ y / 9, x, y),
    "constraints": lambda x, y: (
        lax.with_sharding_constraint(x @ y / 9, jax.NamedSharding(MESH, P("b", P.UNCONSTRAINED)))
        * y
    ),
    "convolutions": pooled,
    "experts": lambda x, y: lax.ragged_dot(x, y.reshape(4, 72, 18), jnp.int32([9, 0, 40, 23])) / 9,
    "a shard_map": mapped,
}
FUNCTIONS = {name: gradient(function) for name, function in DIFFERENTIATED.items()} | {
    "reductions": lambda x, y: (
        (x > 3).any(0),
        (x < 3).all(),
        x.min(1),
        (1 + y / 99).prod(0),
        y.argmin(0),
    ),
    "a mask": lambda x, y: jnp.tril(x) + jnp.eye(72) * y + jnp.arange(72.0)[:, None],
    "sorting": lambda x, y: (jnp.sort(x, 0), *lax.top_k(y, 3)),
    "a while": lambda x, y: lax.while_loop(
        lambda c: c.max() < 99, lambda c: 2 * c + abs(x @ y), 0 * x
    ),
    "random bits": lambda x, y: [
        jax.random.bits(KEY, x.shape, kind) // 2 * (x > y) for kind in ("uint8", "uint32")
    ],
    "a key for each row": lambda x, y: jax.vmap(
        lambda i, row: (
            jax.random.bernoulli(jax.random.fold_in(jax.random.key(0), i), 0.5, row.shape) * row
        )
    )(x.argmax(1), y),
    "bits of floats": lambda x, y: lax.bitcast_convert_type(x, "uint8") // 2 * (y > 0)[..., None],
}


@pytest.mark.parametrize("seed", quick(range(4), 0))
@pytest.mark.parametrize("name", FUNCTIONS)
def test_any_splits_give_the_result_of_whole_arrays(name, seed):
    rng = np.random.default_rng([seed, *name.encode()])
    *specs, wanted = (SPECS[i] for i in rng.integers(1, len(SPECS), 3))
    found = results(FUNCTIONS[name], specs, wanted if seed % 2 else None)
    assert_close(list(found), jax.tree.leaves(jax.jit(FUNCTIONS[name])(X, Y)), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("old", quick(SPECS, P("a", "b")), ids=str)
def test_any_split_leads_to_any_other(old):
    """Also from a sum that is pending over the other axes, and by way of one."""

    def moved(shard, *splits):
        for pair in itertools.pairwise(splits):
            for move, _ in moves._moves(*pair):
                shard = move(shard)
        return shard

    def every(shard):
        start, goals = Split.of(old, X.shape), [Split.of(new, X.shape) for new in SPECS]
        pending = start.unreduced_over("ab")
        copies = 4 // 2 ** len(start.used)
        return [
            [
                moved(shard, start, goal),
                moved(shard / copies, pending, goal),
                moved(shard, start, goal.unreduced_over("ab"), goal),
            ]
            for goal in goals
        ]

    mapped = jax.shard_map(every, mesh=MESH, in_specs=old, out_specs=SPECS, check_vma=False)
    for found in jax.tree.leaves(jax.jit(mapped)(X)):
        np.testing.assert_array_equal(found, X)


def collectives_in(function, *specs, wanted=None):
    names = (op.name for op in all_ops(on_shards(function, specs, wanted)[0]))
    return [name for name in names if name.startswith(("all_", "psum", "reduce_scatter"))]


def test_a_weight_gives_way_to_the_batch_and_its_gradient_is_scattered():
    of_the_weight = jax.grad(lambda x, w: jnp.sin(x @ w).sum(), 1)
    found = collectives_in(of_the_weight, P("a"), P("a"), wanted=P("a"))
    assert found == ["all_gather", "reduce_scatter"]


def test_what_is_made_from_nothing_is_made_in_shards():
    def masked(x, y):
        return jnp.tril(x) * jax.random.uniform(KEY, x.shape) + jnp.ones_like(y)

    program, _ = on_shards(masked, [P("a", "b")] * 2)
    assert max(var.size for op in all_ops(program) for var in op.outputs) == X.size // 4


def test_an_operation_that_needs_an_axis_whole_gets_another_split_and_not_all():
    assert collectives_in(lambda x, y: jnp.sort(x, 0), P("a"), P()) == ["all_to_all"]


def test_a_loop_gets_a_weight_that_all_its_turns_read_already_gathered():
    def repeated(x, w):
        return lax.fori_loop(0, 5, lambda _, x: x @ w, x)

    program, _ = on_shards(repeated, [P("a"), P("a")])
    assert [op.name for op in program.ops] == ["all_gather", "scan"]
    assert collectives_in(repeated, P("a"), P("a")) == ["all_gather"]


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x, y: jnp.fft.fft(x), "`fft` has no rule"),
        (lambda x, y: jax.debug.print("{}", x.sum()) or y, "a print"),
        (lambda x, y: jax.new_ref(x)[...], "`Ref`"),
    ],
)
def test_what_it_cannot_split_is_refused_with_the_reason(function, reason):
    with pytest.raises(NotPartitionedError, match=reason):
        on_shards(function, [P("a"), P()])
