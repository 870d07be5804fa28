"""Running the loss, or another function of its arguments, in a plan's layouts and with no gradient."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxlayout.errors import LayoutError
from jaxlayout.gradients.api import forward, value_and_grad
from jaxlayout.gradients.differentiation import divide_or_zero
from jaxlayout.gradients.losses import Arguments
from jaxlayout.graph.calls import require_callable
from jaxlayout.training.step import TrainingStep, WithChanges

_OF_THE_FORWARD_PASS = ("microbatches", "layered", "tile", "batch_axes", "batch_spec")


class Evaluation:
    """It compiles once for each function and each shape of batch, and never changes the parameters."""

    def __init__(self, step: TrainingStep) -> None:
        self._step = step
        self._jitted = jax.jit(self._evaluate, static_argnums=0)

    def __call__(self, fn: Callable[..., Any] | None, params: Any, batch: Any, args: tuple[Any, ...]) -> Any:
        if fn is not None:
            require_callable(fn)
        elif self._step.job.form.has_state and not args:
            raise LayoutError("With has_state=True the state comes after the batch: evaluate(params, batch, state).")
        packed = self._step.packed(params, batch, args, is_planned=False)
        if any(isinstance(x, jax.Array) and not isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(packed)):
            self._step.require_devices()
        return self._step.delivered(self._jitted(fn, *packed), args)

    def _evaluate(self, fn: Callable[..., Any] | None, packed: Any, batch: Any, *packed_args: Any) -> Any:
        step, model = self._step, self._step.job.model
        keywords = step.keywords_for(batch)

        def run(fn: Callable[..., Any], trained: Any, batch: Any) -> Any:
            params, *args = step.unpacked(packed, packed_args)
            params = model.with_trained(params, trained)
            result, changes = step.watching(lambda: fn(params, batch, *args), params, args)
            return WithChanges(result, changes) if changes else result

        trained = model.trained(step.unpacked(packed, packed_args)[0])
        with step.mesh_context():
            if fn is None and keywords.get("microbatches", 1) > 1 and not keywords.get("whole_batch"):
                # A pinned count gives the mean of the micro-batches' losses. The compiler drops the unread gradient.
                grad_fn = value_and_grad(step.job.loss, step.tx, **keywords)
                return run(lambda *args: grad_fn(*args)[0], trained, batch)
            options = {name: x for name, x in keywords.items() if name in _OF_THE_FORWARD_PASS}
            return forward(functools.partial(run, fn or self._value), step.tx, **options)(trained, batch)

    def _value(self, params: Any, batch: Any, *args: Any) -> Any:
        """What the step returns as its value, for the whole batch."""
        job = self._step.job
        state, args = (args[0], args[1:]) if job.form.has_state else (None, args)
        given = Arguments(params, (None, state), None, batch, args, {})
        terms, aux, (_, state) = job.form.evaluate(job.loss, given)
        value = divide_or_zero(*map(jnp.asarray, terms)) if job.form.weighted else terms[0]
        return job.form.result(value, jax.tree.map(lambda x: jnp.asarray(x)[None], aux), state)
