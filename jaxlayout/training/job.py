"""What is to be trained, as shapes: the loss as a function of flat lists, and the optimizer's update."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import AbstractMesh, AxisType, NamedSharding, PartitionSpec

from jaxlayout.errors import LayoutError, brief
from jaxlayout.gradients.batch import has_rows
from jaxlayout.gradients.losses import Arguments, LossForm
from jaxlayout.gradients.tracing import checked_terms, is_trainable
from jaxlayout.graph.analysis.live import live_values
from jaxlayout.graph.calls import ALL_NUMBERS, flatten, is_traced
from jaxlayout.graph.jaxpr import Graph, trace
from jaxlayout.graph.refs import is_ref
from jaxlayout.interop.optax import keywords_of
from jaxlayout.layout.specs import MIN_BYTES
from jaxlayout.optim.wrapper import shard_optimizer, wrapper_of
from jaxlayout.training.models import Tree
from jaxlayout.trees import Leaf, known_sharding, leaves_of, like, nbytes

INSTEAD_OF_REFS = "Pass its contents as an array, and return any new value as the state of has_state=True."


class Job:
    """The arguments of ``plan_training``. It keeps no array, only shapes."""

    def __init__(
        self,
        loss: Callable[..., Any],
        optimizer: Any,
        params: Any,
        batch: Any,
        args: tuple[Any, ...],
        model: Tree,
        form: LossForm,
        gradient_metrics: Callable[[Any], Any] | None = None,
    ) -> None:
        if not callable(loss):
            raise LayoutError(f"loss must be a function of (params, batch), not {brief(loss)}. Pass it uncalled.")
        if not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
            raise LayoutError(
                f"optimizer must be an optax transformation, like optax.adam(1e-3), not {brief(optimizer)}."
            )
        if wrapper_of(optimizer) is not None:
            raise LayoutError("optimizer is a result of shard_optimizer. Pass the plain one; the plan wraps it.")
        if form.has_state and not args:
            raise LayoutError("With has_state=True the state comes after the batch, as the first further argument.")
        for leaf in leaves_of({"params": model.arrays(params), "batch": batch, "args": args}):
            if is_ref(leaf.value):
                raise LayoutError(f"{leaf.name} is a ref, which a planned step cannot take. {INSTEAD_OF_REFS}")
        self.loss, self.optimizer, self.model, self.form = loss, optimizer, model, form
        self.gradient_metrics = gradient_metrics
        self.trees = [_shapes(model.arrays(params)), *map(_shapes, args)]
        """The parameters' arrays, and then each further argument."""
        self.params, self.batch = model.with_arrays(params, self.trees[0]), _shapes(batch)
        self.groups = [flatten(tree, ALL_NUMBERS)[1].traced(leaves_of(tree)) for tree in self.trees]
        self.leaves: list[Leaf] = [
            leaf if is_traced(leaf.value) else leaf._replace(value=jax.eval_shape(lambda x: x, leaf.value))
            for group in self.groups
            for leaf in group
        ]
        """The arrays and numbers of all of ``trees``."""
        self.row_counts = {x.name: x.value.shape[0] for x in leaves_of({"batch": self.batch}) if has_rows(x.value)}
        if not any(self.row_counts.values()):
            raise LayoutError(
                f"The batch {brief(batch)} has no rows. Pass one whole step's examples, as arrays or shapes."
            )
        for leaf in leaves_of({"batch": self.batch}):
            if not is_traced(leaf.value) and type(leaf.value) not in ALL_NUMBERS:
                raise LayoutError(f"{leaf.name} is {brief(leaf.value)}, which a jitted step cannot take. Leave it out.")
        self.wrapper, self.update, self.updated, self.trained = self._observe_optimizer()
        """The optimizer, its update's graph, the leaves that it gets, and those whose gradients it reads."""

    @property
    def rows(self) -> int:
        """Those of the batch's largest array."""
        return len(max(filter(has_rows, jax.tree.leaves(self.batch)), key=nbytes))

    @property
    def stateful(self) -> int:
        """How many of ``leaves`` the loss may hand on changed: the model's, and those of ``has_state``."""
        return sum(map(len, self.groups[: 1 + self.form.has_state]))

    def holds_weights(self, tree: int) -> bool:
        """Whether one of ``trees`` is worth splitting: the parameters, or a further argument of frozen weights."""
        is_state = self.form.has_state and tree == 1
        return not is_state and any(nbytes(x.value) >= MIN_BYTES for x in self.groups[tree] if is_traced(x.value))

    def trees_of(self, values: Sequence[Any], *, static: bool = True) -> list[Any]:
        """``trees`` with one of ``values`` for each of ``leaves``. Without ``static``, other leaves become None."""
        rest, statics = iter(values), [flatten(tree, ALL_NUMBERS)[1] for tree in self.trees]
        return [(x.rebuild if static else x.rebuild_traced)([next(rest) for _ in range(x.count)]) for x in statics]

    def inputs(self, types: Sequence[Any] | None = None, parts: int = 1) -> tuple[list[Any], list[Any], list[Any]]:
        """Shapes for ``forward``, with one of ``parts`` parts of the batch.

        For a loss that names Explicit axes, ``types`` has the sharding of each of ``leaves``, and then the rows'.
        """
        *of_leaves, of_rows = types or [None] * (len(self.leaves) + 1)
        weights = [leaf.value.update(sharding=sharding) for leaf, sharding in zip(self.leaves, of_leaves, strict=True)]
        arrays = flatten(self.batch)[0]
        rows = [x.update(shape=(len(x) // parts, *x.shape[1:]), sharding=of_rows) for x in arrays if x.shape]
        return weights, rows, [x.update(sharding=None) for x in arrays if not x.shape]

    def forward(self, weights: list[Any], rows: list[Any], scalars: list[Any]) -> tuple[list[Any], Any]:
        """The loss's terms; and its aux, and the first ``stateful`` of ``weights`` as it leaves them."""
        (arrays, *args), (shapes, static) = self.trees_of(weights), flatten(self.batch)
        parts = {True: iter(rows), False: iter(scalars)}
        batch = static.rebuild([next(parts[bool(x.shape)]) for x in shapes])
        params, state = self.model.with_arrays(self.params, arrays), args.pop(0) if self.form.has_state else None
        terms, aux, (_, state) = self.form.evaluate(
            self.loss, Arguments(params, (None, state), None, batch, tuple(args), {})
        )
        after = flatten((self.model.arrays(params), state), ALL_NUMBERS)[0]
        if len(after) != self.stateful:
            raise LayoutError("The loss changes the structure of its state. Return it as it came, with new values.")
        return checked_terms(terms), ([*map(jnp.asarray, flatten(aux)[0])], [*map(jnp.asarray, after)])

    def _observe_optimizer(self) -> tuple[Any, Graph, list[int], list[int]]:
        """A gradient that the update never reads, as under ``optax.set_to_zero``, is never computed."""
        size = max(jax.sharding.get_abstract_mesh().size, 1)  # which JAX does not let an inner mesh change
        whole = NamedSharding(mesh := AbstractMesh((size,), ("data",), (AxisType.Auto,)), PartitionSpec())
        params = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), self.model.trained(self.params))
        leaves = [leaf for leaf in leaves_of(params) if is_trainable(leaf.value)]
        if not leaves:
            raise LayoutError("params has no floating-point array to train. Pass the model's parameters, or shapes.")
        tx = shard_optimizer(self.optimizer, jax.tree.map(lambda _: whole, params))
        grads = jax.tree.map(lambda x: x if is_trainable(x) else None, params)
        with jax.sharding.use_abstract_mesh(mesh):
            state, self.keywords = tx.init(params), keywords_of(self.optimizer, grads)
            graph, _ = trace(lambda g, *rest: tx.update(g, *rest, **self.keywords.stand_ins(g)), grads, state, params)
        live = live_values(graph)
        is_read = {leaf.path: value in live for leaf, value in zip(leaves, graph.inputs, strict=False)}
        updated = {i: is_read[leaf.path] for i, leaf in enumerate(self.groups[0]) if leaf.path in is_read}
        return wrapper_of(tx), graph, list(updated), [i for i in updated if updated[i] or self.gradient_metrics]


def _shapes(tree: Any) -> Any:
    def shape(x: Any) -> Any:
        aval = jax.typeof(x)
        return jax.ShapeDtypeStruct(aval.shape, aval.dtype, sharding=known_sharding(x), weak_type=aval.weak_type)

    return like(tree, [shape(x) if is_traced(x) else x for x in jax.tree.leaves(tree)])
