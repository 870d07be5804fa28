"""A pinned count of micro-batches is warned of where it changes the result. Each verdict is checked by cutting."""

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
    "a sum over the count": lambda p, b: entropy(p, b).sum() / len(b["x"]),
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
    "a sum": lambda p, b: entropy(p, b).sum(),
    "a sum over a constant": lambda p, b: entropy(p, b).sum() / 32,
    "a masked mean": lambda p, b: (entropy(p, b) * b["mask"]).sum() / b["mask"].sum(),
    "a root of a mean": lambda p, b: jnp.sqrt(entropy(p, b).mean()),
    "a product of means": lambda p, b: entropy(p, b).mean() * hidden(p, b).mean(),
    "batch statistics": lambda p, b: jnp.abs(hidden(p, b) - hidden(p, b).mean(0)).mean(),
    "contrast": lambda p, b: jnp.exp(hidden(p, b)[:, 0] @ hidden(p, b)[:, 1].T).mean(),
    "a maximum": lambda p, b: entropy(p, b).max(),
    "a roll": lambda p, b: (hidden(p, b) * jnp.roll(b["x"], 1, 0)).mean(),
    "a running sum": lambda p, b: jnp.sin(hidden(p, b).cumsum(0)).mean(),
    "a scrambling reshape": lambda p, b: (entropy(p, b).reshape(4, -1) * b["y"].T).mean(),
    "weights by place": lambda p, b: (entropy(p, b)[:, 0] * jnp.arange(len(b["x"]))).mean(),
    "another row's entry": lambda p, b: picked(p, b, lambda rows: rows // 2),
    "the count in a nonlinearity": lambda p, b: jnp.sin(hidden(p, b) * len(b["x"])).mean(),
    "a branch on the count": lambda p, b: entropy(p, b).mean() + (jnp.square(p["w"]).sum() if len(b["x"]) > 4 else 0),
    "a clipped cotangent": lambda p, b: clipped(entropy(p, b)).mean(),
    "fixed noise": lambda p, b: (entropy(p, b) * jax.random.normal(jax.random.key(0), b["y"].shape)).mean(),
}


def planned(loss, *args, **options):
    options = {"devices": jax.devices()[:1], "verify": False, "progress": False, "remat": False} | options
    return jl.plan_training(loss, optax.sgd(1.0), PARAMS, BATCH, *args, microbatches=2, **options)


def survives_cutting(loss):
    fn = jax.jit(jax.value_and_grad(loss))
    halves = [fn(PARAMS, jax.tree.map(lambda x, half=half: np.split(x, 2)[half], BATCH)) for half in range(2)]
    same = jax.tree.map(lambda x, a, b: np.allclose(x, (a + b) / 2, atol=1e-5), fn(PARAMS, BATCH), *halves)
    return jax.tree.all(same)


@pytest.mark.parametrize("name", INDEPENDENT)
def test_a_mean_over_independent_rows_gets_no_warning(name):
    assert survives_cutting(INDEPENDENT[name])
    assert "whole_batch" not in planned(INDEPENDENT[name]).code


@pytest.mark.parametrize("name", COUPLED)
def test_any_other_loss_gets_one(name):
    assert not survives_cutting(COUPLED[name])
    with pytest.warns(jl.LayoutWarning, match="microbatches=2 gives the mean"):
        planned(COUPLED[name])


def test_keys_and_state_get_one():
    def dropout(p, b, key):
        return (entropy(p, b) * jax.random.bernoulli(key, 0.5, b["y"].shape)).mean()

    with pytest.warns(jl.LayoutWarning, match=r"test_training_rows\.py:\d+.*other random numbers"):
        planned(dropout, jax.random.key(0))
    with pytest.warns(jl.LayoutWarning, match="updates .* in each micro-batch"):
        planned(lambda p, b, n: (entropy(p, b).mean(), n + 1), jnp.zeros(()), has_state=True)


def test_whole_batch_says_which_is_meant():
    loss = COUPLED["batch statistics"]
    planned(loss, whole_batch=False)
    p = planned(loss, whole_batch=True)
    np.testing.assert_allclose(p.step(*p.init(PARAMS), BATCH)[2], loss(PARAMS, BATCH), rtol=1e-5)
    assert "Rows meet" in str(p) and "of the arithmetic" in " ".join(str(p).split())
