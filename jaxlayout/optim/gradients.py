"""Gradients accumulated over micro-batches, with one reduction per step."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import optax

from jaxlayout.errors import LayoutError, integer, listing
from jaxlayout.graph.jaxpr import Graph, trace
from jaxlayout.graph.walk import downstream
from jaxlayout.layout import specs
from jaxlayout.layout.mesh import named_axes, parts_of
from jaxlayout.layout.trees import flax_type, is_array, leaves_of
from jaxlayout.optim import batches, modules
from jaxlayout.optim.deferral import Deferral
from jaxlayout.optim.scatter import reduce_scatter
from jaxlayout.optim.staging import mesh_context, on_auto_axes, partition, staged
from jaxlayout.optim.wrapper import Wrapper, wrapper_of


def value_and_grad(
    loss: Callable[..., Any],
    tx: optax.GradientTransformation,
    *,
    microbatches: int = 1,
    shard_accumulators: bool = False,
    has_aux: bool = False,
    weighted: bool = False,
    batch_axes: str | Sequence[str] | None = None,
) -> Callable[..., tuple[Any, Any]]:
    """``f(params, batch, *args)``: the mean over micro-batches of ``jax.value_and_grad(loss)``, in ``tx``'s layout.

    Args:
        loss: Any function of ``(params, batch, *args)``. A typed PRNG key in ``args`` is split among micro-batches.
        tx: A result of ``shard_optimizer``.
        microbatches: How many runs to cut each device's rows into.
        shard_accumulators: Keep only this device's shard of the running sum. That takes less memory, and one
            reduction per micro-batch instead of one per step.
        has_aux: ``loss`` returns ``(value, aux)``. Aux comes back stacked by micro-batch.
        weighted: The value is ``(sum, weight)``, and the result is that of total sum over total weight.
        batch_axes: The mesh axes that split the batch's rows, where they cannot be inferred.
    """
    wrapper = wrapper_of(tx)
    if wrapper is None:
        raise LayoutError(
            "value_and_grad needs the result of shard_optimizer, to know where the gradients go. "
            "Wrap the whole optimizer last: shard_optimizer(optax.chain(...), shardings)."
        )
    placement, count = wrapper.placement, integer(microbatches, "microbatches", 1)
    given = None if batch_axes is None else named_axes("batch_axes", batch_axes, placement.mesh)

    def plain(params: Any, _: None, __: None, /, *args: Any, **kwargs: Any) -> tuple[Any, None]:
        return loss(params, *args, **kwargs), None

    options = wrapper, count, shard_accumulators, has_aux, weighted
    on_tree, on_module = staged(_Gradients(plain, *options)), staged(_Gradients(modules.stateful(loss), *options))

    def f(params: Any, batch: Any, /, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
        axes = batches.data_axes(batch, placement) if given is None else given
        batches.check_batch(batch, count, placement.mesh, axes)
        if isinstance(params, flax_type("flax.nnx", "Module")):
            trained, mutable, rest = modules.take_apart(params, placement.table)
            value, aux, grads, mutable = on_module(trained, mutable, rest, batch, (args, kwargs), axes)
            modules.write_back(params, mutable)
        else:
            value, aux, grads, _ = on_tree(params, None, None, batch, (args, kwargs), axes)
        return (value, aux) if has_aux else value, grads

    return f


def _is_trainable(x: Any) -> bool:
    return is_array(x) and jnp.issubdtype(x.dtype, jnp.inexact)


@dataclass(frozen=True, eq=False)
class _Gradients:
    loss: Callable[..., tuple[Any, Any]]
    """``(params, state, rest, batch, *args)`` to its result and the next state."""
    wrapper: Wrapper
    microbatches: int
    shard_accumulators: bool
    has_aux: bool
    weighted: bool

    def __call__(self, params: Any, *args: Any) -> tuple[Any, Any, Any, Any]:
        placement = self.wrapper.placement
        trained = jax.tree.map(lambda x: x if _is_trainable(x) else None, params)
        placement.own(trained)
        placement.remember(trained)
        leaves = leaves_of(trained)
        have, want = [placement.dims(leaf) for leaf in leaves], self.wrapper.gradient_dims(leaves)

        def run(params: Any, *args: Any) -> Any:
            return self._accumulate([leaf.name for leaf in leaves], have, want, params, *args)

        with mesh_context(placement.mesh):
            try:
                value, aux, grads, state = run(params, *args)
            except Exception as error:
                if type(error).__name__ != "ShardingTypeError":
                    raise
                # The loss was not written for Explicit axes, so let the compiler settle what it leaves open.
                value, aux, grads, state = on_auto_axes(placement.mesh, run, params, *args)
                whole = placement.sharding([])
                value, aux, state = jax.tree.map(lambda x: specs.constrain(x, whole), (value, aux, state))
            grads = [specs.constrain(x, placement.sharding(dims)) for x, dims in zip(grads, want, strict=True)]
        return value, aux, jax.tree.structure(trained).unflatten(grads), state

    def _accumulate(
        self,
        names: list[str],
        have: list[list[specs.Axes]],
        want: list[list[specs.Axes]],
        params: Any,
        state: Any,
        rest: Any,
        batch: Any,
        args: Any,
        axes: specs.Axes,
    ) -> tuple[Any, Any, list[jax.Array], Any]:
        placement, count = self.wrapper.placement, self.microbatches
        mesh, fine_axes = placement.mesh, parts_of(axes, placement.state_mesh)
        weights, with_weights = partition(params, _is_trainable)
        rows, with_rows = partition(batch, is_array)
        keys, with_keys = partition(args, lambda x: count > 1 and batches.is_key(x))
        weights = [specs.constrain(x, placement.sharding(dims)) for x, dims in zip(weights, have, strict=True)]
        pieces = [batches.cut(x, count, mesh, axes) for x in rows], [batches.split_key(x, count) for x in keys]

        def loss(weights: list[Any], rows: list[Any], keys: list[Any], state: Any) -> Any:
            positional, keywords = with_keys(keys)
            result, state = self.loss(with_weights(weights), state, rest, with_rows(rows), *positional, **keywords)
            value, aux = _pair(result, "has_aux", "(value, aux)") if self.has_aux else (result, None)
            return (_pair(value, "weighted", "(sum, weight)") if self.weighted else (value,)), (aux, state)

        first = jax.tree.map(lambda x: x[0], pieces)
        graph, (sums, carried) = _trace_gradients(loss, weights, *first, state)
        # The sums are each term of the loss, and then each weight's gradient of one or both terms.
        terms, layouts = len(sums[0]), [*zip(have, want, strict=True)] * len(sums[1])
        layouts = [([], [])] * terms + layouts
        early = [
            bool(set(fine_axes) & specs.used_axes(opt if self.shard_accumulators and count > 1 else own))
            for own, opt in layouts
        ]
        wanted = [not now for now in early] + [False] * len(jax.tree.leaves(carried))
        program = Deferral(graph, graph.inputs[len(weights) :][: len(rows)], wanted, mesh, axes)
        partial = [wish and program.is_partial(value) for wish, value in zip(wanted, graph.outputs, strict=True)]
        if count > 1:
            self._warn(program, names, graph.outputs[terms:][: len(names)], early[terms:])
        held = [
            placement.sharding([fine_axes, *own] if apart else opt)
            for (own, opt), apart in zip(layouts, partial, strict=False)
        ]

        def one(state: Any, piece: Any) -> tuple[list[Any], Any, Any]:
            results = program([*weights, *jax.tree.leaves((piece, state))])
            aux, state = jax.tree.structure(carried).unflatten(results[len(held) :])
            return [specs.constrain(x, sharding) for x, sharding in zip(results, held, strict=False)], aux, state

        shapes = jax.tree.leaves(sums)
        if count == 1:
            totals, aux, state = one(state, first)
            aux = jax.tree.map(lambda x: jnp.asarray(x)[None], aux)
        else:

            def add(carry: Any, piece: Any) -> tuple[Any, Any]:
                results, aux, state = one(carry[1], piece)
                return ([a + b for a, b in zip(carry[0], results, strict=True)], state), aux

            zeros = [
                specs.constrain(jnp.zeros((program.count,) * apart + x.shape, _wide(x.dtype)), sharding)
                for x, apart, sharding in zip(shapes, partial, held, strict=False)
            ]
            (totals, state), aux = jax.lax.scan(add, (zeros, state), pieces)

        # Narrow gradients travel narrow. The scale comes first, so that the cast cannot overflow.
        for i, x in enumerate(shapes):
            if i >= terms and totals[i].dtype != x.dtype:
                totals[i] = (totals[i] / count).astype(x.dtype)
        scales = [1 if i >= terms and _wide(x.dtype) != x.dtype else count for i, x in enumerate(shapes)]
        if apart := [i for i in range(len(held)) if partial[i]]:
            olds, news = zip(*(layouts[i] for i in apart), strict=True)
            reduced = reduce_scatter([totals[i] for i in apart], olds, news, placement.state_mesh, fine_axes)
            for i, x in zip(apart, reduced, strict=True):
                totals[i] = x
        means = [x if scale == 1 else x / scale for x, scale in zip(totals, scales, strict=True)]
        value, grads = _combine(*jax.tree.structure(sums).unflatten(means))
        return value.astype(shapes[0].dtype), aux, grads, state

    def _warn(self, program: Deferral, names: list[str], grads: Sequence[Any], early: list[bool]) -> None:
        causes = program.obstacles()
        lines: dict[str, list[str]] = {}
        for name, value, meant in zip(names, grads, early, strict=False):
            if value in causes and not meant:
                lines.setdefault(f"{causes[value].name} at {causes[value].source}", []).append(name)
        for line, stuck in lines.items():
            self.wrapper.placement.warn_once(
                f"The gradient of {listing(stuck)} is reduced in every micro-batch, not once per step, because of "
                f"{line}. The result is exact. To defer it, keep the batch dimension whole and first there, use the "
                "parameter outside any shard_map, and move nonlinear work on its gradient into the optimizer."
            )


def _wide(dtype: Any) -> Any:
    """Sums over micro-batches are kept in at least 32 bits."""
    return jnp.promote_types(dtype, jnp.float32)


def _pair(result: Any, flag: str, form: str) -> tuple[Any, Any]:
    if not isinstance(result, tuple | list) or len(result) != 2:
        raise LayoutError(f"With {flag}=True the loss must return {form}, not {jax.tree.map(jnp.shape, result)}.")
    return result[0], result[1]


def _trace_gradients(loss: Callable[..., Any], weights: list[Any], *args: Any) -> tuple[Graph, Any]:
    """The graph of ``((terms, gradients), (aux, state))``, where the terms are ``(value,)`` or ``(sum, weight)``.

    A weight seldom depends on the parameters, and has its own gradients only when it does.
    """

    def gradients(count: int) -> Callable[..., Any]:
        def run(weights: list[Any], *args: Any) -> Any:
            def term(weights: list[Any], index: int) -> Any:
                terms, carried = loss(weights, *args)
                for x in terms:
                    if isinstance(x, tuple | list | dict) or jnp.shape(x):
                        raise LayoutError(
                            f"The loss must be a scalar, not {jax.tree.map(jnp.shape, x)}. Reduce it, "
                            "or pass has_aux=True or weighted=True."
                        )
                terms = terms[0], *(jnp.asarray(x, _wide(jnp.result_type(x))) for x in terms[1:])
                return terms[index], (terms, carried)

            results = [jax.grad(term, has_aux=True)(weights, index) for index in range(count)]
            terms, carried = results[0][1]
            return (terms, [grads for grads, _ in results]), carried

        return run

    graph, shapes = trace(gradients(1), weights, *args)
    if len(shapes[0][0]) == 2:
        smooth = downstream(
            graph,
            graph.inputs[: len(weights)],
            lambda op: op.name != "stop_gradient" and any(map(_is_trainable, op.outputs)),
        )
        if graph.outputs[1] in smooth:
            return trace(gradients(2), weights, *args)
    return graph, shapes


def _combine(terms: Sequence[jax.Array], grads: Sequence[list[jax.Array]]) -> tuple[jax.Array, list[jax.Array]]:
    """The value and its gradients, by the quotient rule when there is a weight."""
    if len(terms) == 1:
        return terms[0], grads[0]
    value = terms[0] / terms[1]
    tops = grads[0] if len(grads) == 1 else [a - value * b for a, b in zip(*grads, strict=True)]
    return value, [(top / terms[1]).astype(x.dtype) for top, x in zip(tops, grads[0], strict=True)]
