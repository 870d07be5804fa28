"""Choosing every layout of a step: ``plan`` and ``Plan``."""

import math
import numbers
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.sharding import Mesh, PartitionSpec

from jaxlayout.costs import stand_ins
from jaxlayout.costs.compiling import OutOfMemory, try_compile
from jaxlayout.costs.measure import Measured
from jaxlayout.display.page import Drawable, Page
from jaxlayout.errors import LayoutError, integer
from jaxlayout.graph.calls import require_callable
from jaxlayout.hardware import chips, hosts
from jaxlayout.hardware.tracing import traced_for
from jaxlayout.layout.sizes import memory_limit
from jaxlayout.planner import summary
from jaxlayout.planner.moves import Moves
from jaxlayout.planner.planned import PlannedStep
from jaxlayout.planner.problem import Layouts, Problem
from jaxlayout.planner.search import Attempt, Progress, Search, Verdict
from jaxlayout.planner.step import TracedStep, trace_step
from jaxlayout.planner.tasks import Tasks

MAX_AXES = 3
"""The most mesh axes of size above 1. Each further one multiplies the program by about twenty."""

Verifier = Callable[[jax.stages.Lowered, chips.Chip], Verdict]
"""Says what a lowered step costs on a chip."""


class Plan(Drawable):
    """The layouts that ``plan`` chose, and what the compiled step costs. Print it, or run ``jit()``."""

    in_shardings: tuple[Any, ...]
    """For each argument, a tree of ``NamedSharding``s, with None for a static leaf."""
    out_shardings: Any
    """A tree of ``NamedSharding``s shaped like the results."""
    rules: dict[str, PartitionSpec]
    """The first argument's layouts, as rules for ``param_shardings``."""
    peak_bytes: int
    """Per device, as compiled: arguments + outputs + temporaries - aliased."""
    flops: float
    """Per device, as compiled, loops included."""
    bytes_received: float
    """Per device, as compiled, loops included."""
    seconds: float
    """The modelled time of the compiled step, as ``report`` gives it."""
    gap: float
    """By the planner's own costs, the best plan may be faster by at most this share."""

    def __init__(self, step: TracedStep, tasks: Tasks, attempt: Attempt, budget: int | None, jitted: Any) -> None:
        ins, outs = step.shardings(attempt.layouts)
        self.in_shardings, self.out_shardings = (
            step.static.rebuild_traced(ins),
            step.static_results.rebuild_traced(outs),
        )
        self.rules = summary.rules(self.in_shardings[0]) if self.in_shardings else {}
        self.peak_bytes, self.flops, self.bytes_received, self.seconds, _ = attempt.verdict
        self.gap = attempt.solution.gap
        self._jitted = PlannedStep(step, attempt.layouts, jitted)
        self._shown = summary.page(step, tasks, attempt, budget, self.rules)

    def jit(self) -> Any:
        """The planned step, with ``lower`` and ``trace`` as ``jax.jit`` has them.

        It copies into place any argument that is not yet there. Carried arguments that are there are donated,
        unless the plan was made with ``donate=False``.
        """
        return self._jitted

    def __repr__(self) -> str:
        return f"<{self._shown.title}: {self._shown.subtitle}>"

    def _page(self) -> Page:
        return self._shown


def plan(
    fn: Callable[..., Any],
    *args: Any,
    mesh: Mesh,
    carry: int = 0,
    memory: int | str | None = None,
    chip: str | chips.Chip | None = None,
    donate: bool = True,
    time_limit: float = 120,
    progress: bool = True,
) -> Plan:
    """Choose the layouts that make ``fn(*args)`` fastest on ``mesh`` within a memory budget. Nothing is run.

    Args:
        fn: The whole step, gradient and optimizer included, written as for one device.
        args: Trees of arrays, shapes or anything else. A leaf that has a ``NamedSharding`` keeps it.
        mesh: Real devices, or a compile-only topology from ``make_mesh``. At most three axes may exceed size 1.
        carry: How many leading arguments come back as the leading results, and so keep their layouts.
        memory: The budget of one device, in bytes or as text such as "16GiB". By default, all that JAX may use.
        chip: Whose arithmetic and link rates to plan for, such as "v5e" or a ``Chip``. By default, the mesh's own.
        donate: Whether the results overwrite the carried arguments. Otherwise the budget must hold both.
        time_limit: Seconds of solving in all, tracing and compiling aside.
        progress: Whether a plan that takes over three seconds reports its stages.

    >>> import jax.numpy as jnp, jaxlayout as jl
    >>> def step(w, x):
    ...     return w - 0.1 * jax.grad(lambda w: jnp.tanh(x @ w).sum())(w)
    >>> w, x = jnp.ones((64, 64)), jnp.ones((32768, 64))
    >>> p = plan(step, w, x, mesh=jl.make_mesh({"data": 8}), carry=1, progress=False)
    >>> [sharding.shard_shape(a.shape) for a, sharding in zip((w, x), p.in_shardings)]
    [(64, 64), (4096, 64)]
    >>> w = p.jit()(w, x)
    """
    return choose_plan(
        fn,
        args,
        mesh,
        verdict,
        carry=carry,
        memory=memory,
        chip=chip,
        donate=donate,
        time_limit=time_limit,
        progress=Progress(progress),
    )


def choose_plan(
    fn: Callable[..., Any],
    args: Sequence[Any],
    mesh: Mesh,
    verifier: Verifier,
    *,
    carry: int = 0,
    memory: int | str | None = None,
    chip: str | chips.Chip | None = None,
    donate: bool = True,
    time_limit: float = 120,
    progress: Progress,
) -> Plan:
    """``plan``, with ``verifier`` to judge each attempt."""
    require_callable(fn)
    if integer(carry, "carry", 0) > len(args):
        raise LayoutError(f"carry={carry}, but there are only {len(args)} arguments. Count arguments, not leaves.")
    if isinstance(time_limit, bool) or not isinstance(time_limit, numbers.Real) or not float(time_limit) > 0:
        raise LayoutError(f"time_limit must be a positive number of seconds, not {time_limit!r}.")
    _check_mesh(mesh)
    devices = list(mesh.devices.flat)
    figures, budget = hosts.chip_and_budget(devices, chip, memory_limit(memory))
    with progress.stage("tracing the step and costing its candidates"):
        step = trace_step(fn, args, mesh, carry, bool(donate))
        tasks = Tasks(step.graph, Moves(mesh, figures), step.carried, step.pins, step.explicit)
        problem = Problem(tasks, scatters=devices[0].platform != "cpu", donate=bool(donate))
    jitted = {}

    def verify(layouts: Layouts) -> Verdict:
        jitted[id(layouts)] = step.jit(layouts)
        with traced_for(devices):
            lowered = stand_ins.lower(jitted[id(layouts)], *step.shapes)
        found = verifier(lowered, figures)
        peak, seconds = hosts.agreed([found.peak_bytes, found.seconds], devices)
        return found._replace(peak_bytes=int(peak), seconds=seconds)

    best = Search(problem, verify, time_limit, progress, devices).run(budget or None)
    return Plan(step, tasks, best, budget or None, jitted[id(best.layouts)])


def verdict(lowered: jax.stages.Lowered, chip: chips.Chip) -> Verdict:
    """The usual verifier, which compiles the step and reads the result."""
    compiled = try_compile(lowered, dump=False)
    if isinstance(compiled, OutOfMemory):
        return Verdict(max(compiled.needed, (compiled.available or 0) + 1), 0, 0, math.inf)
    found = Measured(compiled)
    spent = found.time_spent(chip)
    return Verdict(found.peak_bytes, found.flops, found.bytes_received, sum(spent.values(), 0.0), tuple(spent.items()))


def _check_mesh(mesh: Mesh) -> None:
    if not isinstance(mesh, Mesh) or mesh.empty:
        raise LayoutError(
            f"mesh must be a Mesh of devices, to compile for, not {mesh!r}. Make one with jaxlayout.make_mesh; "
            'topology="v5e:16x16" needs no hardware.'
        )
    axes = {name: count for name, count in mesh.shape.items() if count > 1}
    if len(axes) > MAX_AXES:
        raise LayoutError(f"The mesh {axes} has {len(axes)} axes, and plan takes at most {MAX_AXES}. Merge two.")
