"""The demo's training step: all the jaxlayout code that it has."""

import functools
from typing import Any

import jax
import optax
from jax.sharding import Mesh

from jaxlayout.demo import gpt2
from jaxlayout.gradients.api import value_and_grad
from jaxlayout.layout.params import param_shardings
from jaxlayout.optim.wrapper import shard_optimizer
from jaxlayout.training.plan import TrainingPlan, plan_training


def planned(
    config: gpt2.Config, params: Any, optimizer: optax.GradientTransformation, batch: Any
) -> tuple[TrainingPlan, Any, Any]:
    """The plan for all the devices present, the placed parameters and the optimizer's state."""
    plan = plan_training(functools.partial(gpt2.loss, config=config), optimizer, params, batch, progress=False)
    return plan, *plan.init(params)


def prepare(
    config: gpt2.Config, params: Any, optimizer: optax.GradientTransformation, mesh: Mesh, microbatches: int
) -> tuple[jax.stages.Wrapped, Any, Any]:
    """The same by hand, with the jitted step in the plan's place."""
    shardings = param_shardings(params, mesh, gpt2.RULES)
    params = jax.device_put(params, shardings)
    tx = shard_optimizer(optimizer, shardings, over="data", min_bytes=4096)
    grad_fn = value_and_grad(functools.partial(gpt2.loss, config=config), tx, microbatches=microbatches)

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def step(params: Any, state: Any, batch: jax.Array) -> tuple[Any, Any, jax.Array]:
        value, grads = grad_fn(params, batch)
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state, value

    return step, params, tx.init(params)
