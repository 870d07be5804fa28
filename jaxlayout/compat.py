"""Tests and accessors for what differs between versions of JAX, and for behaviour of JAX or optax that is not public.

It is not all that leans on either. graph/ reads the names and parameters of primitives, interop/ the internals of other
libraries, and costs/hlo/ the compiler's text. A workaround that suits every version stands where it is needed.
"""

import operator
import re
from collections.abc import Callable, Sequence
from typing import Any, Literal

import jax
from jax.interpreters import mlir

JITTED = type(jax.jit(abs))
"""The class of a jitted function, which JAX does not export."""


def bind(primitive: Any, args: Sequence[Any], params: dict[str, Any]) -> Any:
    """Apply a primitive with the parameters that a jaxpr stores for it."""
    bound = primitive.get_bind_params(params)
    # Older versions pass the functions inside a higher-order primitive as leading operands.
    functions, keywords = bound if isinstance(bound, tuple) else ((), bound)
    return primitive.bind(*functions, *args, **keywords)


def are_of_one_trace(x: Any, tracer: Any) -> bool:
    """Whether ``x`` is a tracer of the same trace as ``tracer``. JAX does not say when a trace has ended."""
    return isinstance(x, jax.core.Tracer) and x._trace is tracer._trace


def manual_axes(params: dict[str, Any]) -> frozenset[str]:
    """The mesh axes that a ``shard_map`` equation makes manual."""
    return frozenset(params["newly_manual_axes" if "newly_manual_axes" in params else "manual_axes"])


def partitions_host_arrays(platform: str) -> bool:
    """Whether a program with sharded results may use host memory. The CPU compiler of jax 0.7 refuses it."""
    return platform != "cpu" or jax.__version_info__ >= (0, 12)


def schedules_by_barriers(platform: str) -> bool:
    """Whether ``optimization_barrier`` orders work. The CPU compiler before jax 0.12 drops it before it schedules."""
    return platform != "cpu" or jax.__version_info__ >= (0, 12)


RECOMPUTATION_SCOPE = "rematted_computation"
"""The name scope of what ``jax.checkpoint`` runs again in the backward pass."""


def differentiation_pass(scope: str) -> Literal["forward", "backward"] | None:
    """The pass of ``grad`` that made an op: "forward", "backward" or None. Only its name stack says."""
    if "transpose(" in scope:
        return "backward"
    return "forward" if "jvp(" in scope else None


def with_variables_set(shape: Sequence[Any], value_of: Callable[[str], int]) -> tuple[int, ...]:
    """A symbolic shape with a value for each dimension variable. JAX has no way to list them but to print the shape."""
    variable = r"\b[^\W\d]\w*\b(?!\()"  # a name that is not a function's, such as floordiv
    texts = [re.sub(variable, lambda name: str(value_of(name[0])), str(size)) for size in shape]
    functions = {"floordiv": operator.floordiv, "mod": operator.mod, "max": max, "min": min}
    # Only numbers, operators and those functions are left.
    return tuple(eval(text.replace("^", "**"), {"__builtins__": functions}) for text in texts)


def is_optax_state(node: Any) -> bool:
    """optax's states are named tuples with no common base, so only their module tells them from the user's own."""
    return type(node).__module__.startswith("optax.")


def island_of(device: Any) -> int:
    """Which TPU slice or GPU node a device is in. Only the slow network joins one such island to another."""
    coords = list(getattr(device, "coords", ()))
    # A compile-only GPU gives 0 as its index, and has its node as the first of three coordinates.
    node = coords[0] if len(coords) == 3 and device.platform == "gpu" else 0
    is_renamed = device.platform == "gpu" and hasattr(device, "partition_index")
    return getattr(device, "partition_index" if is_renamed else "slice_index", 0) or node


def is_nested_options_error(error: Exception) -> bool:
    """Whether JAX refused to trace through a ``jit`` because it has ``compiler_options``."""
    return isinstance(error, ValueError) and "compiler_options" in str(error) and "top-level" in str(error)


def context_devices() -> list[Any]:
    """The devices of the mesh that ``jax.set_mesh`` has set. Older versions of JAX do not tell."""
    mesh = jax.sharding.get_mesh() if hasattr(jax.sharding, "get_mesh") else None
    return [] if mesh is None or mesh.empty else list(mesh.devices.flat)


def partitions(spec: Any) -> tuple[Any, ...]:
    """A ``PartitionSpec``'s entry for each dimension. Newer versions refuse to iterate over one with unreduced axes."""
    return tuple(getattr(spec, "partitions", spec))


def is_side_effect(effect: Any) -> bool:
    """False for the effect that only says which mesh axes a collective names. JAX does not export its class."""
    return type(effect).__name__ != "NamedAxisEffect"


def lists_its_shardings(compiled: Any) -> bool:
    """False for a program with a ref. That adds a hidden operand or result, and JAX then fails to list any."""
    try:
        _ = compiled.input_shardings, compiled.output_shardings
    except ValueError:
        return False
    return True


def is_nested_ref_error(error: Exception) -> bool:
    """Whether jax 0.7 failed to trace through a ``jit`` that closes over both a ref and an array."""
    return isinstance(error, ValueError) and "JaxprInputEffect" in str(error)


def lower_with_rules(traced: Any, rules: dict[Any, Callable[..., Any]]) -> Any:
    """``traced.lower()``, with these lowering rules for some primitives. JAX takes them only by a private keyword."""
    return traced.lower(_private_parameters=mlir.LoweringParameters(override_lowering_rules=tuple(rules.items())))  # type: ignore[arg-type]
