"""Every sharding that an optimizer needs for one tree of parameters."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from jax.sharding import NamedSharding

from jaxlayout.graph.analysis.constraints import stated_constraints
from jaxlayout.graph.jaxpr import trace
from jaxlayout.interop.optax import differentiated
from jaxlayout.layout import specs
from jaxlayout.layout.memory_kinds import in_host_memory, is_on_host
from jaxlayout.optim.parameters import ParamLayouts
from jaxlayout.optim.state import ObservedState, StateLeaf
from jaxlayout.trees import Leaf, Path, leaves_of, like, nbytes


@dataclass(frozen=True)
class TreeShardings:
    """Shardings leaf by leaf. A parameter's number is its place among the leaves of ``params``."""

    params: Any
    """Their shapes."""
    of_params: list[NamedSharding]
    of_shards: list[NamedSharding]
    """The opt-shards, on which the inner optimizer works."""
    of_grads: list[NamedSharding]
    inner: ObservedState
    """The inner optimizer's state."""
    state: Any
    """The shapes of the whole state, which with ``accumulate`` holds the inner one."""
    owners: list[int | None]
    """For each state leaf, the number of its parameter."""
    of_state: list[NamedSharding]
    warnings: list[str]

    @functools.cached_property
    def leaves(self) -> list[Leaf]:
        return leaves_of(self.params)

    @functools.cached_property
    def numbers(self) -> dict[Path, int]:
        """Each parameter's number, by its own path and by its gradient's."""
        numbered = like(self.params, range(len(self.leaves)))
        return {leaf.path: leaf.value for leaf in leaves_of(differentiated(numbered)) + leaves_of(numbered)}

    @property
    def is_opt_sharded(self) -> bool:
        """Whether any update has to be gathered."""
        triples = zip(self.leaves, self.of_params, self.of_shards, strict=True)
        return any(own.shard_shape(x.value.shape) != shard.shard_shape(x.value.shape) for x, own, shard in triples)

    def map(self, fn: Callable[[Any, int], Any], tree: Any) -> Any:
        """``fn(leaf, number)`` for each leaf with a parameter's path and shape. Per-example gradients have another."""
        results = []
        for leaf in leaves_of(tree):
            i = self.numbers.get(leaf.path)
            matches = i is not None and leaf.value.shape == self.leaves[i].value.shape
            results.append(fn(leaf.value, i) if i is not None and matches else leaf.value)
        return like(tree, results)

    def place(self, tree: Any, shardings: list[NamedSharding]) -> Any:
        """Lay out a tree shaped like the parameters, in device memory."""
        return self.map(lambda x, i: specs.constrain(x, on_device(shardings[i])), tree)


def on_device(sharding: NamedSharding) -> NamedSharding:
    return NamedSharding(sharding.mesh, sharding.spec) if is_on_host(sharding) else sharding


def state_sharding(
    layouts: ParamLayouts, state: StateLeaf, of_params: Sequence[NamedSharding], offload: bool
) -> NamedSharding:
    """A state leaf lies in its parameter's kind of memory, unless it is offloaded."""
    shape = state.leaf.value
    sharding = layouts.sharding(state.dims or ((),) * shape.ndim)
    if state.owner is not None and is_on_host(of_params[state.owner]):
        return NamedSharding(sharding.mesh, sharding.spec, memory_kind=of_params[state.owner].memory_kind)
    if offload and nbytes(shape) >= max(layouts.min_bytes, 1):
        return in_host_memory(sharding)
    return sharding


def placed_by_init(tx: Any, params: Any) -> Mapping[int, NamedSharding]:
    """The shardings that ``tx.init`` itself gives to state leaves, as a ``shard_optimizer`` inside it does."""
    graph, _ = trace(tx.init, params)
    stated, found = stated_constraints(graph), {}
    for i, value in enumerate(graph.outputs):
        if value in stated:
            _, constraint = stated[value]
            sharding = specs.sharding_of(constraint.mesh, [axes or () for axes in constraint.dims])
            found[i] = in_host_memory(sharding) if is_on_host(value.aval) else sharding
    return found
