"""The rules of cuDNN's attention, which ``jax.nn.dot_product_attention(implementation="cudnn")`` calls."""

from typing import Any

from jaxlayout.graph.factors import Labels, Rule, build
from jaxlayout.graph.jaxpr import Op
from jaxlayout.graph.rules import register

FORWARD, BACKWARD = "dot_product_attention_fwd_wrapper", "dot_product_attention_bwd_wrapper"
_HEADS_FIRST = 1
"""The ``layout`` of arrays that are [batch, heads, tokens, width]. In the other, tokens come before heads."""


def attention_flops(
    pairs: tuple[int, int, int, int], widths: tuple[int, int], *, causal: bool, window: int | None, backward: bool
) -> float:
    """``pairs`` is (batch, heads, queries, keys), and ``widths`` those of a key and a value. Masked pairs are free."""
    (batch, heads, queries, keys), (key, value) = pairs, widths
    seen: float = min(window or keys, keys)
    if causal:
        ramp = min(seen, queries)  # the first queries see 0, 1, 2, ... keys
        seen = ramp * (1 - ramp / (2 * queries))
    # The backward pass makes the scores again, and then two products for each of the forward pass's.
    return 2 * batch * heads * queries * seen * (3 * key + 2 * value if backward else key + value)


def _flops(op: Op) -> float:
    query, _, value = (x.shape for x in op.inputs[:3])
    heads, tokens = (1, 2) if op.params["layout"] == _HEADS_FIRST else (2, 1)
    return attention_flops(
        (query[0], query[heads], query[tokens], value[tokens]),
        (query[3], value[3]),
        causal="CAUSAL" in op.params["mask_type"].name,
        window=op.params["sliding_window_length"],
        backward=op.name == BACKWARD,
    )


def _dims(op: Op, layout: int, dropout_rate: float, score_mod: Any = None, **_: Any) -> Rule:
    """Rows and heads are apart. The operands are q, k, v, a bias, two lengths, two offsets and two page tables."""
    if any(0 not in table.shape for table in op.inputs[8:10]):
        return build(op, [], [])
    qkv: Labels = ["batch", "heads"] if layout == _HEADS_FIRST else ["batch", None, "heads"]
    stats: Labels = ["batch", "heads"]
    given = zip(op.inputs[3:8], [stats, *[["batch"]] * 4], strict=True)
    operands = [qkv, qkv, qkv, *([] if 0 in x.shape else labels for x, labels in given), [], []]
    results = [qkv, stats]
    if op.name == BACKWARD:
        operands, results = [*operands, stats, qkv, qkv], [qkv, qkv, qkv, stats]
    results = results[: len(op.outputs)]
    # A gradient of size 1 along one of them is a sum over it, and the other results are not.
    pairs = zip(op.outputs, results, strict=True)
    tied = {label for x, labels in pairs for label, size in zip(labels, x.shape, strict=False) if size == 1}
    if dropout_rate > 0 or score_mod is not None or 0 not in op.inputs[6].shape:  # these go by an entry's position
        tied = {"batch", "heads"}
    return build(op, operands, results, indexed=tied)


register(f"{FORWARD} {BACKWARD}", _dims, flops=_flops, heavy=True)
