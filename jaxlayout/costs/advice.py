"""What to fix in a compiled step."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from jax.sharding import NamedSharding

from jaxlayout import compat
from jaxlayout.costs import patterns, savings
from jaxlayout.costs.hlo.collectives import Collective
from jaxlayout.costs.hlo.sources import brief
from jaxlayout.costs.measure import Program
from jaxlayout.costs.step import Input, ReportedStep
from jaxlayout.display.leaves import LARGE, Placed, alike
from jaxlayout.errors import listing
from jaxlayout.gradients.step import SCOPE as GRADIENT_SCOPE
from jaxlayout.graph.analysis.constraints import stated_constraints
from jaxlayout.graph.analysis.live import phases
from jaxlayout.graph.rules import PRODUCTS
from jaxlayout.layout import specs
from jaxlayout.layout.mesh import whole_axis
from jaxlayout.trees import bytes_of, loaded_type
from jaxlayout.units import size

_WORTHWHILE = 0.02
"""The least share of the peak for which a slower step is advised."""


@dataclass(frozen=True)
class Advice:
    """One thing to fix. It prints as its message."""

    kind: Literal[
        "replicated",
        "gather",
        "batch-gather",
        "loop-reduction",
        "indivisible",
        "undonated",
        "layered",
        "remat",
        "offload",
    ]
    message: str

    def __str__(self) -> str:
        return self.message


def advise(
    step: ReportedStep, inputs: Sequence[Input], program: Program | None, peak: int, is_short: bool
) -> tuple[Advice, ...]:
    """``is_short`` says whether the step's ``peak`` is over its limit, or nearly so."""
    found: list[Advice] = []
    if program:
        state = patterns.state_of(step, inputs)
        repeats = list(savings.repeats(program))
        found += _loop_reductions(program, state, repeats)
        found += _layered(program, repeats)
        found += _gathers(patterns.gathers(program, step, inputs, state), patterns.batch_of(inputs, state))
    found += [*_indivisible(step), *_replicated(inputs), *_undonated(step, inputs)]
    if is_short:
        found += [*_remat(step, program, _WORTHWHILE * peak), *_offload(step, inputs, _WORTHWHILE * peak)]
    return tuple(found)


def _names(leaves: Sequence[Placed], most: int = 3) -> str:
    return listing(list(alike(leaves)), most)


def _lines(collectives: Sequence[Collective]) -> str:
    ordered = sorted(collectives, key=lambda collective: -collective.bytes_received)
    return listing(list(dict.fromkeys(brief(collective.source) for collective in ordered)), 3)


def _received(collectives: Sequence[Collective]) -> str:
    return size(sum(collective.bytes_received for collective in collectives))


def _axes(collectives: Sequence[Collective]) -> str:
    return specs.quoted(dict.fromkeys(axis for collective in collectives for axis in collective.axes))


def _replicated(inputs: Sequence[Input]) -> Iterator[Advice]:
    """Leaves that every device holds whole, and optimizer state that any devices hold alike."""
    mirrors = {x.placed.path for x in patterns.mirrors_of(inputs)}
    reasons: dict[str, list[Placed]] = {}
    for x in inputs:
        leaf, is_state = x.placed, x.placed.path in mirrors
        if not leaf.on_host and leaf.held >= LARGE and leaf.replicas > 1 and (leaf.is_replicated or is_state):
            reasons.setdefault(_why(x, is_state), []).append(leaf)
    for reason, leaves in reasons.items():
        held = sum(leaf.held for leaf in leaves)
        yield Advice("replicated", f"{_names(leaves)}: {size(held)} on each device is replicated, because {reason}")


def _why(x: Input, is_state: bool) -> str:
    leaf, dims = x.placed, x.placed.dims
    if not x.given or not isinstance(leaf.sharding, NamedSharding):
        return "it was given no sharding. Place it with jax.device_put, or give its ShapeDtypeStruct a sharding."
    mesh, shape = leaf.sharding.mesh, leaf.layout.tensor_shape
    spare = tuple(a for a in mesh.axis_names if mesh.shape[a] > 1 and a not in specs.used_axes(dims))
    _, stuck = specs.split_further(dims, shape, mesh, spare, range(len(shape)))
    usable = [axis for axis in spare if axis not in stuck]
    if not usable:
        pieces = min(mesh.shape[axis] for axis in spare)
        return f"no dimension of {leaf.layout.slice_shape} divides by {pieces} devices. Pad one to a multiple of that."
    axis = whole_axis(usable[0])
    if is_state:
        return f'it is laid out like the parameter that it mirrors. Split it with shard_optimizer(..., over="{axis}").'
    return f'its sharding names no mesh axis. If memory is short, give it a rule, or use fsdp="{axis}" for parameters.'


def _undonated(step: ReportedStep, inputs: Sequence[Input]) -> Iterator[Advice]:
    """Arguments that have a result of the same type for every one of their leaves."""

    def types(members: Sequence[Input]) -> Counter[Any]:
        return Counter((x.placed.layout.tensor_shape, x.placed.dtype) for x in members)

    free = Counter((tuple(result.shape), result.dtype) for result in step.results)
    free -= types([x for x in inputs if x.donated])
    names, held = list[str](), 0
    for name in dict.fromkeys(x.argument for x in inputs):
        kept = [x for x in inputs if x.argument == name and not x.donated]
        if kept and types(kept) <= free:
            free -= types(kept)
            names, held = [*names, name], held + sum(x.placed.held for x in kept if not x.placed.on_host)
    if held >= specs.MIN_BYTES:
        variable = loaded_type("flax.nnx", "Variable")
        caution = ""
        if any(isinstance(leaf.box, variable) and leaf.path[0] in names for leaf in step.leaves):
            caution = " jax.jit drops updates made in place, so the step must return the objects that it changes."
        yield Advice(
            "undonated",
            f"{listing(names)}: {size(held)} is held twice on each device. "
            f"If the results replace {'them' if len(names) > 1 else 'it'}, "
            f"donate with jax.jit(..., donate_argnames={names}).{caution}",
        )


def _indivisible(step: ReportedStep) -> Iterator[Advice]:
    """Sharding constraints whose axes do not divide their dimension, which JAX accepts without a word."""
    result_shapes = {tuple(result.shape) for result in step.results}
    messages = {}
    for value, (op, constraint) in stated_constraints(step.graph).items() if step.graph else ():
        for dim, (length, axes) in enumerate(zip(value.shape, constraint.dims, strict=True)):
            pieces = specs.devices_on(constraint.mesh, axes or ())
            if op.name != "sharding_constraint" or length % pieces == 0:
                continue
            padded = length + -length % pieces
            if value.shape in result_shapes:
                effect = "JAX drops such a split from a result of the step, and replicates it"
            else:
                effect = f"The compiler pads it to {padded} here, and JAX drops such a split from any result"
            line = brief(op.source.rpartition(":")[0])
            messages[line, length, axes] = (
                f"The sharding constraint at {line} splits dimension {dim} of {value.dtype}{list(value.shape)} over "
                f"{specs.quoted(axes or ())} ({pieces} devices), which does not divide {length}. {effect}. "
                f"Make it {padded}, or split another dimension."
            )
    yield from (Advice("indivisible", message) for message in messages.values())


def _loop_reductions(program: Program, state: Sequence[Placed], repeats: Sequence[savings.Repeat]) -> Iterator[Advice]:
    found = patterns.loop_reductions(program, state)
    if not found:
        return
    collectives, most = [collective for collective, _ in found], max(times for _, times in found)
    over = f" over {_axes(collectives)}" if _axes(collectives) else ""
    often = f", {most} times each" if most > 1 else ""
    if program.module.has_scope(GRADIENT_SCOPE):
        planned, remedies = {repeat.collective for repeat in repeats}, []
        if not planned.isdisjoint(collectives):
            remedies.append("That is the price of split parameters, or of shard_accumulators=True.")
        if not planned.issuperset(collectives):
            remedies.append("Where that could be avoided, a LayoutWarning names the line that is the cause.")
        remedy = " ".join(remedies)
    else:
        remedy = (
            "Add them up locally and reduce once after the loop, as value_and_grad(loss, tx, microbatches=...) does."
        )
    yield Advice(
        "loop-reduction",
        f"Arrays of a parameter's size are reduced{over} inside a loop{often}, at {_lines(collectives)}: "
        f"{_received(collectives)} received. {remedy}",
    )


def _layered(program: Program, repeats: Sequence[savings.Repeat]) -> Iterator[Advice]:
    saving = sum(repeat.avoidable_bytes for repeat in repeats)
    if saving < specs.MIN_BYTES:
        return
    kinds = {repeat.is_gather for repeat in repeats}
    what = ["weights are gathered"] * (True in kinds) + ["gradients are reduced"] * (False in kinds)
    caution = "" if program.module.has_scope(compat.RECOMPUTATION_SCOPE) else " It needs remat=True beside it."
    yield Advice(
        "layered",
        f"{' and '.join(what).capitalize()} {max(repeat.trips for repeat in repeats)} times over, in the loop over "
        f"micro-batches. value_and_grad(..., layered=True) would save about {size(saving)} of the "
        f"{size(program.bytes_received)} received, and hold the values between layers for all micro-batches.{caution}",
    )


def _remat(step: ReportedStep, program: Program | None, least: float) -> Iterator[Advice]:
    """``remat=True`` leaves alone the layers that have a checkpoint already, or an effect."""
    parts = phases(step.graph) if step.graph else {}
    if any(op.has_effects and part == "forward" for op, part in parts.items()):
        return
    if program is None:
        has_checkpoint = any(compat.RECOMPUTATION_SCOPE in op.scope for op in parts)
        would_help = any(op.name in PRODUCTS and part == "backward" for op, part in parts.items())
        saving = "the rest"
    else:
        has_checkpoint = program.module.has_scope(compat.RECOMPUTATION_SCOPE)
        held = savings.residual_bytes(program.module)
        would_help, saving = held >= least, f"about {size(held)} on each device, less one layer's share"
    if would_help and not has_checkpoint:
        yield Advice(
            "remat",
            "The backward pass needs every layer's values. value_and_grad(..., remat=True), or jax.checkpoint round "
            f"each layer, keeps only those between layers. That would save {saving}, and repeat the forward pass.",
        )


def _offload(step: ReportedStep, inputs: Sequence[Input], least: float) -> Iterator[Advice]:
    state = [x.placed for x in patterns.mirrors_of(inputs)]
    # A compile-only GPU drops the memory kind of its arguments, so there only the moves show.
    if any(leaf.on_host for leaf in state) or step.changes_memory_space:
        return
    state = [leaf for leaf in state if bytes_of(leaf.layout.tensor_shape, leaf.dtype) >= specs.MIN_BYTES]
    held = sum(leaf.held for leaf in state)
    if held >= least:
        yield Advice(
            "offload",
            f"shard_optimizer(..., offload=True) keeps the optimizer's state ({_names(state, 1)}) in host memory. That "
            f"would save up to {size(held)} on each device, which then goes to the host and back in each step.",
        )


def _gathers(found: patterns.WholeGathers, batch: Sequence[Input]) -> Iterator[Advice]:
    if found.batch:
        collectives = list(dict.fromkeys(found.batch))
        yield Advice(
            "batch-gather",
            f"The whole batch ({batch[0].argument}, or activations made from it) is gathered over {_axes(collectives)} "
            f"at {_lines(collectives)}: {_received(collectives)} received. Unless the loss compares rows there, keep "
            "the activations split by rows with jax.lax.with_sharding_constraint.",
        )
    if found.others:
        collectives = list(dict.fromkeys(collective for collective, _ in found.others))
        largest = max((array for _, array in found.others), key=lambda array: array.nbytes)
        which = str(largest) if len(found.others) == 1 else f"up to {largest}"
        yield Advice(
            "gather",
            f"A whole array, {which} ({size(largest.nbytes)}), is gathered on every device at {_lines(collectives)}: "
            f"{_received(collectives)} received. "
            "Unless that is meant, split a dimension that the operation there leaves alone, or use redistribute.",
        )
    if found.arguments:
        leaves = list({leaf.path: leaf for _, leaf in found.arguments}.values())
        yield Advice(
            "gather",
            f"{_names(leaves)}: gathered whole on every device at {_lines([c for c, _ in found.arguments])}. That is "
            "the usual price of fsdp. Otherwise, split a dimension that the operation there leaves alone.",
        )
