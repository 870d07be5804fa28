"""Random losses in which rows meet, against plain JAX on the whole batch.

A failure names its seed, and ``draw(seed)`` prints as the case. ``JAXLAYOUT_SEEDS=0:2000`` runs that range of seeds.
"""

import contextlib
import os
import random
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import mesh_of
from jax import lax
from jax.sharding import PartitionSpec as P

import jaxlayout as jl

WIDTH, TOKENS, STACKED = 8, 5, 2


def with_backward(backward):
    identity = jax.custom_vjp(lambda w: w)
    identity.defvjp(lambda w: (w, None), lambda _, cotangent: (backward(cotangent),))
    return identity


def dense(h, w):
    return jnp.tanh(h @ w)


def normed(h):
    return (h - h.mean((0, 1))) * lax.rsqrt(h.var((0, 1)) + 0.1)


def paired(h, w, b):
    first, second = jnp.split(dense(jnp.concatenate([h, -2 * b["x"]]), w), 2)
    return first - second


def grouped(h, w, b):
    size = next(n for n in (4, 3, 2, 1) if len(h) % n == 0)
    groups = h.reshape(-1, size, TOKENS, WIDTH)
    return dense((groups - groups.mean(1, keepdims=True) / 2).reshape(h.shape), w)


def halves(h, w, b):
    first, second = jnp.split(dense(h, w), [len(h) // 2])
    return jnp.concatenate([second, first]) * h


def balanced(h, w, b):
    chances = jax.nn.softmax(h @ w)
    counts = jnp.bincount(b["ids"].ravel(), length=WIDTH)
    return h * chances + counts @ chances.mean((0, 1)) / b["ids"].size


def recurrent(h, w, b):
    return lax.scan(lambda c, x: (dense(c + x, w),) * 2, jnp.zeros_like(h[:, 0]), h.swapaxes(0, 1))[1].swapaxes(0, 1)


def until_small(h, w, b):
    scale = lax.while_loop(lambda x: x.sum() > 1, lambda x: x / 2, b["mask"].sum(1) + 1)
    return dense(h, w) + scale[:, None, None]


def each_until_small(h, w, b):
    def halvings(x):
        return lax.while_loop(lambda c: c[1].sum() > 1, lambda c: (c[0] + 1, c[1] / 2), (0, x))[0]

    return dense(h, w) + jax.vmap(halvings)(b["mask"])[:, None, None] / 4


def time_first(h, w, b):
    return dense(h.swapaxes(0, 1).reshape(-1, WIDTH), w).reshape(TOKENS, -1, WIDTH).swapaxes(0, 1)


def sorted_rows(h, w, b):
    return dense(lax.sort((jnp.broadcast_to(b["order"][:, None, None], h.shape), h), 0)[1], w)


def surprise(h, w, b):
    logits = h @ (jnp.tile(w, (1, 7)) * jnp.linspace(0, 1, 7 * WIDTH))
    return h - optax.softmax_cross_entropy_with_integer_labels(logits, b["ids"])[..., None] / 8


def shifted(h, w, b):
    logits = jax.checkpoint(jnp.matmul)(h.reshape(-1, WIDTH), jnp.tile(w, (1, 7))).reshape(len(h), TOKENS, -1)
    logits = jax.nn.log_softmax(jnp.tanh(logits + h @ jnp.tile(w.T, (1, 7))) + jnp.linspace(0, 1, 7 * WIDTH))
    chosen = jnp.take_along_axis(logits[:, :-1], b["ids"][:, 1:, None], 2)
    return h.at[:, 1:].add(chosen / 8 + logits[:, 1:, :20].mean(2, keepdims=True) / 8) + logits[-1:].mean() / 8


def biased(h, w, b):
    distances = jnp.abs(jnp.arange(TOKENS)[:, None] - jnp.arange(TOKENS))
    return attention(h, w, b, w[distances].transpose(2, 0, 1))


def attention(h, w, b, bias=0):
    scores = jnp.where(jnp.tri(TOKENS, dtype=bool), jnp.einsum("bqh,bkh->bhqk", h @ w, h) + bias, -1e9)
    return jnp.einsum("bhqk,bkh->bqh", jax.nn.softmax(scores) * jax.random.bernoulli(b["key"], 0.8, scores.shape), h)


# From activations shaped (rows, TOKENS, WIDTH), a matrix, and the batch with a key, to new activations.
LAYERS = {
    "dense": lambda h, w, b: dense(h, w),
    "flattened": lambda h, w, b: jax.nn.relu(h.reshape(-1, WIDTH) @ w).reshape(h.shape),
    "time first": time_first,
    "scrambled": lambda h, w, b: dense(h.reshape(TOKENS, -1, WIDTH).swapaxes(0, 1), w),
    "squeezed": lambda h, w, b: h + dense(h[:, :1].squeeze(), w).mean(0) / 2,
    "wide": lambda h, w, b: jnp.sin(h @ jnp.tile(w, (1, 5))) @ jnp.tile(w.T, (5, 1)) / 5,
    "logits": surprise,
    "embedding": lambda h, w, b: (h + w[b["ids"]]) @ w.T,
    "convolved": lambda h, w, b: lax.conv_general_dilated(h, w[None], (1,), "SAME", None, None, ("NWC", "WIO", "NWC")),
    "attention": attention,
    "biased attention": biased,
    "shifted logits": shifted,
    "declared": lambda h, w, b: jl.kernel(dense, "b t _, ... -> b t _")(h, w),
    "recurrent": recurrent,
    "two batches": paired,
    "batch norm": lambda h, w, b: normed(h @ w),
    "maximum": lambda h, w, b: dense(h, w) - h.max((0, 1)) / 4 + jnp.any(b["ids"] > 6),
    "product": lambda h, w, b: h * jnp.prod(1 + dense(h, w)[:, 0, 0] / 8),
    "groups": grouped,
    "halves": halves,
    "balance": balanced,
    "contrast": lambda h, w, b: h + (jax.nn.softmax(h[:, 0] @ w @ h[:, 1].T) @ h[:, 2])[:, None],
    "distances": lambda h, w, b: h * jnp.square(dense(h, w)[:, None, 0] - h[None, :, 1]).mean((0, 2))[:, None, None],
    "diagonal": lambda h, w, b: h + jnp.diagonal(dense(h, w)[:, 0] @ h[:, 1].T)[:, None, None] / 4,
    "sorted": sorted_rows,
    "shuffled": lambda h, w, b: dense(h[jnp.argsort(b["order"])], w),
    "rolled": lambda h, w, b: dense(h + jnp.roll(h, 1, 0), w),
    "reversed": lambda h, w, b: dense(h, w) * h[::-1],
    "running sum": lambda h, w, b: jnp.sin(dense(h, w).cumsum(0)),
    "own entry": lambda h, w, b: h + dense(h, w)[jnp.arange(len(h)), b["ids"][:, 0] % TOKENS][:, None],
    "segments": lambda h, w, b: h + jax.ops.segment_sum(dense(h, w), b["ids"][:, 0], WIDTH)[b["ids"][:, 1]] / 4,
    "position": lambda h, w, b: dense(h, w) * jnp.linspace(0, 2, len(h))[:, None, None],
    "numpy weights": lambda h, w, b: dense(h, w) * np.cos(np.arange(len(h), dtype="float32"))[:, None, None],
    "row count": lambda h, w, b: jnp.sin(h @ w * len(h) / 8) if len(h) > 4 else dense(h, w),
    "dropout": lambda h, w, b: dense(h, w) * jax.random.bernoulli(b["key"], 0.7, h.shape),
    "noise": lambda h, w, b: dense(h, w) + jax.random.normal(b["key"], (TOKENS, len(h), WIDTH)).swapaxes(0, 1) / 4,
    "shared noise": lambda h, w, b: dense(h, w + jax.random.normal(b["key"], w.shape) / 8),
    "a key a row": lambda h, w, b: jax.vmap(lambda x, key: dense(x, w) * jax.random.uniform(key, x.shape))(
        h, jax.random.split(b["key"], len(h))
    ),
    "branch": lambda h, w, b: lax.cond(b["mask"].sum() % 2 > 0, lambda: dense(h, w), lambda: normed(h) @ w),
    "while": until_small,
    "a while a row": each_until_small,
    "over rows": lambda h, w, b: lax.map(lambda x: dense(x, w), h),
    "cotangent centred": lambda h, w, b: with_backward(lambda g: g - g.mean(0))(dense(h, w)),
    "cotangent clipped": lambda h, w, b: with_backward(lambda g: jnp.clip(g, -2e-3, 2e-3))(dense(h, w)),
    "gradient clipped": lambda h, w, b: dense(h, with_backward(lambda g: jnp.clip(g, -0.01, 0.01))(w)),
    "gradient shifted": lambda h, w, b: dense(h, with_backward(lambda g: g + 0.01)(w)),
}  # fmt: skip


def scanned(layer, h, ws, b):
    def step(h, inputs):
        return layer(h, inputs[0], b | {"key": inputs[1]}), None

    return lax.scan(step, h, (ws, jax.random.split(b["key"], STACKED)))[0]


# How a layer gets its stack of matrices.
NESTINGS = {
    "once": lambda layer, h, ws, b: layer(h, ws[0], b),
    "checkpointed": lambda layer, h, ws, b: jax.checkpoint(layer)(h, ws[1], b),
    "scanned": scanned,
    "scanned, checkpointed": lambda layer, h, ws, b: scanned(jax.checkpoint(layer), h, ws, b),
    "shared": lambda layer, h, ws, b: lax.fori_loop(0, 2, lambda _, h: layer(h, ws[0], b), h),
}

# From an error for each token, a mask and the parameters, to the loss.
ENDINGS = {
    "mean": lambda e, mask, p: e.mean(),
    "sum": lambda e, mask, p: e.sum() / 20,
    "token mean": lambda e, mask, p: (e * mask).sum() / jnp.maximum(mask.sum(), 1),
    "penalty": lambda e, mask, p: e.mean() + 0.01 * jnp.square(p["a"]).sum(),
    "root": lambda e, mask, p: jnp.sqrt(e.mean()),
    "root and penalty": lambda e, mask, p: jnp.log(e.sum()) + 0.01 * jnp.square(p["b"]).sum(),
    "ratio": lambda e, mask, p: (e * mask).sum() / e.sum(),
    "soft maximum": lambda e, mask, p: jax.nn.logsumexp(e),
    "advantages": lambda e, mask, p: (e.mean(1) * jax.nn.standardize(mask.sum(1), epsilon=0.1)).mean() + e.mean(),
}

MESHES = [{"data": 1}, {"data": 2}, {"data": 4}, {"data": 2, "model": 2}, {"data": 2, "fsdp": 2}]


@dataclass
class Case:
    layers: list
    """For each: its name, its nesting and its parameter."""
    ending: str
    rows: int
    sizes: dict
    spec: P
    explicit: bool
    generator: str
    options: dict


def draw(seed):
    rng = random.Random(seed)
    nestings = ["once"] * 4 + [*NESTINGS]
    names = [*LAYERS, *["attention", "logits", "wide"] * 2]
    layers = [(rng.choice(names), rng.choice(nestings), rng.choice("ab")) for _ in range(rng.choice([1, 2, 2]))]
    sizes, count = rng.choice(MESHES), rng.choice([1, 2, 2, 2, 3, 4, 8])
    spec = P(None, *rng.sample([rng.choice([None, axis]) for axis in [*sizes, None]], 2))
    options = {
        "microbatches": count,
        "layered": rng.choice([False, False, True, 2 if count % 2 == 0 else 1]),
        "shard_accumulators": rng.random() < 0.3,
        "remat": rng.choice(
            [False] * 4 + [True, True, rng.choice([1, 400, 1500]), jax.checkpoint_policies.dots_saveable]
        ),
        "tile": rng.choice([None, None, None, 30, 100, 300]),
    }
    rows, generator = rng.choice([2, 3, 7, 8, 8, 12, 13, 16, 16, 32]), rng.choice(["threefry2x32"] * 5 + ["rbg"])
    return Case(layers, rng.choice([*ENDINGS]), rows, sizes, spec, rng.random() < 0.15, generator, options)


def loss_of(case):
    def loss(params, batch, state, key):
        h = batch["x"]
        for number, (layer, nesting, name) in enumerate(case.layers):
            h = NESTINGS[nesting](LAYERS[layer], h, params[name], batch | {"key": jax.random.fold_in(key, number)})
        errors = jnp.square(jnp.tanh(h - state["mean"]) - batch["x"]).mean(2)
        state = {"calls": state["calls"] + 1, "mean": 0.5 * state["mean"] + h.mean((0, 1))}
        aux = {"errors": errors, "worst": errors.max(), "kept": (batch["mask"] > 0).sum()}
        return ENDINGS[case.ending](errors, batch["mask"], params), aux, state

    return loss


def seeds():
    if "JAXLAYOUT_SEEDS" in os.environ:
        return range(*map(int, os.environ["JAXLAYOUT_SEEDS"].split(":")))
    return [*range(12), *(pytest.param(n, marks=pytest.mark.slow) for n in range(12, 60))]


@pytest.mark.filterwarnings("ignore::jaxlayout.LayoutWarning")
@pytest.mark.parametrize("seed", seeds())
def test_equals_plain_jax_on_the_whole_batch(seed):
    case, rng = draw(seed), np.random.default_rng(seed)
    mesh, loss, shape = mesh_of(case.explicit, **case.sizes), loss_of(case), (case.rows, TOKENS)
    params = {name: np.float32(rng.normal(0, 0.35, (STACKED, WIDTH, WIDTH))) for name in "ab"}
    batch = {
        "x": np.float32(rng.normal(size=(*shape, WIDTH))),
        "ids": rng.integers(0, WIDTH, shape, "int32"),
        "mask": np.float32(rng.random(shape) < 0.7),
        "order": np.float32(rng.permutation(case.rows) / 100),
    }
    state, key = (
        {"calls": np.int32(3), "mean": np.full(WIDTH, 0.1, "float32")},
        jax.random.key(seed, impl=case.generator),
    )

    def plain(params, batch):
        value, *rest = loss(params, batch, state, key)
        return value, rest

    shardings = jl.param_shardings(params, mesh, case.spec)
    tx = jl.shard_optimizer(optax.sgd(0.1), shardings, over="data", min_bytes=0)
    grad_fn = jl.value_and_grad(loss, tx, has_aux=True, has_state=True, whole_batch=True, **case.options)
    with jax.set_mesh(mesh) if seed % 2 else contextlib.nullcontext():
        got = jax.device_get(jax.jit(grad_fn)(jax.device_put(params, shardings), batch, state, key))
    reference = jax.value_and_grad(plain, has_aux=True)
    (value, (aux, next_state)), grads = jax.device_get(jax.jit(reference)(params, batch))
    if any(np.isnan(x).any() for x in grads.values()):  # under jit, plain JAX's gradient of a maximum can be NaN
        (value, (aux, next_state)), grads = jax.device_get(reference(*jax.device_put((params, batch))))
    want = (value, jax.tree.map(lambda x: x[None], aux), next_state), grads
    for (path, a), b in zip(jax.tree.leaves_with_path(got), jax.tree.leaves(want), strict=True):
        assert (a.shape, a.dtype) == (b.shape, b.dtype), path
        np.testing.assert_allclose(a, b, atol=5e-4 * max(np.abs(b).max(), 1e-2), err_msg=f"{path} of {case}")
    if seed % 50 == 49:
        jax.clear_caches()
