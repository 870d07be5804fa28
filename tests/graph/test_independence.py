"""Where rows stay apart and where they meet. Each verdict is checked against the function's Jacobian."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxlayout.graph.analysis.independence import Independence
from jaxlayout.graph.analysis.rows import described, follow_rows
from jaxlayout.graph.analysis.splits import Place
from jaxlayout.graph.jaxpr import trace

X = np.float32(np.random.default_rng(0).normal(size=(4, 3, 2)))

APART = {
    "a matmul": (lambda x: jnp.tanh(x @ jnp.ones((2, 5))), Place(0)),
    "flattened with the tokens": (lambda x: jnp.sin(x).reshape(12, 2), Place(0, minor=3)),
    "after the tokens": (lambda x: jnp.sin(x).swapaxes(0, 1).reshape(6 * 2, 2), Place(0, major=3)),
    "end to end": (lambda x: jnp.concatenate([x, jnp.sin(x), -x])[4:], Place(0, major=2)),
    "a recurrence": (
        lambda x: jax.lax.scan(lambda c, y: (c * y,) * 2, jnp.ones((4, 2)), x.swapaxes(0, 1))[1],
        Place(1),
    ),
    "a custom derivative": (lambda x: jax.nn.softmax(jnp.sort(x, 1), 1), Place(0)),
    "its own position": (lambda x: x * jnp.arange(4.0)[:, None, None], Place(0)),
}
MEETING = {
    "a mean": (lambda x: x - x.mean(0), "needs a sum over all rows"),
    "a count": (lambda x: x / jnp.square(x).sum(), "divides by a sum over the rows"),
    "a maximum": (lambda x: x - x.max(), "needs the max over all rows"),
    "pairs": (lambda x: jnp.sin(x[:, 0]) @ jnp.cos(x[:, 1]).T, "compares each row with the others"),
    "a sort": (lambda x: jnp.sort(jnp.sin(x), 0), "needs all rows at once"),
    "groups": (lambda x: jnp.sin(x).reshape(2, 2, 6).cumsum(1).reshape(4, 6), "needs all rows at once"),
    "inside a scan": (lambda x: jax.lax.fori_loop(0, 2, lambda _, x: x * x.sum(0), x), "needs a sum over all rows"),
}


def mixes_rows(fn, place):
    """Whether some row of the result changes with another row of the input."""
    jacobian = np.moveaxis(np.abs(jax.jacobian(fn)(X)).sum((-1, -2)), place.dim, 0)
    by_rows = jacobian.reshape(place.major, 4, -1, 4).sum((0, 2))
    return bool(by_rows[~np.eye(4, dtype=bool)].any())


@pytest.mark.parametrize("name", APART)
def test_rows_stay_apart(name):
    fn, place = APART[name]
    graph, _ = trace(fn, X)
    apart = follow_rows(graph, graph.inputs)
    assert not mixes_rows(fn, place)
    assert apart.form(graph.outputs[0]) == place and not list(apart.meetings())


@pytest.mark.parametrize("name", MEETING)
def test_rows_meet_and_the_line_is_named(name):
    fn, how = MEETING[name]
    graph, _ = trace(fn, X)
    text = described(next(follow_rows(graph, graph.inputs).meetings()))
    assert mixes_rows(fn, Place(0))
    assert text.endswith(how) and "test_independence.py" in text


def test_any_dimension_can_be_followed():
    graph, _ = trace(lambda x: jax.nn.softmax(x, 2) * x.sum(0), X)
    meetings = [list(Independence(graph, {graph.inputs[0]: Place(d)}, X.shape[d]).meetings()) for d in range(3)]
    assert list(map(bool, meetings)) == [True, False, True]
