"""Random losses, meshes and settings against plain JAX on one device.

To cover a new primitive, add a layer to ``LAYERS`` or a change of a weight to ``WEIGHTS``. To cover a new keyword,
draw it in ``draw``. A failure names its seed, and ``draw(seed)`` prints as the case.
"""

import contextlib
import random
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import assert_close, mesh_of
from jax import lax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jaxlayout as jl

WIDTH, TOKENS, STACKED = 8, 4, 4


def with_backward(backward):
    identity = jax.custom_vjp(lambda w: w)
    identity.defvjp(lambda w: (w, None), lambda _, cotangent: (backward(cotangent),))
    return identity


# What a loss may do to a stack of matrices before it uses them.
WEIGHTS = {
    "as it is": lambda w: w,
    "transposed": lambda w: w.swapaxes(1, 2),
    "normalised": lambda w: w / jnp.linalg.norm(w, axis=1, keepdims=True),
    "masked": lambda w: w * jnp.tri(WIDTH)[None],
    "halves swapped": lambda w: jnp.concatenate(jnp.split(w, 2, 2)[::-1], 2),
    "low rank added": lambda w: w + w[:, :, :2] @ w[:, :2],
    "gradient clipped": with_backward(lambda g: jnp.clip(g, -0.003, 0.003)),
    "gradient shifted": with_backward(lambda g: g + 0.01),
}


def convolved(w, h, ids):
    options = {"dimension_numbers": ("NWC", "WIO", "NWC"), "feature_group_count": 2}
    return lax.conv_general_dilated(h, w[:3, :4], (1,), "SAME", **options)


def experts(w, h, ids):
    tokens, chosen = h.reshape(-1, WIDTH), ids.ravel() % STACKED
    order = jnp.argsort(chosen)
    results = lax.ragged_dot(tokens[order], w, jnp.bincount(chosen, length=STACKED))
    return results[jnp.argsort(order)].reshape(h.shape)


def dense(h, w):
    return jnp.tanh(h @ w)


def with_keys(w, h, ids, rate):
    """A rate of zero leaves the keys unused, as flax's dropout does."""

    def layer(h, inputs):
        return dense(h, inputs[0]) * (jax.random.bernoulli(inputs[1], 1 - rate, h.shape) if rate else 1), None

    return lax.scan(layer, h, (w, jax.random.split(jax.random.key(ids.sum()), STACKED)))[0]


def with_counters(w, h, ids):
    """Integers and booleans that are carried, sliced and stacked, some of them unused."""

    def layer(carry, inputs):
        (h, count, seen), (w, shift, _) = carry, inputs
        chosen = (ids + shift + count) % 2 == 0
        return (jnp.where(chosen[..., None], dense(h, w), h), count + 1, seen | chosen), (count, chosen)

    start = h, ids.max(), ids > 5
    (h, _, seen), (counts, _) = lax.scan(layer, start, (w, np.arange(STACKED), jnp.stack([ids > 1] * STACKED)))
    return h * (1 + seen[..., None]) / (1 + counts[-1] % 2)


def through_a_ref(w, h, ids):
    ref = jax.new_ref(jnp.zeros_like(ids))
    ref[...] = ids % 3
    return dense(dense(h, w[0]) * ref[...][..., None], w[1])


# From a stack of matrices, activations shaped (rows, TOKENS, WIDTH) and token ids, to new activations.
LAYERS = {
    "dense": lambda w, h, ids: dense(h, w[0]),
    "unrolled": lambda w, h, ids: dense(dense(dense(h, w[0]), w[1]), w[2]),
    "checkpointed": lambda w, h, ids: jax.checkpoint(dense)(jax.checkpoint(dense)(h, w[0]), w[1]),
    "scanned": lambda w, h, ids: lax.scan(lambda h, w: (h + dense(h, w), None), h, w)[0],
    "scanned, checkpointed": lambda w, h, ids: lax.scan(jax.checkpoint(lambda h, w: (dense(h, w), None)), h, w)[0],
    "shared": lambda w, h, ids: lax.fori_loop(0, 2, lambda _, h: dense(h, w[0]), h),
    "tied embedding": lambda w, h, ids: (h + w[0][ids]) @ w[0].T,
    "positions": lambda w, h, ids: h + w[:1, :TOKENS],
    "flattened": lambda w, h, ids: dense(h.reshape(-1, WIDTH), w[0]).reshape(h.shape),
    "attention": lambda w, h, ids: jax.nn.softmax(jnp.einsum("bqd,bkd->bqk", h @ w[0], h)) @ h,
    "batch norm": lambda w, h, ids: (h - h.mean((0, 1), keepdims=True)) @ w[0],
    "contrastive": lambda w, h, ids: h + (jax.nn.softmax(h[:, 0] @ w[0] @ h[:, 1].T) @ h[:, 2])[:, None],
    "branch": lambda w, h, ids: lax.cond(h.sum() > 0, lambda: dense(h, w[0]), lambda: h @ w[1]),
    "convolved": convolved,
    "experts": experts,
    "dropout": lambda w, h, ids: with_keys(w, h, ids, 0.2),
    "unused keys": lambda w, h, ids: with_keys(w, h, ids, 0),
    "counters": with_counters,
    "a ref": through_a_ref,
    "NumPy constants": lambda w, h, ids: dense(
        dense(h, w[0])[..., np.arange(WIDTH)[::-1]] * np.tri(TOKENS, WIDTH), w[1]
    ),
}

# A mesh, and how the batch is split over it.
MESHES = [
    ({"data": 8}, P("data")),
    ({"data": 4, "model": 2}, P("data")),
    ({"data": 2, "fsdp": 4}, P(("data", "fsdp"))),
    ({"data": 2, "fsdp": 2, "model": 2}, P(("data", "fsdp"))),
    ({"data": 4, "fsdp": 1}, P(("data", "fsdp"))),
    ({"data": 4, "seq": 2}, P("data", "seq")),
    ({"data": 1, "model": 4}, P("data")),
]


@dataclass
class Case:
    layers: list
    """For each: its name, its parameter's, and what is done to that first."""
    sizes: dict
    batch_spec: P
    specs: dict
    over: object
    explicit: bool
    set_mesh: bool
    options: dict


def draw(seed):
    rng = random.Random(seed)
    sizes, batch_spec = rng.choice(MESHES)
    names = [*LAYERS, *list(LAYERS)[-5:]]  # those with values that are not floats come twice as often
    layers = [(rng.choice(names), rng.choice("ab"), rng.choice(["as it is"] * 4 + [*WEIGHTS])) for _ in range(2)]

    def spec():
        axes = [axis for axis in sizes if rng.random() < 0.6]
        return P(*rng.sample([*axes, None, None, None][:3], 3))

    specs = {name: spec() for name in "ab"}
    specs = {name: P(None, *s[1:]) if sizes.get(s[0], 1) > STACKED else s for name, s in specs.items()}
    microbatches = rng.choice([1, 2, 4])
    options = {
        "microbatches": microbatches,
        "layered": rng.choice([False, True, min(2, microbatches)]),
        **{name: rng.random() < 0.4 for name in ("shard_accumulators", "weighted", "has_state", "remat")},
    }
    over = rng.choice([None, "data", tuple(sizes)])
    return Case(layers, sizes, batch_spec, specs, over, rng.random() < 0.3, rng.random() < 0.5, options)


def loss_of(case):
    """A loss that takes and returns a state, and returns its sum and weight."""

    def loss(params, batch, state, key):
        h = batch["x"] * jax.random.bernoulli(jax.random.fold_in(key, state["calls"]), 0.9, batch["x"].shape)
        for layer, name, change in case.layers:
            h = LAYERS[layer](WEIGHTS[change](params[name]), h, batch["ids"])
        errors = jnp.square(jnp.tanh(h - state["mean"]) - batch["x"]).mean(2)
        state = {"calls": state["calls"] + 1, "mean": 0.5 * state["mean"] + lax.stop_gradient(h.mean())}
        return ((errors * batch["mask"]).sum(), batch["mask"].sum()), errors.max(), state

    return loss


def expected(case, params, batch, state, key, devices):
    """The loop that value_and_grad stands for."""
    count, loss = case.options["microbatches"], loss_of(case)
    cut = jax.tree.map(lambda x: x.reshape(devices, count, -1, *x.shape[1:]).swapaxes(0, 1), batch)
    cut = jax.tree.map(lambda x: x.reshape(count, -1, *x.shape[3:]), cut)
    total_weight = batch["mask"].sum()

    def one(state, inputs):
        def term(params):
            (total, weight), aux, next_state = loss(params, *inputs[:1], state, inputs[1])
            return total / (total_weight if case.options["weighted"] else weight), (aux, next_state)

        (value, (aux, next_state)), grads = jax.value_and_grad(term, has_aux=True)(params)
        return next_state if case.options["has_state"] else state, (value, aux, grads)

    state, (values, aux, grads) = lax.scan(one, state, (cut, jax.random.split(key, count) if count > 1 else key[None]))
    value, grads = jax.tree.map(lambda x: x.sum(0) if case.options["weighted"] else x.mean(0), (values, grads))
    return (value, aux, state) if case.options["has_state"] else (value, aux), grads


@pytest.mark.filterwarnings("ignore::jaxlayout.LayoutWarning")
@pytest.mark.parametrize("seed", [*range(10), *(pytest.param(n, marks=pytest.mark.slow) for n in range(10, 70))])
def test_equals_plain_jax(seed):
    case, rng = draw(seed), np.random.default_rng(seed)
    mesh, loss = mesh_of(case.explicit, **case.sizes), loss_of(case)
    devices = np.prod([case.sizes[axis] for axis in jax.tree.leaves(case.batch_spec[0])])
    shape = devices * case.options["microbatches"] * rng.integers(1, 3), TOKENS
    params = {name: np.float32(rng.normal(0, 0.35, (STACKED, WIDTH, WIDTH))) for name in "ab"}
    mask = np.float32(rng.random(shape) < 0.7) + np.float32(np.arange(TOKENS) == 0)
    batch = {"x": np.float32(rng.normal(size=(*shape, WIDTH))), "ids": rng.integers(0, WIDTH, shape), "mask": mask}
    state, key = {"calls": np.int32(3), "mean": np.float32(0.1)}, jax.random.key(seed)

    def in_the_form_asked(*args):
        terms, aux, state = loss(*args)
        value = terms if case.options["weighted"] else jnp.divide(*terms)
        return (value, aux, state) if case.options["has_state"] else (value, aux)

    shardings = jl.param_shardings(params, mesh, case.specs)
    tx = jl.shard_optimizer(optax.sgd(0.1), shardings, over=case.over, min_bytes=0)
    grad_fn = jl.value_and_grad(in_the_form_asked, tx, has_aux=True, batch_spec=case.batch_spec, **case.options)
    placed = jax.device_put(params, shardings), jax.device_put(batch, NamedSharding(mesh, case.batch_spec))
    with jax.set_mesh(mesh) if case.set_mesh else contextlib.nullcontext():
        got = jax.device_get(jax.jit(grad_fn)(*placed, state, key))
    want = jax.jit(lambda *args: expected(case, *args, devices))(params, batch, state, key)
    assert_close(got, want, rtol=1e-3, atol=2e-5)
