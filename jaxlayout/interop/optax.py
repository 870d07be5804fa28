"""What leans on optax's conventions and internals: extra arguments, Lookahead, masks, and ``partition``'s labels."""

import re
import types
from collections.abc import Container
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from jaxlayout.trees import Path, leaves_of, loaded_type

USUAL_KEYWORDS = ("value", "grad", "value_fn", "obj_fn", "grad_fn")
"""The extra arguments that optax's own updates take."""


def as_transformation(tx: Any) -> optax.GradientTransformationExtraArgs:
    """``tx`` with an update that takes any keyword. ``MultiSteps`` has the two methods, but is no transformation."""
    if isinstance(tx, optax.MultiSteps):
        tx = tx.gradient_transformation()
    return optax.with_extra_args_support(tx)


def missing_keywords(error: Exception) -> list[str]:
    """The arguments that a call lacked. A chain hides its members' signatures, so only Python's message tells."""
    found = re.search(r"missing \d+ required [\w-]+ arguments?: (.*)", str(error))
    return re.findall(r"'(\w+)'", found[1]) if found else []


def stand_in(keyword: str, grads: Any) -> Any:
    """An extra argument of the kind that optax gives this name. It mixes no two parameters."""
    if keyword == "grad":
        return grads
    if keyword == "grad_fn":
        return lambda params, *_, **__: params
    if keyword.endswith("_fn"):
        return lambda params: sum(jnp.sum(jnp.abs(x) ** 2) for x in jax.tree.leaves(params))
    return jnp.zeros(())


class Keywords(NamedTuple):
    """The extra arguments of an optimizer's update."""

    from_step: tuple[str, ...]
    """Those of ``value``, ``grad`` and ``value_fn`` that it uses."""
    from_caller: tuple[str, ...]
    """Any others that it cannot do without."""

    def stand_ins(self, grads: Any) -> dict[str, Any]:
        return {name: stand_in(name, grads) for name in (*self.from_step, *self.from_caller)}


def keywords_of(tx: Any, params: Any) -> Keywords:
    """Found by tracing an update of these shapes, since a chain hides its members' signatures."""
    tx = with_labels_as_trees(as_transformation(tx), {leaf.path for leaf in leaves_of(params)})
    offered, needed, used = ["value", "grad", "value_fn"], list[str](), set[str]()

    def value_fn(params: Any) -> Any:
        used.add("value_fn")
        return stand_in("value_fn", None)(params)

    def update(value: Any, grad: Any, grads: Any, params: Any) -> Any:
        given = {"value": value, "grad": grad, "value_fn": value_fn}
        keywords = {name: given[name] for name in offered} | {name: stand_in(name, grads) for name in needed}
        return tx.update(grads, tx.init(params), params, **keywords)

    grads, jaxpr = differentiated(params), None
    while jaxpr is None:
        try:
            jaxpr = jax.make_jaxpr(update)(jax.ShapeDtypeStruct((), "float32"), grads, grads, params).jaxpr
        except TypeError as error:
            refused = re.findall(r"unexpected keyword argument '(\w+)'", str(error))
            missing = [name for name in missing_keywords(error) if name not in (*offered, *needed)]
            if not missing and set(refused).isdisjoint(offered):
                raise
            offered, needed = [name for name in offered if name not in refused], needed + missing
    read = {id(x) for equation in jaxpr.eqns for x in equation.invars} | set(map(id, jaxpr.outvars))
    inputs = {"value": jaxpr.invars[:1], "grad": jaxpr.invars[1 : 1 + len(jax.tree.leaves(grads))]}
    used |= {name for name, values in inputs.items() if not read.isdisjoint(map(id, values))}
    return Keywords(tuple(name for name in offered if name in used), tuple(needed))


def differentiated(params: Any) -> Any:
    """The part of ``params`` that has gradients: Lookahead's fast half, or else all of it."""
    return params.fast if isinstance(params, optax.LookaheadParams) else params


def gradient_path(params: Any, path: Path) -> Path:
    """The path of the gradient that updates a leaf of ``params``. Both of Lookahead's halves share one."""
    return path[1:] if isinstance(params, optax.LookaheadParams) else path


def is_left_out(node: Any) -> bool:
    """Whether ``node`` stands where a parameter was removed on purpose, as by ``optax.masked``."""
    return node is None or isinstance(node, optax.MaskedNode)


def with_labels_as_trees(tx: Any, paths: Container[Path]) -> Any:
    """``tx``, or a copy in which each callable tree of labels for ``paths`` is read as a tree.

    ``partition`` calls its labels if they are callable, and a tree of labels shaped like an equinox model is. By now
    the labels are in the optimizer's closures, so it is copied with ``lambda _: labels`` in their place.
    """
    module = loaded_type("equinox", "Module")
    copies: dict[int, Any] = {}

    def is_labels(x: Any) -> bool:
        return isinstance(x, module) and callable(x) and any(leaf.path in paths for leaf in leaves_of(x))

    def visit(x: Any) -> Any:
        if id(x) not in copies:
            copies[id(x)] = x  # closures may refer to each other
            copies[id(x)] = copied(x)
        return copies[id(x)]

    def copied(x: Any) -> Any:
        if is_labels(x):
            return lambda _: x
        old = _contents(x)
        new = [visit(item) for item in old]
        return x if all(a is b for a, b in zip(old, new, strict=True)) else _with_contents(x, new)

    return visit(tx) if module else tx


def _contents(x: Any) -> list[Any]:
    """What a container holds, or what one of optax's own functions closes over."""
    if isinstance(x, types.FunctionType) and str(x.__module__).startswith("optax."):
        empty = types.CellType()
        return [None if cell == empty else cell.cell_contents for cell in x.__closure__ or ()]
    if isinstance(x, dict):
        return list(x.values())
    return list(x) if isinstance(x, tuple | list) else []


def _with_contents(x: Any, contents: list[Any]) -> Any:
    if isinstance(x, types.FunctionType):
        cells = tuple(map(types.CellType, contents))
        copy = types.FunctionType(x.__code__, x.__globals__, x.__name__, x.__defaults__, cells)
        copy.__kwdefaults__ = x.__kwdefaults__
        return copy
    if isinstance(x, dict):
        return dict(zip(x, contents, strict=True))
    is_namedtuple = hasattr(x, "_make")
    return x._make(contents) if is_namedtuple else type(x)(contents)
