"""One call of the gradient function: trace the gradient, put it through the passes, and run the result."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from jaxlayout.errors import LayoutError
from jaxlayout.gradients.batch import BatchLayout
from jaxlayout.gradients.context import Context, Target
from jaxlayout.gradients.differentiation import divide_or_zero
from jaxlayout.gradients.losses import Arguments, LossForm
from jaxlayout.gradients.passes.remat import Remat, has_checkpoint
from jaxlayout.gradients.pipeline import run_passes
from jaxlayout.gradients.tracing import (
    Flattened,
    Traced,
    trace_gradient,
)
from jaxlayout.graph.calls import is_traced, is_trainable
from jaxlayout.graph.jaxpr import Value
from jaxlayout.graph.nodes import Outputs, wide
from jaxlayout.graph.walk import replay
from jaxlayout.layout import specs
from jaxlayout.layout.constraints import Constraint
from jaxlayout.layout.memory_kinds import is_on_host, to_device, to_host
from jaxlayout.layout.mesh import parts_of
from jaxlayout.optim.staging import mesh_context, on_auto_axes
from jaxlayout.optim.wrapper import Wrapper
from jaxlayout.trees import Leaf, leaves_of, like, nbytes

SCOPE = "jaxlayout.value_and_grad"


@dataclass(frozen=True, eq=False)
class GradientStep:
    wrapper: Wrapper
    form: LossForm
    microbatches: int
    shard_accumulators: bool
    reduce_dtype: Any
    remat: Remat
    layered: int
    """How many micro-batches go through each layer together."""
    whole_batch: bool
    tile: int | None

    @property
    def calls(self) -> int:
        """How many times the loss is called, each time on its own part of the batch."""
        return 1 if self.whole_batch else self.microbatches

    def __call__(self, loss: Callable[..., Any], given: Arguments, batch: BatchLayout) -> tuple[Any, Any, Any, Any]:
        """The value, aux, the next state and the gradients."""
        layouts = self.wrapper.layouts
        trained = jax.tree.map(lambda x: x if is_trainable(x) else None, given.params)
        layouts.own(trained)
        with mesh_context(layouts.mesh), jax.named_scope(SCOPE):
            flat = Flattened(given, layouts, self.calls)
            traced = self._trace(loss, given, batch)
            arrays = [leaf.value for leaf in flat.weights], flat.rows, flat.keys, flat.state
            run = functools.partial(self._run, traced, flat.weights, batch)
            value, grads, aux, state = on_auto_axes(layouts.mesh, run, *arrays)
            leaves = leaves_of(trained)
            finals = zip(grads, leaves, self.wrapper.gradient_dims(leaves), strict=True)
            grads = [self._delivered(x, leaf, dims) for x, leaf, dims in finals]
            if specs.explicit_axes(specs.in_context(layouts.mesh)):
                types = Outputs.of(traced.graph.outputs[len(traced.graph.outputs) - len(aux + state) :], 0, len(state))
                value = specs.constrain(value, layouts.sharding([]))
                aux = [self._typed(x, like_value, 1) for x, like_value in zip(aux, types.stacked, strict=True)]
                state = [self._typed(x, like_value, 0) for x, like_value in zip(state, types.state, strict=True)]
            mutable, carried = traced.static_state.rebuild(state)
            state_tree = self._placed(mutable, layouts.table), self._placed(carried, {})
        return value, traced.static_aux.rebuild(aux), state_tree, like(trained, grads)

    def _trace(self, loss: Callable[..., Any], given: Arguments, batch: BatchLayout) -> Traced:
        layouts = self.wrapper.layouts
        axes = {*batch.rows, *(axis for dims in batch.leaves for axis in specs.used_axes(dims))}
        checkpoints = {
            # The layered order keeps what the backward pass needs for several micro-batches at once.
            "remat": self.remat // self.layered if type(self.remat) is int else self.remat,
            "tile": self.tile,
            "will_be_cut": self.whole_batch and self.microbatches > 1,
            "share": self.calls / (specs.devices_on(layouts.mesh, axes) * self.microbatches),
        }

        def attempt(given: Arguments) -> Traced:
            flat = Flattened(given, layouts, self.calls)
            mesh, data_axes = layouts.state_mesh, parts_of(tuple(axes), layouts.state_mesh)
            split = [Constraint(mesh, specs.without(layouts.dims(leaf), data_axes)) for leaf in flat.weights]
            return trace_gradient(loss, self.form, flat, layouts, batch, self.calls, layouts=split, **checkpoints)

        try:
            return attempt(given)
        except Exception as error:  # a sharding error may surface as nearly any class
            if isinstance(error, LayoutError) or not specs.explicit_axes(specs.in_context(layouts.mesh)):
                raise
            # The loss may not be written for Explicit axes. Then the compiler settles what it leaves open.
            return on_auto_axes(layouts.mesh, attempt, given)

    def _run(
        self,
        traced: Traced,
        leaves: Sequence[Leaf],
        batch: BatchLayout,
        weights: list[Any],
        rows: list[Any],
        keys: list[Any],
        state: list[Any],
    ) -> tuple[Any, list[Any], list[Any], list[Any]]:
        """The value, the gradients, aux and the last state, on Auto axes."""
        layouts, graph, count = self.wrapper.layouts, traced.graph, self.calls
        weights = [self._fetched(x, leaf) for x, leaf in zip(weights, leaves, strict=True)]
        state = [
            x if x.dtype == dtype else x.astype(dtype) for x, dtype in zip(state, traced.state_dtypes, strict=True)
        ]
        mesh, terms = layouts.state_mesh, 2 if self.form.weighted else 1
        targets = *map(_scalar_target, graph.outputs[:terms]), *self._targets([leaves[i] for i in traced.summed])
        context = Context(
            mesh=mesh,
            weights=tuple(tuple(layouts.dims(leaf)) for leaf in leaves),
            batch=tuple(tuple(parts_of(axes, mesh) for axes in dims) for dims in batch.leaves),
            row_axes=parts_of(batch.rows, mesh),
            targets=targets,
            keys=len(keys),
            state=len(state),
            microbatches=self.microbatches,
            whole_batch=self.whole_batch,
            weighted=self.form.weighted,
            layered=self.layered,
            tile=self.tile,
            has_checkpoint=self.remat is not False or has_checkpoint(graph),
        )
        outputs = replay(run_passes(graph, context), weights + rows + keys + state)
        results = Outputs.of(outputs, len(targets), len(state))
        if count == 1:
            results = results._replace(stacked=[jnp.asarray(x)[None] for x in results.stacked])

        (total, *weight), sums = results.summed[:terms], results.summed[terms:]
        if self.form.weighted:
            value = divide_or_zero(total.astype(wide(total.dtype)), weight[0])
            sums = [jnp.where(weight[0] == 0, jnp.zeros_like(x), x) for x in sums]
        else:
            value, *sums = [x / count if count > 1 else x for x in (total, *sums)]
            value = value.astype(graph.outputs[0].dtype)
        grads = {i: x.astype(leaves[i].value.dtype) for i, x in zip(traced.summed, sums, strict=True)}
        grads |= {i: x.max(0) for i, x in zip(traced.overwritten, results.stacked, strict=False)}
        return value, [grads[i] for i in sorted(grads)], results.stacked[len(traced.overwritten) :], results.state

    def _targets(self, leaves: Sequence[Leaf]) -> list[Target]:
        found = []
        for leaf, final in zip(leaves, map(tuple, self.wrapper.gradient_dims(leaves)), strict=True):
            is_sharded = self.shard_accumulators and self.microbatches > 1
            accumulator = final if is_sharded else tuple(self.wrapper.layouts.dims(leaf))
            found.append(Target(leaf.name, accumulator, final, self._travels_as(leaf.value.dtype)))
        return found

    def _travels_as(self, dtype: Any) -> Any:
        if jnp.issubdtype(dtype, jnp.complexfloating):
            return dtype
        if self.reduce_dtype is not None:
            return self.reduce_dtype
        return dtype if dtype.itemsize > 1 else jnp.dtype("float32")  # a sum of float8 terms would be mostly rounding

    def _fetched(self, x: Any, leaf: Leaf) -> Any:
        """A parameter in the devices' own memory, in its layout."""
        layouts = self.wrapper.layouts
        return specs.constrain(to_device(x), layouts.sharding(layouts.dims(leaf)))

    def _delivered(self, gradient: Any, leaf: Leaf, dims: Sequence[specs.Axes]) -> Any:
        """A gradient in the optimizer's layout, and in its parameter's kind of memory."""
        layouts = self.wrapper.layouts
        gradient = specs.constrain(gradient, layouts.sharding(dims))
        return to_host(gradient) if is_on_host(layouts.table[leaf.path]) else gradient

    def _typed(self, x: Any, traced: Value, leading: int) -> Any:
        """A result with the layout that its type had in the loss."""
        dims = [()] * leading + specs.dims_of(traced.aval.sharding.spec, len(traced.shape))
        return specs.constrain(x, specs.sharding_of(self.wrapper.layouts.mesh, dims))

    def _placed(self, state: Any, table: dict[Any, Any]) -> Any:
        """Left free, the compiler may split statistics like their gradients, and the next step compiles again."""
        layouts, values = self.wrapper.layouts, []
        is_typed = bool(specs.explicit_axes(specs.in_context(layouts.mesh)))
        for leaf in leaves_of(state):
            is_small = is_traced(leaf.value) and not is_typed and nbytes(leaf.value) < specs.MIN_BYTES
            sharding = table.get(leaf.path, layouts.sharding([]) if is_small else None)
            values.append(leaf.value if sharding is None else specs.constrain(leaf.value, sharding))
        return like(state, values)


def _scalar_target(value: Value) -> Target:
    return Target("the loss", (), (), wide(value.dtype))
