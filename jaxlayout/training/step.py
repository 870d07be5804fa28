"""A setting as the public functions make it: the optimizer, ``init`` and the jitted step."""

import contextlib
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, NamedSharding

from jaxlayout.display.parts import counted
from jaxlayout.errors import LayoutError, recorded_warnings, warn
from jaxlayout.gradients.api import value_and_grad
from jaxlayout.gradients.batch import has_rows
from jaxlayout.graph.calls import flatten
from jaxlayout.hardware.tracing import is_compile_only, traced_for
from jaxlayout.interop import modules
from jaxlayout.layout import specs
from jaxlayout.optim.wrapper import shard_optimizer
from jaxlayout.training.arguments import Donations, Layouts, copied, donatable, placed_batch, strong
from jaxlayout.training.keywords import gradient_keywords, optimizer_keywords
from jaxlayout.training.space import Candidate, Space
from jaxlayout.trees import leaves_of, like


class WithChanges(NamedTuple):
    """A result, and the Variables that changed in the nnx objects after the batch: for each object, a ``State``."""

    result: Any
    changes: dict[int, Any]


class TrainingStep:
    """``(params, state, batch, *args) -> (params, state, value)``, jitted, and donating the first two.

    It first copies into place any part of its arguments that is not there yet.
    """

    __name__ = "train_step"

    def __init__(self, candidate: Candidate, space: Space) -> None:
        setting, self._placement, self.job = candidate.setting, candidate.placement, space.job
        job, mesh, (own, *others) = space.job, self._placement.mesh, self._placement.shardings
        assert isinstance(mesh, Mesh)
        self.mesh, self._is_compile_only = mesh, is_compile_only(mesh.devices.flat[0])
        self.tx = shard_optimizer(job.optimizer, job.model.trained_shardings(own), **optimizer_keywords(setting))
        self._keywords, self._names_axes = gradient_keywords(setting, space), space.names_axes
        self._replicas, self._is_count_pinned = setting.mesh.data, space.pins.microbatches is not None
        self._rows = NamedSharding(mesh, specs.spec_of([setting.mesh.data_axes]))
        self._batch_shardings = {leaf.path: leaf.value for leaf in leaves_of(self._placement.batch_shardings)}
        self._layouts = [Layouts("params", own), *(Layouts(f"args/{i}", x) for i, x in enumerate(others))]
        self._donations = Donations()

        def train_step(params: Any, state: Any, batch: Any, /, *args: Any, **keywords: Any) -> tuple[Any, ...]:
            return self._train(params, state, batch, args, keywords)

        self.jitted = jax.jit(train_step, donate_argnums=(0, 1))
        self.lower, self.trace = self._staging(self.jitted.lower), self._staging(self.jitted.trace)
        if job.model.is_plain and not modules.objects_in(job.trees):
            self._jitted = self.jitted  # for report, which can lower it with the caller's own arguments

    def __call__(self, params: Any, state: Any, batch: Any, /, *args: Any, **keywords: Any) -> tuple[Any, ...]:
        self.require_devices()
        if missing := [name for name in self.job.keywords.from_caller if name not in keywords]:
            raise LayoutError(f"The optimizer needs {missing[0]}. Pass it to the step, as in {missing[0]}=...")
        args = modules.apart_from(params, self.job.model.is_trained, args)
        packed, state, *kept = self._arguments(params, state, batch, args)
        donated = self._donations.unshared((packed, state), (kept, keywords))
        packed, state, value, *metrics = self.jitted(*donated, *kept, **keywords)
        self._donations.record((packed, state, value), kept)
        return self.job.model.returned(params, packed), state, self.delivered(value, args), *metrics

    def init(self, params: Any) -> tuple[Any, Any]:
        model = self.job.model
        if not all(isinstance(x, jax.ShapeDtypeStruct) for x in flatten(params)[0] or [params]):
            self.require_devices()
        if callable(params) and jax.tree.leaves(params) == [params] and not modules.is_module(params):
            params = self._created(params)
        else:
            params = model.with_arrays(params, self._layouts[0].place(model.arrays(params), copied))
        return params, self.tx.init(model.trained(params))

    def example(self) -> tuple[Any, ...]:
        """Shapes to lower ``jitted`` with."""
        job = self.job
        return self._arguments(*self.init(job.params), job.batch, job.trees[1:])

    def require_devices(self) -> None:
        if self._is_compile_only:
            raise LayoutError(
                f"The plan is for {self.mesh.devices.flat[0].device_kind} devices that are not here, so nothing can "
                "run. On the real ones, use its code, or call plan_training without topology."
            )

    def keywords_for(self, batch: Any) -> dict[str, Any]:
        """Those of ``value_and_grad``. Another number of rows gets micro-batches of about the planned size."""
        rows = max((len(x) for x in jax.tree.leaves(batch) if has_rows(x)), default=0)
        count, layered = self._keywords.get("microbatches", 1), self._keywords.get("layered", 1)
        keeps_the_pin = self._is_count_pinned and not self._keywords.get("whole_batch")
        if rows == self.job.rows or (keeps_the_pin and rows % (count * self._replicas) == 0):
            return self._keywords
        needed = max(math.ceil(count * rows / self.job.rows), 1)
        group = min(count if layered is True else layered, needed)
        return self._keywords | {"whole_batch": True, "microbatches": needed + -needed % group, "layered": group}

    def mesh_context(self) -> contextlib.AbstractContextManager[Any]:
        """For a loss that names the mesh's axes."""
        return jax.sharding.use_abstract_mesh(self.mesh.abstract_mesh) if self._names_axes else contextlib.nullcontext()

    def packed(self, params: Any, batch: Any, args: Sequence[Any], *, is_planned: bool = True) -> tuple[Any, ...]:
        """``(params, batch, *args)`` in place, as trees that ``jit`` takes. Only planned ``args`` must match."""
        model, (own, *planned) = self.job.model, self._layouts
        if is_planned and len(args) != len(planned):
            raise LayoutError(
                f"The plan was made for {counted(len(planned), 'argument')} after the batch, "
                f"but the call has {len(args)}. Pass the same ones to plan_training and to its step."
            )
        params, *args = model.split(params, args)
        for i, layouts in enumerate(planned[: len(args)]):
            is_carried = (i == 0 and self.job.form.has_state) or modules.has_state(args[i])
            args[i] = layouts.place(args[i], is_carried=is_carried, is_planned=is_planned)
        params = own.place(params, donatable, is_carried=True)
        batch = placed_batch(batch, self._batch_shardings, self._rows)
        return model.packed(params), batch, *map(model.packed, args)

    def unpacked(self, params: Any, args: Sequence[Any]) -> list[Any]:
        """The inverse of ``packed``, with nnx objects that are new at each call."""
        return modules.merge(list(map(self.job.model.unpacked, (params, *args))))

    def watching(self, fn: Callable[[], Any], params: Any, args: Sequence[Any]) -> tuple[Any, dict[int, Any]]:
        """The result of ``fn``, and what it changed in the nnx objects among ``args``, in their layouts."""
        result, changes = modules.changes_in(fn, params, args)
        paths = list(modules.objects_in(args))
        for number in changes:
            if (argument := 1 + int(paths[number][0])) < len(self._layouts):
                changes[number] = self._layouts[argument].constrained(changes[number], paths[number][1:])
        return result, changes

    def delivered(self, result: Any, args: Sequence[Any]) -> Any:
        """A jitted function's result, once its changes are made in the caller's own objects."""
        if not isinstance(result, WithChanges):
            return result
        modules.make_changes(args, result.changes)
        return result.result

    def _train(self, packed: Any, state: Any, batch: Any, packed_args: Any, keywords: Any) -> tuple[Any, ...]:
        job, model = self.job, self.job.model
        _warn_of_other_shapes(batch, job.batch)
        grad_fn = value_and_grad(job.loss, self.tx, **self.keywords_for(batch))

        def loss_in(result: Any) -> Any:
            return result[0] if job.form.has_aux or job.form.has_state else result

        def at(trained: Any) -> tuple[Any, Any]:
            """For a line search. Each trial starts from the same state, and so draws the same dropout masks."""
            params, *args = self.unpacked(packed, packed_args)
            with self.mesh_context():
                result, grads = grad_fn(model.with_trained(params, trained), batch, *args)
            return loss_in(result), grads

        params, *args = self.unpacked(packed, packed_args)
        with self.mesh_context():
            (result, grads), changes = self.watching(lambda: grad_fn(params, batch, *args), params, args)
        offered = {"value": loss_in(result), "grad": grads, "value_fn": _differentiable(at)}
        extra = job.keywords.stand_ins(grads) | {name: offered[name] for name in job.keywords.from_step} | keywords
        updates, state = self.tx.update(grads, state, model.trained(params), **extra)
        metrics = [] if job.gradient_metrics is None else [job.gradient_metrics(grads)]
        params = model.packed(model.split(model.updated(params, updates), args)[0])
        return params, state, WithChanges(result, changes) if changes else result, *metrics

    def _created(self, create: Callable[[], Any]) -> Any:
        model, shardings, made = self.job.model, jax.tree.leaves(self._placement.shardings[0]), []

        def arrays() -> list[Any]:
            leaves, static = flatten(model.arrays(create()))
            made.append(static)
            _require_planned(leaves, shardings, "What the function returns")
            return leaves

        with jax.set_mesh(self.mesh):  # flax needs one to create annotated parameters
            leaves = jax.jit(arrays, out_shardings=shardings)()
        return model.with_arrays(self.job.params, made[0].rebuild(leaves))

    def _arguments(self, params: Any, state: Any, batch: Any, args: Sequence[Any]) -> tuple[Any, ...]:
        params, *others = self.packed(params, batch, args)
        leaves, planned = jax.tree.leaves(state), self._planned_state
        _require_planned(leaves, planned, "The optimizer's state")
        leaves = [
            donatable(jnp.asarray(x, want.dtype) if isinstance(x, int | float) else strong(x), want.sharding)
            for x, want in zip(leaves, planned, strict=True)
        ]
        return params, like(state, leaves), *others

    @functools.cached_property
    def _planned_state(self) -> list[jax.ShapeDtypeStruct]:
        """A hyperparameter that is set by hand, or a restored checkpoint, is brought back to these."""
        with recorded_warnings():  # init gives them
            return jax.tree.leaves(self.init(self.job.params)[1])

    def _staging(self, method: Callable[..., Any]) -> Callable[..., Any]:
        def call(params: Any, state: Any, batch: Any, /, *args: Any, **keywords: Any) -> Any:
            with traced_for(list(self.mesh.devices.flat)):
                return method(*self._arguments(params, state, batch, args), **keywords)

        return call


def _differentiable(value_and_grad: Callable[[Any], tuple[Any, Any]]) -> Callable[[Any], Any]:
    """The value as a function that JAX differentiates by the planned gradient, and so within the plan's memory."""
    value_fn = jax.custom_jvp(lambda params: value_and_grad(params)[0])

    @value_fn.defjvp
    def _(primals: Any, tangents: Any) -> tuple[Any, Any]:
        value, grads = value_and_grad(*primals)
        pairs = zip(jax.tree.leaves(grads), jax.tree.leaves(tangents), strict=True)
        return value, sum(jnp.sum(grad * tangent).real.astype(value.dtype) for grad, tangent in pairs)

    return lambda params: value_fn(params)  # optax reads its signature


def _warn_of_other_shapes(batch: Any, planned: Any) -> None:
    """Called while tracing, so once for each new set of shapes."""
    shapes = {leaf.name: getattr(leaf.value, "shape", ()) for leaf in leaves_of({"batch": planned})}
    for leaf in leaves_of({"batch": batch}):
        shape = jnp.shape(leaf.value)
        if shape[1:] != (expected := shapes.get(leaf.name, shape))[1:]:
            return warn(
                f"{leaf.name} has shape {shape}, but the plan was made for {expected}. The step is compiled again, and "
                "the plan's memory and time do not hold for it. Pad the batch, or make another plan."
            )


def _require_planned(arrays: Sequence[Any], planned: Sequence[Any], name: str) -> None:
    if len(arrays) != len(planned):
        raise LayoutError(
            f"{name} has {len(arrays)} arrays, but the plan was made for {len(planned)}. "
            "Use the model and the optimizer that plan_training got, or make another plan."
        )
