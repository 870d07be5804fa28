"""Every setting that the pins allow, each with its estimate.

A setting whose graph would need another trace starts as a *sketch*: an estimate adapted from that of a simpler
setting. ``refine`` traces the graph, and only the settings that the search asks for are refined.
"""

import functools
import itertools
import math
import textwrap
from collections.abc import Iterator
from typing import NamedTuple

from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxlayout.costs.estimator.compilers import compiler_of
from jaxlayout.display.parts import counted
from jaxlayout.errors import LayoutError, recorded_warnings
from jaxlayout.gradients.passes.remat import Remat, has_checkpoint
from jaxlayout.gradients.passes.remat_budget import Step
from jaxlayout.graph.analysis.constraints import stated_constraints
from jaxlayout.graph.rules import rule
from jaxlayout.graph.walk import walk
from jaxlayout.hardware import prices
from jaxlayout.hardware.chips import Chip
from jaxlayout.layout import specs
from jaxlayout.layout.specs import Axes, Dims
from jaxlayout.planner.search import Progress
from jaxlayout.training import pinned
from jaxlayout.training.estimate import Estimate, Estimator, LiveValue
from jaxlayout.training.graphs import Graphs, Recipe
from jaxlayout.training.job import Job
from jaxlayout.training.meshes import Meshes
from jaxlayout.training.placement import Placement
from jaxlayout.training.settings import MeshShape, Pins, Setting, is_size
from jaxlayout.training.weights import model_specs, pinned_specs
from jaxlayout.training.workload import Program, Workload
from jaxlayout.trees import known_sharding
from jaxlayout.units import size

_MOST_CONSTANT_BYTES = 2**26
_TILES = 8, 32, 128
"""A tile is about the budget divided by one of these. A loop holds a few tiles at once."""


class Candidate(NamedTuple):
    setting: Setting
    placement: Placement
    estimate: Estimate


class Space:
    def __init__(self, job: Job, pins: Pins, meshes: Meshes, chip: Chip, budget: float, progress: Progress) -> None:
        self.job, self.pins, self.meshes, self.chip, self._progress = job, pins, meshes, chip, progress
        self.budget, self.platform = budget, meshes.devices[0].platform
        self._compiler = compiler_of(self.platform)
        self._estimator = Estimator(job, chip, self._compiler, pins.reduce_dtype)
        self._mesh, self._own_specs = functools.cache(meshes.mesh), functools.cache(self._new_specs)
        self._placement, self._steps = functools.cache(self._new_placement), functools.cache(self._new_steps)
        self._chosen_specs: dict[object, list[PartitionSpec]] = {}
        self._programs: dict[object, Program] = {}
        self._workloads: dict[tuple[MeshShape, Recipe], Workload] = {}
        self._refusals: list[LayoutError] = []
        self.warnings: list[str] = []
        """Those that hold for every setting."""
        self.dropped: dict[str, str] = {}
        """The keywords with which the step could not be made, and the errors."""
        is_exact_anyway = job.form.weighted and not (job.form.has_aux or job.form.has_state)
        self.whole_batch = pins.microbatches in (None, 1) or is_exact_anyway
        if pins.whole_batch is not None:
            self.whole_batch = pins.whole_batch
        self._is_typed = False
        """Whether the loss names Explicit axes itself, so that any other layout of a weight may be a type error."""
        with progress.stage("tracing the gradient"):
            self.graphs = self._traced()
        self._read_the_loss()

    def _traced(self) -> Graphs:
        shape = self.meshes.shapes(len(self.meshes.devices), every_axis=True)[0]
        mesh = self._mesh(shape)
        try:
            return Graphs(self.job, self.meshes.devices, mesh, shape.data_axes)
        except ValueError:  # a refusal of ours is raised again by the second try
            if not specs.explicit_axes(mesh):
                raise
        self._is_typed = True
        typed = *pinned_specs(self.job, self.pins, mesh), specs.spec_of([shape.data_axes])
        types = [NamedSharding(mesh.abstract_mesh, spec or PartitionSpec()) for spec in typed]
        return Graphs(self.job, self.meshes.devices, mesh, shape.data_axes, types)

    def _read_the_loss(self) -> None:
        graph = self.graphs.plain.graph
        stated = [constraint.mesh for _, constraint in stated_constraints(graph).values()]
        self.names_axes = bool(stated) or self._is_typed
        """Whether the loss has sharding constraints or a ``shard_map``, which need the mesh in context."""
        if (own := next((mesh for mesh in stated if isinstance(mesh, Mesh)), None)) and not self.meshes.is_pinned:
            self.meshes.adopt(own)
            self._mesh.cache_clear()
        self._has_checkpoint, ops = has_checkpoint(graph), [op for op, _ in walk(graph)]
        self.size = len(ops)
        """Of the gradient's graph, in ops."""
        large = (op for op in ops if not op.bodies and any(x.nbytes >= specs.MIN_BYTES for x in op.outputs))
        self.unpriced = list(dict.fromkeys(f"{op.name} at {op.source}" for op in large if not rule(op).known))
        """The ops whose arithmetic the estimate cannot know."""
        constants = {id(x.contents): x.nbytes for op in ops for x in op.inputs if x.is_constant}
        if (held := sum(constants.values())) > _MOST_CONSTANT_BYTES:
            self.warnings.append(
                f"The loss closes over {size(held)} of arrays, which the plan can neither split nor count. "
                "Pass frozen weights as a further argument, after the batch."
            )

    @functools.cached_property
    def difference(self) -> str:
        """Why a pinned count of micro-batches may change the result, if it may."""
        count = self.pins.microbatches or 1
        return "" if self.whole_batch or count == 1 else pinned.difference(self.job, self.graphs, count)

    def drop(self, keywords: str, error: Exception) -> None:
        first_line = str(error).strip().partition("\n")[0]
        self.dropped[keywords] = textwrap.shorten(f"{type(error).__name__}: {first_line}", 240)

    def shapes(self, devices: int) -> list[MeshShape]:
        """The meshes of that many devices, the longest data axis first. Those that are mostly padding come last."""
        every = self.meshes.shapes(devices, self.names_axes)
        if not self.names_axes and self.pins.batch_spec is None:
            every += self.meshes.with_sequence(devices)
        every.sort(key=lambda shape: (shape.data >= 2 * self.job.rows, -shape.data))
        unit = self.pins.microbatches or 1
        found = [shape for shape in every if self.whole_batch or self.job.rows % (shape.data * unit) == 0]
        if not found and devices == len(self.meshes.devices):
            least = min(every, key=lambda shape: shape.data)
            raise LayoutError(
                f"The batch has {self.job.rows} rows, which do not divide into {unit} on each of "
                f"{counted(least.data, 'replica')} ({least}). "
                f"Use a multiple of {least.data * unit} rows, or pass whole_batch=True."
            )
        return found

    def candidates(self, shape: MeshShape, remat: bool) -> list[Candidate]:
        """Those that recompute, or those that do not. None if the batch or the pinned layouts do not suit the mesh."""
        pin, sequence = self.pins.remat, shape.devices // (shape.data * shape.model)
        if pin is not None and bool(pin) != remat:
            return []
        if sequence > 1 and not self._may_split_sequence(sequence):
            return []
        try:
            self._own_specs(shape)
        except LayoutError as error:
            self._refusals.append(error)
            return []
        base = pin if callable(pin) else remat
        plain, work = (self._workload(shape, Recipe(each)) for each in (False, base))
        if remat and pin is None and work.program.flops <= plain.program.flops:
            return []
        settings = filter(self._is_useful, self._settings(shape, base))
        return [candidate for setting in settings for candidate in self._with_savers(setting, work)]

    def is_sketch(self, setting: Setting) -> bool:
        return (setting.mesh, self._recipe(setting)) not in self._workloads

    def refine(self, setting: Setting, candidates: list[Candidate]) -> list[Candidate]:
        """Trace the setting's own graph, and estimate again all the candidates that have it.

        What its sketch missed is added to those that differ from it only in the size for ``remat``.
        """

        def family(each: Setting) -> object:
            return each.mesh, self._recipe(each)._replace(remat=is_size(each.remat))

        self._workload(setting.mesh, self._recipe(setting))
        sketch = next(x.estimate for x in candidates if x.setting == setting)
        missed, found = max(self._estimated(setting).estimate.peak_bytes - sketch.peak_bytes, 0), []
        for each in candidates:
            if family(each.setting) != family(setting):
                found.append(each)
            elif not self.is_sketch(each.setting):
                found.append(self._estimated(each.setting))
            else:
                found.append(each._replace(estimate=each.estimate.keeping(missed * is_size(setting.remat), 0)))
        return found

    def workload(self, setting: Setting) -> Workload:
        """Of a setting that is no sketch."""
        return self._workloads[setting.mesh, self._recipe(setting)]

    def largest_values(self, candidate: Candidate) -> list[LiveValue]:
        return self._estimator.largest_values(candidate.setting, self.workload(candidate.setting), candidate.placement)

    def repeated_share(self, setting: Setting) -> float:
        """By how much the arithmetic grows beyond that of plain JAX, through all that is worked out twice."""
        return self.workload(setting).program.flops / max(self._workload(setting.mesh, Recipe()).program.flops, 1) - 1

    def why_none(self) -> LayoutError:
        if self._refusals:
            return self._refusals[0]
        if self.pins.batch_spec is not None:
            return LayoutError(f"No sequence axis of batch_spec={self.pins.batch_spec} divides the batch's arrays.")
        return LayoutError(f"layered={self.pins.layered}, but no count of micro-batches suits it. Leave layered out.")

    def _may_split_sequence(self, pieces: int) -> bool:
        lengths = [value.shape[1] for value in self.graphs.plain.batch if len(value.shape) > 1]
        is_apart = self.pins.batch_spec is not None or self.graphs.sequence_length
        return bool(is_apart) and all(length % pieces == 0 for length in lengths)

    def _settings(self, shape: MeshShape, remat: Remat) -> Iterator[Setting]:
        pins = self.pins
        over = shape.batch_axes if pins.over in (None, True) else pins.over
        can_offload = self.platform != "cpu"  # whose host memory is its own
        for fsdp, count, offload in itertools.product(
            self._fsdp_choices(shape), self._counts(shape), _pinned(pins.offload, [False, True][: 1 + can_offload])
        ):
            if pins.layered is None:
                groups = [n for n in _round_numbers(count) if count % n == 0] if remat or self._has_checkpoint else [1]
            else:
                groups = [count if pins.layered is True else int(pins.layered) or 1]
            for sharded, group in itertools.product(
                _pinned(pins.shard_accumulators, [False, True][: 1 + (count > 1)]), groups
            ):
                if count % group == 0:
                    yield Setting(shape, fsdp, over, count, sharded, remat, group, offload)

    def _counts(self, shape: MeshShape) -> list[int]:
        """Round counts, and those that make micro-batches of a round size. None leaves a micro-batch all padding."""
        if self.pins.microbatches or not self.whole_batch:
            return [self.pins.microbatches or 1]
        rows, unit = -(-self.job.rows // shape.data), 1 if isinstance(self.pins.layered, bool) else self.pins.layered
        exact = [count for n in _round_numbers(rows) if rows % n == 0 for count in (n, rows // n)]
        halvings = [-(-rows // -(-rows // 2**n)) for n in range(rows.bit_length())]
        return sorted({*exact, *halvings, *[unit] * (0 < (unit or 0) <= rows)})

    def _fsdp_choices(self, shape: MeshShape) -> list[Axes]:
        axes = shape.batch_axes
        some = [axes] if shape.sequence_axes else list(dict.fromkeys([axes[-1:], axes]))
        if self.pins.fsdp is not None:
            return some if self.pins.fsdp is True else [self.pins.fsdp]
        shardings = [known_sharding(leaf.value) for leaf in self.job.leaves]
        if not axes or self._is_typed or any(s and specs.used_axes(s.spec) for s in shardings):
            return [()]  # arrays that are split already stay as they lie
        if len(shape.data_axes) > 1 and not self.meshes.is_pinned:
            return some[:1]  # the other choices come with the mesh that has one data axis
        return [(), *some]

    def _is_useful(self, setting: Setting) -> bool:
        """False if something that is not pinned would change next to nothing, as FSDP does for split weights."""
        pins, placed = self.pins, self._placement(setting.mesh, setting.fsdp, setting.over)
        gathered, is_only_choice = placed.gathered_axes, len(setting.mesh.data_axes) > 1 and not self.meshes.is_pinned
        sharded = tuple(dict.fromkeys(gathered + setting.over))
        saves = {
            "fsdp": is_only_choice or placed.fsdp_saves,
            "shard_accumulators": placed.sums(sharded).own < 0.95 * placed.sums(gathered).own,
            "offload": placed.large_state_bytes > 0,
        }
        if any(getattr(setting, name) and getattr(pins, name) is None and not saves[name] for name in saves):
            return False
        return setting.layered == 1 or pins.layered is not None or bool(gathered or setting.shard_accumulators)

    def _with_savers(self, setting: Setting, work: Workload) -> Iterator[Candidate]:
        """The setting with each tile that might help it, and with each size for ``remat`` that nearly fits."""
        placed = self._placement(setting.mesh, setting.fsdp, setting.over)
        for tile in self._tiles(setting, work):
            tiled = setting._replace(tile=tile)
            sketch = self._estimator.estimate(tiled, work, placed, is_tiled=False)
            if is_size(self.pins.remat):
                yield Candidate(tiled._replace(remat=self.pins.remat), placed, sketch)
                continue
            yield Candidate(tiled, placed, sketch)
            if setting.remat is True and self.pins.remat is None and self.budget < math.inf:
                yield from self._with_sizes(Candidate(tiled, placed, sketch))
            if sketch.peak_bytes < self.budget / 2:
                return

    def _with_sizes(self, candidate: Candidate) -> list[Candidate]:
        """In place of ``remat=True``, the few sizes that are nearest to filling the budget."""
        (setting, placed, sketch), rows = candidate, candidate.setting.rows_each(self.job.rows)
        found = []
        for size_per_row, more in self._steps(setting.mesh).items():
            figures = sketch.keeping(more.size * rows * setting.layered, more.flops * rows * setting.microbatches)
            found.append(Candidate(setting._replace(remat=size_per_row * rows * setting.layered), placed, figures))
        room = self.budget + 0.25 * sum(sketch.temporaries.values())
        return [x for x in found if x.estimate.peak_bytes <= room][-4:] or found[:1]

    def _tiles(self, setting: Setting, work: Workload) -> list[int | None]:
        if self.pins.tile is not None or self.budget == math.inf:
            return [self.pins.tile or None]
        rows = setting.rows_each(self.job.rows)
        # A power of two for each row, so that other counts of micro-batches have the same graph.
        tiles = [rows << max(int(self.budget / (share * rows)).bit_length() - 1, 0) for share in _TILES]
        return [None, *(tile for tile in tiles if 2 * tile <= rows * work.row_bytes.max(initial=0))]

    def _recipe(self, setting: Setting) -> Recipe:
        rows, remat = setting.rows_each(self.job.rows), setting.remat
        is_cut = self.whole_batch and bool(self.graphs.meetings) and setting.microbatches > 1
        return Recipe(
            max(remat // (rows * setting.layered), 1) if is_size(remat) else remat,
            setting.tile and -(-setting.tile // rows),
            is_cut,
        )

    def _estimated(self, setting: Setting) -> Candidate:
        work, placed = self.workload(setting), self._placement(setting.mesh, setting.fsdp, setting.over)
        return Candidate(setting, placed, self._estimator.estimate(setting, work, placed))

    def _workload(self, shape: MeshShape, recipe: Recipe) -> Workload:
        if (shape, recipe) not in self._workloads:
            mesh, dims = self._mesh(shape), self._model_dims(shape)
            key = recipe if recipe.suits_any_mesh else (shape, recipe)
            if key not in self._programs:
                with self._progress.stage(f"estimating for {shape}" + " with remat" * bool(recipe.remat)):
                    self._programs[key] = Program(self.graphs.gradient(recipe, shape, mesh, dims), self._compiler)
            self._workloads[shape, recipe] = Workload(self._programs[key], shape, mesh, dims, self.job.trained)
        return self._workloads[shape, recipe]

    def _model_dims(self, shape: MeshShape) -> list[Dims]:
        pairs = zip(self._own_specs(shape), self.job.leaves, strict=True)
        others = shape.data_axes + shape.sequence_axes
        return [tuple(specs.without(specs.dims_of(spec, len(leaf.value.shape)), others)) for spec, leaf in pairs]

    def _new_steps(self, shape: MeshShape) -> dict[int, Step]:
        """For each size, what it keeps and repeats beyond ``remat=True``. All are for one row."""
        steps = self.graphs.remat_steps(shape, self._mesh(shape), self._model_dims(shape))
        plain, full = (self._workload(shape, Recipe(remat)).program.flops for remat in (False, True))
        repeated = (full - plain) * shape.data / shape.devices / self.job.rows
        least = min(steps, key=lambda step: abs(step.flops - repeated), default=None)
        return {x.size: Step(x.size - least.size, x.flops - least.flops) for x in steps if least and x != least}

    def _new_placement(self, shape: MeshShape, fsdp: Axes, over: Axes) -> Placement:
        mesh = self._mesh(shape)
        return Placement(self.job, shape, mesh, prices.Links(self.chip, mesh), self._own_specs(shape), fsdp, over)

    def _new_specs(self, shape: MeshShape) -> list[PartitionSpec]:
        with recorded_warnings() as caught:
            given = pinned_specs(self.job, self.pins, self._mesh(shape))
        self.warnings += caught
        if shape.model == 1 or self._is_typed or None not in given:
            return [spec or PartitionSpec() for spec in given]
        if shape.model_sizes not in self._chosen_specs:
            with self._progress.stage(f"choosing layouts for {shape}"):
                found = model_specs(self.graphs.plain, self.job.trained, given, shape, self.chip, self.meshes.devices)
            self._chosen_specs[shape.model_sizes] = found
        return self._chosen_specs[shape.model_sizes]


def _pinned(pin: bool | None, choices: list[bool]) -> list[bool]:
    return choices if pin is None else [pin]


def _round_numbers(most: int) -> list[int]:
    """A small odd number times a power of two, and ``most`` itself. There are few, however large that is."""
    numbers = {odd << shift for odd in (1, 3, 5, 7) for shift in range(most.bit_length())}
    return sorted({n for n in numbers if n < most} | {most})
