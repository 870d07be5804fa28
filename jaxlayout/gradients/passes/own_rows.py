"""Lookups in which each row reads its own row, such as ``logits[arange(rows), labels]``.

JAX writes these as a gather whose indices point anywhere, so the rows seem to mix, and XLA gathers the batch. This pass
finds the columns of indices that only count along a dimension, and makes that a batching dimension, as ``vmap`` would:

    gather(x[8, 5], concatenate(iota[8, 1], labels[8, 1]))   ->   gather(x[8, 5], labels[8, 1]), batched over 0
"""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxlayout.graph.jaxpr import Graph, Link, Op, Value, stacked_outputs
from jaxlayout.graph.primitives import indexed_dims
from jaxlayout.graph.replace import replaceable, replaced
from jaxlayout.layout.specs import dims_of

_LOOKUPS = (
    "gather",
    "scatter",
    *(f"scatter{dash}{how}" for how in ("add", "sub", "mul", "min", "max") for dash in "-_"),
)
_KEEP_ENTRIES = {
    *("convert_element_type", "copy", "device_put", "name", "pvary"),
    *("reshard", "sharding_constraint", "stage", "stop_gradient"),
}


class _Fields(NamedTuple):
    """What a gather's and a scatter's dimension numbers call the same things."""

    dropped: str
    pointed: str
    index_batch: str


_GATHER = _Fields("collapsed_slice_dims", "start_index_map", "start_indices_batching_dims")
_SCATTER = _Fields("inserted_window_dims", "scatter_dims_to_operand_dims", "scatter_indices_batching_dims")


def batch_own_rows(graph: Graph, context: object = None) -> Graph:
    """``graph`` with such gathers and scatters batched. If it has none, the same object."""
    lookups = [op for op in replaceable(graph, _LOOKUPS) if len(indexed_dims(op)) > 1]
    if not lookups:
        return graph
    counters = _Counters(graph)
    found = {op: _batched_columns(op, counters) for op in lookups}
    return replaced(graph, {op: functools.partial(_lookup, op, columns) for op, columns in found.items() if columns})


def _batched_columns(op: Op, counters: "_Counters") -> dict[int, int]:
    """The columns of the indices that can go, each with the dimension of the indices along which it counts."""
    (operand, indices), fields = op.inputs[:2], _GATHER if op.name == "gather" else _SCATTER
    numbers, found = op.params["dimension_numbers"], dict[int, int]()
    for column, dim in enumerate(indexed_dims(op)):
        along = counters.along(indices, column)
        if along is None or along in (*found.values(), *getattr(numbers, fields.index_batch), len(indices.shape) - 1):
            continue
        is_alike = _size_and_axes(operand, dim) == _size_and_axes(indices, along)
        if is_alike and dim in getattr(numbers, fields.dropped) and len(found) + 1 < indices.shape[-1]:
            found[column] = along
    return found


def _size_and_axes(value: Value, dim: int) -> tuple[int, Any]:
    return value.shape[dim], dims_of(value.aval.sharding.spec, len(value.shape))[dim]


def _lookup(op: Op, columns: dict[int, int], operand: Any, indices: Any, *updates: Any) -> list[Any]:
    numbers, fields = op.params["dimension_numbers"], _GATHER if op.name == "gather" else _SCATTER
    pointed = indexed_dims(op)
    kept = [column for column in range(len(pointed)) if column not in columns]
    pairs = dict(zip(numbers.operand_batching_dims, getattr(numbers, fields.index_batch), strict=True))
    pairs |= {pointed[column]: along for column, along in columns.items()}
    changes = {
        fields.dropped: tuple(d for d in getattr(numbers, fields.dropped) if d not in pairs),
        fields.pointed: tuple(pointed[column] for column in kept),
        fields.index_batch: tuple(pairs[d] for d in sorted(pairs)),
        "operand_batching_dims": tuple(sorted(pairs)),
    }
    indices = jnp.concatenate([jax.lax.slice_in_dim(indices, column, column + 1, axis=-1) for column in kept], -1)
    return op.apply(operand, indices, *updates, dimension_numbers=numbers._replace(**changes), indices_are_sorted=False)


class _Counters:
    """Traces integers back to an ``arange``."""

    def __init__(self, graph: Graph) -> None:
        self._makers: dict[Value, Op | Link] = {}
        self._read(graph)

    def _read(self, graph: Graph) -> None:
        for op in graph.ops:
            if not op.bodies:
                self._makers |= dict.fromkeys(op.outputs, op)
                continue
            carried = {link.target for link in op.carries}
            certain = {"cond": [], "while": [], "scan": stacked_outputs(op)}.get(op.name, op.outputs)
            if op.name != "shard_map":
                self._makers |= {link.target: link for link in op.entries if link.target not in carried}
                self._makers |= {link.target: link for link in op.exits if link.target in certain}
            for body in op.bodies:
                self._read(body)

    def along(self, value: Value, column: int | None = None) -> int | None:
        """The dimension along which ``value``, or one column of its last dimension, is 0, 1, 2 and so on."""
        maker = self._makers.get(value)
        if isinstance(maker, Link):
            dim = self.along(maker.source, column)
            return None if dim is None or dim + maker.shift < 0 else dim + maker.shift
        if maker is None:
            return _constant_along(value, column)
        if maker.name == "concatenate" and column is not None and maker.params["dimension"] == len(value.shape) - 1:
            parts = [(part, i) for part in maker.inputs for i in range(part.shape[-1])]
            return self.along(*parts[column])
        dim = self._made_along(maker, column)
        fits = jnp.issubdtype(value.dtype, jnp.integer)
        return dim if dim is not None and fits and value.shape[dim] - 1 <= jnp.iinfo(value.dtype).max else None

    def _made_along(self, op: Op, column: int | None) -> int | None:
        if op.name == "iota":
            return op.params["dimension"]
        if op.name in _KEEP_ENTRIES and len(op.inputs) == 1:
            return self.along(op.inputs[0], column)
        if op.name == "select_n":  # JAX wraps negative indices round, and a counter has none
            return self.along(op.inputs[1], column) if self._is_false(op.inputs[0]) else None
        if op.name not in ("broadcast_in_dim", "reshape", "squeeze"):
            return None
        before, after = op.inputs[0].shape, op.outputs[0].shape
        targets = op.params.get("broadcast_dimensions")
        keeps_columns = before[-1:] == after[-1:] and (targets is None or len(after) - 1 in targets[-1:])
        if (dim := self.along(op.inputs[0], column if keeps_columns else None)) is None:
            return None
        if targets is not None:
            return targets[dim] if after[targets[dim]] == before[dim] else None
        if op.name == "reshape" and op.params["dimensions"] is not None:
            return None
        place = math.prod(before[:dim]), before[dim]
        return next((d for d, size in enumerate(after) if (math.prod(after[:d]), size) == place), None)

    def _is_false(self, value: Value) -> bool:
        """Whether a test is false everywhere, as a constant or because it asks if a counter is negative."""
        op = self._makers.get(value)
        if isinstance(op, Link):
            return self._is_false(op.source)
        if op is None:
            return (test := _concrete(value)) is not None and not test.any()
        if op.name != "lt":
            return False
        bound = _concrete(op.inputs[1])
        return bound is not None and not bound.any() and self.along(op.inputs[0]) is not None


def _concrete(value: Value) -> np.ndarray | None:
    is_known = value.is_constant and not isinstance(value.contents, jax.core.Tracer)
    is_here = getattr(value.contents, "is_fully_addressable", True) if is_known else False
    return np.asarray(value.contents) if is_here and value.dtype.kind in "biu" else None


def _constant_along(value: Value, column: int | None) -> int | None:
    array = _concrete(value)
    if array is None:
        return None
    array = array if column is None else array[..., column : column + 1]
    counters: Any = enumerate(np.indices(array.shape, sparse=True))
    return next((d for d, counter in counters if array.shape[d] > 1 and (array == counter).all()), None)
