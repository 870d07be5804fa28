"""One training step with gradient accumulation, written with jaxlayout and in the usual ways."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxlayout as jl
from benchmarks.models import Model


@dataclass(frozen=True)
class Case:
    model: Model
    mesh: Mesh
    microbatches: int
    rows: int
    """Per device of the data axis, in one micro-batch."""
    sequence: int
    fsdp: bool = False
    optimizer: optax.GradientTransformation = optax.adamw(1e-3)  # noqa: RUF009

    @functools.cached_property
    def shapes(self) -> Any:
        return self.model.shapes

    def shardings(self, fsdp: bool) -> Any:
        return jl.param_shardings(self.shapes, self.mesh, self.model.rules, fsdp="data" if fsdp else None)


@dataclass(frozen=True)
class TrainStep:
    """A jitted ``(params, state, batch) -> (params, state, value)``, and how many calls make one update."""

    fn: Any
    init: Callable[[Any], Any]
    args: tuple[Any, Any, Any]
    calls: int = 1


def _step(case: Case, grad_fn: Any, tx: Any, of_state: Any, calls: int = 1) -> TrainStep:
    def step(params: Any, state: Any, batch: Any) -> Any:
        value, grads = grad_fn(params, batch)
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state, value

    def placed(shapes: Any, shardings: Any) -> Any:
        return jax.tree.map(lambda x, s: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=s), shapes, shardings)

    of_params, rows = case.shardings(case.fsdp), case.rows * case.mesh.shape["data"] * case.microbatches // calls
    batch = jax.ShapeDtypeStruct((rows, case.sequence + 1), jnp.int32, sharding=NamedSharding(case.mesh, P("data")))
    args = placed(case.shapes, of_params), placed(jax.eval_shape(tx.init, case.shapes), of_state), batch
    fn = jax.jit(step, donate_argnums=(0, 1), out_shardings=(of_params, of_state, None))
    return TrainStep(fn, jax.jit(tx.init, out_shardings=of_state), args, calls)


def multi_steps(case: Case) -> TrainStep:
    tx = optax.MultiSteps(case.optimizer, case.microbatches).gradient_transformation()
    of_state = jl.state_shardings(tx, case.shapes, case.shardings(case.fsdp))
    return _step(case, jax.value_and_grad(case.model.loss), tx, of_state, calls=case.microbatches)


def _zero_shardings(case: Case) -> Any:
    momentum = jl.shard_optimizer(optax.trace(0.9), case.shardings(case.fsdp), over="data")
    return jl.state_shardings(momentum, case.shapes).trace


def microbatch(case: Case) -> TrainStep:
    """``optax.microbatch``, with the gradient that it returns, and the state, split over the data axis."""
    of_sums, size = _zero_shardings(case), case.rows * case.mesh.shape["data"]
    mean = optax.microbatching.AccumulationType.MEAN
    looped = optax.microbatch(jax.value_and_grad(case.model.loss), 1, size, accumulator=mean)

    def grad_fn(params: Any, batch: Any) -> Any:
        value, grads = looped(params, batch)
        return value, jax.lax.with_sharding_constraint(grads, of_sums)

    return _step(case, grad_fn, case.optimizer, jl.state_shardings(case.optimizer, case.shapes, of_sums))


def scan(case: Case, zero: bool = False, constrained: bool = False) -> TrainStep:
    """A scan over micro-batches. With ``zero``, the accumulator and the state are split over the data axis too."""
    count, devices = case.microbatches, case.mesh.shape["data"]
    of_sums, loss = _zero_shardings(case) if zero else case.shardings(case.fsdp), case.model.loss
    if constrained:
        assert case.model.constrained_loss is not None

        def pin(x: jax.Array) -> jax.Array:
            return jax.lax.with_sharding_constraint(x, NamedSharding(case.mesh, P("data")))

        loss = functools.partial(case.model.constrained_loss, pin=pin)  # type: ignore[call-arg]

    def grad_fn(params: Any, batch: Any) -> Any:
        def add(total: Any, rows: Any) -> Any:
            value, grads = jax.value_and_grad(loss)(params, rows)
            return jax.lax.with_sharding_constraint(jax.tree.map(jnp.add, total, grads), of_sums), value

        pieces = batch.reshape(devices, count, case.rows, -1).swapaxes(0, 1).reshape(count, devices * case.rows, -1)
        pieces = jax.lax.with_sharding_constraint(pieces, NamedSharding(case.mesh, P(None, "data")))
        zeros = jax.lax.with_sharding_constraint(jax.tree.map(jnp.zeros_like, params), of_sums)
        total, values = jax.lax.scan(add, zeros, pieces)
        return values.mean(), jax.tree.map(lambda x: x / count, total)

    return _step(case, grad_fn, case.optimizer, jl.state_shardings(case.optimizer, case.shapes, of_sums))


def jaxlayout(case: Case, over: str | None = "data", offload: bool = False, **options: Any) -> TrainStep:
    tx = jl.shard_optimizer(case.optimizer, case.shardings(case.fsdp), over=over, offload=offload)
    grad_fn = jl.value_and_grad(case.model.loss, tx, microbatches=case.microbatches, **options)
    return _step(case, grad_fn, tx, jl.state_shardings(tx, case.shapes))


def planned(case: Case) -> TrainStep:
    """The same batch on the same mesh. The plan chooses all else, and may use the chip's whole memory."""
    batch = jax.ShapeDtypeStruct((case.rows * case.mesh.shape["data"] * case.microbatches, case.sequence + 1), "int32")
    p = jl.plan_training(case.model.loss, case.optimizer, case.shapes, batch, mesh=case.mesh, progress=False)
    return TrainStep(p.step.jitted, p.tx.init, p.step.example())


METHODS: dict[str, Callable[[Case], TrainStep]] = {
    "optax.MultiSteps": multi_steps,
    "optax.microbatch": microbatch,
    "scan": scan,
    "scan + ZeRO": functools.partial(scan, zero=True),
    "scan + constraints": functools.partial(scan, constrained=True),
    "jaxlayout": jaxlayout,
    "jaxlayout, sharded accumulators": functools.partial(jaxlayout, shard_accumulators=True),
    "jaxlayout, sharded accumulators, layered": functools.partial(jaxlayout, shard_accumulators=True, layered=True),
    "jaxlayout, bfloat16": functools.partial(jaxlayout, reduce_dtype="bfloat16"),
    "jaxlayout, bfloat16, layered": functools.partial(jaxlayout, reduce_dtype="bfloat16", layered=True),
    "plan_training": planned,
}
