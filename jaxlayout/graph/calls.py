"""Tracing a call whose arguments and results hold more than arrays, and naming its inputs."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax

from jaxlayout.errors import LayoutError
from jaxlayout.graph.jaxpr import MAX_DEPTH, Graph, trace
from jaxlayout.layout.trees import Leaf, is_array, leaves_of


@dataclass(frozen=True)
class Call:
    graph: Graph
    """Its inputs are the arrays among the arguments, and its outputs the arrays among the results."""
    arrays: list[Any]
    results: Callable[[Sequence[Any]], Any]
    """Rebuilds the function's result from values for the graph's outputs."""


def require_callable(fn: Any) -> None:
    if not callable(fn):
        raise LayoutError(f"fn must be a function, not {type(fn).__name__}. Pass the function itself, uncalled.")


def trace_call(fn: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Call:
    """Trace ``fn`` on its arrays. Other leaves, such as flags, sizes and activation functions, stay as they are."""
    arrays, arguments = _partition((tuple(args), kwargs))
    builders = []

    def flat(*values: Any) -> list[Any]:
        positional, keywords = arguments(values)
        outputs, results = _partition(fn(*positional, **keywords))
        builders.append(results)
        return outputs

    try:
        graph, _ = trace(flat, *arrays)
    except RecursionError:  # Python's own limit may come before the walker's
        raise LayoutError(f"Calls nest too far to trace; at most {MAX_DEPTH} deep is followed. Remove some.") from None
    return Call(graph, arrays, builders[0])


def _partition(tree: Any) -> tuple[list[Any], Callable[[Sequence[Any]], Any]]:
    leaves, structure = jax.tree.flatten(tree)
    others = {i: leaf for i, leaf in enumerate(leaves) if not is_traced(leaf)}

    def combine(arrays: Sequence[Any]) -> Any:
        rest = iter(arrays)
        return jax.tree.unflatten(structure, [others[i] if i in others else next(rest) for i in range(len(leaves))])

    return [leaf for leaf in leaves if is_traced(leaf)], combine


def is_traced(leaf: Any) -> bool:
    return is_array(leaf) and not isinstance(leaf, type)  # np.float32 has a shape and a dtype too


def named_arrays(fn: Callable[..., Any], args: Sequence[Any]) -> list[Leaf]:
    """The arrays among ``args``, each with a path that starts at its argument's name."""
    try:
        parameters = list(inspect.signature(fn).parameters.values())
    except ValueError:  # some built-in functions have no signature
        parameters = []
    names = [(p.name,) for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    rest = next((p.name for p in parameters if p.kind == p.VAR_POSITIONAL), "args")
    prefixes = [*names, *((rest, str(i)) for i in range(len(args)))]
    return [
        leaf._replace(path=prefix + leaf.path)
        for prefix, arg in zip(prefixes, args, strict=False)
        for leaf in leaves_of(arg)
        if is_traced(leaf.value)
    ]
