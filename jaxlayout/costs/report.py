"""What a step costs on each device, found by compiling it."""

import functools
import re
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.sharding import Mesh

from jaxlayout import compat
from jaxlayout.costs import pace, page
from jaxlayout.costs.advice import advise
from jaxlayout.costs.compiling import OutOfMemory, try_compile
from jaxlayout.costs.measure import Measured, Program
from jaxlayout.costs.memory import MemoryUse
from jaxlayout.costs.result import Argument, Report
from jaxlayout.costs.step import WITHOUT_REFS, CompiledStep, Input, LoweredStep, ReportedStep
from jaxlayout.errors import LayoutError
from jaxlayout.hardware import chips
from jaxlayout.hardware.chips import Chip
from jaxlayout.hardware.tracing import is_compile_only
from jaxlayout.layout.sizes import memory_limit
from jaxlayout.layout.specs import sizes_text
from jaxlayout.trees import name_of

_LARGEST = 5
_NEARLY_FULL = 0.9
"""From this share of the limit up, the advice includes the settings that trade time for memory."""


def report(
    fn: Callable[..., Any], *args: Any, chip: str | Chip | None = None, memory: float | str | None = None
) -> Report:
    """Compile ``fn`` for the devices that ``args`` lie on, and say what it costs. Nothing runs.

    Args:
        fn: A plain or jitted function. A jitted one keeps its donations, shardings, static arguments and compiler
            options. Or a program that is compiled already, with no ``args``.
        args: Its arguments, holding arrays or ``ShapeDtypeStruct``s.
        chip: Judge memory and time by this chip, such as "v5e", "h100" or a ``Chip``, instead of the devices' own.
        memory: Compare the peak with this many bytes, or with text such as "16GiB".

    >>> import jaxlayout as jl
    >>> rows = jax.NamedSharding(jl.make_mesh({"data": 8}), jax.P("data"))
    >>> costs = report(lambda x: x.sum(0), jax.ShapeDtypeStruct((64, 1024), "float32", sharding=rows))
    >>> [(c.kind, c.axes, c.bytes_received) for c in costs.collectives]
    [('all-reduce', ('data',), 7168.0)]
    """
    named, memory = None if chip is None else chips.named(chip), memory_limit(memory)
    step, compiled, program, too_large = _compile(fn, args)
    inputs, device = step.inputs(compiled), _device(step, compiled)
    figures = named or chips.of_device(device)
    limit = memory or _limit(named, device, too_large)

    parts: MemoryUse | None = None
    if isinstance(program, Measured):
        peak, host, parts = program.peak_bytes, program.host_bytes, program.memory
    else:
        assert too_large is not None
        peak, host = _refused_peak(too_large, inputs), sum(x.placed.held for x in inputs if x.placed.on_host)
    fits = None if limit is None else peak <= limit
    if too_large and not (memory or named):
        fits = False
    is_short = fits is False or (limit is not None and peak > _NEARLY_FULL * limit)

    spent = program.time_spent(figures) if program and figures else {}
    seconds = sum(spent.values(), 0.0) if program and figures else None
    rows, tokens = pace.rows_and_tokens([x.placed for x in inputs])

    def per_second(amount: float | None) -> float | None:
        return None if amount is None or seconds is None else amount / seconds if seconds else 0.0

    def share_of_peak(flops: float) -> float | None:
        return per_second(flops / figures.flops) if figures else None

    gaps = [*step.gaps, *_gaps(too_large, named, device), *(program.uncounted if program else ())]
    if (host or step.changes_memory_space) and device.platform == "gpu" and is_compile_only(device):
        gaps.append(
            "JAX drops memory_kind from shardings on a compile-only GPU, so an argument in host memory counts as the "
            "device's, unless the program itself moves it between the two."
        )
    modelled = None if figures is chips.CPU else figures
    temporaries = program.temporaries(3) if program else ()
    assumed = pace.assumptions(modelled, spent, program.crosses_network(modelled)) if program and modelled else []
    placed = [x.placed for x in inputs]
    details = page.Details(step.name, _target(step, program, device), modelled, parts, placed, temporaries, assumed)
    return Report(
        peak_bytes=peak,
        bytes_received=program.bytes_received if program else 0.0,
        flops=program.flops if program else 0,
        fits=fits,
        memory=limit,
        chip=modelled.name if modelled and not memory else None,
        arguments=_arguments(inputs),
        collectives=program.collectives if program else (),
        advice=advise(step, inputs, program, peak, is_short),
        findings=tuple(step.findings),
        uncounted=tuple(gaps),
        host_bytes=host,
        seconds=seconds,
        time_spent=spent,
        utilization=share_of_peak(program.flops if program else 0),
        bound_seconds=program.seconds(figures.at_peak()) if program and figures else None,
        mfu=share_of_peak(program.model_flops if program else 0),
        rows_per_second=per_second(rows),
        tokens_per_second=per_second(tokens),
        _draw=functools.partial(page.page, details=details),
    )


def _compile(fn: Any, args: Sequence[Any]) -> tuple[ReportedStep, Any, Program | None, OutOfMemory | None]:
    """The step, its ``jax.stages.Compiled``, what that says, and the compiler's refusal. A refusal has no Compiled."""
    if isinstance(fn, jax.stages.Compiled):
        if args:
            raise LayoutError("fn is compiled already, and knows its arguments. Call report(compiled) without them.")
        if not compat.lists_its_shardings(fn):
            raise LayoutError(f"fn takes a ref, or closes over one. {WITHOUT_REFS}")
        measured = Measured(fn)
        return CompiledStep(fn, measured.module), fn, measured, None
    if isinstance(fn, jax.stages.Lowered):
        raise LayoutError("fn is lowered, but not compiled. Pass fn.compile(), or the function and its arguments.")
    step = LoweredStep(fn, args)
    compiled = try_compile(step.lowered)
    if not isinstance(compiled, OutOfMemory):
        return step, compiled, Measured(compiled, step.shardings, step.lowered), None
    return step, None, Program(compiled.text, step.shardings, step.lowered) if compiled.text else None, compiled


def _device(step: ReportedStep, compiled: Any | None) -> Any:
    """One of the devices compiled for; this process's own, if it has any of them."""
    chosen = jax.tree.leaves((compiled.input_shardings, compiled.output_shardings)) if compiled else []
    given = [getattr(leaf.value, "sharding", None) for leaf in step.leaves]
    for sharding in (*chosen, *step.shardings, *given):
        if sharding and isinstance(getattr(sharding, "mesh", None), Mesh | None):
            return min(sharding.addressable_devices or sharding.device_set, key=lambda device: device.id)
    return jax.devices()[0]


def _target(step: ReportedStep, program: Program | None, device: Any) -> str:
    """Such as "8 × TPU v5 lite (data=4 × model=2)"."""
    mesh = program.mesh if program else next((sharding.mesh for sharding in step.shardings), None)
    if mesh is None:
        return f"{program.module.devices if program else 1} × {device.device_kind}"
    return f"{mesh.size} × {device.device_kind} ({sizes_text(mesh)})"


def _limit(named: Chip | None, device: Any, too_large: OutOfMemory | None) -> int | None:
    if named:
        return chips.within_limit(named, device).memory or None
    if too_large and too_large.available:
        return too_large.available
    own = chips.of_kind(device.device_kind)
    return chips.gpu_limit(device) or (own.memory if own else None)


def _refused_peak(too_large: OutOfMemory, inputs: Sequence[Input]) -> int:
    needed = too_large.needed
    if too_large.partial:
        needed += sum(x.placed.held for x in inputs if not x.placed.on_host)
    return max(needed, (too_large.available or 0) + 1)


def _arguments(inputs: Sequence[Input]) -> tuple[Argument, ...]:
    groups: dict[str, list[Input]] = {}
    for x in inputs:
        groups.setdefault(x.argument, []).append(x)
    found = []
    for name, members in groups.items():
        ordered = sorted((x.placed for x in members), key=lambda leaf: -leaf.held)
        largest = {name_of(leaf.path): leaf.held for leaf in ordered[:_LARGEST]}
        on_host = sum(leaf.held for leaf in ordered if leaf.on_host)
        on_device = sum(leaf.held for leaf in ordered) - on_host
        found.append(Argument(name, on_device, all(x.donated for x in members), largest, on_host))
    return tuple(found)


def _gaps(too_large: OutOfMemory | None, named: Chip | None, device: Any) -> list[str]:
    found, own = [], chips.of_kind(device.device_kind)
    if too_large and too_large.partial:
        found.append("The compiler stopped at one array that is too large, so the peak is a lower bound.")
    if too_large and not too_large.text:
        found.append("The compiler gave up before it made a program, so collectives and FLOPs are missing.")
    if named and named != own and not _describes(named, device):
        found.append(
            f"This is the program for {device.device_kind}. The compiler for {named.name} pads, fuses and "
            "rematerialises differently, so its peak and its time will differ."
        )
    if not (named or own or device.platform == "cpu"):
        found.append(
            f"There are no figures for {device.device_kind}, so there is no time. Give them as chip=Chip(...)."
        )
    return found


def _describes(chip: Chip, device: Any) -> bool:
    """Whether the user's own figures may be those of the device."""
    if chip in chips.CHIPS.values():
        return False
    return bool(re.fullmatch(chip.device_kind, device.device_kind)) if chip.device_kind else device.platform != "cpu"
