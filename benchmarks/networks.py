"""An MLP, a mixture of experts and a convolutional network, for the planner's benchmark.

All keep float32 parameters and compute in bfloat16.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import ShapeDtypeStruct
from jax.sharding import PartitionSpec as P

from benchmarks.models import Model


@dataclass(frozen=True)
class Network:
    shapes: Any
    batch: Callable[[int], Any]
    """The shapes of a batch of so many rows."""
    loss: Callable[[Any, Any], jax.Array]
    rules: dict[str, P]
    """The usual tensor-parallel or expert-parallel layout, over the axis "model"."""
    inner: Callable[[tuple[int, ...]], P | None] | None = None
    """Where only some layers use "model" and the others split rows over it: those layers' activations, by shape."""


def language(model: Model, length: int) -> Network:
    return Network(model.shapes, lambda rows: ShapeDtypeStruct((rows, length + 1), jnp.int32), model.loss, model.rules)


def _weights(**shapes: tuple[int, ...]) -> dict[str, ShapeDtypeStruct]:
    return {name: ShapeDtypeStruct(shape, jnp.float32) for name, shape in shapes.items()}


def _halved(params: Any) -> Any:
    return jax.tree.map(lambda x: x.astype(jnp.bfloat16), params)


def _cross_entropy(logits: jax.Array, labels: jax.Array) -> jax.Array:
    return optax.softmax_cross_entropy_with_integer_labels(logits.astype(jnp.float32), labels).mean()


def mlp(width: int = 2048, hidden: int = 8192, blocks: int = 4) -> Network:
    """Residual blocks of two matrices, fitted by least squares."""

    def loss(params: Any, batch: Any) -> jax.Array:
        x, target = batch
        for block in _halved(params):
            x += jax.nn.gelu(x @ block["up"] + block["bias"]) @ block["down"]
        return ((x - target).astype(jnp.float32) ** 2).mean()

    shapes = [_weights(up=(width, hidden), bias=(hidden,), down=(hidden, width)) for _ in range(blocks)]
    rules = {"up": P(None, "model"), "bias|down": P("model")}
    return Network(shapes, lambda rows: (ShapeDtypeStruct((rows, width), jnp.bfloat16),) * 2, loss, rules)


def experts(
    vocabulary: int = 32768, width: int = 1024, hidden: int = 4096, count: int = 16, layers: int = 2, length: int = 512
) -> Network:
    """Switch-style layers: each token goes to one expert, which takes twice its even share of a row at most."""
    capacity = 2 * length // count

    def layer(x: jax.Array, w: Any) -> jax.Array:
        gates = jax.nn.softmax((x @ w["router"]).astype(jnp.float32))
        chosen = jax.nn.one_hot(gates.argmax(-1), count, dtype=jnp.int32)
        dispatch = jax.nn.one_hot(chosen.cumsum(1) * chosen - 1, capacity, dtype=x.dtype)
        inputs = jnp.einsum("bsec,bsd->ebcd", dispatch, x)
        inner = jax.nn.gelu(jnp.einsum("ebcd,edh->ebch", inputs, w["up"]))
        outputs = jnp.einsum("ebch,ehd->ebcd", inner, w["down"])
        return x + jnp.einsum("bsec,ebcd->bsd", dispatch * gates[..., None].astype(x.dtype), outputs)

    def loss(params: Any, tokens: jax.Array) -> jax.Array:
        params = _halved(params)
        x = params["embed"][tokens[:, :-1]]
        for w in params["layers"]:
            x = layer(x, w)
        return _cross_entropy(x @ params["head"], tokens[:, 1:])

    stack = [_weights(router=(width, count), up=(count, width, hidden), down=(count, hidden, width))] * layers
    shapes = _weights(embed=(vocabulary, width), head=(width, vocabulary)) | {"layers": stack}
    rules = {"up|down": P("model"), ".*": P()}

    def inner(shape: tuple[int, ...]) -> P | None:
        return P("model", "data") if (shape[0], *shape[2:3]) == (count, capacity) else None

    return Network(shapes, lambda rows: ShapeDtypeStruct((rows, length + 1), jnp.int32), loss, rules, inner)


def convolutional(side: int = 64, widths: tuple[int, ...] = (128, 256, 512), dense: int = 4096) -> Network:
    """VGG's plan: pairs of 3×3 convolutions with pooling, and then dense layers, which hold most of the parameters."""

    def conv(x: jax.Array, kernel: jax.Array) -> jax.Array:
        return jax.nn.relu(
            jax.lax.conv_general_dilated(x, kernel, (1, 1), "SAME", None, None, ("NHWC", "HWIO", "NHWC"))
        )

    def loss(params: Any, batch: Any) -> jax.Array:
        params, (x, labels) = _halved(params), batch
        for stage in params["stages"]:
            x = conv(conv(x, stage["first"]), stage["second"])
            x = jax.lax.reduce_window(x, -jnp.inf, jax.lax.max, (1, 2, 2, 1), (1, 2, 2, 1), "VALID")
        x = jax.nn.relu(jax.nn.relu(x.reshape(len(x), -1) @ params["up"]) @ params["down"])
        return _cross_entropy(x @ params["head"], labels)

    def batch(rows: int) -> Any:
        return ShapeDtypeStruct((rows, side, side, 3), jnp.bfloat16), ShapeDtypeStruct((rows,), jnp.int32)

    stages = [_weights(first=(3, 3, a, b), second=(3, 3, b, b)) for a, b in zip((3, *widths), widths, strict=False)]
    flat = (side >> len(widths)) ** 2 * widths[-1]
    shapes = _weights(up=(flat, dense), down=(dense, dense), head=(dense, 1000)) | {"stages": stages}
    rules = {"up": P(None, "model"), "down": P("model"), ".*": P()}
    return Network(shapes, batch, loss, rules, lambda shape: P("data", "model") if shape[1:] == (dense,) else None)
