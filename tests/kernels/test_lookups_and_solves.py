"""The passes that put lookups and solves into forms that have rules."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxlayout.gradients.passes.custom_calls import open_custom_calls
from jaxlayout.gradients.passes.own_rows import batch_own_rows
from jaxlayout.graph.jaxpr import trace
from jaxlayout.graph.rules import rule
from jaxlayout.graph.walk import replay, walk

X = np.random.default_rng(0).normal(size=(4, 4, 3)).astype("float32")
Y = np.array([2, 0, -1, 1])


def rewritten(change, fn, *args):
    """The graph of a value and its gradient after a pass, which must leave their values alone."""
    both = jax.value_and_grad(lambda *xs: jnp.sin(fn(*xs)).sum())
    graph, _ = trace(both, *args)
    after = change(graph)
    got, want = jax.jit(lambda *xs: (replay(after, xs), both(*xs)))(*args)
    for a, b in zip(got, want, strict=True):
        np.testing.assert_allclose(a, b, rtol=1e-5, atol=1e-6)
    return graph, after


OWN_ROWS = {
    "labels": lambda x, y: x[jnp.arange(4), y],
    "last step": lambda x, y: x[y, jnp.arange(4)],
    "numpy's arange": lambda x, y: x[np.arange(4), :, y],
    "tokens": lambda x, y: x[jnp.arange(4)[:, None], jnp.arange(4), y[:, None]],
    "diagonal": lambda x, y: x[jnp.arange(4), jnp.arange(4)],
    "set": lambda x, y: x.at[jnp.arange(4), y].set(x[0], unique_indices=True),
    "add": lambda x, y: x.at[jnp.arange(4), y + 3].add(x[0], mode="drop"),
    "vmapped": lambda x, y: jax.vmap(lambda x, y: x[jnp.arange(4), y])(x, y[:, None] * y % 3),
    "in a scan": lambda x, y: jax.lax.scan(lambda y, x: (y // 2, x[jnp.arange(4), y] ** 2), y, x)[1],
    "in a checkpoint": jax.checkpoint(lambda x, y: x[jnp.arange(4), y] ** 2),
}


@pytest.mark.parametrize("case", OWN_ROWS)
def test_a_lookup_in_each_rows_own_row_is_batched(case):
    _, after = rewritten(batch_own_rows, OWN_ROWS[case], X, Y)
    lookups = [op for op, _ in walk(after) if op.name.startswith(("gather", "scatter"))]
    assert len(lookups) >= 2
    for op in lookups:
        assert op.inputs[1].shape[-1] == 1
        assert (set(rule(op).inputs[0]) & set(rule(op).inputs[1])) - {None}


@pytest.mark.parametrize(
    "fn",
    [
        lambda x, y: x[y, y],
        lambda x, y: x[jnp.arange(3), y[:3]],
        lambda x, y: x[jnp.arange(4)[::-1], y],
        lambda x, y: x[jnp.arange(4) - 1, y],
        lambda x, y: x[jnp.where(y < 0, 0, jnp.arange(4)), y],
        lambda x, y: x[jnp.broadcast_to(jnp.arange(1), (4,)), y],
        lambda x, y: jax.lax.scan(lambda i, x: (i[::-1], x[i, y] ** 2), jnp.arange(4), x)[1],
        lambda x, y: jax.lax.scan(lambda _, i: (_, x[jnp.full(4, i), y] ** 2), None, jnp.arange(4))[1],
    ],
)
def test_any_other_lookup_is_left_alone(fn):
    graph, _ = trace(jax.grad(lambda x, y: fn(x, y).sum()), X, Y)
    assert batch_own_rows(graph) is graph


def test_an_opened_solve_has_only_ops_with_rules():
    graph, after = rewritten(open_custom_calls, lambda x: jnp.linalg.solve(x @ x.mT + jnp.eye(4), x), X)
    assert any(op.name == "custom_linear_solve" for op, _ in walk(graph))
    assert all(op.bodies or rule(op).known for op, _ in walk(after))
