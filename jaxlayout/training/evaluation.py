"""Running the loss, or another function of its arguments, in a plan's layouts and with no gradient."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxlayout.gradients.differentiation import divide_or_zero
from jaxlayout.gradients.losses import Arguments
from jaxlayout.graph.calls import require_callable
from jaxlayout.training.step import TrainingStep, WithChanges


class Evaluation:
    """It compiles once for each function and each shape of batch, and never changes the parameters."""

    def __init__(self, step: TrainingStep) -> None:
        self._step = step
        self._jitted = jax.jit(self._evaluate, static_argnums=0)

    def __call__(self, fn: Callable[..., Any] | None, params: Any, batch: Any, args: tuple[Any, ...]) -> Any:
        if fn is not None:
            require_callable(fn)
        packed = self._step.packed(params, batch, args, is_planned=fn is None)
        if any(isinstance(x, jax.Array) and not isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(packed)):
            self._step.require_devices()
        return self._step.delivered(self._jitted(fn, *packed), args)

    def _evaluate(self, fn: Callable[..., Any] | None, packed: Any, batch: Any, *packed_args: Any) -> Any:
        step = self._step

        def whole(packed: Any, batch: Any, *packed_args: Any) -> Any:
            params, *args = step.unpacked(packed, packed_args)
            result, changes = step.watching(lambda: (fn or self._value)(params, batch, *args), params, args)
            return WithChanges(result, changes) if changes else result

        with step.mesh_context():
            return whole(packed, batch, *packed_args)

    def _value(self, params: Any, batch: Any, *args: Any) -> Any:
        """What the step returns as its value, for the whole batch."""
        job = self._step.job
        state, args = (args[0], args[1:]) if job.form.has_state else (None, args)
        given = Arguments(params, (None, state), None, batch, args, {})
        terms, aux, (_, state) = job.form.evaluate(job.loss, given)
        value = divide_or_zero(*map(jnp.asarray, terms)) if job.form.weighted else terms[0]
        return job.form.result(value, jax.tree.map(lambda x: jnp.asarray(x)[None], aux), state)
