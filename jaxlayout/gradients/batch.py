"""How the batch is split over the devices, and cutting it into micro-batches without moving a row."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from jaxlayout.errors import LayoutError, brief, listing, warn
from jaxlayout.graph.calls import is_traced
from jaxlayout.layout import specs
from jaxlayout.layout.specs import AnyMesh, Axes, Dims
from jaxlayout.optim.parameters import ParamLayouts
from jaxlayout.trees import Leaf, for_each_leaf, known_sharding, leaves_of

_DATA_NAMES = re.compile(r"(data|batch|dp|fsdp|replica|replicas)([._].*)?", re.IGNORECASE)
_MODEL_NAMES = re.compile(r"(model|tensor|tp|mp|expert)([._].*)?", re.IGNORECASE)


class BatchLayout(NamedTuple):
    rows: Axes
    """The mesh axes that split the rows."""
    leaves: tuple[Dims, ...]
    """The axes that split each dimension, for each leaf that ``has_rows``."""


def has_rows(leaf: Any) -> bool:
    """Whether a leaf of the batch is cut into micro-batches. Any other goes whole to each of them."""
    return is_traced(leaf) and len(leaf.shape) > 0


def batch_layout(
    batch: Any, layouts: ParamLayouts, microbatches: int | None, batch_axes: Axes | None, batch_spec: Any
) -> BatchLayout:
    """What the keywords say, or else the batch's own sharding, or else a guess. Checked against the batch's sizes.

    ``microbatches`` is None if the loss sees the whole batch, when any number of rows will do.
    """
    mesh, everything = layouts.mesh, leaves_of({"batch": batch})
    leaves = [leaf for leaf in everything if has_rows(leaf.value)]
    if not leaves and (microbatches or 1) > 1:
        raise LayoutError(f"The batch {brief(batch)} has no arrays to cut into {microbatches} micro-batches.")
    if batch_spec is not None:
        pairs = zip(everything, _spec_for_each_leaf(batch_spec, batch), strict=True)
        stated = [_checked(leaf, spec, mesh) for leaf, spec in pairs if has_rows(leaf.value)]
        rows = max((dims[0] for dims in stated), key=len, default=())
    else:
        stated = [_own_dims(leaf.value, layouts) for leaf in leaves]
        own_rows = next((dims[0] for dims in stated if dims[0]), None)
        rows = batch_axes if batch_axes is not None else _rows_without_keyword(own_rows, layouts, microbatches or 1)
    if microbatches is not None:
        _check_rows(leaves, microbatches, mesh, rows)

    def final(leaf: Leaf, dims: Dims) -> Dims:
        others = tuple(tuple(axis for axis in axes if axis not in rows) for axes in dims[1:])
        return (rows if leaf.value.shape[0] % specs.devices_on(mesh, rows) == 0 else (), *others)

    return BatchLayout(rows, tuple(map(final, leaves, stated)))


def _spec_for_each_leaf(batch_spec: Any, batch: Any) -> list[Any]:
    try:
        return for_each_leaf(batch_spec, batch, lambda x: isinstance(x, PartitionSpec))
    except (TypeError, ValueError) as error:
        raise LayoutError(
            f"batch_spec does not match the batch. Pass one PartitionSpec, or a tree of them shaped like it. {error}"
        ) from None


def _checked(leaf: Leaf, spec: Any, mesh: AnyMesh) -> Dims:
    """A spec may be too long for a leaf, as P("data", "seq") is for labels. The rows are checked later."""
    if not isinstance(spec, PartitionSpec):
        raise LayoutError(f'batch_spec for {leaf.name} is {spec!r}. Write a PartitionSpec, such as P("data", "seq").')
    shape = leaf.value.shape
    return tuple(specs.checked_dims(f"batch_spec for {leaf.name}", tuple(spec)[: len(shape)], (0, *shape[1:]), mesh))


def _own_dims(x: Any, layouts: ParamLayouts) -> Dims:
    """The leaf's sharding, where JAX knows it. Past the rows, an axis that splits parameters is a model axis."""
    sharding = known_sharding(x)
    if sharding is None or not specs.used_axes(sharding.spec) <= set(layouts.mesh.axis_names):
        return ((),) * len(x.shape)
    rows, *others = specs.dims_of(sharding.spec, len(x.shape))
    model_axes = _parameter_axes(layouts) | set(filter(is_named_model, layouts.mesh.axis_names))
    return (rows, *(tuple(axis for axis in axes if axis not in model_axes) for axes in others))


def _parameter_axes(layouts: ParamLayouts) -> set[str]:
    return {axis for sharding in layouts.table.values() for axis in specs.used_axes(sharding.spec)}


def is_named_data(axis: str) -> bool:
    return bool(_DATA_NAMES.fullmatch(str(axis)))


def is_named_model(axis: str) -> bool:
    return bool(_MODEL_NAMES.fullmatch(str(axis)))


def _rows_without_keyword(known: Axes | None, layouts: ParamLayouts, microbatches: int) -> Axes:
    """The axes that split the rows. Under ``jit`` on Auto axes JAX does not say, so they are guessed from names."""
    mesh, guess = layouts.mesh, _guess(layouts)
    if known is None:
        if doubtful := _doubtful(guess, layouts):
            warn(
                f"The batch's rows are taken to be split over {specs.quoted(guess) or 'no axis'}, but nothing says "
                f"what {' or '.join(specs.quoted([axis]) for axis in doubtful)} splits. "
                "A wrong guess costs traffic, and changes which rows share a micro-batch. "
                f"Pass batch_axes={guess} if it is right, or batch_spec if more than the rows are split."
            )
        return guess
    differs = specs.devices_on(mesh, known) != specs.devices_on(mesh, guess)
    if differs and microbatches > 1 and not specs.explicit_axes(mesh):
        warn(
            f"The batch's rows are split over {specs.quoted(known)}. Under jit that cannot be seen, and the guess "
            f"would be {specs.quoted(guess) or 'no axis'}, which puts other rows together in a micro-batch. "
            f"Pass batch_axes={known} to get the same result in both."
        )
    return known


def _guess(layouts: ParamLayouts) -> Axes:
    names, used = layouts.mesh.axis_names, _parameter_axes(layouts)
    named = [axis for axis in names if is_named_data(axis)]
    candidates = [axis for axis in layouts.over or names if not is_named_model(axis)]
    free = [axis for axis in candidates if axis not in used] if layouts.over or not named else []
    chosen = {*named, *free} or candidates[:1]
    return tuple(axis for axis in names if axis in chosen)


def _doubtful(guess: Axes, layouts: ParamLayouts) -> Axes:
    """The axes whose part neither a name nor a use settles."""
    mesh, used = layouts.mesh, _parameter_axes(layouts)
    real = [axis for axis in mesh.axis_names if mesh.shape[axis] > 1]

    def is_settled(axis: str) -> bool:
        if is_named_data(axis) or is_named_model(axis):
            return True
        if axis not in guess:
            return axis in used
        is_alone = set(guess) & set(real) == {axis}
        return is_alone and (axis in layouts.over or axis not in used)

    return tuple(axis for axis in real if not is_settled(axis))


def _check_rows(leaves: Sequence[Leaf], microbatches: int, mesh: AnyMesh, axes: Axes) -> None:
    devices = specs.devices_on(mesh, axes)
    unit = devices * microbatches
    counts = {leaf.name: leaf.value.shape[0] for leaf in leaves}
    fitting = {name: rows for name, rows in counts.items() if rows and rows % unit == 0}
    for name, rows in counts.items():
        # Beside a leaf that fits, one that is empty or is not cut needs no particular size.
        if name not in fitting and not (fitting and (rows == 0 or microbatches == 1)):
            raise LayoutError(
                f"{name} has {rows} rows, which do not divide into {microbatches} micro-batches on each of "
                f"{devices} devices ({specs.quoted(axes) or 'no data axis'}).\nUse a multiple of {unit} rows, such "
                f"as {rows + -rows % unit or unit}, or pass whole_batch=True, which takes any number. "
                "An array that is not made of rows goes in a further argument."
            )
    if microbatches > 1 and len(set(fitting.values())) > 1:
        examples = {rows: name for name, rows in reversed(fitting.items())}
        warn(
            f"The batch's leaves have different numbers of rows ({listing([f'{n}: {r}' for r, n in examples.items()])}"
            f"), and each is cut into {microbatches} micro-batches. Pass any that every micro-batch needs whole as a "
            "further argument, after the batch."
        )


def is_key(x: Any) -> bool:
    return is_traced(x) and jnp.issubdtype(x.dtype, jax.dtypes.prng_key)
