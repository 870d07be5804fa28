"""The models, hardware and batches of the training benchmark, each with the settings that an expert would try."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import ShapeDtypeStruct
from jax.sharding import PartitionSpec as P

from benchmarks.models import gpt2_model, llama_model
from benchmarks.networks import convolutional, experts, mlp

OPTIMIZER = optax.adamw(1e-4)
_SIZES = {
    "Llama 8B": {},
    "Llama 3B": {"width": 3072, "hidden": 8192, "layers": 28, "heads": 24},
    "Llama 1.1B": {"vocabulary": 32000, "width": 2048, "hidden": 5632, "layers": 22, "groups": 4},
    "Qwen3-0.6B": {"vocabulary": 151936, "width": 1024, "hidden": 3072, "layers": 28, "heads": 16, "head_size": 128},
}


class Case(NamedTuple):
    name: str
    topology: str
    loss: Callable[..., jax.Array]
    params: Any
    batch: Any
    rules: dict[str, P]
    """The usual layout over the axis "model"."""
    grid: Sequence[dict[str, Any]]
    """An expert's settings: ``model`` is that axis's size, ``nodes`` keeps FSDP within each of so many."""
    frozen: tuple[Any, ...] = ()
    edited: Callable[[Sequence[str] | None, int], Callable[..., jax.Array]] | None = None
    """The loss with checkpointed layers that keep the named values, and with its logits in so many tiles."""

    def __str__(self) -> str:
        first = jax.tree.leaves(self.batch)[0]
        rows = f"{len(first):,}×{first.shape[1] - 1:,} tokens" if first.dtype == jnp.int32 else f"{len(first):,} rows"
        return f"{self.name}, {self.topology}, {rows}"


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Adapted:
    """A frozen matrix plus a product of low rank, which stands in for the matrix in ``x @ w``."""

    base: Any
    a: Any
    b: Any

    def astype(self, dtype: Any) -> "Adapted":
        return jax.tree.map(lambda x: x.astype(dtype), self)

    def __rmatmul__(self, x: jax.Array) -> jax.Array:
        return x @ self.base + x @ self.a @ self.b


def tokens(rows: int, length: int) -> ShapeDtypeStruct:
    return ShapeDtypeStruct((rows, length + 1), jnp.int32)


def llama(name: str, topology: str, batch: ShapeDtypeStruct, grid: Sequence[dict[str, Any]]) -> Case:
    """The model has no checkpoint until the expert adds one. On GPUs it has cuDNN's attention."""
    size, _, variant = name.partition(", ")
    make = functools.partial(llama_model, flash=not topology.startswith("v"), **_SIZES[size])
    model = make(checkpointed=False)
    params, frozen = model.shapes, ()
    if is_tied := size.startswith("Qwen"):
        del params["head"]
    if variant == "LoRA":
        frozen = (jax.tree.map(lambda x: ShapeDtypeStruct(x.shape, jnp.bfloat16), params),)
        params = {name: _adapter(*params["layers"][name].shape) for name in ("q", "k", "v", "out")}

    def edited(keeps: Sequence[str] | None, tiles: int) -> Callable[..., jax.Array]:
        whole = make(checkpointed=keeps is not None, keeps=keeps or (), tiles=tiles).loss

        def loss(params: Any, tokens: jax.Array, base: Any = None) -> jax.Array:
            if base is not None:
                adapted = {name: Adapted(base["layers"][name], **factors) for name, factors in params.items()}
                params = base | {"layers": base["layers"] | adapted}
            return whole(params | {"head": params["embed"].T} if is_tied else params, tokens)

        return loss

    rules = {} if is_tied else model.rules
    return Case(name, topology, edited(None, 1), params, batch, rules, grid, frozen, edited)


def _adapter(layers: int, inputs: int, outputs: int, rank: int = 16) -> dict[str, ShapeDtypeStruct]:
    shapes = {"a": (layers, inputs, rank), "b": (layers, rank, outputs)}
    return {name: ShapeDtypeStruct(shape, "float32") for name, shape in shapes.items()}


def cases() -> list[Case]:
    gpt2, moe, vgg, wide = gpt2_model(), experts(), convolutional(), mlp(4096, 16384)

    def k(*counts: int, **others: Any) -> list[dict[str, Any]]:
        return [{"microbatches": count, **others} for count in counts]

    fsdp, offload = {"fsdp": True}, {"offload": True}
    return [
        Case("GPT-2 small", "v5e-8", gpt2.loss, gpt2.shapes, tokens(64, 1024), gpt2.rules,
             k(1, remat=True) + k(2, 4, 8)),
        llama("Qwen3-0.6B", "v6e-1", tokens(32, 1024), k(4, 8, 16, 32)),
        llama("Llama 8B", "v5e-8", tokens(64, 1024),
              k(4, **fsdp, **offload) + k(8, layered=True, **fsdp, **offload) + k(4, model=2, **fsdp, **offload)
              + k(64, model=8, **offload) + k(8, model=4, **fsdp, **offload)),
        llama("Llama 8B", "v5e-256", tokens(1024, 1024),
              k(1, **fsdp) + k(4, layered=True, **fsdp) + k(1, model=4, **fsdp) + k(8, 32, model=8)),
        llama("Llama 8B, LoRA", "v5e-8", tokens(32, 1024), k(1, 4, **fsdp) + k(32, model=8) + k(4, model=4)),
        Case("Mixture of experts", "v5e-8", moe.loss, moe.shapes, tokens(128, 512), moe.rules,
             k(1, 4) + k(1, **fsdp) + k(1, model=2) + k(1, model=2, **fsdp) + k(2, model=8)),
        llama("Llama 1.1B", "v6e-16", tokens(128, 2048),
              k(2, 4, 8) + k(1, **fsdp) + k(8, layered=True, **fsdp) + k(8, model=2)),
        llama("Llama 3B", "v4-64", tokens(256, 2048),
              k(1, 2, **fsdp) + k(8, layered=True, **fsdp) + k(8, model=2, **fsdp) + k(16, model=4)),
        Case("Convolutional", "v4-16", vgg.loss, vgg.shapes, vgg.batch(2048), vgg.rules,
             k(1, 4, 16) + k(1, **fsdp) + k(1, model=2)),
        Case("MLP", "v5p-32", wide.loss, wide.shapes, wide.batch(8192), wide.rules,
             k(1) + k(1, **fsdp) + k(1, model=4) + k(1, model=4, **fsdp) + k(1, model=16)),

        Case("GPT-2 small", "h100:8", gpt2.loss, gpt2.shapes, tokens(256, 1024), gpt2.rules,
             k(1, remat=True) + k(1, 2, 4)),
        llama("Qwen3-0.6B", "h100:1", tokens(32, 1024), k(1, 2, 4, 8)),
        llama("Llama 8B", "h100:2x8", tokens(128, 1024),
              k(1, 2, **fsdp) + k(1, nodes=2, **fsdp) + k(4, model=8) + k(4, model=2)),
        llama("Llama 8B", "h100:2x8", tokens(64, 4096),
              k(1, 2, 4, **fsdp) + k(2, 4, nodes=2, **fsdp) + k(8, model=4)),
        llama("Llama 8B", "h100:8", tokens(16, 32768), k(1, 2, **fsdp) + k(4, model=2, **fsdp) + k(16, model=8)),
        llama("Llama 8B", "h100:32x8", tokens(1024, 1024),
              k(1, **fsdp) + k(1, nodes=32, **fsdp) + k(2, model=8) + k(1, model=2) + k(1, model=4, **fsdp)),
        llama("Llama 8B, LoRA", "h100:8", tokens(32, 1024), k(1, 2, 4) + k(1, **fsdp)),
        Case("Mixture of experts", "h100:8", moe.loss, moe.shapes, tokens(128, 512), moe.rules,
             k(1, 4) + k(1, **fsdp) + k(1, model=2) + k(1, model=2, **fsdp) + k(1, model=8)),
        llama("Llama 3B", "a100:4x8", tokens(256, 2048),
              k(1, 2, 4, **fsdp) + k(2, 4, nodes=4, **fsdp) + k(4, 8) + k(4, model=2)),
        llama("Llama 1.1B", "l4:4", tokens(32, 2048), k(1, 2, 4, 8) + k(1, 2, 4, **fsdp) + k(8, model=2)),
        Case("MLP", "b200:8", wide.loss, wide.shapes, wide.batch(8192), wide.rules,
             k(1) + k(1, **fsdp) + k(1, model=2) + k(1, model=4, **fsdp) + k(1, model=8)),
    ]  # fmt: skip
