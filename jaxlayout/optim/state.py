"""The layout of any optimizer's state, found by watching where the gradient's dimensions go."""

import math
from collections.abc import Callable, Mapping, Sequence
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
from jaxlayout.optim.equal_leaves import named_in, sample
from jaxlayout.optim.matrix_stretches import may_need_matrices
from jaxlayout.optim.staging import shapes_of
from jaxlayout.trees import Leaf, leaves_of, like, nbytes


class StateLeaf(NamedTuple):
    leaf: Leaf
    owner: int | None
    """The number of the one parameter that it belongs to."""
    dims: Dims | None
    """None if nothing says how to split it."""


class ObservedState(NamedTuple):
    shapes: Any
    leaves: list[StateLeaf]
    may_need_matrices: bool
    """False if the update surely neither multiplies nor decomposes a matrix."""
    failure: str
    """Why the update could not be traced, if it could not."""


_SAMPLED_FROM = 32
"""A sample is traced where it leaves out at least this many parameters."""
_WRONG_ARGUMENTS = (TypeError, ValueError, IndexError, AssertionError)
"""What JAX, optax and chex raise for an argument that is missing, or has the wrong shape or type."""
_MISSING_LEAF = (*_WRONG_ARGUMENTS, AttributeError, KeyError)
"""What an optimizer raises on finding None for a parameter that it knows of."""


class _Flows(NamedTuple):
    """What one traced update shows. No layout enters it."""

    tags: list[Tags]
    """For each dimension of each state leaf, the (parameter, dimension) pairs that flow into it."""
    may_need_matrices: bool


class Observer:
    """Watches one optimizer. It traces the update once for each tree of shapes, whatever their layouts."""

    def __init__(self, tx: Any, extra_args: Mapping[str, Any] | None) -> None:
        self.tx, self.extra_args = tx, extra_args
        self._known: dict[Any, _Flows] = {}

    def state(self, params: Any, param_dims: Sequence[Dims], mesh: specs.AnyMesh) -> ObservedState:
        """The shapes of the state, and the axes that split each of its leaves, given those of the parameters."""
        shapes = shapes_of(jax.eval_shape(self.tx.init, params))
        if found := _from_sample(self, params, shapes, param_dims, mesh):
            return found
        flows, failure = _Flows([()] * len(jax.tree.leaves(shapes)), True), ""
        try:
            flows = self.flows(params)
        except Exception as error:  # the optimizer is the user's code, and may raise anything
            first_line = str(error).partition("\n")[0]
            failure = f"{type(error).__name__}: {first_line}"
            if self.extra_args is not None:
                raise LayoutError(f"The update fails with extra_args {list(self.extra_args)}: {failure}") from error
        leaves = _state_leaves(flows.tags, params, shapes, param_dims, mesh)
        return ObservedState(shapes, leaves, flows.may_need_matrices, failure)

    def flows(self, params: Any) -> _Flows:
        leaves, structure = jax.tree.flatten(params)
        if (key := (structure, *leaves)) not in self._known:
            graph = _trace_update(self.tx, params, self.extra_args or {})
            self._known[key] = _Flows(_follow(graph, len(leaves), len(graph.outputs) // 2), may_need_matrices(graph))
        return self._known[key]


def _state_leaves(
    tags: Sequence[Tags], params: Any, shapes: Any, param_dims: Sequence[Dims], mesh: specs.AnyMesh
) -> list[StateLeaf]:
    leaves, owners = leaves_of(shapes), leaves_of(params)
    numbers = {leaf.path: i for i, leaf in enumerate(owners)}
    found = []
    for leaf, sources in zip(leaves, tags, strict=True):
        named = [i for i, _, _ in named_in(leaf, numbers)]
        if any(sources):
            owner, dims = _by_flow(leaf, sources, named, param_dims)
        else:
            owner, dims = _by_name(leaf, named, owners, param_dims)
        found.append(StateLeaf(leaf, owner, None if dims is None else valid_dims(dims, leaf.value.shape, mesh)))
    return found


def _from_sample(
    observer: Observer, params: Any, shapes: Any, param_dims: Sequence[Dims], mesh: specs.AnyMesh
) -> ObservedState | None:
    """The whole state, from an update of a few parameters. None if the optimizer does not treat twins alike.

    That shows in one of three ways: it refuses the sample; the sample's state is not a part of the whole state, as
    under ``optax.flatten``; or the first and the last twin get different layouts.
    """
    owners, leaves = leaves_of(params), leaves_of(shapes)
    kept, counterparts = sample(owners, param_dims, leaves)
    if observer.extra_args or len(owners) - len(kept) < _SAMPLED_FROM:  # extra_args are made for the whole tree
        return None
    chosen = set(kept)
    few = like(params, [leaf.value if i in chosen else None for i, leaf in enumerate(owners)])
    try:
        few_shapes, flows = shapes_of(jax.eval_shape(observer.tx.init, few)), observer.flows(few)
    except _MISSING_LEAF:
        return None
    seen = {x.leaf.path: x for x in _state_leaves(flows.tags, few, few_shapes, [param_dims[i] for i in kept], mesh)}
    if seen.keys() != {path for each in counterparts for _, path in each.twins}:
        return None
    found = []
    for leaf, (parameter, twins) in zip(leaves, counterparts, strict=True):
        answers = set()
        for twin, path in twins:
            other, owner, dims = seen[path]
            owner = None if owner is None else kept[owner]
            if other.value != leaf.value or (twin is not None and owner not in (None, twin)):
                return None
            answers.add((owner if twin is None or owner is None else parameter, dims))
        if len(answers) > 1:
            return None
        found.append(StateLeaf(leaf, *answers.pop()))
    return ObservedState(shapes, found, flows.may_need_matrices, "")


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


def _trace_update(tx: Any, params: Any, given: Mapping[str, Any]) -> Graph:
    """A graph from (parameters, state) to (first state, next state).

    Nothing declares which gradients an optimizer takes. They are offered in the parameters' types, then one for each
    example, as DP-SGD takes them, then in float32.
    """

    def in_float32(unless: Callable[[Any], bool]) -> Any:
        return jax.tree.map(lambda x: x if unless(x) else jax.ShapeDtypeStruct(x.shape, jnp.float32), params)

    # An integer leaf is never updated, so its state may as well lie where a trained one's would.
    own, wide = in_float32(unless=is_trainable), in_float32(unless=jnp.iscomplexobj)
    refusals = []
    for shapes, examples in ((own, ()), (own, (2,)), (wide, ())):
        try:
            return _with_stand_ins(tx, shapes, examples, given)
        except _WRONG_ARGUMENTS as refusal:
            refusals.append(refusal)
    raise refusals[0]


def _with_stand_ins(tx: Any, params: Any, examples: tuple[int, ...], given: Mapping[str, Any]) -> Graph:
    """Add the keywords that Python says are missing. An update that checks for itself is offered optax's usual ones."""
    stand_ins: set[str] = set()
    complaints = []
    while True:
        try:
            with jax.numpy_dtype_promotion("standard"):  # the stand-ins' dtypes are not the user's
                return _graph_of_update(tx, params, examples, given, stand_ins)
        except _WRONG_ARGUMENTS as error:
            missing = missing_keywords(error)
            if not missing:
                complaints.append(error)
            more = set(missing or USUAL_KEYWORDS) - stand_ins - set(given)
            if not more:
                raise (complaints[0] if complaints else error) from None
            stand_ins |= more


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
