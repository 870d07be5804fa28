"""Lowering a step for GPUs that are not here, with stand-ins for the kernels that need their device to compile.

A stand-in is a custom call with the kernel's operands and results, which states the kernel's arithmetic. So the
compiler holds the same buffers, and the report prices the real kernel. Only programs that are compiled to be read get
stand-ins: the step itself is not changed, and has the real kernels wherever it runs.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental.custom_partitioning import custom_partitioning
from jax.interpreters import mlir
from jax.sharding import NamedSharding

from jaxlayout import compat
from jaxlayout.costs.hlo.flops import STAND_IN
from jaxlayout.graph.analysis.arithmetic import flops
from jaxlayout.graph.jaxpr import Op, equations, trace
from jaxlayout.graph.kernels import cudnn
from jaxlayout.graph.kernels.declared import KERNEL
from jaxlayout.graph.rules import rule
from jaxlayout.hardware.tracing import is_compile_only
from jaxlayout.layout import specs

_PALLAS = ("pallas_call", "mpmd_map")
_CUDNN = (cudnn.FORWARD, cudnn.BACKWARD)


def lower(jitted: Any, /, *args: Any, **keywords: Any) -> Any:
    """``jitted.lower(*args)``. Kernels get stand-ins if ``traced_for`` names compile-only GPUs."""
    device = jax.devices()[0]
    if device.platform != "gpu" or not is_compile_only(device):
        return jitted.lower(*args, **keywords)
    traced = jitted.trace(*args, **keywords)
    kernels = _kernels(traced.jaxpr, (KERNEL, *_PALLAS, *_CUDNN))
    if not kernels:
        return traced.lower()
    return _WithStandIns(compat.lower_with_rules(traced, {x: functools.partial(_lowering, x) for x in kernels}))


class _WithStandIns:
    """A ``jax.stages.Lowered``. The compiler refuses a custom call that has no code, unless told that none will run."""

    def __init__(self, lowered: Any) -> None:
        self._lowered = lowered

    def compile(self, options: dict[str, Any] | None = None) -> Any:
        return self._lowered.compile({**(options or {}), "xla_gpu_mock_custom_calls": True})

    def __getattr__(self, name: str) -> Any:
        return getattr(self._lowered, name)


def _lowering(primitive: Any, context: Any, *operands: Any, **params: Any) -> Any:
    def run(*xs: Any) -> Sequence[Any]:
        op = trace(lambda *ys: primitive.bind(*ys, **params), *xs)[0].ops[-1]
        if op.name != KERNEL:
            return _partitioned(op)(*xs) if op.name in _CUDNN else _stand_in(op, [y.shape for y in op.outputs], 1, *xs)
        body = params["declaration"].run
        is_opaque = _kernels(jax.make_jaxpr(body)(*xs), (KERNEL, "ffi_call", *_PALLAS, *_CUDNN))
        return _stand_in(op, [y.shape for y in op.outputs], 1, *xs) if is_opaque else body(*xs)

    return mlir.lower_fun(run, multiple_results=True)(context, *operands)


def _kernels(jaxpr: Any, names: Sequence[str]) -> set[Any]:
    return {
        primitive for primitive, params in equations(jaxpr) if primitive.name in names and not params.get("interpret")
    }


def _stand_in(op: Op, shapes: Sequence[tuple[int, ...]], devices: int, *operands: Any) -> Sequence[Any]:
    """One of ``devices`` equal parts of the op."""
    name = op.params["declaration"].name if op.name == KERNEL else "cuDNN attention" if op.name in _CUDNN else "Pallas"
    results = [jax.ShapeDtypeStruct(shape, value.dtype) for shape, value in zip(shapes, op.outputs, strict=True)]
    call = jax.ffi.ffi_call(STAND_IN, results)
    count = flops(op) / devices if rule(op).known else 0  # which the report lists as left out
    return call(*(x for x in operands if x.size), flops=np.int64(count), kernel=name)


def _partitioned(op: Op) -> Callable[..., Sequence[Any]]:
    """A stand-in that the compiler splits as it does cuDNN's attention: as the queries' rows and heads are."""
    found, values = rule(op), op.inputs + op.outputs
    rows = found.inputs + found.outputs

    def partition(mesh: Any, operands: Sequence[Any], _: Any) -> Any:
        given = zip(rows[0], specs.dims_of(operands[0].sharding.spec, len(rows[0])), strict=True)
        split = {f: axes for f, axes in given if f is not None and found.sizes[f] % specs.devices_on(mesh, axes) == 0}
        layouts = [NamedSharding(mesh, specs.spec_of([split.get(f, ()) for f in row])) for row in rows]  # type: ignore[arg-type]
        ins, outs = layouts[: len(operands)], layouts[len(operands) :]
        shapes = [layout.shard_shape(value.shape) for layout, value in zip(outs, op.outputs, strict=True)]
        devices = specs.devices_on(mesh, specs.used_axes(split.values()))
        return mesh, lambda *xs: tuple(_stand_in(op, shapes, devices, *xs)), tuple(outs), tuple(ins)

    # Shardy wants one size for each name, so the keys' fewer heads get a name of their own.
    def word(array: int, d: int) -> str:
        factor = rows[array][d]
        return f"own{array}_{d}" if factor is None else f"factor{factor}_{values[array].shape[d]}"

    words = [" ".join(word(i, d) for d in range(len(row))) for i, row in enumerate(rows)]
    call = custom_partitioning(lambda *xs: tuple(_stand_in(op, [y.shape for y in op.outputs], 1, *xs)))
    count = len(op.inputs)
    call.def_partition(partition, sharding_rule=f"{', '.join(words[:count])} -> {', '.join(words[count:])}")
    return call
