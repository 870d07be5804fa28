"""``optax.MultiSteps``' results and state, with the inner update run only when it counts."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax


def accumulated_update(
    update: Callable[[Any, Any], tuple[Any, Any]], every: int, grads: Any, state: optax.MultiStepsState
) -> tuple[Any, optax.MultiStepsState]:
    """Add ``grads`` to the running mean, and on each ``every``-th call pass that to ``update(grads, inner_state)``."""
    mean = jax.tree.map(lambda g, acc: acc + (g - acc) / (state.mini_step + 1), grads, state.acc_grads)
    mean = optax.tree.cast_like(mean, state.acc_grads)

    # Both branches need the same types, and tracing the update once tells them.
    @jax.jit
    def emit(mean: Any, inner: Any) -> Any:
        updates, new = update(optax.tree.cast_like(mean, grads), inner)
        return updates, optax.tree.cast_like(new, inner), optax.tree.zeros_like(mean)

    def wait(mean: Any, inner: Any) -> Any:
        return jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), emit.eval_shape(mean, inner)[0]), inner, mean

    due = state.mini_step == every - 1
    updates, inner, mean = jax.lax.cond(due, emit, wait, mean, state.inner_opt_state)
    return updates, state._replace(
        mini_step=optax.safe_increment(state.mini_step) % every,
        gradient_step=jnp.where(due, optax.safe_increment(state.gradient_step), state.gradient_step),
        inner_opt_state=inner,
        acc_grads=mean,
    )
