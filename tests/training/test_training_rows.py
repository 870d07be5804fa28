"""The batch is cut only where that changes nothing. Each verdict is checked by cutting it."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxlayout as jl

ROWS, WIDTH = 8, 6
RNG = np.random.default_rng(0)
PARAMS = {"w": RNG.normal(size=(WIDTH, WIDTH)).astype("float32"), "b": RNG.normal(size=WIDTH).astype("float32")}
BATCH = {
    "x": RNG.normal(size=(ROWS, 4, WIDTH)).astype("float32"),
    "y": RNG.integers(0, WIDTH, (ROWS, 4), "int32"),
    "mask": np.arange(4) < RNG.integers(1, 5, (ROWS, 1)),
}


def hidden(p, b):
    return jnp.tanh(b["x"] @ p["w"] + p["b"])


def entropy(p, b):
    return optax.softmax_cross_entropy_with_integer_labels(hidden(p, b), b["y"])


def scanned(p, b):
    layer = jax.checkpoint(lambda x, w: (jax.nn.gelu(x @ w) + x, None))
    return jnp.square(jax.lax.scan(layer, b["x"], jnp.stack([p["w"], p["w"].T]))[0]).mean()


def recurrent(p, b):
    def cell(h, x):
        return (jnp.tanh(h @ p["w"] + x),) * 2

    outputs = jax.lax.scan(cell, jnp.zeros_like(b["x"][:, 0]), b["x"].swapaxes(0, 1))[1]
    return jnp.sin(outputs.reshape(-1, WIDTH) @ p["b"]).mean()


def convolved(p, b):
    image = jax.lax.conv(b["x"][:, None], p["w"][None, None, :3, :3], (1, 1), "SAME")
    return jax.lax.reduce_window(image, -jnp.inf, jax.lax.max, (1, 1, 2, 2), (1, 1, 2, 2), "VALID").mean()


def preference(p, b):
    chosen, rejected = jnp.split(hidden(p, {"x": jnp.concatenate([b["x"], -2 * b["x"]])}).sum((1, 2)), 2)
    return jax.nn.log_sigmoid(chosen - rejected).mean()


def picked(p, b, order=lambda rows: rows):
    scores = jax.nn.log_softmax(hidden(p, b)[:, 0])
    return scores[order(jnp.arange(len(scores))), b["y"][:, 0]].mean()


@jax.custom_vjp
def clipped(x):
    return x


clipped.defvjp(lambda x: (x, None), lambda _, g: (jnp.clip(g, -0.01, 0.01),))

INDEPENDENT = {
    "a mean": lambda p, b: entropy(p, b).mean(),
    "a mean and a penalty": lambda p, b: 0.5 * entropy(p, b).mean() + jnp.square(p["w"]).sum(),
    "a sum over the count": lambda p, b: (entropy(p, b) / len(b["x"])).sum(),
    "a mean of each row's masked mean": lambda p, b: ((entropy(p, b) * b["mask"]).sum(1) / b["mask"].sum(1)).mean(),
    "a lookup": lambda p, b: jnp.sin(p["w"][b["y"]].reshape(-1, WIDTH) @ p["b"]).mean(),
    "attention": lambda p, b: jax.nn.dot_product_attention(*[hidden(p, b)[:, :, None]] * 3, is_causal=True).mean(),
    "vmap": lambda p, b: jax.vmap(lambda x: jnp.sort(x @ p["w"])[0, 0])(b["x"]).mean(),
    "scanned layers": scanned,
    "a recurrence": recurrent,
    "a convolution": convolved,
    "two batches end to end": preference,
    "each row's own entry": picked,
}
COUPLED = {
    "a sum": (lambda p, b: entropy(p, b).sum(), "not their mean"),
    "a sum over a constant": (lambda p, b: entropy(p, b).sum() / 32, "not their mean"),
    "a masked mean": (lambda p, b: (entropy(p, b) * b["mask"]).sum() / b["mask"].sum(), "weighted=True"),
    "a root of a mean": (lambda p, b: jnp.sqrt(entropy(p, b).mean()), "not linear"),
    "a product of means": (lambda p, b: entropy(p, b).mean() * hidden(p, b).mean(), "not linear"),
    "batch statistics": (lambda p, b: jnp.abs(hidden(p, b) - hidden(p, b).mean(0)).mean(), "back to each"),
    "contrast": (lambda p, b: jnp.exp(hidden(p, b)[:, 0] @ hidden(p, b)[:, 1].T).mean(), "mixes"),
    "a maximum": (lambda p, b: entropy(p, b).max(), "other than by adding"),
    "a roll": (lambda p, b: (hidden(p, b) * jnp.roll(b["x"], 1, 0)).mean(), "mixes"),
    "a reversal": (lambda p, b: (hidden(p, b) * b["x"][::-1]).mean(), "mixes"),
    "a running sum": (lambda p, b: jnp.sin(hidden(p, b).cumsum(0)).mean(), "mixes"),
    "a scrambling reshape": (lambda p, b: (entropy(p, b).reshape(4, -1) * b["y"].T).mean(), "mixes"),
    "weights by place": (lambda p, b: (entropy(p, b)[:, 0] * jnp.arange(len(b["x"]))).mean(), "place"),
    "another row's entry": (lambda p, b: picked(p, b, lambda rows: rows // 2), "place"),
    "the count in a nonlinearity": (lambda p, b: jnp.sin(hidden(p, b) * len(b["x"])).mean(), "number of rows"),
    "a clipped cotangent": (lambda p, b: clipped(entropy(p, b)).mean(), "number of rows"),
    "fixed noise": (
        lambda p, b: (entropy(p, b) * jax.random.normal(jax.random.key(0), b["y"].shape)).mean(),
        "same random numbers",
    ),
}


def planned(loss, *args, **options):
    """One device, and a demand for two micro-batches or more, if the loss allows them."""
    options = {"devices": jax.devices()[:1], "verify": False, "progress": False, "remat": False} | options
    return jl.plan_training(loss, optax.sgd(0.1), PARAMS, BATCH, *args, layered=2, **options)


def survives_cutting(loss):
    fn = jax.jit(jax.value_and_grad(loss))
    halves = [fn(PARAMS, jax.tree.map(lambda x, half=half: np.split(x, 2)[half], BATCH)) for half in range(2)]
    same = jax.tree.map(lambda x, a, b: np.allclose(x, (a + b) / 2, atol=1e-5), fn(PARAMS, BATCH), *halves)
    return jax.tree.all(same)


@pytest.mark.parametrize("name", INDEPENDENT)
def test_a_mean_over_independent_rows_may_be_cut(name):
    assert survives_cutting(INDEPENDENT[name])
    assert planned(INDEPENDENT[name]).settings["microbatches"] > 1


@pytest.mark.parametrize("name", COUPLED)
def test_coupled_rows_are_not_cut_and_the_line_is_named(name):
    loss, reason = COUPLED[name]
    assert not survives_cutting(loss)
    with pytest.raises(jl.LayoutError, match=rf"test_training_rows\.py:\d+.*{reason}"):
        planned(loss)


def test_a_weighted_loss_may_be_a_sum():
    def loss(p, b, weight=lambda b: b["mask"].sum()):
        return (entropy(p, b) * b["mask"]).sum(), weight(b)

    assert planned(loss, weighted=True).settings["microbatches"] > 1
    with pytest.raises(jl.LayoutError, match="not linear"):
        planned(lambda p, b: loss(p, b, lambda b: jnp.maximum(b["mask"].sum(), 20)), weighted=True)


def test_dropout_needs_a_key_that_can_be_split():
    def loss(p, b, key):
        return (entropy(p, b) * jax.random.bernoulli(key, 0.5, b["y"].shape)).mean()

    assert planned(loss, jax.random.key(0)).settings["microbatches"] > 1
    with pytest.raises(jl.LayoutError, match="same random numbers"):
        planned(loss, jax.random.PRNGKey(0))


def test_state_and_a_fixed_size_keep_the_batch_whole():
    with pytest.raises(jl.LayoutError, match="updates its state"):
        planned(lambda p, b, n: (entropy(p, b).mean(), n + 1), jnp.zeros(()), has_state=True)
    with pytest.raises(jl.LayoutError, match="written for 8 rows"):
        planned(lambda p, b: entropy(p, b).reshape(32).mean())
