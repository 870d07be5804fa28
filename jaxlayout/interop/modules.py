"""Passing flax nnx objects through a pure function. Their batch statistics and random streams change as they run."""

from collections.abc import Callable, Container
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax

from jaxlayout.errors import LayoutError, listing
from jaxlayout.trees import Path, leaves_of, loaded_type, name_of

Place = tuple[Any, ...]
"""Where a Variable lies among all the objects of a call: the object's number, and then flax's path."""


def is_module(x: Any) -> bool:
    return isinstance(x, loaded_type("flax.nnx", "Module"))


def is_parameter(x: Any) -> bool:
    return isinstance(x, loaded_type("flax.nnx", "Param"))


def is_object(x: Any) -> bool:
    """Whether ``nnx.jit`` would update ``x`` in place: a module, ``Rngs``, a metric, or a bare Variable."""
    return isinstance(x, (loaded_type("flax.nnx", "Pytree"), loaded_type("flax.nnx", "Variable")))


def objects_in(tree: Any) -> dict[Path, Any]:
    found = jax.tree.leaves_with_path(tree, is_leaf=is_object)
    return {tuple(jax.tree_util.keystr((k,), simple=True) for k in keys): x for keys, x in found if is_object(x)}


@jax.tree_util.register_static
@dataclass(frozen=True)
class _Slot:
    """Stands for one of the objects in a tree of arguments."""

    number: int


@jax.tree_util.register_static
@dataclass(frozen=True)
class Places:
    """Some Variables, in a form that passes through ``jit``."""

    places: tuple[Place, ...]


@jax.tree_util.register_static
@dataclass(frozen=True)
class Skeleton:
    """The nnx objects of a call without their Variables. They are one graph, so what they share stays shared."""

    graphdef: Any
    paths: tuple[Path, ...]
    """Of each object among the arguments."""

    def name(self, place: Place) -> str:
        return name_of((*self.paths[place[0]], *map(str, place[1:])))

    def rebuild(self, arguments: Any, variables: dict[Place, Any]) -> tuple[Any, list[Any]]:
        """``arguments`` with new objects in their slots, and those objects."""
        from flax import nnx

        objects = nnx.clone(nnx.merge(self.graphdef, nnx.from_flat_state(variables)))
        filled = jax.tree.map(lambda x: objects[x.number] if _is_slot(x) else x, arguments, is_leaf=_is_slot)
        return filled, objects


def _is_slot(x: Any) -> bool:
    return isinstance(x, _Slot)


def take_out(arguments: Any) -> tuple[Any, Skeleton, list[Any]]:
    """``arguments`` with a slot for each nnx object, the skeleton of those objects, and the objects themselves."""
    from flax import nnx

    found = objects_in(arguments)
    objects, numbers = list(found.values()), iter(range(len(found)))
    emptied = jax.tree.map(lambda x: _Slot(next(numbers)) if is_object(x) else x, arguments, is_leaf=is_object)
    return emptied, Skeleton(nnx.graphdef(objects), tuple(found)), objects


def variables_of(objects: list[Any]) -> dict[Place, Any]:
    """One that several objects share is listed once, under the first."""
    from flax import nnx

    return dict(nnx.to_flat_state(nnx.state(objects)))


def update(objects: list[Any], variables: dict[Place, Any]) -> None:
    from flax import nnx

    if variables:
        nnx.update(objects, nnx.from_flat_state(variables))


def watched(fn: Callable[[], Any], objects: list[Any], name: Callable[[Place], str]) -> tuple[Any, dict[Place, Any]]:
    """The result of ``fn``, and the Variables that it assigns to. It may add none: each call would be a new program."""
    before = {place: jax.tree.leaves(x) for place, x in variables_of(objects).items()}
    result = fn()
    after = variables_of(objects)
    contents = {place: jax.tree.leaves(x) for place, x in after.items()}
    if added := [name(at) for at, leaves in contents.items() if at not in before or len(leaves) != len(before[at])]:
        raise LayoutError(
            f"The loss adds {listing(added)}, and a step can carry only the Variables that it starts with. Take what "
            "is sown out inside the loss, with nnx.pop(model, nnx.Intermediate), and return it as aux if you need it."
        )
    is_same = {at: all(a is b for a, b in zip(before[at], leaves, strict=True)) for at, leaves in contents.items()}
    return result, {place: x for place, x in after.items() if not is_same[place]}


class Parts(NamedTuple):
    """What a gradient needs of the nnx objects of its call, besides the trained parameters and the carried state."""

    skeleton: Skeleton
    """Of ``(model, {"args": ..., "kwargs": ...})``."""
    carried: Places
    frozen: Places
    frozen_variables: list[Any]

    @property
    def has_model(self) -> bool:
        """Whether the parameters are a module. It is then the first object."""
        return self.skeleton.paths[0] == ("0",)

    def name(self, place: Place) -> str:
        return name_of((*(self.skeleton.paths[place[0]][1:] or ["params"]), *map(str, place[1:])))

    def as_state(self, variables: dict[Place, Any]) -> dict[str, Any]:
        """The carried Variables as a tree, in which the model's have the paths of their shardings."""
        tree: dict[str, Any] = {}
        for place in self.carried.places:
            *branches, last = self._path(place)
            node = tree
            for key in branches:
                node = node.setdefault(key, {})
            node[last] = variables[place]
        return tree

    def from_state(self, tree: Any, places: Places) -> dict[Place, Any]:
        variables = {}
        for place in places.places:
            node = tree
            for key in self._path(place):
                node = node[key]
            variables[place] = node
        return variables

    def rebuild(self, params: Any, state: Any, arguments: Any) -> tuple[Any, Any, list[Any]]:
        """The loss's parameters and further arguments, and the objects among them."""
        from flax import nnx

        variables = self.from_state(state, self.carried)
        variables |= dict(zip(self.frozen.places, self.frozen_variables, strict=True))
        if self.has_model:
            variables |= {(0, *path): x for path, x in nnx.to_flat_state(params)}
        arguments, objects = self.skeleton.rebuild(arguments, variables)
        return objects[0] if self.has_model else params, arguments, objects

    def _path(self, place: Place) -> Path:
        """Brackets keep "args" apart from an attribute of the model."""
        start = self.skeleton.paths[place[0]][1:]
        return (*(f"({key})" for key in start[:1]), *start[1:], *map(str, place[1:]))


def take_apart(params: Any, arguments: Any, paths: Container[Path]) -> tuple[Any, Any, Any, Parts | None, list[Any]]:
    """The parameters that the optimizer knows, the state that may change, the other arguments, and the rest.

    Last come the caller's own objects, for ``update``. An ``nnx.Param`` is trained or frozen, and all else is state.
    """
    model = params if is_module(params) else None
    if model is None and not objects_in(arguments):
        return params, None, arguments, None, []
    from flax import nnx

    def is_trained(path: Place, x: Any) -> bool:
        return is_parameter(x) and tuple(map(str, path)) in paths

    if model is not None:
        params = nnx.state(model, is_trained)
        arguments = apart_from(model, is_trained, arguments)
    (_, arguments), skeleton, objects = take_out((model, arguments))
    variables = variables_of(objects)
    trained = {at for at, x in variables.items() if model is not None and at[0] == 0 and is_trained(at[1:], x)}
    frozen = {at: x for at, x in variables.items() if is_parameter(x) and at not in trained}
    carried = tuple(at for at in variables if at not in trained and at not in frozen)
    parts = Parts(skeleton, Places(carried), Places(tuple(frozen)), list(frozen.values()))
    return params, parts.as_state(variables), arguments, parts, objects


def apart_from(model: Any, is_trained: Callable[[Place, Any], bool], arguments: Any) -> Any:
    """No gradient flows through a further argument, so one that holds a trained Variable is replaced by its clone."""
    if not (is_module(model) and objects_in(arguments)):
        return arguments
    from flax import nnx

    trained = {id(x) for path, x in nnx.iter_graph(model) if is_trained(path, x)}

    def apart(x: Any) -> Any:
        return nnx.clone(x) if is_object(x) and any(id(node) in trained for _, node in nnx.iter_graph([x])) else x

    return jax.tree.map(apart, arguments, is_leaf=is_object)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Split:
    """An nnx object as a tree that ``jit`` takes. Flattening the object itself would untie what it shares."""

    graphdef: Any
    """Of all the objects of the call. Only the first has it."""
    variables: Any


def is_split(x: Any) -> bool:
    return isinstance(x, Split)


def split(tree: Any) -> Any:
    """``tree`` with a ``Split`` for each nnx object. A Variable that several share goes to the first."""
    if not (objects := list(objects_in(tree).values())):
        return tree
    from flax import nnx

    graphdef, state = nnx.split(objects)
    parts = (Split(None if i else graphdef, state.get(i)) for i in range(len(objects)))
    return jax.tree.map(lambda x: next(parts) if is_object(x) else x, tree, is_leaf=is_object)


def merge(tree: Any) -> Any:
    """The inverse of ``split``, with new Variables."""
    if not (parts := list(filter(is_split, jax.tree.leaves(tree, is_leaf=is_split)))):
        return tree
    from flax import nnx

    state = _joined({i: part.variables for i, part in enumerate(parts) if part.variables is not None})
    objects = iter(nnx.clone(nnx.merge(parts[0].graphdef, state)))
    return jax.tree.map(lambda x: next(objects) if is_split(x) else x, tree, is_leaf=is_split)


def has_state(tree: Any) -> bool:
    """Whether a tree holds a Variable that is no ``nnx.Param``, and so may change."""
    variable = loaded_type("flax.nnx", "Variable")
    return any(isinstance(leaf.box, variable) and not is_parameter(leaf.box) for leaf in leaves_of(tree))


def changes_in(fn: Callable[[], Any], params: Any, args: Any) -> tuple[Any, dict[int, Any]]:
    """The result of ``fn``, and what it assigns to in each object among ``args``. Frozen weights are left out."""
    if not (found := objects_in({"args": args})):
        return fn(), {}
    from flax import nnx

    model = {("params",): params} if is_module(params) else {}  # what it shares with them is its own
    result, assigned = watched(fn, [*model.values(), *found.values()], Skeleton(None, (*model, *found)).name)
    changed = {at: x for at, x in assigned.items() if at[0] >= len(model) and not is_parameter(x)}
    return result, {i - len(model): x for i, x in nnx.from_flat_state(changed).items()}


def make_changes(args: Any, changes: dict[int, Any]) -> None:
    from flax import nnx

    nnx.update(list(objects_in(args).values()), _joined(changes))


def _joined(states: dict[int, Any]) -> Any:
    """One ``State`` of a list of objects, from that of each. A bare Variable is its own."""
    from flax import nnx

    return nnx.State({i: x.raw_mapping if isinstance(x, nnx.State) else x for i, x in states.items()})


def is_overwritten(path: Path) -> bool:
    """Whether a leaf's "gradient" is really its next value, as for the ranges of flax's float8 layers."""
    return "_overwrite_with_gradient" in path
