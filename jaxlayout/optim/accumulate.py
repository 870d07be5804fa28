"""``optax.MultiSteps``' results and state, with the inner update run only when it counts."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax


def accumulated_update(
    update: Callable[[Any, Any], tuple[Any, Any]],
    gather: Callable[[Any], Any] | None,
    every: int,
    grads: Any,
    state: optax.MultiStepsState,
) -> tuple[Any, optax.MultiStepsState]:
    """Add ``grads`` to the running mean. On each ``every``-th call, ``update`` with it and ``gather`` the result."""
    due = state.mini_step == every - 1
    mean = jax.tree.map(lambda g, m: (m + (g - m) / (state.mini_step + 1)).astype(m.dtype), grads, state.acc_grads)

    @jax.jit  # so that asking for its shapes and calling it share one trace
    def emit(inner: Any, mean: Any) -> Any:
        updates, new = update(optax.tree.cast_like(mean, grads), inner)
        return updates, optax.tree.cast_like(new, inner), optax.tree.zeros_like(mean)

    def zeros(shapes: Any) -> Any:
        return jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), shapes)

    # A loop of no or one trip updates the state in place, where a cond would copy it.
    start = zeros(emit.eval_shape(state.inner_opt_state, mean)[0]), state.inner_opt_state, mean
    _, (updates, inner, mean) = jax.lax.while_loop(lambda c: c[0], lambda c: (False, emit(*c[1][1:])), (due, start))
    if gather is not None:
        updates = jax.lax.cond(due, gather, zeros, updates)
    return updates, state._replace(
        mini_step=optax.safe_increment(state.mini_step) % every,
        gradient_step=jnp.where(due, optax.safe_increment(state.gradient_step), state.gradient_step),
        inner_opt_state=inner,
        acc_grads=mean,
    )
