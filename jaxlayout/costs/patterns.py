"""Wasteful patterns among a program's collectives. They are recognised by shape, since HLO keeps no names."""

import math
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax.sharding import NamedSharding

from jaxlayout.costs.hlo.collectives import Collective
from jaxlayout.costs.hlo.module import ArrayType, Module, Site, integers
from jaxlayout.costs.measure import Program
from jaxlayout.costs.step import Input, ReportedStep
from jaxlayout.display.leaves import LARGE, Placed
from jaxlayout.graph.analysis.constraints import likely_layouts
from jaxlayout.graph.walk import walk
from jaxlayout.layout import specs
from jaxlayout.layout.constraints import Constraint

_BATCH_NAME = re.compile(r"batch(es)?|data|examples|images|inputs?|tokens|xs?")
_STATE_NAME = re.compile(r".*(param|state|weight|model|optim|variables).*|w\d*")


class WholeGathers(NamedTuple):
    """The all-gathers that leave a whole array, or the whole batch, on every device."""

    batch: list[Collective]
    arguments: list[tuple[Collective, Placed]]
    others: list[tuple[Collective, ArrayType]]


def state_of(step: ReportedStep, inputs: Sequence[Input]) -> list[Placed]:
    """Parameters and optimizer state: the arguments' leaves that come back, updated or as gradients."""
    shapes = {tuple(result.shape) for result in step.results}
    return [x.placed for x in inputs if x.placed.layout.tensor_shape in shapes]


def mirrors_of(inputs: Sequence[Input]) -> list[Input]:
    """Optimizer state: the leaves with the shape of an earlier one, and a longer path that ends as its does."""
    first: dict[tuple[object, ...], Placed] = {}
    found = []
    for x in inputs:
        leaf, shape = x.placed, x.placed.layout.tensor_shape
        earlier = (first.get((shape, *leaf.path[start:])) for start in range(1, len(leaf.path)))
        if any(parameter and len(parameter.path) < len(leaf.path) for parameter in earlier):
            found.append(x)
            continue
        for start in (1, 2):  # as in step(params, state), and as in step(train_state)
            if leaf.path[start:]:
                first.setdefault((shape, *leaf.path[start:]), leaf)
    return found


def batch_of(inputs: Sequence[Input], state: Sequence[Placed]) -> list[Input]:
    """The split leaves of the argument that is named like a batch, or else of the last that may be one."""
    split = [x for x in inputs if any(x.placed.dims)]
    if named := [x for x in split if _BATCH_NAME.fullmatch(x.argument)]:
        others = {x.argument for x in inputs} - {x.argument for x in named}
        return named if others else []  # a batch meets parameters
    stateful = {inputs[0].argument, *(leaf.path[0] for leaf in state if leaf.layout.tensor_shape)} if inputs else set()
    possible = [x for x in split if x.argument not in stateful and not _STATE_NAME.fullmatch(x.argument)]
    return [x for x in possible if x.argument == possible[-1].argument]


def _sides(shape: Sequence[int]) -> tuple[int, ...]:
    """A shape as it survives the compiler's transposes and unit dimensions."""
    return tuple(sorted(n for n in shape if n != 1))


def _matches(array: ArrayType, shape: Sequence[int]) -> bool:
    """Whether ``array`` is of ``shape``, give or take a GPU's flattening and the padding that a TPU adds to scatter."""
    got, want = _sides(array.shape), _sides(shape)
    if len(got) == 1:
        return array.size == math.prod(shape)
    return len(got) == len(want) and all(b <= a <= 1.05 * b for a, b in zip(got, want, strict=True))


def _gathered(leaf: Placed, axes: specs.Axes) -> tuple[int, ...]:
    """The shape of a leaf's block, were it not split over ``axes``."""
    pieces = (math.prod(leaf.sharding.mesh.shape[a] for a in dim if a in axes) for dim in leaf.dims)
    return tuple(length * n for length, n in zip(leaf.layout.slice_shape, pieces, strict=True))


def _pieces(module: Module, site: Site) -> Iterator[ArrayType]:
    """A value, and the arrays that it was concatenated from. A GPU reduces several gradients as one flat buffer."""
    yield from site.instruction.arrays
    made = module.computed(site)
    if made.instruction.opcode == "concatenate":
        for index in range(len(made.instruction.operands)):
            yield from _pieces(module, made.operand(index))


def loop_reductions(program: Program, state: Sequence[Placed]) -> list[tuple[Collective, int]]:
    """Reductions of a parameter's size, or of one layer of a stack, that run more than once for each; and how often."""
    floats = [leaf for leaf in state if jnp.issubdtype(leaf.dtype, jnp.floating)]
    parameters = {(leaf.layout, leaf.split): leaf for leaf in reversed(floats)}.values()
    found = []
    for run, collective in zip(program.exchanges, program.collectives, strict=True):
        if collective.kind not in ("all-reduce", "reduce-scatter") or (run.count < 2 and not run.unknown):
            continue
        operands = map(run.site.beside, run.site.instruction.operands)
        arrays = [a for site in operands for a in _pieces(program.module, site) if a.nbytes >= specs.MIN_BYTES]
        if collective.kind == "reduce-scatter":  # whose operand may have been reshaped to one piece for each device
            arrays += [ArrayType(a.dtype, (a.size,)) for a in arrays if a.shape[0] == run.found.group_size]
        shapes = {_gathered(leaf, collective.axes) for leaf in parameters}
        times = [run.count for shape in shapes if any(_matches(a, shape) for a in arrays)]
        stacks = [shape for shape in shapes if len(shape) > 1]
        times += [run.count // shape[0] for shape in stacks if any(_matches(a, shape[1:]) for a in arrays)]
        if times and (min(times) > 1 or run.unknown):
            found.append((collective, min(times)))
    return found


def gathers(program: Program, step: ReportedStep, inputs: Sequence[Input], state: Sequence[Placed]) -> WholeGathers:
    """Those that were asked for with ``lax.all_gather``, or that bring an updated parameter home, are left out."""
    module, found = program.module, WholeGathers([], [], [])
    at_home = {_sides(leaf.layout.tensor_shape) for leaf in state if leaf.is_replicated}
    by_number = {x.number: x for x in inputs if x.number is not None}
    if sum(each.opcode == "parameter" for each in module.entry.instructions.values()) <= max(by_number, default=0):
        by_number = {}  # the compiler has numbered its parameters otherwise
    written, batch = _written_shapes(step), batch_of(inputs, state)
    rows = _BatchRows(step, inputs, batch)
    for run, collective in zip(program.exchanges, program.collectives, strict=True):
        if collective.kind != "all-gather" or run.site.instruction.find(r'op_name="[^"]*/(all_gather\w*)"'):
            continue
        gathered_dims = integers(run.site.instruction.find(r", dimensions=\{(\d+)"))
        for index, array in enumerate(run.found.arrays):
            source = by_number.get(_parameter(module, run.site.operand(index)))
            comes_home = run.count <= 1 and _sides(array.shape) in at_home
            is_update = comes_home and not run.site.instruction.find(r'op_name="[^"]*(jvp)\(')
            may_be_rows = array.nbytes >= specs.MIN_BYTES and (source in batch if source else not is_update)
            if may_be_rows and gathered_dims and rows.are_in(array, gathered_dims[0], collective.axes):
                found.batch.append(collective)
            elif array.nbytes < LARGE:
                continue
            elif source and math.prod(source.placed.layout.tensor_shape) == array.size:
                found.arguments.append((collective, source.placed))
            elif not comes_home:
                is_written = written.get(_sides(array.shape), set()) & {"", collective.source}
                if run.found.group_size == module.devices or is_written:
                    found.others.append((collective, array))
    return found


class _BatchRows:
    """The shapes of the batch and of the activations, which are the values that its split dimension reaches."""

    def __init__(self, step: ReportedStep, inputs: Sequence[Input], batch: Sequence[Input]) -> None:
        self._weights = [x.placed for x in inputs if x not in batch and any(x.placed.dims)]
        self._weight_sides: dict[specs.Axes, set[tuple[int, ...]]] = {}
        """By the axes gathered over, the shapes that a weight, or one layer of a stack, then has."""
        shapes: list[tuple[tuple[int, ...], Sequence[specs.Axes | None]]]
        shapes = [(x.placed.layout.tensor_shape, tuple(x.placed.dims)) for x in batch]
        self._devices = max((x.placed.sharding.mesh.size for x in batch), default=1)
        if step.graph is not None:
            known = {
                value: Constraint(x.placed.sharding.mesh, tuple(x.placed.dims))
                for value, x in zip(step.graph.inputs, inputs, strict=True)
                if x in batch and isinstance(x.placed.sharding, NamedSharding)
            }
            shapes += [(value.shape, layout.dims) for value, layout in likely_layouts(step.graph, known).items()]
        batch_axes = {axis for x in batch for axis in next(axes for axes in x.placed.dims if axes)}
        self._shapes = {
            (math.prod(shape), length, frozenset(axes))
            for shape, dims in shapes
            for length, axes in zip(shape, dims, strict=True)
            if axes and batch_axes.issuperset(axes)
        }

    def are_in(self, array: ArrayType, dim: int, axes: specs.Axes) -> bool:
        """Whether gathering ``dim`` over ``axes`` gave all rows of one of them, whose other dimensions may be split."""
        if axes not in self._weight_sides:
            blocks = [_gathered(leaf, axes) for leaf in self._weights]
            self._weight_sides[axes] = {_sides(shape) for block in blocks for shape in (block, block[1:])}
        if _sides(array.shape) in self._weight_sides[axes]:
            return False
        return any(
            over <= set(axes)
            and array.shape[dim] % rows == 0
            and size % array.size == 0
            and self._devices % (size // array.size) == 0
            for size, rows, over in self._shapes
        )


def _written_shapes(step: ReportedStep) -> dict[tuple[int, ...], set[str]]:
    """The whole shapes in the user's program, with the lines that make or read them; "" for the step's results."""
    found = {_sides(result.shape): {""} for result in step.results}
    for op, enclosing in walk(step.graph) if step.graph else ():
        large = [value for value in (*op.inputs, *op.outputs) if value.nbytes >= LARGE]
        if large and all(outer.name != "shard_map" for outer in enclosing):
            line = op.source.rpartition(":")[0]
            for value in large:
                found.setdefault(_sides(value.shape), set()).add(line)
    return found


def _parameter(module: Module, site: Site) -> int:
    """The number of the program's parameter of which a value is a copy, cast, transpose or gather, or -1."""
    site = module.computed(site)
    while site.instruction.opcode in ("convert", "transpose", "reshape", "all-gather"):
        site = module.computed(site.operand(0))
    is_parameter = site.instruction.opcode == "parameter" and not site.callers
    return int(site.instruction.arguments) if is_parameter else -1
