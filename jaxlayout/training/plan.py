"""From a loss and an optimizer to the fastest step that fits: ``plan_training`` and ``TrainingPlan``."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import optax
from jax.sharding import Mesh, PartitionSpec

from jaxlayout.costs.report import report
from jaxlayout.costs.result import Argument, Report
from jaxlayout.display.page import Drawable, Page
from jaxlayout.errors import LayoutError, brief, recorded_warnings
from jaxlayout.gradients.losses import LossForm
from jaxlayout.hardware import chips
from jaxlayout.hardware.topology import compile_only_devices
from jaxlayout.layout.annotations import LogicalRules
from jaxlayout.planner.plan import verdict
from jaxlayout.planner.search import Progress
from jaxlayout.training.choose import choose
from jaxlayout.training.code import code
from jaxlayout.training.evaluation import Evaluation
from jaxlayout.training.job import Job
from jaxlayout.training.keywords import pinning_keywords
from jaxlayout.training.meshes import Meshes
from jaxlayout.training.models import form_of
from jaxlayout.training.page import page, with_findings
from jaxlayout.training.search import Forecast, Search, Verifier
from jaxlayout.training.settings import Pins
from jaxlayout.training.step import TrainingStep


class TrainingPlan(Drawable):
    """The set-up that ``plan_training`` chose. Print it, train with ``init`` and ``step``, or take its ``code``."""

    step: Any
    """``(params, state, batch, *args) -> (params, state, value)``: jitted, and donating ``params`` and ``state``.

    The batch may have any number of rows. Keywords go to the optimizer. An nnx object is updated in place.
    """
    mesh: Mesh
    """The mesh that all of the plan's shardings are on."""
    shardings: Any
    """Of the parameters; for an nnx module, of ``nnx.state(module)``."""
    batch_shardings: Any
    """Where the step wants the batch."""
    arg_shardings: tuple[Any, ...]
    """One tree for each further argument. Put frozen weights there once, or the step copies them at every call."""
    tx: optax.GradientTransformation
    """The sharded optimizer."""
    settings: dict[str, Any]
    """What was chosen, as the keywords of ``plan_training`` that pin it."""
    seconds: float
    """The time of one step: modelled, unless ``measured``."""
    measured: bool
    """Whether the step was chosen by the clock, and ``seconds`` is what it took."""
    peak_bytes: int
    """Per device."""
    verified: bool
    """Whether ``seconds``, ``peak_bytes`` and ``report`` come from the compiled step. Otherwise they are estimates."""
    code: str
    """The plain jaxlayout calls that make the same step."""

    def __init__(self, search: Search, chosen: Forecast) -> None:
        (setting, placed, self._estimate), space = chosen.candidate, search.space
        attempt = search.attempts.get(setting)
        self.step = attempt.step if attempt else TrainingStep(chosen.candidate, space)
        self.mesh, self.tx, self.batch_shardings = self.step.mesh, self.step.tx, placed.batch_shardings
        self.shardings, self.arg_shardings = placed.shardings[0], tuple(placed.shardings[1:])
        self.settings = pinning_keywords(chosen.candidate, space)
        self.seconds, self.peak_bytes, self.verified = chosen.seconds, round(chosen.peak_bytes), attempt is not None
        self.measured, self.seconds = setting in search.clocked, search.clocked.get(setting, self.seconds)
        self.code, self._shown = code(chosen.candidate, space), page(search, chosen)
        self._chip, self._budget = space.chip, int(search.budget) if search.budget < math.inf else None

    def init(self, params: Any) -> tuple[Any, Any]:
        """The parameters in their layout, and the optimizer's state.

        ``params`` may be a function of no arguments that makes them. It is jitted, so no device holds them whole.
        """
        return self.step.init(params)

    def evaluate(self, params: Any, batch: Any, /, *args: Any, fn: Callable[..., Any] | None = None) -> Any:
        """What ``step`` gives as its value, with no gradient and within the plan's memory. ``params`` do not change.

        The batch may have any number of rows. ``args`` need not be the step's, so a dropout key may be left out.
        ``fn``, a function of the same arguments, runs in place of the loss, for metrics or predictions. Its result is
        returned as it is. Each new function is compiled, so make it once.
        """
        return self._evaluation(fn, params, batch, args)

    @functools.cached_property
    def _evaluation(self) -> Evaluation:
        return Evaluation(self.step)

    @functools.cached_property
    def report(self) -> Report:
        """The step's costs, as ``jaxlayout.report`` gives them. Without ``verified``, only the estimated totals."""
        if self.verified:
            own = self._chip == chips.of_device(self.mesh.devices.flat[0])
            memory = None if self._budget == self._chip.memory else self._budget
            with recorded_warnings():  # they were given when the plan was made
                return report(self.step.jitted, *self.step.example(), chip=None if own else self._chip, memory=memory)
        estimate = self._estimate
        donated = ("parameters", "optimizer state")
        return Report(
            peak_bytes=self.peak_bytes,
            bytes_received=estimate.bytes_received,
            flops=round(estimate.flops),
            fits=True if self._budget else None,
            memory=self._budget,
            chip=self._chip.name,
            arguments=tuple(Argument(name, round(n), name in donated, {}) for name, n in estimate.resident.items()),
            collectives=(),
            advice=(),
            findings=(),
            uncounted=("Nothing was compiled, so every figure is an estimate, and no collective is listed.",),
            host_bytes=round(estimate.host_bytes),
            seconds=self.seconds,
            time_spent=estimate.time_spent,
            utilization=estimate.flops / self._chip.flops / self.seconds,
            _draw=lambda _: self._shown,
        )

    def __repr__(self) -> str:
        return f"<{self._shown.title} {self._shown.subtitle}>"

    def _page(self) -> Page:
        return with_findings(self._shown, self.report, self._chip, self.seconds) if self.verified else self._shown


def plan_training(
    loss: Callable[..., Any],
    optimizer: optax.GradientTransformation,
    params: Any,
    batch: Any,
    *args: Any,
    devices: Sequence[Any] | None = None,
    topology: str | None = None,
    slices: int = 1,
    memory: int | str | None = None,
    chip: str | chips.Chip | None = None,
    verify: bool = True,
    measure: bool = False,
    progress: bool = True,
    has_aux: bool = False,
    has_state: bool = False,
    weighted: bool = False,
    wrt: Any = None,
    gradient_metrics: Callable[[Any], Any] | None = None,
    mesh: Mesh | Mapping[str, int] | None = None,
    batch_axes: str | Sequence[str] | None = None,
    rules: Any = None,
    logical_rules: LogicalRules | None = None,
    fsdp: str | Sequence[str] | bool | None = None,
    over: str | Sequence[str] | bool | None = None,
    microbatches: int | None = None,
    shard_accumulators: bool | None = None,
    remat: bool | int | str | Callable[..., Any] | None = None,
    tile: int | str | bool | None = None,
    whole_batch: bool | None = None,
    batch_spec: PartitionSpec | None = None,
    layered: bool | int | None = None,
    offload: bool | None = None,
    reduce_dtype: Any = None,
) -> TrainingPlan:
    """Choose the mesh, layouts and memory settings that make a training step fastest within a budget.

    The mathematics never changes: a step is plain JAX's and optax's on the whole batch. Only a pinned ``microbatches``
    gives the mean of the micro-batches' losses, unless ``whole_batch=True`` is pinned too.

    Args:
        loss: A function of ``(params, batch, *args)``, written as for one device.
        optimizer: A plain optax transformation.
        params: A tree of arrays or shapes, an equinox model or an nnx module.
        batch: The arrays or shapes of one whole step, over all devices. Each has the rows as its first dimension.
        args: Further arguments of the loss, such as a PRNG key. Large ones, such as frozen weights, are split too.
        devices: By default, all of them.
        topology: Plan for hardware that is not here, such as "v5e-8", ``slices`` times over, or "h100:2x8".
        memory: The budget of one device, in bytes or as text such as "16GiB". By default, all that JAX may use.
        chip: Whose rates and memory to plan for, such as "v5e" or a ``Chip``. By default, the devices' own.
        verify: Compile the finalists, usually three. Otherwise nothing is compiled, and the figures are estimates.
        measure: Run up to six finalists for a few steps on zeros, on the devices that are here, and take the fastest.
        progress: Whether a search that takes over three seconds reports its stages.
        has_aux: As for ``value_and_grad``, like ``has_state``, ``weighted``, ``batch_axes`` and ``reduce_dtype``.
        wrt: For an nnx module, the filter that picks the parameters to train, such as ``nnx.LoRAParam``.
        gradient_metrics: A function of the gradients, such as ``optax.tree.norm``. The step returns its result last.
        mesh: A ``Mesh``, or its sizes. This and each later keyword pins the setting of that name in
            ``param_shardings``, ``shard_optimizer`` or ``value_and_grad``. None leaves it to be chosen, and False
            turns it off.

    >>> import jax.numpy as jnp
    >>> params, batch = {"w": jnp.ones((128, 128))}, jnp.ones((64, 128))
    >>> def loss(params, x):
    ...     return jnp.sin(x @ params["w"]).mean()
    >>> p = plan_training(loss, optax.adam(1e-3), params, batch, verify=False, progress=False)
    >>> params, state = p.init(params)
    >>> params, state, value = p.step(params, state, batch)
    """
    pins = Pins(
        mesh=mesh,
        batch_axes=batch_axes,
        rules=rules,
        logical_rules=logical_rules,
        fsdp=fsdp,
        over=over,
        microbatches=microbatches,
        shard_accumulators=shard_accumulators,
        remat=remat,
        tile=tile,
        whole_batch=whole_batch,
        batch_spec=batch_spec,
        layered=layered,
        offload=offload,
        reduce_dtype=reduce_dtype,
    ).checked()
    if gradient_metrics is not None and not callable(gradient_metrics):
        raise LayoutError(f"gradient_metrics must be a function, like optax.tree.norm, not {brief(gradient_metrics)}.")
    if topology is not None:
        compile_only_devices(topology, slices)  # before any array is made, which would have libtpu look for chips
    form = LossForm(bool(has_aux), bool(has_state), bool(weighted))
    with recorded_warnings():
        job = Job(loss, optimizer, params, batch, args, form_of(params, args, wrt), form, gradient_metrics)
    verifier: Verifier | None = (lambda _, lowered, chip: verdict(lowered, chip)) if verify else None
    meshes = Meshes(job, pins, devices, topology, slices)
    stages = Progress(progress, name="plan_training")
    return TrainingPlan(*choose(job, pins, meshes, memory, chip, verifier, stages, measure))
