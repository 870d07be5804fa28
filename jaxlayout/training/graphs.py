"""The graphs that the estimator reads: the loss's gradient, as ``value_and_grad`` would trace and rewrite it."""

import contextlib
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
from jax.sharding import AxisType

from jaxlayout.gradients.context import Context, Target
from jaxlayout.gradients.differentiation import differentiate
from jaxlayout.gradients.passes.collectives.rewrite import insert_collectives
from jaxlayout.gradients.passes.cut import followed
from jaxlayout.gradients.passes.pieces import Pieces
from jaxlayout.gradients.passes.remat import Remat
from jaxlayout.gradients.passes.remat_budget import Step, steps
from jaxlayout.gradients.pipeline import PASSES, run_passes
from jaxlayout.graph.analysis.arithmetic import flops, is_heavy
from jaxlayout.graph.analysis.changes import handed_through
from jaxlayout.graph.analysis.independence import Independence, Meeting
from jaxlayout.graph.analysis.rows import described, within_microbatch
from jaxlayout.graph.analysis.splits import Place
from jaxlayout.graph.jaxpr import LOOP, Graph, Value, trace
from jaxlayout.graph.refs import require_none_closed_over
from jaxlayout.graph.walk import walk
from jaxlayout.hardware.tracing import traced_for
from jaxlayout.layout.constraints import Constraint
from jaxlayout.layout.specs import AnyMesh, Axes, Dims
from jaxlayout.source import is_library
from jaxlayout.training.job import INSTEAD_OF_REFS, Job
from jaxlayout.training.settings import MeshShape, is_size

_BEFORE_COLLECTIVES = PASSES[: PASSES.index(insert_collectives)]
_MOST_STEPS = 12


class Recipe(NamedTuple):
    """What shapes the graph. Sizes are for one row, so that every count of micro-batches shares the graph."""

    remat: Remat = False
    tile: int | None = None
    is_cut: bool = False
    """Whether it has loops over micro-batches. Rows that never meet need none, since all of it is then one loop."""

    @property
    def suits_any_mesh(self) -> bool:
        return not (self.tile or self.is_cut or is_size(self.remat))


class Gradient(NamedTuple):
    graph: Graph
    weights: list[Value]
    """One for each of ``Job.leaves``."""
    batch: list[Value]
    """The batch's arrays that have rows."""
    gradients: list[Value]
    """One for each of ``Job.trained``."""
    rows: int
    """How many the graph has in a micro-batch; all of them, if it has no loop over those."""
    places: Mapping[Value, Place]
    """Where they lie in the values that have them."""


class Graphs:
    """``types`` is as for ``Job.inputs``."""

    def __init__(
        self, job: Job, devices: Sequence[Any], mesh: AnyMesh, row_axes: Axes, types: Sequence[Any] | None = None
    ) -> None:
        self._job, self._devices, self._mesh, self._row_axes, self._types = job, devices, mesh, row_axes, types
        self.plain, self.apart = self._traced(Recipe(), mesh, None, ())
        """The gradient with no checkpoint or loop of the plan's, and where its rows meet."""

    def gradient(self, recipe: Recipe, shape: MeshShape, mesh: AnyMesh, weights: Sequence[Dims]) -> Gradient:
        """``weights`` are their layouts on the model axes."""
        if recipe == Recipe():
            return self.plain
        if recipe.suits_any_mesh:
            return self._traced(recipe, self._mesh, None, ())[0]
        return self._traced(recipe, mesh, shape, weights)[0]

    def forward(self, parts: int = 1) -> Graph:
        """The loss alone, on one of so many parts of the batch."""
        with self._context(self._mesh):
            return trace(self._job.forward, *self._job.inputs(self._types, parts))[0]

    def remat_steps(self, shape: MeshShape, mesh: AnyMesh, weights: Sequence[Dims]) -> list[Step]:
        """The sizes worth keeping for the backward pass, and the arithmetic that is then repeated, for one row."""
        graph = self._forward
        own = graph.inputs[: len(weights)]
        layouts = {value: Constraint(mesh, dims) for value, dims in zip(own, weights, strict=True)}
        with self._context(self._mesh):
            return steps(graph, own, self._share(shape), layouts, _MOST_STEPS)

    @functools.cached_property
    def meetings(self) -> list[str]:
        """Where the rows meet, in words. A count that is cast to a float is described by what reads that."""
        graph, found = self.plain.graph, []
        readers = {value: op for op, _ in reversed(list(walk(graph))) for value in op.inputs}
        for reader, value, form in self.apart.meetings() if self.apart else ():
            while reader.name in ("convert_element_type", "max") and reader.outputs[0] in readers:
                reader, value = readers[reader.outputs[0]], reader.outputs[0]
            is_ours = self._job.form.weighted and is_library(reader.source)
            found.append(
                "weighted=True divides by a sum over the rows" if is_ours else described(Meeting(reader, value, form))
            )
        return list(dict.fromkeys(found))

    @functools.cached_property
    def changed(self) -> list[int]:
        """The leaves that the loss hands on changed, as it does batch statistics."""
        job, graph = self._job, self.plain.graph
        pairs = zip(self.plain.weights, graph.outputs[len(graph.outputs) - job.stateful :], strict=False)
        return [i for i, same in enumerate(handed_through(graph, list(pairs))) if not same and i not in job.trained]

    @functools.cached_property
    def sequence_length(self) -> int:
        """That of the batch's second dimension, if nearly all the arithmetic keeps it apart. Otherwise 0."""
        arrays = [value for value in self.plain.batch if len(value.shape) > 1]
        if len({value.shape[1] for value in arrays}) != 1 or (length := arrays[0].shape[1]) < 2:
            return 0
        apart = Independence(self.plain.graph, dict.fromkeys(arrays, Place(1)), length)
        heavy = [op for op, _ in walk(self.plain.graph) if is_heavy(op) and not op.bodies]
        return length * (sum(flops(op) for op in heavy if op in apart.splits) > 0.9 * sum(map(flops, heavy)))

    @functools.cached_property
    def _forward(self) -> Graph:
        return self.forward()

    def _share(self, shape: MeshShape) -> float:
        """What a device holds of one row, as a share of the whole batch."""
        return shape.data * shape.model / shape.devices / self._job.rows

    def _traced(
        self, recipe: Recipe, mesh: AnyMesh, shape: MeshShape | None, dims: Sequence[Dims]
    ) -> tuple[Gradient, Independence | None]:
        job = self._job
        weights, *others = job.inputs(self._types)
        count, each = _reference(job.rows, shape) if shape and (recipe.is_cut or recipe.tile) else (1, 1)
        sizes: dict[str, Any] = (
            {"share": self._share(shape) * each, "layouts": [Constraint(mesh, x) for x in dims]} if shape else {}
        )
        remat = recipe.remat * each if is_size(recipe.remat) else recipe.remat
        tile, terms = recipe.tile and recipe.tile * each, 1 + job.form.weighted
        with self._context(mesh):
            graph, _ = differentiate(
                job.forward, weights, others, job.trained, remat=remat, tile=tile, will_be_cut=recipe.is_cut, **sizes
            )
        require_none_closed_over(graph, INSTEAD_OF_REFS)
        axes = (shape.data_axes, shape.sequence_axes) if shape and (recipe.is_cut or tile) else ((), ())
        context = Context(
            mesh=mesh,
            weights=tuple(dims or [((),) * len(x.shape) for x in weights]),
            batch=tuple((*axes, *[()] * len(x.shape))[: len(x.shape)] for x in others[0]),
            row_axes=axes[0],
            targets=(Target("", (), (), None),) * (terms + len(job.trained)),
            microbatches=count,
            whole_batch=True,
            tile=tile,
        )
        with self._context(mesh, is_typed=False):
            graph = run_passes(graph, context, _BEFORE_COLLECTIVES)
        own, batch = graph.inputs[: len(weights)], list(context.batch_of(graph))
        found = Gradient(graph, own, batch, graph.outputs[terms : len(context.targets)], job.rows, {})
        if shape and any(op.name == LOOP for op, _ in walk(graph)):
            return found._replace(rows=shape.data * each, places=within_microbatch(graph)), None
        rows = Pieces(job.rows, 1, shape.data_axes if shape else self._row_axes, mesh)
        apart = followed(graph, batch, rows)[0] if job.rows > 1 else None
        return found._replace(places=apart.places if apart else {}), apart

    @contextlib.contextmanager
    def _context(self, mesh: AnyMesh, is_typed: bool = True) -> Iterator[None]:
        """A loss may ask for the platform, and may name the mesh's axes in bare ``PartitionSpec``s."""
        context = mesh.abstract_mesh
        if not (is_typed and self._types):
            context = context.update_axis_types(dict.fromkeys(mesh.axis_names, AxisType.Auto))
        with traced_for(self._devices), jax.sharding.use_abstract_mesh(context):
            yield


def _reference(rows: int, shape: MeshShape) -> tuple[int, int]:
    """The count of micro-batches to rewrite a graph for, and a device's rows in each. One row alone would not show."""
    each = 1 if shape.data > 1 else min(rows, 2)
    return -(-rows // (shape.data * each)), each
