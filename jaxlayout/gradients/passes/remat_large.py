"""Keeping large values out of the backward pass's residuals, so that each is made and consumed in one place.

Each run of ops during which a large value is live gets a checkpoint. In attention, that leaves q, k and v to be kept::

    q, k, v = ...  [ scores = q @ k.T;  p = softmax(where(mask, scores));  mixed = p @ v ]  ...

Before that, a large value that is cheap to make from small ones, as the mask or a bias by position is, moves to each of
its readers.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from jaxlayout.gradients.passes.large import spread_from_weights
from jaxlayout.gradients.passes.slices_first import with_slices_first
from jaxlayout.graph.analysis.layers import Layers, has_product, ops_within, within_layer
from jaxlayout.graph.analysis.shares import Shares
from jaxlayout.graph.jaxpr import Graph, Op, Value, scan_groups
from jaxlayout.graph.replace import rewritten
from jaxlayout.graph.rules import rule
from jaxlayout.graph.subgraphs import last_reads, subgraph
from jaxlayout.graph.walk import Values, replay, walk

_SLICES_IN_A_ROW = 3


def without_large_residuals(shares: Shares, largest: float) -> Shares:
    """The graph of ``shares``, changed so that its derivative keeps no value of over ``largest`` bytes on a device.

    The values between layers are kept in any case, so whatever is no larger than those does not count as large.
    """
    repeated = [x for x in Layers.of_loss(shares.graph, shares.weights) if x.trips > 1 or x.twin is not x]
    between = {value for layer in repeated for value in layer.graph.inputs} & shares.differentiated & shares.activations
    largest = max([largest, *map(shares.nbytes, between)])

    def large(shares: Shares) -> set[Value]:
        made = {value for op, _ in walk(shares.graph) for value in op.outputs}
        made -= shares.of_weights - shares.activations - spread_from_weights(shares.graph, shares.weights)
        return {x for x in made if shares.nbytes(x) > largest}

    for _ in range(_SLICES_IN_A_ROW):
        shares, before = shares.of(with_slices_first(shares.graph, large(shares), shares.activations)), shares
        if shares is before:
            break
    shares = shares.of(with_masks_at_readers(shares.graph, large(shares), shares.differentiated & shares.activations))
    runs = _Runs(shares, large(shares))
    return shares.of(rewritten(shares.graph, runs.run)) if runs.is_needed else shares


def with_masks_at_readers(graph: Graph, large: set[Value], fixed: set[Value]) -> Graph:
    """The ``fixed`` values stay where they are made."""
    masks = _Masks(graph, large, fixed)
    return rewritten(graph, masks.run) if masks.is_needed else graph


@dataclass(frozen=True, eq=False)
class _Recipe:
    """Stands for an op's only result, until something reads it."""

    op: Op
    args: Sequence[Any]


class _Masks:
    """Makes each mask again just before each op that reads it, inside a scan or a checkpoint too."""

    def __init__(self, graph: Graph, large: set[Value], fixed: set[Value]) -> None:
        self._masks: set[Value] = set()
        for op, _ in walk(graph):
            is_cheap = len(op.outputs) == 1 and not (op.bodies or op.has_effects or has_product(op)) and rule(op).known
            is_candidate = is_cheap and op.outputs[0] in large and op.outputs[0] not in fixed
            if is_candidate and large.intersection(op.inputs) <= self._masks:
                self._masks.add(op.outputs[0])
        self.is_needed = bool(self._masks)

    def run(self, graph: Graph, args: Sequence[Any]) -> list[Any]:
        return _made(replay(graph, args, self._run_op))

    def _run_op(self, op: Op, args: list[Any]) -> list[Any]:
        if not self._masks.isdisjoint(op.outputs):
            return [_Recipe(op, args)]
        takes_recipe = any(isinstance(x, _Recipe) for x in args)
        if not op.can_rebuild or not (
            takes_recipe or any(x.outputs and x.outputs[0] in self._masks for x in ops_within([op]))
        ):
            return op.apply(*_made(args))
        # The body closes over the recipes that it takes as they are, and gets a scalar in their places.
        whole = scan_groups(op)[0] if op.name == "scan" else len(args) if op.name in ("checkpoint", "remat2") else 0
        recipes = {i: x for i, x in enumerate(args[:whole]) if isinstance(x, _Recipe)}
        args = _made([jnp.zeros(()) if i in recipes else x for i, x in enumerate(args)])
        return op.rebuild(args, lambda body, xs: self.run(body, [recipes.get(i, x) for i, x in enumerate(xs)]))


def _made(args: Sequence[Any]) -> list[Any]:
    @functools.cache
    def make(recipe: _Recipe) -> Any:
        return recipe.op.apply(*(make(x) if isinstance(x, _Recipe) else x for x in recipe.args))[0]

    return [make(x) if isinstance(x, _Recipe) else x for x in args]


class _Runs:
    """Puts a checkpoint round each run of ops during which a large value is live."""

    def __init__(self, shares: Shares, large: set[Value]) -> None:
        self._large, self.is_needed = large, bool(large)

    def run(self, graph: Graph, args: Sequence[Any], is_last: bool = True) -> list[Any]:
        """``is_last`` says that the backward pass begins where the graph ends."""
        values, last = Values(zip(graph.inputs, args, strict=True)), last_reads(graph)
        final = max((at for at, op in enumerate(graph.ops) if has_product(op)), default=0)
        for start, stop in self._spans(graph):
            ops, ends = graph.ops[start:stop], is_last and stop > final
            part = subgraph(ops, [value for op in ops for value in op.outputs if last.get(value, 0) >= stop])
            run: Callable[..., list[Any]] = functools.partial(self._replay, part, ends)
            # What no product follows, such as the logits, goes straight on to its backward pass.
            if not ends and not self._large.isdisjoint(ops[0].outputs) and not any(op.has_effects for op in ops):
                run = jax.checkpoint(run, policy=within_layer)
            with ops[0].context(scoped=False):
                values.write(part.outputs, run(*values.read(part.inputs)))
        return values.read(graph.outputs)

    def _spans(self, graph: Graph) -> list[tuple[int, int]]:
        """Each run, and each op outside the runs by itself."""
        last = {value: at for at, op in enumerate(graph.ops) for value in op.inputs}
        spans: list[tuple[int, int]] = []
        for at, op in enumerate(graph.ops):
            stop = 1 + max([at, *(last.get(value, at) for value in self._large.intersection(op.outputs))])
            if spans and at < spans[-1][1]:
                spans[-1] = spans[-1][0], max(stop, spans[-1][1])
            else:
                spans.append((at, stop))
        return spans

    def _replay(self, part: Graph, is_last: bool, *args: Any) -> list[Any]:
        def run_op(op: Op, xs: list[Any]) -> list[Any]:
            if op.name == "while" or all(self._large.isdisjoint(x.outputs) for x in list(ops_within([op]))[1:]):
                return op.apply(*xs)
            return op.rebuild(xs, functools.partial(self.run, is_last=is_last and op.name != "scan"))

        return replay(part, args, run_op)
