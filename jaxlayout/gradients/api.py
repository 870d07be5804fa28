"""Gradients accumulated over micro-batches, with one reduction per step."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax

from jaxlayout.errors import LayoutError, brief, integer
from jaxlayout.gradients.batch import batch_layout
from jaxlayout.gradients.losses import Arguments, LossForm, on_objects
from jaxlayout.gradients.passes.remat import Remat
from jaxlayout.gradients.step import GradientStep
from jaxlayout.graph.calls import is_traced
from jaxlayout.layout.memory_kinds import host_kind, to_kind
from jaxlayout.layout.mesh import named_axes
from jaxlayout.layout.sizes import memory_limit
from jaxlayout.optim.staging import staged
from jaxlayout.optim.wrapper import wrapper_of
from jaxlayout.trees import leaves_of, like


def value_and_grad(
    loss: Callable[..., Any],
    tx: optax.GradientTransformation,
    *,
    microbatches: int = 1,
    shard_accumulators: bool = False,
    has_aux: bool = False,
    weighted: bool = False,
    batch_axes: str | Sequence[str] | None = None,
    has_state: bool = False,
    batch_spec: Any = None,
    reduce_dtype: Any = None,
    remat: bool | int | str | Callable[..., Any] = False,
    layered: bool | int = False,
    whole_batch: bool = False,
    tile: int | str | None = None,
) -> Callable[..., tuple[Any, Any]]:
    """``f(params, batch, *args)``: the mean over micro-batches of ``jax.value_and_grad(loss)``, in ``tx``'s layout.

    It gives what this loop would, with each gradient reduced across devices once::

        results = [jax.value_and_grad(loss)(params, microbatch, *args) for microbatch in cut(batch)]
        value, grads = jax.tree.map(lambda *xs: sum(xs) / len(xs), *results)

    Args:
        loss: Any function of ``(params, batch, *args)``. A typed PRNG key in ``args`` is split among micro-batches.
            An nnx object, as ``params`` or in ``args``, is updated in place.
        tx: A result of ``shard_optimizer``.
        microbatches: How many runs to cut each device's rows into.
        shard_accumulators: Keep only this device's shard of the running sum. That takes less memory, and one
            reduction per micro-batch instead of one per step.
        has_aux: ``loss`` returns ``(value, aux)``. Aux comes back stacked by micro-batch.
        weighted: The value is ``(sum, weight)``, and the result is that of total sum over total weight.
        batch_axes: The mesh axes that split the batch's rows, where they cannot be inferred.
        has_state: ``loss`` and ``f`` take a state after the batch, and return the next one after the value and any
            aux. Each micro-batch gets the last one's.
        batch_spec: How the batch is split, where more than its rows are, as in ``P("data", "seq")``. One
            ``PartitionSpec`` or a tree of them.
        reduce_dtype: The dtype in which gradients cross devices. By default, each parameter's own.
        remat: Recompute each layer in the backward pass, as ``jax.checkpoint`` round it would. Or one of
            ``jax.checkpoint_policies``. Or a size, such as "6 GB": what a device may keep for the backward pass.
        layered: Run each layer for all micro-batches, or for this many, before the next. A split weight is then
            gathered, and a sharded accumulator's gradient reduced, once for all of them.
        whole_batch: Give ``jax.value_and_grad(loss)`` of the whole batch, whatever the loss does with its rows.
            ``microbatches`` then only bounds the memory: keys are not split, state and aux are the whole batch's,
            and any number of rows will do.
        tile: A size, such as "1 GB". An intermediate value that would take more on a device, as logits or attention
            scores may, is made and consumed a piece at a time.
    """
    if not callable(loss):
        raise LayoutError(f"loss must be a function of (params, batch), not {brief(loss)}. Pass it uncalled.")
    wrapper = wrapper_of(tx)
    if wrapper is None:
        raise LayoutError(
            "value_and_grad needs the result of shard_optimizer, to know where the gradients go. "
            "Wrap the whole optimizer last: shard_optimizer(optax.chain(...), shardings)."
        )
    if batch_axes is not None and batch_spec is not None:
        raise LayoutError(f"batch_spec already says what batch_axes={batch_axes!r} would. Pass only one of them.")
    layouts, count = wrapper.layouts, integer(microbatches, "microbatches", 1)
    row_axes = None if batch_axes is None else named_axes("batch_axes", batch_axes, layouts.mesh)
    form = LossForm(bool(has_aux), bool(has_state), bool(weighted))
    dtype, together = checked_reduce_dtype(reduce_dtype), _layered(layered, count)
    memory = checked_remat(remat), together, bool(whole_batch), checked_tile(tile)
    step = GradientStep(wrapper, form, count, bool(shard_accumulators), dtype, *memory)
    run, has_host_weights = staged(step), any(map(host_kind, layouts.table.values()))

    def f(params: Any, batch: Any, /, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
        if has_state and not args:
            raise LayoutError("With has_state=True the state comes after the batch: f(params, batch, state, *args).")
        state, args = (args[0], args[1:]) if has_state else (None, args)
        layout = batch_layout(batch, layouts, None if whole_batch else count, row_axes, batch_spec)
        given = Arguments(params, (None, state), None, batch, args, kwargs)
        value, aux, state, grads = on_objects(lambda pure: run(_code_of(loss), pure, layout), given, layouts.table)
        if has_host_weights:  # the CPU programs of jax 0.7 return every array in device memory
            grads = like(grads, [to_kind(x.value, host_kind(layouts.table[x.path])) for x in leaves_of(grads)])
        return form.result(value, aux, state), grads

    return f


def forward(fn: Callable[..., Any], tx: optax.GradientTransformation, **options: Any) -> Callable[..., Any]:
    """``fn(params, batch, *args)`` on the whole batch, with no gradient, in the memory that ``options`` allow.

    They are keywords of ``value_and_grad``. ``params`` and the result are plain trees.
    """

    def as_aux(params: Any, *args: Any) -> tuple[Any, Any]:
        return jnp.zeros(()), fn(jax.lax.stop_gradient(params), *args)

    # With no backward pass, remat recomputes nothing. It only says that layered holds no residuals.
    options |= {"has_aux": True, "whole_batch": True, "remat": bool(options.get("layered"))}
    run = value_and_grad(as_aux, tx, **options)
    return lambda *args: jax.tree.map(lambda x: x[0] if is_traced(x) else x, run(*args)[0][1])


def _code_of(loss: Any) -> Callable[..., Any]:
    """A callable object as its method, so that only the attributes which it uses decide whether to compile again."""
    is_plain_object = inspect.ismethod(loss.__call__) and jax.tree_util.all_leaves([loss])
    return loss.__call__ if is_plain_object else loss


def checked_remat(given: Any) -> Remat:
    if isinstance(given, bool) or callable(given):
        return given
    return _size(given, 'remat must be True, False, one of jax.checkpoint_policies, or a size such as "6 GB"')


def checked_tile(given: Any) -> int | None:
    return None if given is None else _size(given, 'tile must be a number of bytes, or a size such as "1 GB"')


def _size(given: Any, rule: str) -> int:
    try:
        nbytes = memory_limit(given)
    except LayoutError:
        nbytes = None
    if nbytes is None:
        raise LayoutError(f"{rule}, not {brief(given)}.")
    return nbytes


def _layered(given: Any, microbatches: int) -> int:
    """How many micro-batches go through each layer together."""
    if isinstance(given, bool):
        return microbatches if given else 1
    if microbatches % integer(given, "layered", 1):
        raise LayoutError(f"layered={given} does not divide microbatches={microbatches}. Use a divisor, or True.")
    return int(given)


def checked_reduce_dtype(given: Any) -> Any:
    if given is None:
        return None
    try:
        dtype = jnp.dtype(given)
    except TypeError:
        dtype = None
    if dtype is None or not jnp.issubdtype(dtype, jnp.floating) or dtype.itemsize < 2:
        raise LayoutError(f'reduce_dtype must be a float of 16 bits or more, such as "bfloat16", not {given!r}.')
    return jax.dtypes.canonicalize_dtype(dtype)
