"""The independence analysis, asked about the rows of a batch."""

from collections.abc import Sequence

from jaxlayout.graph.analysis.independence import Independence, Meeting
from jaxlayout.graph.analysis.splits import SUM, Place
from jaxlayout.graph.jaxpr import LOOP, Graph, Value
from jaxlayout.graph.nodes import loop_of
from jaxlayout.graph.walk import walk


def row_count(batch: Sequence[Value]) -> int:
    """The rows of the batch's largest array."""
    return max(batch, key=lambda value: value.nbytes).shape[0] if batch else 0


def follow_rows(
    graph: Graph, batch: Sequence[Value], padded: bool = False, shares: int = 1, run: int = 1
) -> Independence:
    """An array of the batch with several times as many rows has that many neighbours for each. Others are whole.

    The rows are read as ``(shares, length, run)``, and it is the middle one that is followed.
    """
    rows = row_count(batch)
    seeds = {x: Place(0, shares, run * x.shape[0] // rows) for x in batch if x.nbytes and x.shape[0] % rows == 0}
    return Independence(graph, seeds, rows // (shares * run), padded)


def within_microbatch(graph: Graph) -> dict[Value, Place]:
    """The values in the loops over micro-batches that grow with a micro-batch, which must have two rows or more."""
    found: dict[Value, Place] = {}
    for op in (op for op, _ in walk(graph) if op.name == LOOP):
        (body,), loop = op.bodies, loop_of(op)
        pairs = zip(loop.inputs(body.inputs).sliced, loop.places, strict=False)
        seeds = {value: Place(*place) for value, place in pairs if place}
        first, place = next(iter(seeds.items()))
        found |= Independence(body, seeds, first.shape[place.dim] // (place.major * place.minor)).places
    return found


def described(meeting: Meeting) -> str:
    """Such as "train.py:12 divides by a sum over the rows"."""
    reader, value, form = meeting
    if isinstance(form, Place):
        how = "compares each row with the others" if reader.name == "dot_general" else "needs all rows at once"
    elif form != SUM:
        how = f"needs the {form} over all rows"
    else:
        is_divisor = reader.name == "div" and value is reader.inputs[1]
        how = "divides by a sum over the rows" if is_divisor else "needs a sum over all rows"
    return f"{reader.source or reader.name} {how}"
