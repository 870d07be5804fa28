"""Every setting that the pins and the loss allow, each with its estimate."""

import functools
import itertools
import textwrap
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding, PartitionSpec

from jaxlayout.display.parts import counted
from jaxlayout.errors import LayoutError, listing, recorded_warnings
from jaxlayout.gradients.batch import is_key
from jaxlayout.gradients.passes.remat import has_checkpoint
from jaxlayout.graph.analysis.constraints import stated_constraints
from jaxlayout.graph.jaxpr import Value
from jaxlayout.graph.rules import rule
from jaxlayout.graph.walk import downstream, walk
from jaxlayout.hardware import prices
from jaxlayout.hardware.chips import Chip
from jaxlayout.hardware.tracing import traced_for
from jaxlayout.layout import specs
from jaxlayout.layout.annotations import annotation
from jaxlayout.layout.constraints import constraint_of
from jaxlayout.layout.params import param_shardings
from jaxlayout.layout.specs import AnyMesh, Axes
from jaxlayout.planner.search import Progress
from jaxlayout.training import rows
from jaxlayout.training.estimate import COMPILERS, Estimate, estimate
from jaxlayout.training.job import Gradient, Job
from jaxlayout.training.meshes import Meshes
from jaxlayout.training.model_axes import model_specs
from jaxlayout.training.placement import Placement
from jaxlayout.training.settings import MeshShape, Pins, Setting
from jaxlayout.training.workload import Workload
from jaxlayout.trees import known_sharding, leaves_of, loaded_type
from jaxlayout.units import size

_MOST_CONSTANT_BYTES = 2**26


class Candidate(NamedTuple):
    setting: Setting
    placement: Placement
    estimate: Estimate


class _Trace(NamedTuple):
    gradient: Gradient
    twins: rows.Twins | None
    with_rows: set[Value]


class Space:
    def __init__(self, job: Job, pins: Pins, meshes: Meshes, chip: Chip, progress: Progress) -> None:
        self.job, self.pins, self.meshes, self.chip, self._progress = job, pins, meshes, chip, progress
        self.platform = meshes.devices[0].platform
        self._compiler = COMPILERS.get(self.platform, COMPILERS["gpu"])
        self._trace = functools.cache(self._new_trace)
        self._workload = functools.cache(self._new_workload)
        self._own_specs = functools.cache(self._new_specs)
        self._mesh = functools.cache(meshes.mesh)
        self._chosen_specs: dict[object, list[PartitionSpec]] = {}
        self.warnings: list[str] = []
        """Those that hold for every setting."""
        self.dropped: dict[str, str] = {}
        """The keywords with which the step could not be made, and the errors."""
        self._refusals: list[LayoutError] = []
        self._first_shape = meshes.shapes(len(meshes.devices), every_axis=True)[0]
        self._is_typed = False
        """Whether the loss names Explicit axes itself, so that any other layout of a weight may be a type error."""
        try:
            graph = self._trace(False).gradient.graph
        except ValueError:  # a refusal of ours is raised again by the second try
            if not specs.explicit_axes(self._mesh(self._first_shape)):
                raise
            self._is_typed = True
            graph = self._trace(False).gradient.graph
        stated = [constraint.mesh for _, constraint in stated_constraints(graph).values()]
        self.names_axes = bool(stated) or self._is_typed
        """Whether the loss has sharding constraints or a ``shard_map``, which need the mesh in context."""
        if (own := next((mesh for mesh in stated if isinstance(mesh, Mesh)), None)) and not meshes.is_pinned:
            meshes.adopt(own)
            self._mesh.cache_clear()
        constants = {id(x.contents): x.nbytes for op, _ in walk(graph) for x in op.inputs if x.is_constant}
        if (held := sum(constants.values())) > _MOST_CONSTANT_BYTES:
            self.warnings.append(
                f"The loss closes over {size(held)} of arrays, which the plan can neither split nor count. "
                "Pass frozen weights as a further argument, after the batch."
            )
        self.coupling = "" if pins.microbatches == 1 else self._coupling()
        """Why cutting the batch may change the result, if it may. Then it is cut only as ``microbatches`` says."""
        if self.coupling and (pins.microbatches or 1) > 1:
            self.warnings.append(
                f"microbatches={pins.microbatches} gives the mean of the micro-batches' losses, which may differ from "
                f"the whole batch's, because {self.coupling}. Leave microbatches out to keep the mathematics."
            )

    def drop(self, keywords: str, error: Exception) -> None:
        first_line = str(error).strip().partition("\n")[0]
        self.dropped[keywords] = textwrap.shorten(f"{type(error).__name__}: {first_line}", 240)

    @functools.cached_property
    def unpriced(self) -> list[str]:
        """The ops whose arithmetic the estimate cannot know."""
        ops = (op for op, _ in walk(self._trace(False).gradient.graph) if not op.bodies and not rule(op).known)
        large = (op for op in ops if any(value.nbytes >= specs.MIN_BYTES for value in op.inputs + op.outputs))
        return list(dict.fromkeys(f"{op.name} at {op.source}" for op in large))

    @property
    def stays_whole(self) -> bool:
        """Whether it is the loss that keeps the batch in one micro-batch."""
        return bool(self.coupling) and self.pins.microbatches is None

    def shapes(self, devices: int) -> list[MeshShape]:
        """The meshes of that many devices among which the rows can be dealt out, smallest model axis first."""
        every, unit = self.meshes.shapes(devices, self.names_axes), self.pins.microbatches or 1
        if self.pins.layered and not isinstance(self.pins.layered, bool) and self.pins.microbatches is None:
            unit = self.pins.layered
        found = [shape for shape in every if self.job.rows % (shape.data * unit) == 0]
        if not found and devices == len(self.meshes.devices):
            multiple = every[-1].data * unit
            raise LayoutError(
                f"The batch has {self.job.rows} rows, which do not divide into {unit} on each of "
                f"{counted(every[-1].data, 'replica')} ({every[-1]}). "
                f"Use a multiple of {multiple} rows, or change mesh or microbatches."
            )
        return found

    def candidates(self, shape: MeshShape) -> list[Candidate]:
        """None if the pinned layouts do not divide on this mesh."""
        try:
            own = self._own_specs(shape)
        except LayoutError as error:
            self._refusals.append(error)
            return []
        mesh, found = self._mesh(shape), []
        links = prices.Links(self.chip, mesh)
        place = functools.cache(functools.partial(Placement, self.job, shape, mesh, links, own))
        for setting in self._settings(shape):
            placed = place(setting.fsdp, setting.over)
            if not self._has_idle_feature(setting, placed, place((), setting.over)):
                work = self._workload(shape.model_sizes, setting.remat)
                figures = estimate(setting, work, placed, self.chip, self._compiler, self.pins.reduce_dtype)
                found.append(Candidate(setting, placed, figures))
        return found

    def _has_idle_feature(self, setting: Setting, placed: Placement, without_fsdp: Placement) -> bool:
        """Whether something that is not pinned would change next to nothing, as FSDP does for split weights."""
        pins, gathered = self.pins, placed.gathered_axes
        sharded = tuple(dict.fromkeys(gathered + setting.over))
        is_only_choice = len(setting.mesh.data_axes) > 1 and not self.meshes.is_pinned
        saves = {
            "fsdp": is_only_choice or sum(placed.bytes_by_tree) < 0.95 * sum(without_fsdp.bytes_by_tree),
            "shard_accumulators": placed.sums(sharded).own < 0.95 * placed.sums(gathered).own,
            "offload": placed.large_state_bytes > 0,
        }
        if any(getattr(setting, name) and getattr(pins, name) is None and not saves[name] for name in saves):
            return True
        return setting.layered > 1 and pins.layered is None and not (gathered or setting.shard_accumulators)

    def why_none(self) -> LayoutError:
        if self._refusals:
            return self._refusals[0]
        cause = (
            f"the batch cannot be cut: {self.coupling}" if self.stays_whole else "no count of micro-batches suits it"
        )
        return LayoutError(f"layered={self.pins.layered}, but {cause}. Leave layered out.")

    def _settings(self, shape: MeshShape) -> Iterator[Setting]:
        pins, data_axes = self.pins, tuple(a for a, count in shape.sizes if a in shape.data_axes and count > 1)
        over = data_axes if pins.over in (None, True) else pins.over
        counts = _divisors(self.job.rows // shape.data) if not self.coupling else [1]
        can_offload = self.platform != "cpu"  # whose host memory is its own
        for fsdp, count, remat, offload in itertools.product(
            self._fsdp_choices(shape, data_axes),
            counts if pins.microbatches is None else [pins.microbatches],
            self._remat_choices,
            _pinned(pins.offload, [False, True] if can_offload else [False]),
        ):
            is_checkpointed = remat or has_checkpoint(self._trace(False).gradient.graph)
            if pins.layered is None:
                groups = _divisors(count) if is_checkpointed else [1]
            else:
                groups = [count if pins.layered is True else int(pins.layered) or 1]
            for sharded, group in itertools.product(
                _pinned(pins.shard_accumulators, [False, True] if count > 1 else [False]), groups
            ):
                if count % group == 0:
                    yield Setting(shape, fsdp, over, count, sharded, remat, group, offload)

    def _fsdp_choices(self, shape: MeshShape, data_axes: Axes) -> list[Axes]:
        if self.pins.fsdp is True:
            return list(dict.fromkeys([data_axes[-1:], data_axes]))
        if self.pins.fsdp is not None:
            return [self.pins.fsdp]
        shardings = [known_sharding(leaf.value) for leaf in self.job.leaves]
        if not data_axes or self._is_typed or any(s and specs.used_axes(s.spec) for s in shardings):
            return [()]  # arrays that are split already stay as they lie
        if len(data_axes) > 1 and not self.meshes.is_pinned:
            return [data_axes[-1:]]  # the other choices come with the mesh that has one data axis
        return list(dict.fromkeys([(), data_axes[-1:], data_axes]))

    @functools.cached_property
    def _remat_choices(self) -> list[bool]:
        if self.pins.remat is not None:
            return [self.pins.remat]
        try:
            self._trace(True)
        except Exception as error:  # the loss is the user's code, and may raise anything
            self.drop("remat", error)
            return [False]
        plain, recomputed = (self._workload((), remat).kernels[:2].prod(0).sum() for remat in (False, True))
        return [False, True] if recomputed > plain else [False]

    def _gradient(self, **options: Any) -> Gradient:
        """A loss may ask for the platform, and may name the mesh's axes in bare ``PartitionSpec``s."""
        mesh, types = self._mesh(self._first_shape), None
        context = mesh.abstract_mesh
        if self._is_typed:
            rows = specs.spec_of([self._first_shape.data_axes])
            types = [NamedSharding(context, spec or PartitionSpec()) for spec in (*self._pinned_specs(mesh), rows)]
        else:
            context = context.update_axis_types(dict.fromkeys(mesh.axis_names, AxisType.Auto))
        with traced_for(self.meshes.devices), jax.sharding.use_abstract_mesh(context):
            return self.job.gradient(types=types, **options)

    def _new_trace(self, remat: bool) -> _Trace:
        job = self.job
        with self._progress.stage("tracing the gradient" + (" with remat" if remat else "")):
            gradient = self._gradient(remat=remat)
            try:
                twins = rows.twins_of(gradient.graph, self._gradient(remat=remat, times=2).graph)
            except Exception:  # a loss that is written for one batch size may fail on another in any way
                twins = None
        if twins is not None:
            return _Trace(gradient, twins, {value for value, twin in twins.items() if value.shape != twin.shape})
        weights = {leaf.value.shape[n:] for leaf in job.leaves for n in (0, 1)}
        varying = [value for value in downstream(gradient.graph, gradient.rows) if value.shape not in weights]
        return _Trace(gradient, None, {x for x in varying if any(n % job.rows == 0 for n in x.shape)})

    def _coupling(self) -> str:
        job, (gradient, twins, _) = self.job, self._trace(False)
        if len(set(job.row_counts.values())) > 1:
            counts = listing([f"{name}: {count}" for name, count in job.row_counts.items()])
            return f"its leaves have different numbers of rows ({counts})"
        if job.rows == 1:
            return "it has one row"
        if twins is None:
            return f"the loss is written for {job.rows} rows: it fails, or does other work, on twice as many"
        stream = loaded_type("flax.nnx", "RngState")
        is_random = [is_key(leaf.value) or isinstance(leaf.box, stream) for leaf in job.leaves]
        fresh = [i for i, random in enumerate(is_random) if random and (i in gradient.changed or i >= job.stateful)]
        keys = [*(gradient.inputs[i] for i in fresh), *filter(is_key, gradient.rows)]
        graph, count = gradient.graph, len(job.trained)
        results = graph.outputs[count : len(graph.outputs) - len(gradient.changed)] + graph.outputs[:count]
        if found := rows.coupling(graph, twins, job.rows, results, keys, mean=not job.form.weighted):
            return found
        names = [job.leaves[i].name for i in gradient.changed if not is_random[i]]
        return f"the loss updates its state ({listing(names)}), and would do so in each micro-batch" if names else ""

    def _new_specs(self, shape: MeshShape) -> list[PartitionSpec]:
        """Each leaf's layout before any FSDP: pinned, or chosen by the layout planner."""
        pinned = self._pinned_specs(self._mesh(shape))
        if shape.model == 1 or self._is_typed or None not in pinned:
            found = [spec or PartitionSpec() for spec in pinned]
        elif (found := self._chosen_specs.get(shape.model_sizes, [])) == []:
            with self._progress.stage(f"choosing layouts for {shape}"):
                gradient = self._trace(False).gradient
                found = model_specs(gradient, len(self.job.trained), pinned, shape, self.chip, self.meshes.devices)
        self._chosen_specs[shape.model_sizes] = found
        return found

    def _pinned_specs(self, mesh: AnyMesh) -> list[PartitionSpec | None]:
        job, found = self.job, list[PartitionSpec | None]()
        if self.pins.rules is not None:
            with recorded_warnings() as caught:
                shardings = leaves_of(param_shardings(job.trees[0], mesh, self.pins.rules))
            self.warnings += caught
            if any(leaf.value.mesh.axis_names != mesh.axis_names for leaf in shardings):
                raise LayoutError(
                    "The rules need a mesh with further axes. Pass that of param_shardings' result as mesh."
                )
            found += [leaf.value.spec for leaf in shardings]
        is_free = [job.holds_weights(i) for i, group in enumerate(job.groups) for _ in group]
        for i, leaf in list(enumerate(job.leaves))[len(found) :]:
            spec, own = annotation(leaf, mesh, self.pins.logical_rules), known_sharding(leaf.value)
            if spec is None and own and specs.used_axes(own.spec):
                spec = own.spec
            if spec is None and not (is_free[i] and leaf.value.shape and not is_key(leaf.value)):
                spec = PartitionSpec()
            found.append(spec and specs.spec_of(specs.checked_dims(leaf.name, spec, leaf.value.shape, mesh)))
        return found

    def _new_workload(self, model_sizes: tuple[tuple[str, int], ...], remat: bool) -> Workload:
        (gradient, _, with_rows), layouts = self._trace(remat), {}
        if model_sizes:
            names, sizes = zip(*model_sizes, strict=True)
            mesh = AbstractMesh(sizes, names)
            for value, spec in zip(gradient.inputs, self._chosen_specs[model_sizes], strict=True):
                own = specs.spec_of([a for a in axes if a in names] for axes in specs.dims_of(spec, 0))
                if specs.used_axes(own):
                    layouts[value] = constraint_of(mesh, own, len(value.shape))
        return Workload(gradient, len(self.job.trained), with_rows, layouts, self._compiler.fuses_into_products)


def _pinned(pin: bool | None, choices: list[bool]) -> list[bool]:
    return choices if pin is None else [pin]


def _divisors(number: int) -> list[int]:
    """Those that are small, or a power of two times a small number, and their partners. There may be many more."""
    round_numbers = {odd << shift for odd in range(1, 16, 2) for shift in range(number.bit_length())}
    return sorted({x for n in round_numbers if number % n == 0 for x in (n, number // n)})
