"""What is read from a Pallas call's grid and blocks, against the call itself in Pallas's interpreter."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.experimental.pallas.ops.tpu import splash_attention as splash

from jaxlayout.graph.analysis.arithmetic import flops
from jaxlayout.graph.jaxpr import trace
from jaxlayout.graph.primitives import resized
from jaxlayout.graph.rules import rule
from jaxlayout.graph.walk import walk

X = np.random.default_rng(0).normal(size=(8, 6, 4)).astype("float32")
ROW = pl.BlockSpec((None, 6, 4), lambda i: (i, 0, 0))


def square(x, y):
    y[...] = x[...] @ x[:4]


def called(body=square, grid=(8,), read=ROW, written=ROW, **options):
    shape = jax.ShapeDtypeStruct(X.shape, X.dtype)
    return pl.pallas_call(body, shape, grid=grid, in_specs=[read], out_specs=written, interpret=True, **options)


def calls(fn, *args):
    return [op for op, _ in walk(trace(fn, *args)[0]) if op.name == "pallas_call"]


def numbered(x, y):
    y[...] = x[...] + pl.program_id(0)


def running(x, y, total):
    total[...] += x[...]
    y[...] = total[...]


def test_a_call_on_some_blocks_gives_those_blocks():
    tile = pl.BlockSpec((2, 3, 4), lambda j, i: (i, j, 0))
    fn = called(
        numbered, (2, 4), tile, tile, cost_estimate=pl.CostEstimate(flops=800, transcendentals=0, bytes_accessed=8)
    )
    (op,) = calls(fn, X)
    assert (rule(op).inputs, rule(op).outputs, rule(op).sizes) == (((0, None, None),), ((0, None, None),), (4,))
    rows = np.array([2, 3, 6, 7])
    piece = jax.jit(lambda x: resized(op, [x], [x.shape])[0])
    np.testing.assert_array_equal(piece(X[rows]), fn(X)[rows])
    assert flops(calls(piece, X[rows])[0]) == 400


def test_the_dimension_of_a_vmap_is_apart_whatever_the_kernel_does():
    (op,) = calls(jax.vmap(called(numbered)), np.stack([X] * 3))
    assert rule(op).sizes == (3,)
    np.testing.assert_array_equal(resized(op, [X[None]], [(1, *X.shape)])[0][0], called(numbered)(X))


@pytest.mark.parametrize(
    "options",
    [
        {"body": numbered},
        {"read": pl.BlockSpec((None, 6, 4), lambda i: (7 - i, 0, 0))},
        {"written": pl.BlockSpec((None, 6, 4), lambda i: (0, 0, 0))},
        {"grid": (4,)},
        {"body": running, "scratch_shapes": [pltpu.VMEM((6, 4), jnp.float32)]},
        {"read": pl.BlockSpec((None, 6, 4), lambda i: (0, 0, 0)), "input_output_aliases": {0: 0}},
    ],
)
def test_steps_that_may_mix_are_no_factor(options):
    (op,) = calls(called(**options), X)
    assert rule(op).sizes == ()


def test_arithmetic_is_the_bodys_at_every_step():
    def sweep(x, y):
        def add(i, total):
            return total + x[pl.ds(2 * i, 2)] @ jnp.ones((4, 4))

        y[:2] = jax.lax.fori_loop(0, pl.program_id(0) % 4, add, jnp.zeros((2, 4)))

    assert flops(*calls(called(), X)) == 8 * 2 * 6 * 4 * 4
    assert flops(*calls(called(sweep), X)) == 8 * 3 * 2 * 2 * 4 * 4


def test_splash_attention_keeps_rows_apart_and_its_arithmetic_grows_with_the_square_of_the_sequence():
    def read(tokens):
        blocks = splash.BlockSizes.get_default()
        mask = splash.MultiHeadMask([splash.FullMask((tokens, tokens))] * 2)
        attention = jax.vmap(splash.make_splash_mha_single_device(mask, block_sizes=blocks))
        q = jax.ShapeDtypeStruct((6, 2, tokens, 128), "bfloat16")
        return calls(jax.grad(lambda q: attention(q, q, q).astype("float32").sum()), q)

    short, long = read(256), read(512)
    assert len(short) == 3
    for op in short:
        rows = rule(op).outputs[-1][0]
        assert rule(op).sizes[rows] == 6
        assert all(own[0] == rows for own, x in zip(rule(op).inputs, op.inputs, strict=True) if x.shape[0] == 6)
    assert flops(short[0]) == pytest.approx(2 * 2 * 6 * 2 * 256**2 * 128, rel=0.1)
    assert sum(map(flops, long)) == pytest.approx(4 * sum(map(flops, short)), rel=0.1)
