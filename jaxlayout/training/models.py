"""The forms that a model may take: a plain tree, an equinox model or a flax nnx module.

Each form says how a step handles it, and how ``TrainingPlan.code`` spells the same.
"""

from typing import Any, NamedTuple

import jax
import optax

from jaxlayout.errors import LayoutError
from jaxlayout.gradients.tracing import is_trainable
from jaxlayout.graph.calls import ALL_NUMBERS, flatten, is_traced
from jaxlayout.interop.modules import is_module
from jaxlayout.trees import floats_as_arrays, leaves_of, loaded_type


class Tree:
    """A tree of arrays, such as linen's parameters."""

    is_plain, imports = True, ""
    arrays_code, trained_code, shardings_code = "params", "params", "shardings"
    placing_code = "params = jax.device_put(params, shardings)"
    updating_code = "params = optax.apply_updates(params, updates)"
    jit_code = "step = jax.jit(train_step, donate_argnums=(0, 1))"

    def arrays(self, params: Any) -> Any:
        """The tree that gets shardings."""
        return floats_as_arrays(params)

    def with_arrays(self, params: Any, arrays: Any) -> Any:
        return arrays

    def trained(self, params: Any) -> Any:
        """The tree that the optimizer sees."""
        return params

    def trained_shardings(self, shardings: Any) -> Any:
        return shardings

    def updated(self, params: Any, updates: Any) -> Any:
        return optax.apply_updates(params, updates)

    def packed(self, argument: Any) -> Any:
        """An argument of the step, as a tree that ``jax.jit`` takes."""
        return argument

    def unpacked(self, packed: Any) -> Any:
        return packed


class EquinoxModel(Tree):
    """A tree whose leaves may be functions and settings too."""

    is_plain, imports = False, "import equinox as eqx"
    trained_code = "eqx.filter(params, eqx.is_inexact_array)"
    placing_code = "params = eqx.filter_shard(params, shardings)"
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
    placing_code = "params = nnx.merge(nnx.graphdef(params), jax.device_put(nnx.state(params), shardings))"
    updating_code = "nnx.update(params, optax.apply_updates({trained}, updates))"
    jit_code = """\
def split_step(split, *rest):
    params, state, value = train_step(nnx.merge(*split), *rest)
    return nnx.split(params), state, value

jitted = jax.jit(split_step, donate_argnums=(0, 1))

def step(params, *rest):
    split, state, value = jitted(nnx.split(params), *rest)
    return nnx.merge(*split), state, value"""

    def __init__(self, wrt: Any) -> None:
        from flax import nnx

        self._nnx: Any = nnx
        self._wrt = nnx.Param if wrt is None else nnx.All(nnx.Param, wrt)
        name = "nnx.Param" if wrt is None else "nnx.All(nnx.Param, wrt)"
        self.trained_code, self.shardings_code = f"nnx.state(params, {name})", f"nnx.filter_state(shardings, {name})"

    def arrays(self, params: Any) -> Any:
        return self._nnx.state(params)

    def with_arrays(self, params: Any, arrays: Any) -> Any:
        return self._nnx.merge(self._nnx.graphdef(params), arrays)

    def trained(self, params: Any) -> Any:
        return self._nnx.state(params, self._wrt)

    def trained_shardings(self, shardings: Any) -> Any:
        return self._nnx.filter_state(shardings, self._wrt)

    def updated(self, params: Any, updates: Any) -> Any:
        self._nnx.update(params, optax.apply_updates(self.trained(params), updates))
        return params

    def packed(self, argument: Any) -> Any:
        """Flattening a module as a tree would untie the weights that it shares."""
        return _Split(*self._nnx.split(argument)) if is_module(argument) else argument

    def unpacked(self, packed: Any) -> Any:
        return self._nnx.merge(packed.graphdef, packed.state) if isinstance(packed, _Split) else packed


class _Split(NamedTuple):
    graphdef: Any
    state: Any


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
                f"{leaf.name} is {leaf.value!r}, which a jitted step cannot take. Pass arrays or shapes, "
                "such as those of jax.eval_shape, and bind anything else to the loss with functools.partial."
            )
    return NnxModule(wrt) if is_module(params) else Tree()
