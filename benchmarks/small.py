"""Ten small models of other kinds than a decoder, each with another mix of operations and its own optimizer.

``scale`` widens a model and lengthens its rows, so that the same ones serve for CPU and for GPU compiles.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import ShapeDtypeStruct

ROWS = 128


class Small(NamedTuple):
    loss: Callable[..., jax.Array]
    optimizer: optax.GradientTransformation
    params: Any
    batch: Any
    args: tuple[Any, ...] = ()


def _floats(*shape: int) -> ShapeDtypeStruct:
    return ShapeDtypeStruct(shape, jnp.float32)


def _integers(*shape: int) -> ShapeDtypeStruct:
    return ShapeDtypeStruct(shape, jnp.int32)


def _entropy(logits: jax.Array, labels: jax.Array) -> jax.Array:
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


def _normalised(x: jax.Array, axes: tuple[int, ...] = (-1,)) -> jax.Array:
    return (x - x.mean(axes, keepdims=True)) * jax.lax.rsqrt(x.var(axes, keepdims=True) + 1e-5)


def _conv(x: jax.Array, kernel: jax.Array, stride: int = 1) -> jax.Array:
    return jax.lax.conv_general_dilated(x, kernel, (stride, stride), "SAME", None, None, ("NHWC", "HWIO", "NHWC"))


def _tower(layers: Any, x: jax.Array) -> jax.Array:
    for w in layers:
        x += jax.nn.gelu(x @ w["up"]) @ w["down"]
    return x


def _blocks(width: int, count: int) -> Any:
    return [{"up": _floats(width, 4 * width), "down": _floats(4 * width, width)}] * count


def regression(scale: int) -> Small:
    """Few rows and L-BFGS, whose ten copies of each parameter are most of the memory."""
    d = 128 * scale
    optimizer = optax.chain(optax.scale_by_lbfgs(), optax.scale(-0.1))
    return Small(lambda p, x: jnp.square(_tower(p, x) - x).mean(), optimizer, _blocks(d, 2), _floats(ROWS, d))


def resnet(scale: int) -> Small:
    def loss(params: Any, batch: Any) -> jax.Array:
        x = _conv(batch[0], params["stem"])
        for first, second in params["blocks"]:
            x = jax.nn.relu(x + _normalised(_conv(jax.nn.relu(_normalised(_conv(x, first), (1, 2))), second), (1, 2)))
        return _entropy(x.mean((1, 2)) @ params["head"], batch[1])

    c, side = 32 * scale, 16 * scale
    params = {"stem": _floats(3, 3, 3, c), "blocks": [(_floats(3, 3, c, c),) * 2] * 3, "head": _floats(c, 100)}
    return Small(loss, optax.sgd(0.1, 0.9), params, (_floats(ROWS, side, side, 3), _integers(ROWS)))


def unet(scale: int) -> Small:
    def loss(params: Any, images: jax.Array, key: jax.Array) -> jax.Array:
        noise = jax.random.normal(key, images.shape)
        x, skips = _conv(images + noise, params["in"]), []
        for kernel in params["down"]:
            skips.append(x)
            x = jax.nn.silu(_conv(x, kernel, 2))
        for kernel in params["up"]:
            x = jax.nn.silu(_conv(jnp.concatenate([x.repeat(2, 1).repeat(2, 2), skips.pop()], -1), kernel))
        return jnp.square(_conv(x, params["out"]) - noise).mean()

    c, side = 32 * scale, 16 * scale
    params = {"in": _floats(3, 3, 3, c), "out": _floats(3, 3, c, 3)}
    levels = {"down": [_floats(3, 3, c, c)] * 2, "up": [_floats(3, 3, 2 * c, c)] * 2}
    return Small(loss, optax.adam(1e-3), params | levels, _floats(ROWS, side, side, 3), (jax.random.key(0),))


def lstm(scale: int) -> Small:
    def loss(params: Any, tokens: jax.Array) -> jax.Array:
        def cell(carry: Any, x: jax.Array) -> Any:
            i, f, g, o = jnp.split(x @ params["in"] + carry[0] @ params["again"], 4, -1)
            c = jax.nn.sigmoid(f) * carry[1] + jax.nn.sigmoid(i) * jnp.tanh(g)
            h = jax.nn.sigmoid(o) * jnp.tanh(c)
            return (h, c), h

        x = params["embed"][tokens.T]
        return _entropy(jax.lax.scan(cell, (jnp.zeros_like(x[0]),) * 2, x)[1] @ params["head"], tokens.T)

    d = 128 * scale
    params = {"embed": _floats(500, d), "in": _floats(d, 4 * d), "again": _floats(d, 4 * d), "head": _floats(d, 500)}
    return Small(loss, optax.rmsprop(1e-3), params, _integers(ROWS, 48 * scale))


def vision_transformer(scale: int) -> Small:
    def loss(params: Any, batch: Any) -> jax.Array:
        x = batch[0] @ params["patches"]
        for w in params["layers"]:
            q, k, v = (t.reshape(*x.shape[:2], 4, -1) for t in jnp.split(_normalised(x) @ w["qkv"], 3, -1))
            x += jax.nn.dot_product_attention(q, k, v).reshape(x.shape) @ w["out"]
            x += jax.nn.gelu(_normalised(x) @ w["up"]) @ w["down"]
        return _entropy(x.mean(1) @ params["head"], batch[1])

    d = 128 * scale
    layers = [block | {"qkv": _floats(d, 3 * d), "out": _floats(d, d)} for block in _blocks(d, 3)]
    params = {"patches": _floats(48, d), "layers": layers, "head": _floats(d, 100)}
    return Small(loss, optax.lamb(1e-3), params, (_floats(ROWS, 64 * scale, 48), _integers(ROWS)))


def recommender(scale: int) -> Small:
    def loss(params: Any, batch: Any) -> jax.Array:
        rows = jnp.stack([table[batch["ids"][:, i]].sum(1) for i, table in enumerate(params["tables"])], 1)
        pairs = (rows @ rows.mT).reshape(len(rows), -1)
        logits = jax.nn.relu(jnp.concatenate([pairs, rows.reshape(len(rows), -1)], 1) @ params["up"]) @ params["down"]
        return optax.sigmoid_binary_cross_entropy(logits, batch["clicked"]).mean()

    d, rows = 32 * scale, 16 * ROWS
    params = {"tables": [_floats(8192 * scale, d)] * 4, "up": _floats(16 + 4 * d, 512), "down": _floats(512)}
    return Small(loss, optax.adagrad(0.1), params, {"ids": _integers(rows, 4, 16), "clicked": _floats(rows)})


def graph_network(scale: int) -> Small:
    def one(layers: Any, x: jax.Array, senders: jax.Array, receivers: jax.Array) -> jax.Array:
        for w in layers:
            messages = jax.nn.relu(jnp.concatenate([x[senders], x[receivers]], -1) @ w["edge"])
            x += jnp.tanh(jax.ops.segment_sum(messages, receivers, len(x)) @ w["node"])
        return jnp.square(x.mean(0)).mean()

    d, nodes = 64 * scale, 32 * scale
    batch = _floats(ROWS, nodes, d), _integers(ROWS, 4 * nodes), _integers(ROWS, 4 * nodes)
    params = [{"edge": _floats(2 * d, d), "node": _floats(d, d)}] * 3
    return Small(lambda p, b: jax.vmap(one, (None, 0, 0, 0))(p, *b).mean(), optax.lion(1e-4), params, batch)


def two_towers(scale: int) -> Small:
    def loss(params: Any, batch: Any) -> jax.Array:
        left, right = (_normalised(_tower(layers, x).mean(1)) for layers, x in zip(params, batch, strict=True))
        return _entropy(left @ right.T, jnp.arange(len(left)))

    d = 128 * scale
    batch = _floats(ROWS, 32 * scale, d), _floats(ROWS, 16 * scale, d)
    return Small(loss, optax.adafactor(1e-2), (_blocks(d, 2), _blocks(d, 2)), batch)


def autoencoder(scale: int) -> Small:
    def loss(params: Any, x: jax.Array, key: jax.Array) -> jax.Array:
        mean, log_variance = jnp.split(jax.nn.softplus(x @ params["in"]) @ params["code"], 2, -1)
        code = mean + jnp.exp(log_variance / 2) * jax.random.normal(key, mean.shape)
        errors = optax.sigmoid_binary_cross_entropy(jax.nn.softplus(code @ params["back"]) @ params["out"], x)
        return (errors.sum(1) + (mean**2 + jnp.exp(log_variance) - log_variance).sum(1) / 2).mean()

    d = 256 * scale
    params = {"in": _floats(784, d), "code": _floats(d, 128), "back": _floats(64, d), "out": _floats(d, 784)}
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.contrib.muon(1e-2))
    return Small(loss, optimizer, params, _floats(16 * ROWS * scale, 784), (jax.random.key(0),))


def state_space(scale: int) -> Small:
    """Scanned layers, each with a gated linear recurrence in closed form."""

    def layer(x: jax.Array, w: Any) -> Any:
        value, gate, decay = jnp.split(_normalised(x) @ w["in"], 3, -1)
        faded = jnp.cumsum(jax.nn.log_sigmoid(decay), 1)
        return x + (jnp.exp(faded) * jnp.cumsum(jnp.exp(-faded) * value, 1) * jax.nn.silu(gate)) @ w["out"], None

    d = 64 * scale
    params, batch = {"in": _floats(4, d, 6 * d), "out": _floats(4, 2 * d, d)}, _floats(ROWS, 64 * scale, d)
    return Small(lambda p, x: jnp.square(jax.lax.scan(layer, x, p)[0] - x).mean(), optax.adamw(1e-3), params, batch)


MODELS = (
    *(regression, resnet, unet, lstm, vision_transformer),
    *(recommender, graph_network, two_towers, autoencoder, state_space),
)
