"""The layout of any optimizer's state, found by watching where the gradient's dimensions go."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxlayout.errors import LayoutError, listing
from jaxlayout.graph.analysis.dims import NONE, Tags, follow_dims
from jaxlayout.graph.calls import flatten, is_trainable
from jaxlayout.graph.jaxpr import Graph, Op, Value, trace
from jaxlayout.interop.optax import USUAL_KEYWORDS, differentiated, missing_keywords, stand_in
from jaxlayout.layout import specs
from jaxlayout.layout.memory_kinds import is_on_host, to_host
from jaxlayout.layout.specs import Dims
from jaxlayout.optim.staging import shapes_of
from jaxlayout.trees import Leaf, Path, leaves_of, nbytes


class StateLeaf(NamedTuple):
    leaf: Leaf
    owner: int | None
    """The number of the one parameter that it belongs to."""
    dims: Dims | None
    """None if nothing says how to split it."""


class ObservedState(NamedTuple):
    shapes: Any
    leaves: list[StateLeaf]
    graph: Graph | None
    """Of one update, unless that could not be traced."""
    failure: str


def observe_state(
    tx: Any, params: Any, param_dims: Sequence[Dims], mesh: specs.AnyMesh, extra_args: Mapping[str, Any] | None
) -> ObservedState:
    """The shapes of ``tx``'s state, and the axes that split each of its leaves, given those of the parameters."""
    shapes = shapes_of(jax.eval_shape(tx.init, params))
    leaves, owners = leaves_of(shapes), leaves_of(params)
    graph, failure = _trace_update(tx, params, extra_args)
    tags = _follow(graph, len(owners), len(leaves)) if graph else [()] * len(leaves)
    numbers = {leaf.path: i for i, leaf in enumerate(owners)}
    found = []
    for leaf, sources in zip(leaves, tags, strict=True):
        named = list(_named_in(leaf, numbers))
        if any(sources):
            owner, dims = _by_flow(leaf, sources, named, param_dims)
        else:
            owner, dims = _by_name(leaf, named, owners, param_dims)
        found.append(StateLeaf(leaf, owner, None if dims is None else valid_dims(dims, leaf.value.shape, mesh)))
    return ObservedState(shapes, found, graph, failure)


def doubts(leaves: Sequence[StateLeaf], failure: str) -> list[str]:
    """A warning about those of ``leaves`` whose layout is a guess, or that are large and have none."""
    arrays = [x for x in leaves if x.leaf.value.size > 1]
    if failure and arrays:
        return [
            f"Tracing the optimizer's update failed ({failure}), so the state {listing([x.leaf.name for x in arrays])} "
            "is split like the parameter of the same path and shape, or else replicated. If the update needs keyword "
            "arguments, pass examples of them as extra_args."
        ]
    lost = [x.leaf for x in arrays if x.dims is None and nbytes(x.leaf.value) >= specs.MIN_BYTES]
    if not lost:
        return []
    return [
        "Replicating optimizer state that follows no one parameter: "
        f"{listing([f'{leaf.name} {leaf.value.shape}' for leaf in lost])}. "
        "Keep state in the parameters' own shapes (without optax.flatten, say) to have it split."
    ]


def _trace_update(tx: Any, params: Any, given: Mapping[str, Any] | None) -> tuple[Graph | None, str]:
    """A graph from (parameters, state) to (first state, next state), or why there is none.

    The gradients are tried in the parameters' types, then one for each example, as DP-SGD takes them, then in float32.
    The keyword arguments that the update asks for get stand-ins.
    """

    def in_float32(unless: Callable[[Any], bool]) -> Any:
        return jax.tree.map(lambda x: x if unless(x) else jax.ShapeDtypeStruct(x.shape, jnp.float32), params)

    # An integer leaf is never updated, so its state may as well lie where a trained one's would.
    own, wide = in_float32(unless=is_trainable), in_float32(unless=jnp.iscomplexobj)
    errors: list[Exception] = []
    for shapes, examples in ((own, ()), (own, (2,)), (wide, ())):
        stand_ins: set[str] = set()
        while True:
            try:
                with jax.numpy_dtype_promotion("standard"):  # the stand-ins' dtypes are not the user's
                    return _graph_of_update(tx, shapes, examples, given or {}, stand_ins), ""
            except Exception as error:  # the optimizer is the user's code, and may raise anything
                asked = missing_keywords(error)
                if not asked:
                    errors.append(error)
                more = set(asked or USUAL_KEYWORDS) - stand_ins - set(given or ())
                if not more:
                    errors.append(error)
                    break
                stand_ins |= more
    first_line = str(errors[0]).partition("\n")[0]
    failure = f"{type(errors[0]).__name__}: {first_line}"
    if given is not None:
        raise LayoutError(f"The update fails with extra_args {list(given)}: {failure}") from errors[0]
    return None, failure


def _graph_of_update(
    tx: Any, params: Any, examples: tuple[int, ...], given: Mapping[str, Any], stand_ins: set[str]
) -> Graph:
    """The parameters stand in for their gradients, since both have the same layout."""
    arrays, static = flatten(dict(given))

    def both(params: Any, state: Any, arrays: list[Any]) -> Any:
        grads = jax.tree.map(lambda x: jax.lax.broadcast(x, examples), differentiated(params))
        keywords = {name: stand_in(name, grads) for name in stand_ins} | static.rebuild(arrays)
        first = tx.init(params)  # a shard_optimizer inside tx may keep its part in host memory
        state = jax.tree.map(lambda x, made: to_host(x) if is_on_host(made) else x, state, first)
        return first, tx.update(grads, state, params, **keywords)[1]

    graph, (first, second) = trace(both, params, shapes_of(jax.eval_shape(tx.init, params)), shapes_of(arrays))
    if [x.shape for x in jax.tree.leaves(first)] != [x.shape for x in jax.tree.leaves(second)]:
        raise ValueError("it changes the shapes of its state")
    return graph


def _follow(graph: Graph, param_count: int, state_count: int) -> list[Tags]:
    """For each dimension of each state leaf, the (parameter, dimension) pairs that flow into it."""
    params, before = graph.inputs[:param_count], graph.inputs[param_count : param_count + state_count]
    first, after = graph.outputs[:state_count], graph.outputs[state_count:]
    seeds: dict[Value, Tags] = {
        value: tuple(NONE if size == 1 else frozenset({(i, d)}) for d, size in enumerate(value.shape))
        for i, value in enumerate(params)
    }

    def unflatten(op: Op, result: Tags, _: Any) -> Tags:
        """A reshape back to a parameter's shape restores the minor dimensions that flattening merged."""
        major: Any = result[0] if op.name == "reshape" and result else NONE
        origins = [params[i] for i, d in major if d == 0 and params[i].shape == op.outputs[0].shape]
        return seeds[origins[0]] if len(origins) == 1 else result

    while True:  # state may feed other state on the next step
        tags = follow_dims(graph, seeds, amend=unflatten)
        found = [_union(tags, versions) for versions in zip(before, first, after, strict=True)]
        new = {value: sources for value, sources in zip(before, found, strict=True) if any(sources)}
        every_dim_is_reached = all(all(sources) for sources in found)
        if every_dim_is_reached or new.items() <= seeds.items():
            return found
        seeds |= new


def _union(tags: Mapping[Value, Tags], values: Sequence[Value]) -> Tags:
    tagged = [tags[value] for value in values if value in tags]
    return tuple(NONE.union(*(each[d] for each in tagged)) for d in range(len(values[0].shape)))


def _named_in(leaf: Leaf, numbers: Mapping[Path, int]) -> Iterator[int]:
    """The parameters whose path is part of this leaf's, the likeliest first."""
    for end in range(len(leaf.path), -1, -1):
        for start in range(end + 1):
            if leaf.path[start:end] in numbers:
                yield numbers[leaf.path[start:end]]


def _by_name(
    leaf: Leaf, named: list[int], params: Sequence[Leaf], dims: Sequence[Dims]
) -> tuple[int | None, Dims | None]:
    """The owner and split of a leaf that nothing flows into, such as a fixed mask."""
    shape = leaf.value.shape
    for i in named:
        added = len(shape) - len(dims[i])
        if added >= 0 and shape[added:] == params[i].value.shape:
            return i, ((),) * added + dims[i]
    return None, None


def _by_flow(leaf: Leaf, tags: Any, named: list[int], dims: Sequence[Dims]) -> tuple[int | None, Dims | None]:
    """The owner and split of a leaf that the dimensions in ``tags`` flow into."""
    sources = {i for pairs in tags for i, _ in pairs}
    owner = next((i for i in named if i in sources), None)
    if owner is None:  # follow all that flows in, where it agrees
        offers = [{dims[i][d] for i, d in pairs} for pairs in tags]
        agreed = tuple(next(iter(axes)) if len(axes) == 1 else () for axes in offers)
        is_contested = any(len(axes) > 1 for axes in offers)
        only_source = sources.pop() if len(sources) == 1 else None
        if is_contested and not any(agreed):
            return only_source, None
        return only_source, agreed
    found, added = [], len(leaf.value.shape) - len(dims[owner])
    for at, pairs in enumerate(tags):
        reaching = sorted(d for i, d in pairs if i == owner)
        if at - added in reaching:  # of several, the one in the same place
            reaching = [at - added]
        found.append(dims[owner][reaching[0]] if reaching else ())
    return owner, tuple(found)


def valid_dims(dims: Sequence[specs.Axes], shape: Sequence[int], mesh: specs.AnyMesh) -> Dims:
    """``dims`` without the axes that come a second time or no longer divide."""
    if math.prod(shape) == 1:
        return ((),) * len(shape)
    found: list[specs.Axes] = []
    for axes, size in zip(dims, shape, strict=True):
        kept: specs.Axes = ()
        for axis in axes:
            if axis in specs.used_axes(found) or size % specs.devices_on(mesh, (*kept, axis)):
                break
            kept += (axis,)
        found.append(kept)
    return tuple(found)
