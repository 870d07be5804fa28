"""The forms that a model may take: a plain tree, an equinox model or a flax nnx module.

Each form says how a step handles it, and how ``TrainingPlan.code`` spells the same.
"""

from collections.abc import Sequence
from typing import Any

import jax
import optax

from jaxlayout.errors import LayoutError, brief
from jaxlayout.graph.calls import ALL_NUMBERS, flatten, is_traced, is_trainable
from jaxlayout.interop import modules
from jaxlayout.interop.modules import is_module
from jaxlayout.training.arguments import strong
from jaxlayout.trees import floats_as_arrays, leaves_of, loaded_type


class Tree:
    """A tree of arrays, such as linen's parameters."""

    is_plain, imports = True, ""
    arrays_code, trained_code, shardings_code = "params", "params", "shardings"
    placing_code = "params = jax.device_put(jax.device_put(params, shardings), may_alias=False)"
    keeping_code, trial_code = "", "trained"
    """For a line search: a line that keeps what the loss may change, and the parameters of one trial."""
    updating_code = "params = optax.apply_updates(params, updates)"
    jit_code = "step = jax.jit(train_step, donate_argnums=(0, 1))"

    def arrays(self, params: Any) -> Any:
        """The tree that gets shardings."""
        return _strong(params)

    def with_arrays(self, params: Any, arrays: Any) -> Any:
        return arrays

    def trained(self, params: Any) -> Any:
        """The tree that the optimizer sees."""
        return params

    def with_trained(self, params: Any, trained: Any) -> Any:
        return jax.tree.map(lambda new, old: old if new is None else new, trained, params, is_leaf=lambda x: x is None)

    def is_trained(self, path: Any, variable: Any) -> bool:
        """Of a Variable of an nnx module."""
        return False

    def trained_shardings(self, shardings: Any) -> Any:
        return shardings

    def updated(self, params: Any, updates: Any) -> Any:
        return optax.apply_updates(params, updates)

    def split(self, params: Any, args: Sequence[Any]) -> list[Any]:
        """The parameters and each further argument, with their nnx objects split."""
        return [params, *modules.split(args)]

    def packed(self, argument: Any) -> Any:
        """One of those, as a tree that ``jax.jit`` takes."""
        return argument

    def unpacked(self, packed: Any) -> Any:
        return packed

    def returned(self, params: Any, packed: Any) -> Any:
        """The step's new parameters, in the form of the ``params`` that it got."""
        return self.unpacked(packed)


class EquinoxModel(Tree):
    """A tree whose leaves may be functions and settings too."""

    is_plain, imports = False, "import equinox as eqx"
    trained_code = "eqx.filter(params, eqx.is_inexact_array)"
    placing_code = (
        "arrays, others = eqx.partition(eqx.filter_shard(params, shardings), eqx.is_array)\n"
        "    params = eqx.combine(jax.device_put(arrays, may_alias=False), others)"
    )
    trial_code = "eqx.combine(trained, params)"
    updating_code = "params = eqx.apply_updates(params, updates)"
    jit_code = (
        'jitted = eqx.filter_jit(lambda kept, *donated: train_step(*donated, *kept), donate="all-except-first")\n'
        "step = lambda params, state, *kept: jitted(kept, params, state)"
    )

    def trained(self, params: Any) -> Any:
        return jax.tree.map(lambda x: x if is_trainable(x) else None, params)

    def updated(self, params: Any, updates: Any) -> Any:
        import equinox

        return equinox.apply_updates(params, updates)

    def packed(self, argument: Any) -> Any:
        arrays, static = flatten(argument, ALL_NUMBERS)
        return static.rebuild_traced(arrays), static

    def unpacked(self, packed: Any) -> Any:
        return packed[1].rebuild(jax.tree.leaves(packed[0]))


class NnxModule(Tree):
    """A module, of which the filter ``wrt`` picks the parameters to train."""

    is_plain, imports = False, "from flax import nnx"
    arrays_code = "nnx.state(params)"
    placing_code = (
        "arrays = jax.device_put(jax.device_put(nnx.state(params), shardings), may_alias=False)\n"
        "    params = nnx.merge(nnx.graphdef(params), arrays)"
    )
    keeping_code = "graphdef, before = nnx.split(nnx.clone(params))"
    trial_code = "nnx.clone(nnx.merge(graphdef, nnx.merge_state(before, trained)))"
    updating_code = "nnx.update(params, optax.apply_updates({trained}, updates))"
    jit_code = """\
def split_step(split, *rest):
    params, *results = train_step(nnx.merge(*split), *rest)
    return nnx.split(params), *results

jitted = jax.jit(split_step, donate_argnums=(0, 1))

def step(params, *rest):
    split, *results = jitted(nnx.split(params), *rest)
    return nnx.merge(*split), *results"""

    def __init__(self, wrt: Any) -> None:
        from flax import nnx

        self._nnx: Any = nnx
        self._wrt = nnx.Param if wrt is None else nnx.All(nnx.Param, wrt)
        name = "nnx.Param" if wrt is None else "nnx.All(nnx.Param, wrt)"
        self.trained_code, self.shardings_code = f"nnx.state(params, {name})", f"nnx.filter_state(shardings, {name})"

    def arrays(self, params: Any) -> Any:
        return _strong(self._nnx.state(params))

    def with_arrays(self, params: Any, arrays: Any) -> Any:
        return self._nnx.merge(self._nnx.graphdef(params), arrays)

    def trained(self, params: Any) -> Any:
        return self._nnx.state(params, self._wrt)

    def trained_shardings(self, shardings: Any) -> Any:
        return self._nnx.filter_state(shardings, self._wrt)

    def updated(self, params: Any, updates: Any) -> Any:
        return self.with_trained(params, optax.apply_updates(self.trained(params), updates))

    def with_trained(self, params: Any, trained: Any) -> Any:
        self._nnx.update(params, trained)
        return params

    def is_trained(self, path: Any, variable: Any) -> bool:
        return self._nnx.filterlib.to_predicate(self._wrt)(path, variable)

    def split(self, params: Any, args: Sequence[Any]) -> list[Any]:
        return modules.split([params, *args])

    def returned(self, params: Any, packed: Any) -> Any:
        """The module itself, updated in place as under ``nnx.jit``."""
        self._nnx.update(params, packed.variables)
        return params


def _strong(tree: Any) -> Any:
    arrays, static = flatten(tree, ALL_NUMBERS)
    return static.rebuild(map(strong, arrays))


def form_of(params: Any, args: tuple[Any, ...], wrt: Any) -> Tree:
    if wrt is not None and not is_module(params):
        raise LayoutError(
            f"wrt={wrt!r} is a filter for an nnx module, and params is a {type(params).__name__}. Pass frozen weights "
            "as a further argument, or freeze them in the optimizer with optax.selective_transform."
        )
    module = loaded_type("equinox", "Module")
    if any(isinstance(x, module) for x in jax.tree.leaves((params, args), lambda x: isinstance(x, module))):
        return EquinoxModel()
    for leaf in leaves_of({"params": floats_as_arrays(None if is_module(params) else params), "args": args}):
        if not is_traced(leaf.value) and (leaf.path[0] == "params" or type(leaf.value) not in ALL_NUMBERS):
            raise LayoutError(
                f"{leaf.name} is {brief(leaf.value)}, which a jitted step cannot take. Pass arrays or shapes, "
                "such as those of jax.eval_shape, and bind anything else to the loss with functools.partial."
            )
    return NnxModule(wrt) if is_module(params) else Tree()
