"""Replaying under ``jax.vjp`` the ops that bring their own derivatives, as ``custom_vjp`` and ``custom_jvp`` do."""

import itertools
from collections.abc import Callable, Container, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.custom_derivatives import SymbolicZero, zero_from_primal
from jax.interpreters.ad import zeros_like_aval

from jaxlayout import compat
from jaxlayout.graph.analysis.layers import is_float, ops_within
from jaxlayout.graph.analysis.shares import Shares
from jaxlayout.graph.jaxpr import Graph, Op, Value, trace


def apply_differentiably(op: Op, args: Sequence[Any]) -> list[Any]:
    """A graph holds its constants as NumPy arrays. A custom derivative's rules were given JAX's, and may index them."""
    if op.is_custom:
        args = [x if isinstance(x, jax.Array | jax.core.Tracer | jax.Ref) else jnp.asarray(x) for x in args]
    return op.apply(*args)


def can_trace_alone(op: Op) -> bool:
    """Inside a ``shard_map``, an op may name mesh axes that mean nothing outside it."""
    shardings = (getattr(value.aval, "sharding", None) for value in op.inputs)
    return not any(sharding is not None and sharding.mesh.manual_axes for sharding in shardings)


def derivative_of(op: Op, differentiated: Container[Value]) -> Graph | None:
    """The graph of the op's forward and backward pass. None if JAX refuses a rule for what it closes over."""

    def gradient(*xs: Any) -> Any:
        ys, pullback = _vjp(op, xs, [value in differentiated for value in op.inputs])
        return pullback(
            [y if is_float(value) else zero_from_primal(y) for y, value in zip(ys, op.outputs, strict=True)]
        )

    try:
        return trace(gradient, *(value.aval for value in op.inputs))[0]
    except jax.errors.UnexpectedTracerError:
        return None


def rules_that_outlive(graph: Graph, weights: Sequence[Value], tracer: Any) -> list[Op]:
    """The ops whose rules close over a value of the graph's own trace, to which ``tracer`` belongs.

    A replay would run them after that trace has ended. Inside a loop or a call, plain JAX does not allow it either.
    """

    def outlives(op: Op) -> bool:
        derivative = derivative_of(op, moving)
        if derivative is None:
            return True
        read = (*derivative.outputs, *(value for inner in ops_within(derivative.ops) for value in inner.inputs))
        return any(compat.are_of_one_trace(value.contents, tracer) for value in read)

    custom = {op.innermost_line: op for op in graph.ops if op.is_custom and op.bodies and can_trace_alone(op)}
    moving = Shares(graph, weights).differentiated if custom else set()
    return [op for op in custom.values() if not moving.isdisjoint(op.outputs) and outlives(op)]


def inner_residuals(op: Op, differentiated: Container[Value]) -> set[Value]:
    """What the op's derivative keeps beside its operands and results, as attention keeps its softmax's sums."""

    def linearised(*xs: Any) -> Any:
        ys, pullback = _vjp(op, xs, [value in differentiated for value in op.inputs])
        return ys, jax.tree.leaves(pullback)

    graph, _ = trace(linearised, *(value.aval for value in op.inputs))
    results, residuals = graph.outputs[: len(op.outputs)], graph.outputs[len(op.outputs) :]
    return {value for value in residuals if not value.is_constant}.difference(graph.inputs, results)


def with_named_residuals(op: Op, name: str) -> Callable[..., list[Any]]:
    """The op, with a ``checkpoint_name`` on its results and on its inner residuals.

    A name on the results alone would not spare a flash kernel, which would run again for its softmax's sums.
    """

    @jax.custom_vjp
    def run(*xs: Any) -> list[Any]:
        return [checkpoint_name(y, name) for y in apply_differentiably(op, xs)]

    def forward(*primals: Any) -> Any:
        xs = [jnp.asarray(x.value) for x in primals]
        found = _vjp(op, xs, [x.perturbed for x in primals])
        named = {id(x): checkpoint_name(x, name) for x in jax.tree.leaves(found)} | {id(x): x for x in xs}
        ys, pullback = jax.tree.map(lambda x: named[id(x)], found)
        return ys, (pullback, [() if x.perturbed else None for x in primals])

    def backward(residuals: Any, cotangents: list[Any]) -> tuple[Any, ...]:
        pullback, perturbed = residuals
        (found,) = pullback([zeros_like_aval(x.aval) if isinstance(x, SymbolicZero) else x for x in cotangents])
        rest = iter(found)
        return tuple(None if mark is None else next(rest) for mark in perturbed)

    run.defvjp(forward, backward, symbolic_zeros=True)
    return run


def _vjp(op: Op, args: Sequence[Any], moving: Sequence[bool]) -> tuple[list[Any], Any]:
    """``jax.vjp`` of an op, by the list of the operands that ``moving`` marks."""

    def of_moving(xs: list[Any]) -> list[Any]:
        given = iter(xs)
        return apply_differentiably(op, [next(given) if moves else x for x, moves in zip(args, moving, strict=True)])

    return jax.vjp(of_moving, list(itertools.compress(args, moving)))
