"""``jax.checkpoint`` round each layer of a loss that has none. It is a pass on the forward graph."""

import functools
import itertools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from jaxlayout.errors import listing, warn
from jaxlayout.gradients.passes.counted_loops import with_scanned_weights
from jaxlayout.gradients.passes.custom_rules import (
    apply_differentiably,
    can_trace_alone,
    derivative_of,
    rules_that_outlive,
    with_named_residuals,
)
from jaxlayout.gradients.passes.remat_budget import Budget, Choice, has_residuals, is_followed
from jaxlayout.gradients.passes.remat_large import without_large_residuals
from jaxlayout.graph.analysis.layers import Layer, Layers, fingerprint, is_checkpoint, ops_within
from jaxlayout.graph.analysis.shares import Shares
from jaxlayout.graph.jaxpr import Graph, Op, Value, scan_groups, scan_options, trace
from jaxlayout.graph.subgraphs import last_reads, subgraph
from jaxlayout.graph.walk import Values, replay, walk
from jaxlayout.layout.constraints import Constraint
from jaxlayout.trees import like
from jaxlayout.units import size

Remat = bool | int | Callable[..., Any]
"""What each layer keeps beside its inputs: all (False), nothing (True), bytes in all, or what a JAX policy saves."""

_KEPT = "jaxlayout.kept"
_ONLY_KEPT = jax.checkpoint_policies.save_only_these_names(_KEPT)


def rematerialised(
    fn: Callable[..., Any],
    weights: Any,
    *others: Any,
    remat: Remat = True,
    layouts: Sequence[Constraint] = (),
    **options: Any,
) -> Any:
    """``fn(weights, *others)``, as ``checkpointed`` runs it. ``layouts`` has one for each weight, or none."""
    tracers: list[Any] = []

    def noting_tracers(*args: Any) -> Any:
        tracers.extend(jax.tree.leaves(args))
        return fn(*args)

    graph, results = trace(noting_tracers, weights, *others)
    own = graph.inputs[: len(jax.tree.leaves(weights))]
    if lines := [op.source for op in rules_that_outlive(graph, own, tracers[0])]:
        warn(
            f"The loss runs as it is written, with nothing recomputed, because the custom derivative at "
            f"{listing(lines)} closes over a traced array. Pass that array to it as an argument."
        )
        return fn(weights, *others)
    run = checkpointed(graph, own, remat, layouts=dict(zip(own, layouts, strict=False)), **options)
    return like(results, run(jax.tree.leaves((weights, others))))


def checkpointed(
    graph: Graph,
    weights: Sequence[Value],
    remat: Remat,
    *,
    share: float = 1.0,
    layouts: Mapping[Value, Constraint] | None = None,
    scans: bool = False,
    largest: int | None = None,
) -> Callable[[Sequence[Any]], list[Any]]:
    """The forward ``graph`` as a function of its inputs, which under ``jax.vjp`` keeps only what ``remat`` says.

    Args:
        weights: The inputs that do not come from the batch.
        share: The fraction of a traced activation that one device holds at once.
        layouts: Those of the weights on the model axes, which split activations further.
        scans: The body of a scan keeps only its inputs, whatever ``remat`` says.
        largest: No value of more bytes than this on a device is kept, whatever ``remat`` says.
    """
    shares = Shares(graph, weights, share, layouts).of(with_scanned_weights(graph))
    if largest is not None:
        shares = without_large_residuals(shares, largest)
    layers = Layers.of_loss(shares.graph, shares.weights)
    forced = {layer for layer in layers if scans and any(op.name == "scan" for op in layer.enclosing)}
    # The output layer's backward pass follows at once, so recomputing it would save nothing.
    asked = [layer for layer in layers if layer in forced or (remat is not False and not layer.is_output)]
    recomputed = [layer for layer in asked if _has_no_effect(layer)]
    choice = Choice(dict.fromkeys(recomputed, frozenset()))
    if not isinstance(remat, bool) and isinstance(remat, int):
        choice = Budget(layers, recomputed, shares).spend(remat)
        choice.kept |= dict.fromkeys(forced.intersection(recomputed), frozenset())
        if choice.size >= remat + 1:
            warn(
                f"remat allows {size(remat)}, but the values between layers take at least {size(choice.size)} on each "
                "device, and those are kept. Raise the size, or use more micro-batches."
            )
    policies = dict.fromkeys(set(recomputed) - forced, remat) if callable(remat) else {}
    return functools.partial(_Replay(layers, choice, policies, shares.differentiated).run, shares.graph)


def has_checkpoint(graph: Graph) -> bool:
    return any(is_checkpoint(op) for op, _ in walk(graph))


def _has_no_effect(layer: Layer) -> bool:
    effects = [op for op in ops_within(layer.graph.ops) if op.has_effects]
    if lines := [op.source for op in effects if not op.bodies]:
        warn(
            f"remat leaves a layer as it is, because recomputing it would repeat the effect at {listing(lines)}. "
            "Return the value as aux instead, or put jax.checkpoint round the rest of the layer."
        )
    return not effects


class _Replay:
    def __init__(self, layers: Layers, choice: Choice, policies: Mapping[Layer, Any], moving: set[Value]) -> None:
        self._layers, self._choice, self._policies, self._moving = layers, choice, policies, moving
        self._functions: dict[Hashable, Callable[..., list[Any]]] = {}
        """Equal layers share one, so that JAX traces and differentiates it once."""

    def run(self, graph: Graph, args: Sequence[Any]) -> list[Any]:
        values, layers = Values(zip(graph.inputs, args, strict=True)), self._layers.of(graph)
        count = self._choice.groups.get(graph, 1) if len(layers) > 1 else 1
        for is_recomputed, run in itertools.groupby(layers, self._choice.kept.__contains__):
            while group := list(itertools.islice(run, count if is_recomputed else 1)):
                if len(group) > 1:
                    self._run_group(graph, group, values)
                else:
                    self._run_layer(group[0], values)
        return values.read(graph.outputs)

    def _run_layer(self, layer: Layer, values: Values) -> None:
        args = values.read(layer.graph.inputs)
        if layer in self._choice.kept:
            with layer.products[0].context(scoped=False):
                results = self._function(layer)(*args)
        elif layer.holder is not None and not is_checkpoint(layer.holder):
            results = replay(layer.graph, args, self._run_holder)
        else:
            results = replay(layer.graph, args, apply_differentiably)
        values.write(layer.graph.outputs, results)

    def _function(self, layer: Layer) -> Callable[..., list[Any]]:
        ops, kept = list(ops_within(layer.graph.ops)), self._choice.kept[layer]
        policy = self._policies.get(layer, _ONLY_KEPT if kept else None)
        # A shared trace has the first layer's lines and scopes.
        names = [(op.innermost_line, op.scope) for op in layer.products]
        key = layer.twin, kept, id(policy), *names, *(self._rules(op) for op in ops if op.is_custom)
        if key not in self._functions:
            run = functools.partial(_apply_keeping, {ops[number] for number in kept})
            self._functions[key] = jax.checkpoint(lambda *xs: replay(layer.graph, xs, run), policy=policy)
        return self._functions[key]

    def _rules(self, op: Op) -> Hashable:
        """Two calls of a ``custom_jvp``, such as ``relu``, are compared by their derivatives. Any others differ."""
        is_traced = op.name == "custom_jvp_call" and not self._moving.isdisjoint(op.outputs) and can_trace_alone(op)
        derivative = derivative_of(op, self._moving) if is_traced else None
        return op if derivative is None else (fingerprint(derivative), *(x in self._moving for x in op.inputs))

    def _run_group(self, graph: Graph, group: Sequence[Layer], values: Values) -> None:
        last, stop = last_reads(graph), graph.ops.index(group[-1].graph.ops[-1]) + 1
        outputs = [value for layer in group for value in layer.graph.outputs if last[value] >= stop]
        inputs = subgraph([op for layer in group for op in layer.graph.ops], outputs).inputs

        def run(*xs: Any) -> list[Any]:
            inner = Values(zip(inputs, xs, strict=True))
            for layer in group:
                self._run_layer(layer, inner)
            return inner.read(outputs)

        values.write(outputs, jax.checkpoint(run)(*values.read(inputs)))

    def _run_holder(self, op: Op, args: list[Any]) -> list[Any]:
        count = self._choice.groups.get(op.bodies[0]) if op.name == "scan" else None
        if count is None:
            return op.rebuild(args, self.run)
        with op.context():
            return _scan_in_groups(op, args, count, functools.partial(self.run, op.bodies[0]))


def _scan_in_groups(op: Op, args: list[Any], count: int, body: Callable[[list[Any]], list[Any]]) -> list[Any]:
    """The scan as two, one inside the other. The inner one makes ``count`` trips, under a checkpoint."""
    (constants, carried), options, groups = scan_groups(op), scan_options(op), op.trips // count

    def trip(carry: list[Any], xs: list[Any]) -> tuple[list[Any], list[Any]]:
        results = body([*args[:constants], *carry, *xs])
        return results[:carried], results[carried:]

    @jax.checkpoint
    def group(carry: list[Any], xs: list[Any]) -> tuple[list[Any], list[Any]]:
        return jax.lax.scan(trip, carry, xs, count, options["reverse"], options["unroll"])

    sliced = [jnp.reshape(x, (groups, count, *x.shape[1:])) for x in args[constants + carried :]]
    carry, stacked = jax.lax.scan(group, args[constants : constants + carried], sliced, groups, options["reverse"])
    return carry + [y.reshape(op.trips, *y.shape[2:]) for y in stacked]


def _apply_keeping(kept: set[Op], op: Op, args: list[Any]) -> list[Any]:
    if op not in kept:
        if is_followed(op) and not kept.isdisjoint(ops_within([op])):
            return op.rebuild(args, lambda body, xs: replay(body, xs, functools.partial(_apply_keeping, kept)))
        return apply_differentiably(op, args)
    if has_residuals(op):
        with op.context(scoped=False):
            return with_named_residuals(op, _KEPT)(*args)
    results = op.apply(*args)
    with op.context():
        return [checkpoint_name(y, _KEPT) for y in results]
