"""A setting as the public functions make it: the optimizer, ``init`` and the jitted step."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from jaxlayout.errors import LayoutError, warn
from jaxlayout.gradients.api import value_and_grad
from jaxlayout.graph.calls import ALL_NUMBERS, flatten, is_traced
from jaxlayout.hardware.tracing import is_compile_only, traced_for
from jaxlayout.interop.modules import is_module
from jaxlayout.optim.wrapper import shard_optimizer
from jaxlayout.planner.planned import placed_copy
from jaxlayout.training.keywords import gradient_keywords, optimizer_keywords
from jaxlayout.training.space import Candidate, Space
from jaxlayout.trees import leaves_of


class TrainingStep:
    """``(params, state, batch, *args) -> (params, state, value)``, jitted, and donating the first two.

    It first copies into place any part of the batch or of the further arguments that is not there yet.
    """

    __name__ = "train_step"

    def __init__(self, candidate: Candidate, space: Space) -> None:
        setting, self._placement, self._job = candidate.setting, candidate.placement, space.job
        model, mesh = self._job.model, self._placement.mesh
        assert isinstance(mesh, Mesh)
        self.mesh, self._is_compile_only = mesh, is_compile_only(mesh.devices.flat[0])
        shardings = model.trained_shardings(self._placement.shardings[0])
        self.tx = tx = shard_optimizer(self._job.optimizer, shardings, **optimizer_keywords(setting))
        grad_fn = value_and_grad(self._job.loss, tx, **gradient_keywords(setting, space))
        names_axes = space.names_axes

        def train_step(params: Any, state: Any, batch: Any, *args: Any) -> tuple[Any, Any, Any]:
            _warn_of_other_shapes(batch, space.job.batch)
            params = model.unpacked(params)
            with jax.sharding.use_abstract_mesh(mesh.abstract_mesh) if names_axes else contextlib.nullcontext():
                value, grads = grad_fn(params, batch, *map(model.unpacked, args))
            updates, state = tx.update(grads, state, model.trained(params))
            return model.packed(model.updated(params, updates)), state, value

        self.jitted = jax.jit(train_step, donate_argnums=(0, 1))
        self.lower, self.trace = self._staging(self.jitted.lower), self._staging(self.jitted.trace)
        if model.is_plain:
            self._jitted = self.jitted  # for report, which can lower it with the caller's own arguments

    def __call__(self, params: Any, state: Any, batch: Any, *args: Any) -> tuple[Any, Any, Any]:
        self._require_devices()
        params, state, value = self.jitted(*self._arguments(params, state, batch, args))
        return self._job.model.unpacked(params), state, value

    def init(self, params: Any) -> tuple[Any, Any]:
        model, shardings = self._job.model, self._placement.shardings[0]
        if not all(isinstance(x, jax.ShapeDtypeStruct) for x in flatten(params)[0] or [params]):
            self._require_devices()
        if callable(params) and jax.tree.leaves(params) == [params] and not is_module(params):
            params = self._created(params)
        else:
            arrays = _on_leaves(model.arrays(params), shardings, "params", _copied)
            params = model.with_arrays(params, arrays)
        return params, self.tx.init(model.trained(params))

    def example(self) -> tuple[Any, ...]:
        """Shapes to lower ``jitted`` with."""
        job = self._job
        params, state = self.init(job.params)
        return self._arguments(params, state, job.batch, job.trees[1:])

    def _require_devices(self) -> None:
        if self._is_compile_only:
            raise LayoutError(
                f"The plan is for {self.mesh.devices.flat[0].device_kind} devices that are not here, so nothing can "
                "run. On the real ones, use its code, or call plan_training without topology."
            )

    def _created(self, create: Callable[[], Any]) -> Any:
        model, made = self._job.model, []

        def arrays() -> list[Any]:
            leaves, static = flatten(model.arrays(create()))
            made.append(static)
            _require_planned(leaves, jax.tree.leaves(self._placement.shardings[0]), "what the function returns")
            return leaves

        with jax.set_mesh(self.mesh):  # flax needs one to create annotated parameters
            leaves = jax.jit(arrays, out_shardings=jax.tree.leaves(self._placement.shardings[0]))()
        return model.with_arrays(self._job.params, made[0].rebuild(leaves))

    def _arguments(self, params: Any, state: Any, batch: Any, args: Sequence[Any]) -> tuple[Any, ...]:
        packed, planned = self._job.model.packed, self._placement.shardings[1:]
        if len(args) != len(planned):
            raise LayoutError(
                f"The plan was made for {len(planned)} arguments after the batch, but the step got {len(args)}. "
                "Pass the same ones to plan_training and to its step."
            )
        args = [_on_leaves(x, s, f"args/{i}", _moved) for i, (x, s) in enumerate(zip(args, planned, strict=True))]
        batch = _on_leaves(batch, self._placement.batch_shardings, "batch", _moved)
        return packed(params), state, batch, *map(packed, args)

    def _staging(self, method: Callable[..., Any]) -> Callable[..., Any]:
        def call(params: Any, state: Any, batch: Any, *args: Any) -> Any:
            with traced_for(list(self.mesh.devices.flat)):
                return method(*self._arguments(params, state, batch, args))

        return call


def _warn_of_other_shapes(batch: Any, planned: Any) -> None:
    """Called while tracing, so once for each new set of shapes."""
    for leaf, wanted in zip(leaves_of({"batch": batch}), jax.tree.leaves(planned), strict=True):
        if (shape := jnp.shape(leaf.value)) != (expected := getattr(wanted, "shape", ())):
            return warn(
                f"{leaf.name} has shape {shape}, but the plan was made for {expected}. The step is compiled again, and "
                "the plan's memory and time do not hold for it. Pad the batch, or make another plan."
            )


def _on_leaves(tree: Any, shardings: Any, name: str, place: Callable[[Any, Any], Any]) -> Any:
    """``tree`` with each array placed, and each shape given its sharding. Python numbers are left alone."""
    (arrays, static), planned = flatten(tree, ALL_NUMBERS), jax.tree.leaves(shardings)
    _require_planned(arrays, planned, name)
    results = [
        x.update(sharding=s) if isinstance(x, jax.ShapeDtypeStruct) else place(x, s) if is_traced(x) else x
        for x, s in zip(arrays, planned, strict=True)
    ]
    return static.rebuild(results)


def _require_planned(arrays: Sequence[Any], shardings: Sequence[Any], name: str) -> None:
    if len(arrays) != len(shardings):
        raise LayoutError(
            f"{name} has {len(arrays)} arrays, but the plan was made for {len(shardings)}. "
            "Pass the tree that plan_training got, or make another plan."
        )


def _moved(x: Any, sharding: Any) -> Any:
    return (
        x if isinstance(x, jax.core.Tracer) or getattr(x, "sharding", None) == sharding else jax.device_put(x, sharding)
    )


def _copied(x: Any, sharding: Any) -> Any:
    """The step donates its parameters, which must not take the caller's originals with them."""
    return placed_copy(x, sharding) if isinstance(x, jax.Array) else jax.device_put(x, sharding)
