"""The forms that a loss may take, brought to one: ``(terms, aux, state)``."""

import functools
import textwrap
from collections.abc import Callable, Container
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxlayout.errors import LayoutError, listing, warn
from jaxlayout.graph.analysis.changes import handed_through
from jaxlayout.graph.jaxpr import trace
from jaxlayout.interop import modules
from jaxlayout.trees import Path, floats_as_arrays


class Arguments(NamedTuple):
    """One call of the gradient function. Each member is a tree."""

    params: Any
    state: tuple[Any, Any]
    """What each micro-batch hands to the next: the state of the nnx objects, and that of ``has_state``."""
    module: modules.Parts | None
    """The rest of the nnx objects among the parameters and the further arguments, or None if there are none."""
    batch: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @property
    def further(self) -> dict[str, Any]:
        return {"args": self.args, "kwargs": self.kwargs}


@dataclass(frozen=True)
class LossForm:
    has_aux: bool
    has_state: bool
    weighted: bool

    def evaluate(self, loss: Callable[..., Any], given: Arguments) -> tuple[tuple[Any, ...], Any, tuple[Any, Any]]:
        """The terms, which are ``(value,)`` or ``(sum, weight)``; aux; and the next state.

        With ``given.module``, aux is a pair. Its second member holds no array, and says which Variables changed.
        """
        mutable, state = given.state

        def call(params: Any, further: dict[str, Any]) -> Any:
            extra = (state, *further["args"]) if self.has_state else further["args"]
            run = functools.partial(loss, params, given.batch, *extra, **further["kwargs"])
            return run() if given.module is not None and given.module.has_model else _call_on_tree(run, params)

        if given.module is None:
            result, changed = call(given.params, given.further), None
        else:
            result, mutable, changed = _call_on_objects(call, given, given.module)
        parts = self._unpacked(result)
        terms = _parts(parts["value"], "weighted=True", ["sum", "weight"]) if self.weighted else (parts["value"],)
        for name, term in zip(("sum", "weight") if self.weighted else ("value",), terms, strict=True):
            if isinstance(term, tuple | list | dict) or jnp.shape(term):
                flags = {
                    "weighted=True for (sum, weight)": self.weighted,
                    "has_aux=True for (value, aux)": self.has_aux,
                    "has_state=True for (value, state)": self.has_state,
                }
                unused = ", or ".join(flag for flag, is_on in flags.items() if not is_on)
                remedy = f"Pass {unused}." if unused and not hasattr(term, "shape") else "Reduce it."
                raise LayoutError(f"The loss's {name} must be a scalar, not {_shapes(term)}. {remedy}")
        aux = parts.get("aux")
        return terms, aux if changed is None else (aux, changed), (mutable, parts.get("state"))

    def result(self, value: Any, aux: Any, state: Any) -> Any:
        """What the gradient function returns beside the gradients."""
        parts = {"value": value, "aux": aux, "state": state}
        return value if len(self._names) == 1 else tuple(parts[name] for name in self._names)

    @property
    def _names(self) -> list[str]:
        return [name for name, has in (("value", True), ("aux", self.has_aux), ("state", self.has_state)) if has]

    def _unpacked(self, result: Any) -> dict[str, Any]:
        if len(self._names) == 1:
            return {"value": result}
        flags = " and ".join(f"has_{name}=True" for name in self._names[1:])
        shown = ["(sum, weight)" if self.weighted else "value", *self._names[1:]]
        return dict(zip(self._names, _parts(result, flags, shown), strict=True))


def on_objects(
    run: Callable[[Arguments], tuple[Any, ...]], given: Arguments, paths: Container[Path]
) -> tuple[Any, ...]:
    """``run``, a pure function that gives ``(value, aux, state, ...)``, for a call as the user wrote it.

    The nnx objects of the call are taken apart for it, and then updated in place. Of the state, only that of
    ``has_state`` is returned. ``paths`` are those of the parameters that are trained.
    """
    params = given.params if modules.is_module(given.params) else floats_as_arrays(given.params)
    params, mutable, further, parts, objects = modules.take_apart(params, given.further, paths)
    pure = Arguments(params, (mutable, given.state[1]), parts, given.batch, **further)
    value, aux, (mutable, state), *rest = run(pure)
    if parts is not None:
        aux, changed = aux
        modules.update(objects, parts.from_state(mutable, changed))
    return value, aux, state, *rest


def _call_on_tree(fn: Callable[[], Any], params: Any) -> Any:
    """``fn()``, for parameters that are differentiated as a tree. Nothing carries the state of a module among them."""
    found = {path: x for path, x in modules.objects_in({"params": params}).items() if modules.is_module(x)}
    if not found:
        return fn()
    name = modules.Skeleton(None, tuple(found)).name
    result, assigned = modules.watched(fn, list(found.values()), name)
    lost = [name(at) for at, x in assigned.items() if not modules.is_parameter(x)]
    if lost and not modules.is_module(params):
        warn(f"The loss changes {listing(lost)}, and that is lost. Make params one nnx.Module that holds the others.")
    return result


def _call_on_objects(
    call: Callable[[Any, Any], Any], given: Arguments, parts: modules.Parts
) -> tuple[Any, Any, modules.Places]:
    """The result, the next state of the objects, and which of its Variables were assigned to."""

    def run(parts: modules.Parts) -> tuple[Any, dict[modules.Place, Any]]:
        params, further, objects = parts.rebuild(given.params, given.state[0], given.further)
        return modules.watched(lambda: call(params, further), objects, parts.name)

    result, assigned = run(parts)
    if suspects := [at for at in parts.frozen.places if at in assigned and (at[0] or not parts.has_model)]:
        _require_unchanged(run, parts, suspects)
    state = parts.as_state(parts.from_state(given.state[0], parts.carried) | assigned)
    return result, state, modules.Places(tuple(at for at in parts.carried.places if at in assigned))


def _require_unchanged(run: Callable[..., Any], parts: modules.Parts, suspects: list[modules.Place]) -> None:
    """``nnx.scan`` and its kin assign to every Variable, so only a trace shows whether a frozen one really changes."""
    frozen = dict(zip(parts.frozen.places, parts.frozen_variables, strict=True))

    def after(variables: list[Any]) -> list[Any]:
        given = frozen | dict(zip(suspects, variables, strict=True))
        return [*map((given | run(parts._replace(frozen_variables=list(given.values())))[1]).get, suspects)]

    graph, _ = trace(after, [frozen[at] for at in suspects])
    names = [parts.name(at) for at in suspects for _ in jax.tree.leaves(frozen[at])]
    same = handed_through(graph, list(zip(graph.inputs, graph.outputs, strict=True)))
    if changed := [name for name, is_same in zip(names, same, strict=True) if not is_same]:
        raise LayoutError(
            f"The loss changes {listing(changed)}, but an nnx.Param of a further argument is a frozen weight. "
            "Update it after the step, or make it another kind of nnx.Variable, which is carried."
        )


def _parts(result: Any, flags: str, names: list[str]) -> tuple[Any, ...]:
    if not isinstance(result, tuple | list) or len(result) != len(names):
        raise LayoutError(f"With {flags} the loss must return ({', '.join(names)}), not {_shapes(result)}.")
    return tuple(result)


def _shapes(tree: Any) -> str:
    types = jax.tree.map(lambda x: f"{x.dtype}{list(x.shape)}" if hasattr(x, "shape") else x, tree)
    return textwrap.shorten(str(types).replace("'", ""), 200, placeholder=" ...")
