"""Asking the layout planner how the model axes should split the weights."""

from collections.abc import Sequence

from jax.sharding import AbstractMesh, PartitionSpec

from jaxlayout.graph.analysis.dims import follow_dims
from jaxlayout.hardware.chips import Chip
from jaxlayout.hardware.hosts import agreed
from jaxlayout.layout import specs
from jaxlayout.planner import program
from jaxlayout.planner.moves import Moves
from jaxlayout.planner.problem import Problem
from jaxlayout.planner.tasks import Tasks
from jaxlayout.training.job import Gradient
from jaxlayout.training.settings import MeshShape

_SOLVING_SECONDS, _PATIENCE = 120, 10


def model_specs(
    gradient: Gradient,
    trained: int,
    pinned: Sequence[PartitionSpec | None],
    shape: MeshShape,
    chip: Chip,
    devices: Sequence[object],
) -> list[PartitionSpec]:
    """A spec for each of ``gradient.inputs``. Those in ``pinned`` stay as they are.

    The planner sees a mesh of the model axes alone, and may not split the batch's own dimensions, so what it finds is
    tensor or expert parallelism. The first ``trained`` inputs lie as their gradients do.
    """
    graph, (names, sizes) = gradient.graph, zip(*shape.model_sizes, strict=True)
    moves, by_value = Moves(AbstractMesh(sizes, names), chip), dict(zip(gradient.inputs, pinned, strict=True))
    tasks = Tasks(graph, moves, trained, [by_value.get(value, PartitionSpec()) for value in graph.inputs], False)
    of_batch = follow_dims(graph, {value: (frozenset([0]),) * len(value.shape) for value in gradient.rows})
    for task in tasks.order:
        for read in () if task.light else task.reads:
            pairs = zip(read.factors, of_batch.get(read.value, ()), strict=False)
            task.pinned |= {factor: () for factor, tags in pairs if tags and factor is not None}
    problem = Problem(tasks, scatters=False, donate=True)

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
