"""``kernel`` computes what its function does, wherever it is called."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_close, mesh_of
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jaxlayout as jl
from jaxlayout.graph.analysis.arithmetic import flops, graph_flops
from jaxlayout.graph.jaxpr import trace
from jaxlayout.graph.primitives import resized
from jaxlayout.graph.rules import rule
from jaxlayout.graph.walk import walk

X, W = (np.random.default_rng(0).normal(size=shape).astype("float32") for shape in [(8, 3, 4), (4, 5)])


def layer(x, weights, scale=1.0):
    y = jnp.tanh(scale * x @ weights["w"])
    return {"best": y.argmax(-1), "total": jnp.square(y).sum(0), "y": y}


DECLARED = jl.kernel(layer, "b t _, ... -> b t, t _, b t _")


def loss(fn):
    def value(x, w):
        out = fn(x, {"w": w}, scale=0.5)
        return jnp.sin(out["total"]).sum() + (out["y"] * out["best"][..., None]).sum()

    return value


TRANSFORMS = {
    "eager": lambda fn: fn,
    "grad": lambda fn: jax.jit(jax.grad(fn, (0, 1))),
    "second derivative": lambda fn: jax.jit(jax.grad(lambda x, w: jnp.square(jax.grad(fn)(x, w)).sum(), 1)),
    "vmap": lambda fn: jax.jit(lambda x, w: jax.vmap(jax.grad(fn, 1), (1, None))(jnp.stack([x, -x], 1), w)),
    "checkpoint": lambda fn: jax.jit(jax.grad(jax.checkpoint(fn))),
    "shard_map": lambda fn: jax.jit(
        jax.grad(
            jax.shard_map(
                lambda *xs: jax.lax.psum(fn(*xs), "x"), mesh=mesh_of(x=2), in_specs=(P("x"), P()), out_specs=P()
            ),
            1,
        )
    ),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_it_computes_the_same(name):
    assert_close(*(TRANSFORMS[name](loss(fn))(X, W) for fn in (DECLARED, layer)), atol=1e-4)


def test_on_explicit_axes_a_result_is_split_as_its_names_are():
    mesh = mesh_of(explicit=True, x=2)
    flip = jl.kernel(lambda x: jnp.sort(x, 1).T, "b _ -> _ b")
    with jax.set_mesh(mesh):
        x = jax.device_put(X[:, 0], NamedSharding(mesh, P("x")))
        y, grad = jax.jit(lambda x: (flip(x), jax.grad(lambda x: jnp.square(flip(x)).sum())(x)))(x)
    assert y.sharding.spec == P(None, "x")
    assert_close((y, grad), (np.sort(X[:, 0], 1).T, 2 * X[:, 0]))


def test_a_shared_operands_gradient_is_summed_over_the_pieces():
    dense = jl.kernel(jnp.matmul, "b t _, ... -> b t _")
    graph, _ = trace(lambda x, w, g: jax.vjp(dense, x, w)[1](g), X, W, X @ W)
    *_, of_x, of_w = (op for op, _ in walk(graph) if not op.bodies)
    assert (rule(of_x).reduction_factors, rule(of_w).reduction_factors) == (set(), {0, 1})
    halves = [resized(of_w, [X[i::2], W, X[i::2] @ W], [W.shape])[0] for i in (0, 1)]
    assert_close(sum(halves), np.einsum("bti,btj->ij", X, X @ W), atol=1e-4)
    assert graph_flops(graph) == 3 * 2 * X.size * 5


@pytest.mark.parametrize("count", [960, lambda x, w: 2 * np.prod(x) * w[1], None])
def test_arithmetic_follows_the_piece(count):
    dense = jl.kernel(jnp.matmul, "b t _, ... -> b t _", count)
    (op,) = trace(dense, X, W)[0].ops
    assert flops(op) == 960
    assert graph_flops(trace(lambda x: resized(op, [x, W], [(2, 3, 5)]), X[:2])[0]) == 240
    assert graph_flops(trace(jax.vmap(dense, (0, None)), np.stack([X] * 3), W)[0]) == 3 * 960


@pytest.mark.parametrize(
    ("signature", "message"),
    [
        ("b t _, ...", "one arrow"),
        ("b t*2 _, ... -> ...", 'the word "t*2"'),
        ("b b _, ... -> ...", '"b" twice'),
        ("b t _, ... -> b t n", 'no operand has "n"'),
        ("b t _ -> b t _", "describes 1 operand(s), but the kernel has 2"),
        ("b t, ... -> b t _", "operand 0 has shape (8, 3, 4), but the signature gives it 2"),
        ("b t _, ... -> b t _ _ ...", "result 0 has shape (8, 3, 5)"),
        ("b t _, b _ -> b t _", '"b" has size 8 in dimension 0 of operand 0, but 4 in dimension 0 of operand 1'),
        ("b t d, ... -> b t d", "but 5 in dimension 2 of result 0"),
    ],
)
def test_a_wrong_signature_is_refused(signature, message):
    with pytest.raises(jl.LayoutError, match=re.escape(message)):
        jl.kernel(jnp.matmul, signature)(X, W)


def test_other_bad_input_is_refused():
    with pytest.raises(jl.LayoutError, match="closes over a traced array"):
        jax.jit(lambda w: jl.kernel(lambda x: x @ w, "b ... -> b ...")(X))(W)
    with pytest.raises(jl.LayoutError, match="must be arrays, not 'same'"):
        jl.kernel(jnp.convolve, "_, _, -> _")(X[0, 0], X[0, 0], "same")
    with pytest.raises(jl.LayoutError, match="flops must be a number"):
        jl.kernel(jnp.sin, "b -> b", flops=-1)


@pytest.mark.parametrize(
    ("fn", "signature", "message"),
    [
        (jnp.sin, "b _ _ -> _ _ _", "its shape is (8, 3, 4) on the whole and (2, 3, 4) on a piece"),
        (lambda x: x.reshape(24, 4).reshape(x.shape), "b _ _ -> b _ _", "fails on a piece of its operands"),
    ],
)
def test_a_function_that_does_not_suit_a_piece_is_refused(fn, signature, message):
    graph, _ = trace(jl.kernel(fn, signature), X)
    (op,) = (op for op, _ in walk(graph) if not op.bodies)
    with pytest.raises(jl.LayoutError, match=re.escape(message)):
        resized(op, [X[:2]], [X[:2].shape])


def test_a_function_with_a_shard_map_is_refused():
    mapped = jax.shard_map(jnp.sin, mesh=mesh_of(data=4), in_specs=P("data"), out_specs=P("data"))
    with pytest.raises(jl.LayoutError, match="has a shard_map"):
        jl.kernel(mapped, "b ... -> b ...")(X)
