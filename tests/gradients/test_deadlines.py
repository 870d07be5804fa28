"""The barriers that make the backward pass wait for weights' gradients and their reductions."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import assert_close
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jaxlayout as jl
from jaxlayout.gradients.passes.deadlines import with_deadlines
from jaxlayout.graph import nodes
from jaxlayout.graph.jaxpr import trace
from jaxlayout.graph.walk import replay

RNG = np.random.default_rng(0)


def unrolled(weights, x):
    return jnp.square(functools.reduce(lambda x, w: x + jnp.tanh(x @ w), weights, x)).mean()


def test_a_reduction_moves_up_to_its_product_and_ends_once_enough_arithmetic_has_passed():
    def backward(x, dy, w):
        dw = x.T @ dy
        for _ in range(5):
            dy = dy @ w
        return dy, nodes.collective(nodes.REDUCE, dw * 2, dw.shape, lambda x: x)

    rows, square = jax.ShapeDtypeStruct((4000, 512), "float32"), jax.ShapeDtypeStruct((512, 512), "float32")
    names = [op.name for op in with_deadlines(trace(backward, rows, rows, square)[0]).ops]
    dot = "dot_general"
    assert names == ["transpose", dot, "mul", nodes.REDUCE, dot, dot, "optimization_barrier", dot, dot, dot]


@pytest.mark.parametrize(("layers", "barriers"), [(3, 0), (14, 13)])
def test_the_gradients_of_many_unrolled_layers_are_awaited(layers, barriers):
    args = [*np.float32(RNG.normal(0, 0.02, (layers, 512, 512))), np.float32(RNG.normal(size=(2, 512)))]
    gradient = jax.grad(lambda weights: unrolled(weights, args[-1]))
    graph = with_deadlines(trace(gradient, args[:-1])[0])
    assert sum(op.name == "optimization_barrier" for op in graph.ops) == barriers
    assert_close(jax.jit(functools.partial(replay, graph))(args[:-1]), jax.jit(gradient)(args[:-1]))


@pytest.mark.gpu
def test_the_gpu_compiler_puts_gradients_off_without_them(monkeypatch):
    """If the peaks are equal, the compiler no longer needs deadlines for unrolled layers."""
    mesh = jl.make_mesh({"data": 2}, topology="h100:2")
    weights = [jax.ShapeDtypeStruct((512, 512), "bfloat16", sharding=NamedSharding(mesh, P()))] * 16
    x = jax.ShapeDtypeStruct((2**16, 512), "bfloat16", sharding=NamedSharding(mesh, P("data")))

    def peak():
        tx = jl.shard_optimizer(optax.sgd(1.0), [w.sharding for w in weights], over="data")
        return jl.report(jax.jit(jl.value_and_grad(unrolled, tx, remat=True)), weights, x).peak_bytes

    ours = peak()
    monkeypatch.setattr("jaxlayout.gradients.passes.deadlines.with_deadlines", lambda graph: graph)
    assert ours < 0.8 * peak()
