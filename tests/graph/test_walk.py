import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_close, mesh_of
from jax.sharding import PartitionSpec as P

import jaxlayout as jl
from jaxlayout.graph.analysis.dims import NONE, follow_dims
from jaxlayout.graph.jaxpr import MAX_DEPTH, trace
from jaxlayout.graph.walk import downstream, replay, walk


def nested(w, x):
    x, sums = jax.lax.scan(jax.checkpoint(lambda h, m: (jax.nn.relu(h @ m + w[0, 0]), h.sum(0))), x, w, reverse=True)
    x = jax.lax.cond(x.sum() > 0, jnp.sin, jnp.cos, x)
    x = jax.shard_map(lambda x: jax.lax.psum(x, "a"), mesh=mesh_of(a=2), in_specs=P("a"), out_specs=P())(x)
    count = jax.lax.while_loop(lambda c: c < sums.size, lambda c: c + w.size, 0)
    return (x * sums.mean()).sum() * count


@pytest.mark.parametrize("fn", [nested, jax.grad(nested)])
def test_rebuilding_every_body_changes_nothing(fn):
    def run(graph, args):
        return replay(graph, args, lambda op, xs: op.rebuild(xs, run))

    args = np.float32(np.random.default_rng(0).normal(size=(3, 4, 4))), np.ones((2, 4), "float32")
    assert_close(jax.jit(lambda *xs: run(trace(fn, *args)[0], xs))(*args), jax.jit(fn)(*args))


def test_facts_go_round_loops():
    def rotate(a, b, c, other):
        return jax.lax.fori_loop(0, 5, lambda _, s: (s[1].T, s[2], s[0], s[3]), (a, b, c, other))

    graph, _ = trace(rotate, *[np.ones((2, 2), "float32")] * 4)
    assert [value in downstream(graph, graph.inputs[:1]) for value in graph.outputs] == [True, True, True, False]
    tags = follow_dims(graph, {graph.inputs[0]: (frozenset("r"), NONE)})
    assert tags[graph.outputs[1]] == (frozenset("r"), frozenset("r")) and graph.outputs[3] not in tags


def test_cached_library_functions_get_each_callers_line():
    def twice(x):
        x = jnp.where(x > 0, x, 0.0)
        return jnp.where(x > 1, x, 0.0)

    lines = [op.source.split(":")[-2] for op, _ in walk(trace(twice, np.ones(3))[0]) if op.name == "select_n"]
    assert list(map(int, lines)) == [twice.__code__.co_firstlineno + 1, twice.__code__.co_firstlineno + 2]


def test_refuses_nesting_past_the_limit():
    fn = jnp.sin
    for _ in range(MAX_DEPTH + 1):
        fn = jax.jit(lambda x, inner=fn: inner(x))
    with pytest.raises(jl.LayoutError, match=f"more than {MAX_DEPTH} deep"):
        trace(fn, 1.0)


def test_a_scan_inside_a_checkpoint_is_read_in_the_forward_pass_too():
    """JAX puts that scan inside a call, whose primitive has another name in each version."""
    inner = jax.checkpoint(lambda x: jax.lax.scan(lambda x, _: (jnp.sin(x), None), x, length=3)[0])
    graph, _ = trace(lambda x: jax.vjp(inner, x)[0], 1.0)
    assert "sin" in [op.name for op, _ in walk(graph)]
