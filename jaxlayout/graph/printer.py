"""A graph as text, one op to a line, with its bodies indented under it."""

from collections.abc import Iterator, Sequence

from jaxlayout.graph.jaxpr import Graph, Value


def text(graph: Graph, sources: bool = False) -> str:
    """With ``sources``, each op has the user's line beside it.

    >>> import jax.numpy as jnp
    >>> from jaxlayout.graph.jaxpr import trace
    >>> print(text(trace(lambda x: jnp.sin(x) * 2, jnp.ones(3))[0]))
    given v0: float32[3]
      v1: float32[3] = sin v0
      v2: float32[3] = mul v1, 2.0
    return v2
    """
    numbers: dict[Value, int] = {}

    def name(value: Value) -> str:
        if not value.is_constant:
            return f"v{numbers.setdefault(value, len(numbers))}"
        return f"constant{list(value.shape)}" if value.shape else str(getattr(value.contents, "val", value.contents))

    def defined(values: Sequence[Value]) -> str:
        return ", ".join(f"{name(value)}: {value.dtype}{list(value.shape)}" for value in values)

    def lines(graph: Graph, indent: str) -> Iterator[str]:
        yield f"{indent}given {defined(graph.inputs)}"
        for op in graph.ops:
            trips = f" × {op.trips}" if op.trips != 1 else ""
            source = f"  # {op.source}" if sources and op.source else ""
            yield f"{indent}  {defined(op.outputs)} = {op.name}{trips} {', '.join(map(name, op.inputs))}{source}"
            for body in op.bodies:
                yield from lines(body, indent + "    ")
        yield f"{indent}return {', '.join(map(name, graph.outputs))}"

    return "\n".join(line.rstrip() for line in lines(graph, ""))
