"""GPT-2 in plain JAX. The parameters have the names and shapes of the published checkpoints."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.sharding import PartitionSpec as P

# Megatron's layout. The vocabulary (50257) divides by nothing useful, so the embedding splits its width.
RULES = {
    "wte|(c_attn|c_fc)/weight": P(None, "model"),
    "(c_attn|c_fc)/bias": P("model"),
    "c_proj/weight": P("model"),
    ".*": P(),
}


@dataclass(frozen=True)
class Config:
    """The defaults are GPT-2 small."""

    vocabulary: int = 50257
    positions: int = 1024
    width: int = 768
    layers: int = 12
    heads: int = 12


def init(config: Config, key: jax.Array) -> dict[str, Any]:
    keys, width = iter(jax.random.split(key, 2 + 4 * config.layers)), config.width

    def normal(*shape: int) -> jax.Array:
        return 0.02 * jax.random.normal(next(keys), shape)

    def dense(inputs: int, outputs: int) -> dict[str, jax.Array]:
        return {"weight": normal(inputs, outputs), "bias": jnp.zeros(outputs)}

    def norm() -> dict[str, jax.Array]:
        return {"weight": jnp.ones(width), "bias": jnp.zeros(width)}

    def block() -> dict[str, Any]:
        attention = {"c_attn": dense(width, 3 * width), "c_proj": dense(width, width)}
        mlp = {"c_fc": dense(width, 4 * width), "c_proj": dense(4 * width, width)}
        return {"ln_1": norm(), "attn": attention, "ln_2": norm(), "mlp": mlp}

    return {
        "wte": {"weight": normal(config.vocabulary, width)},
        "wpe": {"weight": normal(config.positions, width)},
        "h": [block() for _ in range(config.layers)],
        "ln_f": norm(),
    }


def logits(params: Any, tokens: jax.Array, config: Config) -> jax.Array:
    x = params["wte"]["weight"][tokens] + params["wpe"]["weight"][: tokens.shape[1]]
    for block in params["h"]:
        x += _attention(block["attn"], _norm(block["ln_1"], x), config.heads)
        hidden = jax.nn.gelu(_dense(block["mlp"]["c_fc"], _norm(block["ln_2"], x)))
        x += _dense(block["mlp"]["c_proj"], hidden)
    return _norm(params["ln_f"], x) @ params["wte"]["weight"].T


def loss(params: Any, tokens: jax.Array, config: Config) -> jax.Array:
    """The mean cross-entropy of each row's next token."""
    return optax.softmax_cross_entropy_with_integer_labels(logits(params, tokens[:, :-1], config), tokens[:, 1:]).mean()


def _dense(params: Any, x: jax.Array) -> jax.Array:
    return x @ params["weight"] + params["bias"]


def _norm(params: Any, x: jax.Array) -> jax.Array:
    centred = x - x.mean(-1, keepdims=True)
    return centred * jax.lax.rsqrt((centred**2).mean(-1, keepdims=True) + 1e-5) * params["weight"] + params["bias"]


def _attention(params: Any, x: jax.Array, heads: int) -> jax.Array:
    q, k, v = (part.reshape(*x.shape[:2], heads, -1) for part in jnp.split(_dense(params["c_attn"], x), 3, axis=-1))
    scores = jnp.einsum("bqhd,bkhd->bhqk", q, k) * q.shape[-1] ** -0.5
    weights = jax.nn.softmax(jnp.where(jnp.tri(x.shape[1], dtype=bool), scores, -1e30))
    return _dense(params["c_proj"], jnp.einsum("bhqk,bkhd->bqhd", weights, v).reshape(x.shape))
