"""Tracing JAX's own gradient of the loss on the whole batch, or on one micro-batch."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding

from jaxlayout.errors import LayoutError, warn
from jaxlayout.gradients.batch import BatchLayout, has_rows, is_key
from jaxlayout.gradients.differentiation import differentiate, drop_last_casts
from jaxlayout.gradients.losses import Arguments, LossForm
from jaxlayout.graph.calls import ALL_NUMBERS, Static, flatten, is_traced, is_trainable
from jaxlayout.graph.jaxpr import Graph
from jaxlayout.graph.nodes import wide
from jaxlayout.graph.walk import downstream, walk
from jaxlayout.interop.modules import is_overwritten
from jaxlayout.layout import specs
from jaxlayout.layout.specs import AnyMesh, Dims
from jaxlayout.optim.parameters import ParamLayouts
from jaxlayout.trees import Leaf, leaves_of, like, partition


class Flattened:
    """The arrays of a call that the loop over micro-batches handles. The loss closes over all others."""

    def __init__(self, given: Arguments, layouts: ParamLayouts, microbatches: int) -> None:
        self._given = given
        leaves = leaves_of(given.params)
        self._places = [i for i, leaf in enumerate(leaves) if is_traced(leaf.value) and leaf.path in layouts.table]
        self.weights: list[Leaf] = [leaves[i] for i in self._places]
        self.trained = [i for i, leaf in enumerate(self.weights) if is_trainable(leaf.value)]
        """Which weights have gradients."""
        self.rows, self._with_rows = partition(given.batch, has_rows)
        without_rows = self._with_rows([False] * len(self.rows)), given.args, given.kwargs
        self.keys, self._with_keys = partition(without_rows, lambda x: microbatches > 1 and is_key(x))
        self._row_places = [i for i, x in enumerate(jax.tree.leaves(given.batch)) if has_rows(x)]
        state, self.static_state = flatten(given.state, ALL_NUMBERS)
        self.state = [x if isinstance(x, jax.Array) else jnp.asarray(x) for x in state]

    @property
    def further_arguments(self) -> list[Leaf]:
        return leaves_of({"args": self._given.args, "kwargs": self._given.kwargs})

    def arguments(self, weights: Sequence[Any], rows: Sequence[Any], keys: Sequence[Any], state: Any) -> Arguments:
        batch, args, kwargs = self._with_keys(keys)
        params = _replaced(self._given.params, self._places, weights)
        batch = _replaced(batch, self._row_places, rows)
        return Arguments(params, self.static_state.rebuild(state), self._given.module, batch, args, kwargs)


def _replaced(tree: Any, places: Sequence[int], values: Sequence[Any]) -> Any:
    leaves = jax.tree.leaves(tree)
    for place, value in zip(places, values, strict=True):
        leaves[place] = value
    return like(tree, leaves)


@dataclass(frozen=True)
class Traced:
    graph: Graph
    """From (weights, rows, keys, state, cotangents) to (terms, gradients, overwritten leaves, aux, the next state).

    The cotangents are those of a weighted loss's sum and weight. With one micro-batch the graph finds them itself.
    """
    summed: list[int]
    """The weights whose gradients are added up."""
    overwritten: list[int]
    """The weights whose gradients are really new values, and combine by maximum."""
    static_aux: Static
    static_state: Static
    state_dtypes: list[Any]
    """What the state's leaves must be cast to on the way in. Only a Python number's may differ from its own."""


def trace_gradient(
    loss: Callable[..., Any],
    form: LossForm,
    flat: Flattened,
    layouts: ParamLayouts,
    batch: BatchLayout,
    microbatches: int,
    /,
    **checkpoints: Any,
) -> Traced:
    """The loss sees one of ``microbatches`` parts of the batch. ``checkpoints`` are keywords of ``differentiate``."""
    mesh = specs.in_context(layouts.mesh)
    overwritten = [i for i in flat.trained if is_overwritten(flat.weights[i].path)]
    summed = [i for i in flat.trained if i not in overwritten]
    statics: list[Static] = []

    def forward(weights: list[Any], rows: list[Any], keys: list[Any], state: list[Any]) -> Any:
        terms, aux, next_state = form.evaluate(loss, flat.arguments(weights, rows, keys, state))
        aux, static_aux = flatten(aux, ALL_NUMBERS)
        state, static_state = flatten(next_state, ALL_NUMBERS)
        statics[:] = static_aux, static_state
        return checked_terms(terms), ([*map(jnp.asarray, aux)], [*map(jnp.asarray, state)])

    def row_shape(x: Any, dims: Dims) -> Any:
        own = specs.without(_typed_dims(x), specs.used_axes(dims))
        shape = x.shape[0] // microbatches, *x.shape[1:]
        return _shape(x, mesh, [new or old for new, old in zip(dims, own, strict=True)], shape)

    weights = [_shape(x.value, mesh, specs.dims_of(layouts.table[x.path].spec, 0)) for x in flat.weights]
    rows = list(map(row_shape, flat.rows, batch.leaves))
    keys, state = ([_shape(x, mesh, _typed_dims(x)) for x in group] for group in (flat.keys, flat.state))
    scalar = _shape(jnp.zeros((), jnp.result_type(float)), mesh, [])
    cotangents = [scalar, scalar] if form.weighted and microbatches > 1 else []
    trained = summed + overwritten
    graph, (_, next_state) = differentiate(forward, weights, (rows, keys, state), trained, cotangents, **checkpoints)
    if microbatches > 1 and (promoted := _promoted_state(flat, state, next_state, statics[1])):
        state = promoted
        graph, _ = differentiate(forward, weights, (rows, keys, state), trained, cotangents, **checkpoints)
    if microbatches > 1:
        _warn_of_raw_keys(graph, flat.further_arguments)
    first = 2 if form.weighted else 1
    drop_last_casts(graph, range(first, first + len(summed)))
    return Traced(graph, summed, overwritten, statics[0], statics[1], [x.dtype for x in state])


def checked_terms(terms: Sequence[Any]) -> list[Any]:
    """A loss's value, or its sum and its weight, as floating-point arrays."""
    value, *weight = map(jnp.asarray, terms)
    if not jnp.issubdtype(value.dtype, jnp.floating):
        raise LayoutError(f"The loss must be a floating-point number, not {value.dtype}. Cast it to float32.")
    return [value, *(x.astype(wide(x.dtype)) for x in weight)]


def _warn_of_raw_keys(graph: Graph, arguments: Sequence[Leaf]) -> None:
    """Only its use shows that an array of integers is a key from ``jax.random.PRNGKey``."""
    names = {id(leaf.value): leaf.name for leaf in arguments if getattr(leaf.value, "dtype", None) == jnp.uint32}
    wrapped = [op.inputs[0] for op, _ in walk(graph) if op.name == "random_wrap"] if names else []
    for value in dict.fromkeys(x for op in graph.ops for x in op.inputs if x.is_constant and id(x.contents) in names):
        if wrapped and not downstream(graph, [value], lambda op: op.name != "random_wrap").isdisjoint(wrapped):
            warn(
                f"{names[id(value.contents)]} is a raw PRNG key, so every micro-batch draws the same random numbers. "
                "Make it with jax.random.key, or pass jax.random.wrap_key_data(key), and it is split among them."
            )


def _typed_dims(x: Any) -> list[specs.Axes]:
    return specs.dims_of(jax.typeof(x).sharding.spec, len(x.shape))


def _shape(x: Any, mesh: AnyMesh, dims: Sequence[specs.Axes], shape: Sequence[int] | None = None) -> Any:
    """``x`` for tracing. On Explicit axes its type has a layout."""
    aval, explicit = jax.typeof(x), specs.explicit_axes(mesh)
    spec = specs.spec_of([axis for axis in axes if axis in explicit] for axes in dims)
    sharding = NamedSharding(mesh.abstract_mesh, spec) if explicit else None
    shape = aval.shape if shape is None else shape
    return jax.ShapeDtypeStruct(shape, aval.dtype, sharding=sharding, weak_type=aval.weak_type)


def _promoted_state(flat: Flattened, before: list[Any], after: list[Any], static: Static) -> list[Any] | None:
    """The state's shapes with a Python number widened to what it becomes, if any must be. Other changes are refused."""
    old, new = (
        {leaf.name: leaf.value for leaf in leaves_of({"module": tree[0], "state": tree[1]}) if is_traced(leaf.value)}
        for tree in (flat.static_state.rebuild(before), static.rebuild(after))
    )
    remedy = (
        "Each micro-batch gets the last one's state, so return it as it came; initialise all of it beforehand. "
        "It is the argument that follows the batch."
    )
    if list(old) != list(new):
        name = next((name for name in old | new if name not in old or name not in new), next(iter(old)))
        change = "is not among what the loss returns" if name not in new else "is new, or in another place"
        raise LayoutError(f"{name} {change}. {remedy}")
    for name, x in old.items():
        if x.shape != new[name].shape or (x.dtype != new[name].dtype and not x.weak_type):
            kinds = (f"{y.dtype}{list(y.shape)}" for y in (x, new[name]))
            raise LayoutError("{} goes in as {} and comes out as {}. {}".format(name, *kinds, remedy))
    if all(x.dtype == y.dtype for x, y in zip(before, after, strict=True)):
        return None
    return [
        x if x.dtype == y.dtype else x.update(dtype=y.dtype, weak_type=False)
        for x, y in zip(before, after, strict=True)
    ]
