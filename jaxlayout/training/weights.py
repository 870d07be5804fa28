"""How the weights lie on a mesh before any FSDP: as they are pinned, or as the layout planner chooses."""

from collections.abc import Sequence

from jax.sharding import AbstractMesh, PartitionSpec

from jaxlayout.errors import LayoutError
from jaxlayout.gradients.batch import is_key
from jaxlayout.graph.analysis.dims import follow_dims
from jaxlayout.graph.jaxpr import Graph
from jaxlayout.graph.rules import DENSE_PRODUCTS
from jaxlayout.graph.walk import downstream
from jaxlayout.hardware.chips import Chip
from jaxlayout.hardware.hosts import agreed
from jaxlayout.layout import specs
from jaxlayout.layout.annotations import annotation
from jaxlayout.layout.params import param_shardings
from jaxlayout.layout.specs import AnyMesh
from jaxlayout.planner import program
from jaxlayout.planner.moves import Moves
from jaxlayout.planner.problem import Problem
from jaxlayout.planner.tasks import Tasks
from jaxlayout.training.graphs import Gradient
from jaxlayout.training.job import Job
from jaxlayout.training.settings import MeshShape, Pins
from jaxlayout.trees import known_sharding, leaves_of

_SOLVING_SECONDS, _PATIENCE = 120, 10


def pinned_specs(job: Job, pins: Pins, mesh: AnyMesh) -> list[PartitionSpec | None]:
    """For each of the job's leaves, what the rules, its annotation or its own sharding say. None leaves it free."""
    found = list[PartitionSpec | None]()
    if pins.rules is not None:
        shardings = leaves_of(param_shardings(job.trees[0], mesh, pins.rules))
        if any(leaf.value.mesh.axis_names != mesh.axis_names for leaf in shardings):
            raise LayoutError("The rules need a mesh with further axes. Pass that of param_shardings' result as mesh.")
        found += [leaf.value.spec for leaf in shardings]
    is_free = [holds for i, group in enumerate(job.groups) for holds in [job.holds_weights(i)] * len(group)]
    for i, leaf in list(enumerate(job.leaves))[len(found) :]:
        spec, own = annotation(leaf, mesh, pins.logical_rules), known_sharding(leaf.value)
        if spec is None and own and specs.used_axes(own.spec):
            spec = own.spec
        if spec is None and not (is_free[i] and leaf.value.shape and not is_key(leaf.value)):
            spec = PartitionSpec()
        found.append(spec and specs.spec_of(specs.checked_dims(leaf.name, spec, leaf.value.shape, mesh)))
    return found


def model_specs(
    gradient: Gradient,
    trained: Sequence[int],
    pinned: Sequence[PartitionSpec | None],
    shape: MeshShape,
    chip: Chip,
    devices: Sequence[object],
) -> list[PartitionSpec]:
    """A spec for each of ``gradient.weights``. Those in ``pinned`` stay as they are.

    The planner sees a mesh of the model axes alone, and may not split the batch's own dimensions, so what it finds is
    tensor or expert parallelism. Those that are ``trained`` lie as their gradients do.
    """
    whole, (names, sizes) = gradient.graph, zip(*shape.model_sizes, strict=True)
    inputs = list(dict.fromkeys([*(gradient.weights[i] for i in trained), *whole.inputs]))
    graph = Graph(inputs, whole.ops, [*gradient.gradients, whole.outputs[0]])
    moves, by_value = Moves(AbstractMesh(sizes, names), chip), dict(zip(gradient.weights, pinned, strict=True))
    tasks = Tasks(graph, moves, len(trained), [by_value.get(value, PartitionSpec()) for value in graph.inputs], False)
    of_batch = follow_dims(graph, {value: (frozenset([0]),) * len(value.shape) for value in gradient.batch})
    from_weights = downstream(graph, gradient.weights) - downstream(graph, gradient.batch)
    for task in (task for task in tasks.order if not task.light):
        for read in task.reads:
            pairs = zip(read.factors, of_batch.get(read.value, ()), strict=False)
            task.pinned |= {factor: () for factor, tags in pairs if tags and factor is not None}
        # A slice or a kernel hides that a dimension is the batch's. So a product is split only as its weight is.
        if task.name in DENSE_PRODUCTS and (own := [x.factors for x in task.reads if x.value in from_weights]):
            task.pinned |= {factor: () for factor in task.sizes if not any(factor in factors for factors in own)}
    # The step gets only the weights' layouts, so each that is chosen must be the one in which its weight is used.
    from_chosen = downstream(graph, [value for value, spec in by_value.items() if spec is None])
    problem = Problem(tasks, scatters=False, donate=True, settled=from_weights & from_chosen)

    # Each replica also holds what is left of a weight, and moves it about twice in a step.
    per_byte = 2 * shape.data * moves.links.along(names).seconds_per_byte("all-gather")
    for task in tasks.arguments:
        end = problem.candidates.end(task, task.writes[0].factors)
        problem.cost.add((end.node.variable,), per_byte * task.writes[0].value.nbytes * problem.shares(end))
    solution = program.solve(problem.counts, problem.cost, [], None, _SOLVING_SECONDS, _PATIENCE)
    assert solution is not None  # replicating everything that is not pinned is always possible
    choice = [int(x) for x in agreed(solution.choice, devices)]
    found = dict(zip(graph.inputs, problem.layouts(choice).arguments, strict=True))
    return [specs.spec_of(found[value]) if spec is None else spec for value, spec in by_value.items()]
