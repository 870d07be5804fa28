"""GPT-2 in plain JAX. The parameters have the names and shapes of the published checkpoints."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.sharding import PartitionSpec as P

# Megatron's layout. The vocabulary (50257) divides by nothing useful, so the embedding splits its width.
RULES = {
    "wte|lm_head|(c_attn|c_fc)/weight": P(None, "model"),
    "(c_attn|c_fc)/bias": P("model"),
    "c_proj/weight": P("model"),
    ".*": P(),
}

DROPOUT = 0.1

ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    **dict.fromkeys(["gelu_new", "gelu_fast", "gelu_pytorch_tanh"], jax.nn.gelu),
    **dict.fromkeys(["silu", "swish"], jax.nn.silu),
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    "relu": jax.nn.relu,
    "tanh": jnp.tanh,
}


@dataclass(frozen=True)
class Config:
    """The defaults are GPT-2 small."""

    vocabulary: int = 50257
    positions: int = 1024
    width: int = 768
    layers: int = 12
    heads: int = 12
    hidden: int | None = None
    """The width inside each MLP. None means four times ``width``."""
    activation: str = "gelu_new"
    epsilon: float = 1e-5
    scale_by_width: bool = True
    """Whether attention scores are divided by the square root of a head's width."""
    scale_by_layer: bool = False
    """Whether they are also divided by the layer's number, counted from 1."""
    tied: bool = True
    """Whether the output layer is the token embedding."""


def init(config: Config, key: jax.Array) -> dict[str, Any]:
    keys, width = iter(jax.random.split(key, 2 + 4 * config.layers)), config.width
    hidden = config.hidden or 4 * width

    def normal(*shape: int) -> jax.Array:
        return 0.02 * jax.random.normal(next(keys), shape)

    def dense(inputs: int, outputs: int) -> dict[str, jax.Array]:
        return {"weight": normal(inputs, outputs), "bias": jnp.zeros(outputs)}

    def norm() -> dict[str, jax.Array]:
        return {"weight": jnp.ones(width), "bias": jnp.zeros(width)}

    def block() -> dict[str, Any]:
        attention = {"c_attn": dense(width, 3 * width), "c_proj": dense(width, width)}
        mlp = {"c_fc": dense(width, hidden), "c_proj": dense(hidden, width)}
        return {"ln_1": norm(), "attn": attention, "ln_2": norm(), "mlp": mlp}

    params = {
        "wte": {"weight": normal(config.vocabulary, width)},
        "wpe": {"weight": normal(config.positions, width)},
        "h": [block() for _ in range(config.layers)],
        "ln_f": norm(),
    }
    if not config.tied:
        params["lm_head"] = {"weight": 0.02 * jax.random.normal(jax.random.fold_in(key, 1), (config.vocabulary, width))}
    return params


def logits(params: Any, tokens: jax.Array, config: Config, key: jax.Array | None = None) -> jax.Array:
    """With a key, dropout applies to the embeddings and to what each sublayer adds."""

    def dropped(x: jax.Array, place: int) -> jax.Array:
        if key is None:
            return x
        return jnp.where(
            jax.random.bernoulli(jax.random.fold_in(key, place), 1 - DROPOUT, x.shape), x / (1 - DROPOUT), 0
        )

    x = dropped(params["wte"]["weight"][tokens] + params["wpe"]["weight"][: tokens.shape[1]], 0)
    for layer, block in enumerate(params["h"]):
        x += dropped(_attention(block["attn"], _norm(block["ln_1"], x, config.epsilon), config, layer), 2 * layer + 1)
        hidden = _dense(block["mlp"]["c_fc"], _norm(block["ln_2"], x, config.epsilon))
        x += dropped(_dense(block["mlp"]["c_proj"], ACTIVATIONS[config.activation](hidden)), 2 * layer + 2)
    return _norm(params["ln_f"], x, config.epsilon) @ params["wte" if config.tied else "lm_head"]["weight"].T


def token_losses(params: Any, tokens: jax.Array, config: Config, key: jax.Array | None = None) -> jax.Array:
    """The cross-entropy of each token but the first."""
    return optax.softmax_cross_entropy_with_integer_labels(logits(params, tokens[:, :-1], config, key), tokens[:, 1:])


def loss(params: Any, tokens: jax.Array, config: Config) -> jax.Array:
    return token_losses(params, tokens, config).mean()


def masked_loss(params: Any, batch: Any, key: jax.Array | None = None, *, config: Config) -> jax.Array:
    """The mean over the tokens that are not padding."""
    return (token_losses(params, batch["tokens"], config, key) * batch["mask"]).sum() / batch["mask"].sum()


def _dense(params: Any, x: jax.Array) -> jax.Array:
    return x @ params["weight"] + params["bias"]


def _norm(params: Any, x: jax.Array, epsilon: float) -> jax.Array:
    centred = x - x.mean(-1, keepdims=True)
    return centred * jax.lax.rsqrt((centred**2).mean(-1, keepdims=True) + epsilon) * params["weight"] + params["bias"]


def _attention(params: Any, x: jax.Array, config: Config, layer: int) -> jax.Array:
    heads = config.heads
    scale = (config.width // heads) ** -0.5 if config.scale_by_width else 1.0
    if config.scale_by_layer:
        scale /= layer + 1
    q, k, v = (part.reshape(*x.shape[:2], heads, -1) for part in jnp.split(_dense(params["c_attn"], x), 3, axis=-1))
    scores = jnp.einsum("bqhd,bkhd->bhqk", q, k) * scale
    weights = jax.nn.softmax(jnp.where(jnp.tri(x.shape[1], dtype=bool), scores, -1e30))
    return _dense(params["c_proj"], jnp.einsum("bhqk,bkhd->bqhd", weights, v).reshape(x.shape))
