"""Losses whose rows meet or whose values are huge, each unedited and as an expert would rewrite it."""

import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import ShapeDtypeStruct


class Method(NamedTuple):
    name: str
    loss: Callable[..., Any]
    options: dict[str, Any]
    """Keywords of ``value_and_grad``."""


class Problem(NamedTuple):
    name: str
    params: Any
    batch: Any
    methods: list[Method]
    fsdp: bool = False


def _weights(*lead: int, **shapes: tuple[int, ...]) -> dict[str, ShapeDtypeStruct]:
    return {name: ShapeDtypeStruct((*lead, *shape), jnp.float32) for name, shape in shapes.items()}


def _transformer(layers: int, width: int, hidden: int, keys: int) -> dict[str, ShapeDtypeStruct]:
    """``keys`` is the width of the keys, and of the values."""
    gated = {"gate": (width, hidden)} if keys < width else {}
    attention = {"q": (width, width), "k": (width, keys), "v": (width, keys), "out": (width, width)}
    return _weights(layers, **attention, **gated, up=(width, hidden), down=(hidden, width))


def _norm(x: jax.Array) -> jax.Array:
    return x * jax.lax.rsqrt(jnp.square(x.astype(jnp.float32)).mean(-1, keepdims=True) + 1e-5).astype(x.dtype)


def _attend(q: jax.Array, positions: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
    q = q.reshape(*q.shape[:2], k.shape[2], -1, k.shape[3])
    scores = jnp.einsum("bqgrd,bkgd->bgrqk", q, k) * k.shape[3] ** -0.5
    visible = jnp.arange(k.shape[1]) <= positions[:, None, None, :, None]
    mixed = jnp.einsum("bgrqk,bkgd->bqgrd", jax.nn.softmax(jnp.where(visible, scores, -1e30)), v)
    return mixed.reshape(*q.shape[:2], -1)


def _in_pieces(fn: Callable[..., jax.Array], size: int, *arrays: jax.Array) -> jax.Array:
    """``fn`` on runs of ``size`` tokens, each recomputed for the backward pass; or with 0, on all."""
    if not size:
        return fn(*arrays)
    pieces = [x.reshape(len(x), -1, size, *x.shape[2:]).swapaxes(0, 1) for x in arrays]
    results = jax.lax.map(jax.checkpoint(lambda xs: fn(*xs)), pieces).swapaxes(0, 1)
    return results.reshape(len(results), -1, *results.shape[3:])


def _layers(stack: Any, x: jax.Array, head: int, queries: int = 0, checkpointed: bool = True) -> jax.Array:
    def layer(x: jax.Array, params: Any) -> tuple[jax.Array, None]:
        w, h = jax.tree.map(lambda w: w.astype(x.dtype), params), _norm(x)
        k, v = ((h @ w[name]).reshape(*x.shape[:2], -1, head) for name in "kv")
        attend = functools.partial(_attend, k=k, v=v)
        x += _in_pieces(attend, queries, h @ w["q"], jnp.arange(x.shape[1])[None]) @ w["out"]
        h = _norm(x)
        hidden = jax.nn.silu(h @ w["up"])
        return x + (hidden * (h @ w["gate"]) if "gate" in w else hidden) @ w["down"], None

    return _norm(jax.lax.scan(jax.checkpoint(layer) if checkpointed else layer, x, stack)[0])


def _decoder(vocabulary: int, layers: int, width: int, dtype: str) -> tuple[Any, Callable[..., jax.Array]]:
    """Llama's proportions. The function gives each token's cross-entropy."""
    params = _weights(embed=(vocabulary, width), head=(width, vocabulary))
    params["layers"] = _transformer(layers, width, 7 * width // 2, width // 4)

    def errors(params: Any, tokens: jax.Array, logits: int = 0, queries: int = 0) -> jax.Array:
        def entropy(x: jax.Array, labels: jax.Array) -> jax.Array:
            scores = (x @ params["head"].astype(dtype)).astype(jnp.float32)
            return optax.softmax_cross_entropy_with_integer_labels(scores, labels)

        x = _layers(params["layers"], params["embed"][tokens].astype(dtype), min(128, width // 8), queries)
        return _in_pieces(entropy, logits, x, jnp.roll(tokens, -1, 1))

    return params, errors


def token_mean(small: bool) -> Problem:
    params, errors = _decoder(4096, 2, 256, "float32") if small else _decoder(128256, 32, 4096, "bfloat16")

    def terms(params: Any, batch: Any) -> tuple[jax.Array, jax.Array]:
        return (errors(params, batch["tokens"]) * batch["mask"]).sum(), batch["mask"].sum()

    def loss(params: Any, batch: Any) -> jax.Array:
        total, count = terms(params, batch)
        return total / jnp.maximum(count, 1)

    shape = (32, 64) if small else (128, 2048)
    batch = {"tokens": ShapeDtypeStruct(shape, jnp.int32), "mask": ShapeDtypeStruct(shape, jnp.bool)}
    options = {"microbatches": 8, "layered": not small}
    methods = [Method("edited for `weighted`", terms, options | {"weighted": True})]
    methods += [Method("`whole_batch`", loss, options | {"whole_batch": True})]
    return Problem("Decoder, token mean" if small else "Llama 8B, token mean", params, batch, methods, not small)


def contrastive(small: bool, devices: int) -> Problem:
    """CLIP's ViT-B/32: towers of 12 layers, 768 and 512 wide, on 49 patches and 77 tokens."""
    layers, wide, narrow, rows, count = (2, 96, 64, 256, 8) if small else (12, 768, 512, 32768, 16)
    dtype, head = (jnp.float32, 32) if small else (jnp.bfloat16, 64)
    params = {
        "image": _weights(embed=(4 * wide, wide), head=(wide, narrow)),
        "text": _weights(embed=(96 * narrow, narrow), head=(narrow, narrow)),
    }
    for name, width in (("image", wide), ("text", narrow)):
        params[name]["layers"] = _transformer(layers, width, 4 * width, width)

    def embed(tower: Any, x: jax.Array) -> jax.Array:
        table = tower["embed"].astype(dtype)
        x = _layers(tower["layers"], table[x] if x.ndim == 2 else x.astype(dtype) @ table, head, checkpointed=False)
        return _norm(x[:, -1] @ tower["head"].astype(dtype))

    def cached(tower: Any, x: jax.Array) -> jax.Array:
        pieces = x.reshape(devices, count, -1, *x.shape[1:]).swapaxes(0, 1).reshape(count, -1, *x.shape[1:])
        found = jax.lax.map(jax.checkpoint(functools.partial(embed, tower)), pieces)
        return found.reshape(count, devices, -1, narrow).swapaxes(0, 1).reshape(rows, narrow)

    def loss(params: Any, batch: Any, embed: Callable[..., jax.Array] = embed) -> jax.Array:
        scores = (embed(params["image"], batch["image"]) @ embed(params["text"], batch["text"]).T).astype(jnp.float32)
        both = (optax.softmax_cross_entropy_with_integer_labels(x / 32, jnp.arange(rows)) for x in (scores, scores.T))
        return sum(both).mean() / 2

    patches, tokens = (16, 16) if small else (49, 77)
    batch = {
        "image": ShapeDtypeStruct((rows, patches, 4 * wide), dtype),
        "text": ShapeDtypeStruct((rows, tokens), "int32"),
    }
    methods = [Method("gradient caching", functools.partial(loss, embed=cached), {})]
    methods += [Method("`whole_batch`", loss, {"microbatches": count, "whole_batch": True})]
    return Problem(f"Two towers, {rows:,} rows", params, batch, methods)


def resnet(small: bool) -> Problem:
    """ResNet-50, with a batch norm after each convolution."""
    depths, base, side, rows = ((1, 1), 8, 32, 128) if small else ((3, 4, 6, 3), 64, 224, 4096)
    dtype, count, blocks, strides, channels = jnp.float32 if small else jnp.bfloat16, 4, [], [], base
    for stage, number in ((stage, number) for stage, depth in enumerate(depths) for number in range(depth)):
        inner = base * 2**stage
        shortcut = {"shortcut": (1, 1, channels, 4 * inner)} if number == 0 else {}
        blocks += [_weights(a=(1, 1, channels, inner), b=(3, 3, inner, inner), c=(1, 1, inner, 4 * inner), **shortcut)]
        strides += [2 if stage and not number else 1]
        channels = 4 * inner
    params = _weights(stem=(7, 7, 3, base), head=(channels, 1000)) | {"blocks": blocks}

    def convolve(x: jax.Array, kernel: jax.Array, stride: int) -> jax.Array:
        layout = "NHWC", "HWIO", "NHWC"
        return jax.lax.conv_general_dilated(x, kernel.astype(dtype), (stride, stride), "SAME", None, None, layout)

    def normed(x: jax.Array, kernel: jax.Array, stride: int = 1) -> jax.Array:
        return jax.nn.standardize(convolve(x, kernel, stride).astype(jnp.float32), (0, 1, 2)).astype(dtype)

    def stem(x: jax.Array, kernel: jax.Array) -> jax.Array:
        x = jax.nn.relu(normed(x.astype(dtype), kernel, 2))
        return jax.lax.reduce_window(x, -jnp.inf, jax.lax.max, (1, 3, 3, 1), (1, 2, 2, 1), "SAME")

    def block(stride: int, x: jax.Array, w: Any) -> jax.Array:
        y = normed(jax.nn.relu(normed(jax.nn.relu(normed(x, w["a"])), w["b"], stride)), w["c"])
        return jax.nn.relu(y + (normed(x, w["shortcut"], stride) if "shortcut" in w else x))

    def loss(params: Any, batch: Any, wrap: Callable[..., Any] = lambda fn: fn) -> jax.Array:
        x = wrap(stem)(batch["image"], params["stem"])
        for stride, w in zip(strides, params["blocks"], strict=True):
            x = wrap(functools.partial(block, stride))(x, w)
        logits = x.astype(jnp.float32).mean((1, 2)) @ params["head"]
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch["label"]).mean()

    batch = {"image": ShapeDtypeStruct((rows, side, side, 3), dtype), "label": ShapeDtypeStruct((rows,), "int32")}
    checkpointed, ours = functools.partial(loss, wrap=jax.checkpoint), {"microbatches": count, "whole_batch": True}
    methods = [
        Method("all rows at once", loss, {}),
        Method("a checkpoint round each block", checkpointed, {}),
        Method("statistics of each micro-batch (another loss)", loss, {"microbatches": count}),
        Method("`whole_batch`", loss, ours),
        Method("`whole_batch`, with those checkpoints", checkpointed, ours),
    ]
    return Problem(f"{'A small ResNet' if small else 'ResNet-50'}, {rows:,} rows", params, batch, methods)


def long_rows(small: bool, devices: int) -> list[Problem]:
    """One row for each device. The expert's loop and the tile take pieces of the same size."""
    if small:
        cases = [("Logits", (16384, 1, 64), 2048, {"logits": 128}, 128 * 16384 * 4)]
        cases += [("Attention", (256, 2, 64), 2048, {"queries": 128}, 8 * 128 * 2048 * 4)]
    else:
        cases = [("Llama 8B", (128256, 32, 4096), 32768, {"logits": 2048, "queries": 512}, 32 * 512 * 32768 * 2)]

    def problem(name: str, sizes: tuple[int, int, int], length: int, pieces: dict[str, int], tile: int) -> Problem:
        params, errors = _decoder(*sizes, "float32" if small else "bfloat16")
        methods = [
            Method("a checkpointed loop", lambda params, x: errors(params, x, **pieces).mean(), {}),
            Method("`tile`", lambda params, x: errors(params, x).mean(), {"tile": tile}),
        ]
        return Problem(
            f"{name}, {length:,} tokens", params, ShapeDtypeStruct((devices, length), "int32"), methods, not small
        )

    return list(itertools.starmap(problem, cases))
