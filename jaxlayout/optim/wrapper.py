"""The optax wrapper, and the shardings of any optimizer's state."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.sharding import Mesh, NamedSharding

from jaxlayout.errors import LayoutError, integer, listing, warn
from jaxlayout.interop.optax import as_transformation, gradient_path, with_labels_as_trees
from jaxlayout.layout.annotations import annotated
from jaxlayout.layout.specs import MIN_BYTES, Dims
from jaxlayout.optim import matching
from jaxlayout.optim.accumulate import accumulating_leaves
from jaxlayout.optim.matching import arrays_of
from jaxlayout.optim.offload import require_host_memory
from jaxlayout.optim.parameters import ParamLayouts
from jaxlayout.optim.shardings import TreeShardings, placed_by_init, state_sharding
from jaxlayout.optim.staging import is_tracing, mesh_context, shapes_of, staged
from jaxlayout.optim.state import Observer, doubts
from jaxlayout.optim.update import initial_state, placed_in, sharded_update
from jaxlayout.trees import Leaf, Path, is_array, known_sharding, leaves_of, like


def shard_optimizer(
    tx: optax.GradientTransformation,
    shardings: Any,
    *,
    over: str | Sequence[str] | None = None,
    shard_size: int | None = None,
    min_bytes: int = MIN_BYTES,
    accumulate: int = 1,
    shard_accumulators: bool = True,
    extra_args: Mapping[str, Any] | None = None,
    offload: bool = False,
) -> optax.GradientTransformationExtraArgs:
    """``tx`` with sharded state. It gives the same updates, in the parameters' layout, and has the same state tree.

    Args:
        tx: Any optax transformation. Wrap the whole chain, last.
        shardings: The parameters' shardings, from ``param_shardings``.
        over: Mesh axes across which to split the state further, usually the data axis.
        shard_size: Split only among this many consecutive devices of ``over``.
        min_bytes: Parameters smaller than this keep their own layout for their state.
        accumulate: Average this many gradients before each update, as ``optax.MultiSteps`` does.
        shard_accumulators: Whether those averages are split like the state, or like the parameters.
        extra_args: Examples of keyword arguments that ``tx.update`` requires, other than scalars and optax's own.
        offload: Keep each state leaf of ``min_bytes`` or more in pinned host memory, and bring a few at a time to
            the device.

    >>> import jax.numpy as jnp, jaxlayout as jl
    >>> params = {"w": jnp.ones((512, 256))}
    >>> shardings = jl.param_shardings(params, jl.make_mesh({"data": 8}), {"w": jax.P()})
    >>> state = shard_optimizer(optax.adam(1e-3), shardings, over="data").init(params)
    >>> state[0].mu["w"].sharding.shard_shape((512, 256))
    (64, 256)
    """
    layouts = ParamLayouts(shardings, over, shard_size, min_bytes)
    if not isinstance(offload, bool):
        raise LayoutError(f"offload must be True or False, not {offload!r}.")
    if offload:
        require_host_memory(layouts.mesh)
    wrapper = Wrapper(tx, layouts, integer(accumulate, "accumulate", 1), shard_accumulators, extra_args, offload)
    return optax.GradientTransformationExtraArgs(wrapper.init, wrapper.update)


def state_shardings(
    tx: optax.GradientTransformation, params: Any, shardings: Any = None, *, extra_args: Mapping[str, Any] | None = None
) -> Any:
    """The sharding of every leaf of ``tx.init(params)``, without creating it.

    For the result of ``shard_optimizer``, alone or inside another transformation, this is exactly what its ``init``
    makes. Any other state follows ``shardings``, which default to those of ``params``. ``extra_args`` is as for
    ``shard_optimizer``.
    """
    wrapper, params = wrapper_of(tx), arrays_of(params)
    if wrapper is None:
        plain = Wrapper(tx, ParamLayouts(_own_shardings(params) if shardings is None else shardings))
        shapes = shapes_of(params)
        found = plain.observe(shapes, extra_args, placed_by_init(plain.inner, shapes))
    else:
        if shardings is not None:
            _require_same_shardings(params, ParamLayouts(shardings), wrapper.layouts)
        found = wrapper.shardings_for(params)
        if extra_args is not None and wrapper.observe(found.params, extra_args, {}).of_state != found.of_state:
            warn("These are the shardings that tx.init makes. To have it use extra_args, pass them to shard_optimizer.")
    for message in found.warnings:
        warn(message)
    return like(annotated(found.state, found.of_state), found.of_state)


def _own_shardings(params: Any) -> Any:
    if unplaced := [leaf.name for leaf in leaves_of(params) if known_sharding(leaf.value) is None]:
        raise LayoutError(f"{listing(unplaced)}: no NamedSharding to follow. Pass shardings, from param_shardings.")
    return jax.tree.map(known_sharding, params)


def _require_same_shardings(params: Any, given: ParamLayouts, wrapped: ParamLayouts) -> None:
    both = zip(leaves_of(params), given.own(params), wrapped.own(params), strict=True)
    if differ := [leaf.name for leaf, a, b in both if not a.is_equivalent_to(b, len(leaf.value.shape))]:
        raise LayoutError(f"tx was wrapped with other shardings for {listing(differ)}. Leave `shardings` out.")


class Wrapper:
    """What stands behind the two functions that ``shard_optimizer`` returns. No call changes what another gives."""

    def __init__(
        self,
        tx: Any,
        layouts: ParamLayouts,
        every: int = 1,
        shard_accumulators: bool = True,
        extra_args: Mapping[str, Any] | None = None,
        offload: bool = False,
    ) -> None:
        if not (hasattr(tx, "init") and hasattr(tx, "update")):
            raise LayoutError(f"tx must be an optax transformation, such as optax.adam(1e-3), not {tx!r}.")
        self.inner = with_labels_as_trees(as_transformation(tx), layouts.table)
        self.layouts, self.every, self.shard_accumulators, self.offload = layouts, every, shard_accumulators, offload
        self._observer = Observer(self.inner, None if extra_args is None else dict(extra_args))
        self._create = self.inner.init if every == 1 else optax.MultiSteps(self.inner, every).init
        self._observed: dict[Any, TreeShardings] = {}
        self._staged_update = staged(self._update)

    def with_layouts(self, layouts: ParamLayouts, offload: bool = False) -> "Wrapper":
        """The same optimizer for other layouts of the same parameters. The two share their traces of its update."""
        other = Wrapper(self.inner, layouts, self.every, self.shard_accumulators, None, offload)
        other._observer = self._observer
        return other

    def gradient_dims(self, leaves: Sequence[Leaf]) -> list[Dims]:
        """How ``update`` wants each gradient split."""
        if self.every > 1 and not self.shard_accumulators:
            return [self.layouts.dims(leaf) for leaf in leaves]
        return self.layouts.opt_dims(leaves)

    def shardings_for(self, params: Any) -> TreeShardings:
        """The shardings for parameters of this structure and these shapes and dtypes, which alone decide them."""
        shapes = shapes_of(params)
        key = jax.tree.structure(shapes), tuple(jax.tree.leaves(shapes))
        if key not in self._observed:
            self._observed[key] = self.observe(shapes, None, {})
        return self._observed[key]

    def observe(
        self, params: Any, extra_args: Mapping[str, Any] | None, placed: Mapping[int, NamedSharding]
    ) -> TreeShardings:
        """Work out the shardings by tracing one update. Those of the state leaves in ``placed`` are known already.

        ``extra_args`` take the place of the wrapper's own.
        """
        observer = self._observer if extra_args is None else Observer(self.inner, extra_args)
        layouts, leaves = self.layouts, leaves_of(params)
        of_params, shard_dims, grad_dims = layouts.own(params), layouts.opt_dims(leaves), self.gradient_dims(leaves)
        inner = observer.state(params, shard_dims, layouts.state_mesh)
        state, state_leaves = inner.shapes, inner.leaves
        if self.every > 1:
            state = shapes_of(jax.eval_shape(self._create, params))
            state_leaves = accumulating_leaves(state, inner, grad_dims)
        warnings = layouts.undivided(leaves)
        if any(any(dims) for dims in shard_dims):
            warnings += doubts([x for i, x in enumerate(state_leaves) if i not in placed], inner.failure)
        return TreeShardings(
            params=params,
            of_params=of_params,
            of_shards=[layouts.sharding(dims) for dims in shard_dims],
            of_grads=[layouts.sharding(dims) for dims in grad_dims],
            inner=inner,
            state=state,
            owners=[x.owner for x in state_leaves],
            of_state=[
                placed.get(i) or state_sharding(layouts, x, of_params, self.offload) for i, x in enumerate(state_leaves)
            ],
            warnings=warnings,
        )

    def init(self, params: Any) -> Any:
        params = arrays_of(params)
        shardings, mesh, leaves = self.shardings_for(params), self.layouts.state_mesh, jax.tree.leaves(params)
        for message in shardings.warnings:
            warn(message)
        are_shapes = not isinstance(mesh, Mesh) or any(isinstance(x, jax.ShapeDtypeStruct) for x in leaves)
        state: list[Any]
        if is_tracing(leaves):
            state = initial_state(self._create, shardings, mesh, params)
        elif are_shapes:
            shapes = zip(jax.tree.leaves(shardings.state), shardings.of_state, strict=True)
            state = [jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=s) for x, s in shapes]
        else:  # jit refuses a parameter that is committed to other devices, so move those first
            pairs = zip(leaves, shardings.of_params, strict=True)
            params = like(params, [x if _lies_on(x, mesh) else jax.device_put(x, s) for x, s in pairs])
            state = initial_state(self._create, shardings, mesh, params)
        return like(annotated(shardings.state, shardings.of_state), state)

    def update(self, updates: Any, state: Any, params: Any = None, **extra_args: Any) -> tuple[Any, Any]:
        return self._staged_update(arrays_of(updates), state, arrays_of(params), extra_args)

    def _update(self, given: Any, state: Any, params: Any, extra_args: dict[str, Any]) -> tuple[Any, Any]:
        """Frozen leaves, such as integers, take no part. Their updates are zeros, and their state stays as it is."""
        grads = matching.without_float0(given)
        if params is None:
            trained, zeros = None, self._zeros_for_absent(given, state)
            frozen = set(zeros)
            shardings = self._shardings_without_params(grads, state, frozen, extra_args)
        else:
            trained, leaves = matching.without_frozen(params, grads)
            zeros = {leaf.path: self._zeros(leaf) for leaf in leaves}
            frozen = {gradient_path(params, leaf.path) for leaf in leaves}
            grads, shardings = matching.aligned(grads, trained), self.shardings_for(trained)
            if self.every > 1 or not matching.averages_examples(self.inner, grads, shardings.params, extra_args):
                matching.require_shapes(grads, shardings.params)

        leaves, places = jax.tree.leaves(state), matching.state_places(state, shardings.state, frozen)
        update = functools.partial(sharded_update, self.inner, self.every, self.layouts, shardings)
        updates, new = update(grads, [leaves[i] for i in places], trained, extra_args)
        for place, x in zip(places, new, strict=True):
            leaves[place] = x
        if zeros:
            by_path = {leaf.path: leaf.value for leaf in leaves_of(updates)}
            updates = matching.filled(given if params is None else params, by_path | zeros)
        return updates, like(state, leaves)

    def _zeros(self, leaf: Leaf) -> jax.Array | None:
        """The update that leaves a frozen leaf alone. Nothing can be added to a PRNG key, so that gets None."""
        if jax.dtypes.issubdtype(leaf.value.dtype, jax.dtypes.extended):
            return None
        # Where the parameter's dtype is unknown, a weakly typed zero takes it on.
        dtype = None if leaf.value.dtype == jax.dtypes.float0 else leaf.value.dtype
        sharding = self.layouts.table.get(leaf.path)
        with mesh_context(self.layouts.mesh):
            zeros = jnp.full(leaf.value.shape, 0, dtype)
            return zeros if sharding is None else placed_in(zeros, sharding)

    def _zeros_for_absent(self, grads: Any, state: Any) -> dict[Path, Any]:
        """Updates for the frozen leaves, as far as they show without parameters: as float0, or as None with state."""
        found, state_paths = {}, [leaf.path for leaf in leaves_of(state)]
        for leaf in leaves_of(grads, matching.is_none):
            if is_array(leaf.value):
                if leaf.value.dtype == jax.dtypes.float0:
                    found[leaf.path] = self._zeros(leaf)
            elif leaf.path in self.layouts.table and any(matching.is_part_of(leaf.path, x) for x in state_paths):
                found[leaf.path] = jnp.asarray(0)
        return found

    def _shardings_without_params(
        self, grads: Any, state: Any, frozen: set[Path], extra_args: dict[str, Any]
    ) -> TreeShardings:
        """The shardings for the parameters that the gradients and the state imply."""
        params = shapes_of(grads)
        leading = {x.shape[:1] for x in jax.tree.leaves(params)}
        if self.every == 1 and len(leading) == 1 and leading != {()}:
            one_example = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[1:], x.dtype), params)
            if matching.averages_examples(self.inner, params, one_example, extra_args):
                params = one_example
        # min_bytes counts a parameter in its own dtype. Where the gradient has another, the state shows it.
        shardings, leaves, shapes = self.shardings_for(params), jax.tree.leaves(state), jax.tree.leaves(params)
        places = matching.state_places(state, shardings.state, frozen)
        for place, expected, owner in zip(places, jax.tree.leaves(shardings.state), shardings.owners, strict=True):
            dtype = jax.typeof(leaves[place]).dtype
            if owner is not None and dtype != expected.dtype:
                shapes[owner] = jax.ShapeDtypeStruct(shapes[owner].shape, dtype)
        return self.shardings_for(like(params, shapes))


def _lies_on(x: Any, mesh: Any) -> bool:
    sharding = known_sharding(x)
    return sharding is not None and sharding.device_set == set(mesh.devices.flat)


def wrapper_of(tx: Any) -> Wrapper | None:
    """The wrapper behind a result of ``shard_optimizer``."""
    owner = getattr(getattr(tx, "init", None), "__self__", None)
    return owner if isinstance(owner, Wrapper) else None
