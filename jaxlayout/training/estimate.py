"""The time and memory of a setting, from its workload and the price list."""

import functools
from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np

from jaxlayout.costs.estimator.compilers import Compiler
from jaxlayout.costs.hlo.sources import brief
from jaxlayout.costs.hlo.timing import ARITHMETIC, HOST, LAUNCHES, MEMORY
from jaxlayout.hardware import prices
from jaxlayout.hardware.chips import Chip
from jaxlayout.layout import specs
from jaxlayout.layout.specs import Axes
from jaxlayout.optim.offload import STAGES
from jaxlayout.training.job import Job
from jaxlayout.training.placement import Placement
from jaxlayout.training.settings import Setting
from jaxlayout.training.update import Update, UpdateCosts
from jaxlayout.training.workload import Kind, Workload

_COMBINED_BYTES = 30 * 2**20
"""XLA's default threshold for merging collectives."""
_PARTS = {
    "gradients": (Kind.GRADIENT, Kind.SCATTERED, Kind.SUM),
    "activations": (Kind.FIXED, Kind.ROWS, Kind.PIECE, Kind.SAVED),
    "cast and gathered weights": (Kind.WEIGHT, Kind.GATHERED, Kind.EARLY),
}


class Estimate(NamedTuple):
    time_spent: dict[str, float]
    """Seconds by cause, as in ``Report.time_spent``."""
    resident: dict[str, float]
    """The bytes of the step's arguments, on one device."""
    temporaries: dict[str, float]
    flops: float
    bytes_received: float
    host_bytes: float

    @property
    def seconds(self) -> float:
        return sum(self.time_spent.values())

    @property
    def busy_seconds(self) -> float:
        """Those not spent waiting for other devices or for the host."""
        return sum(self.time_spent.get(cause, 0) for cause in (ARITHMETIC, MEMORY, LAUNCHES))

    @property
    def peak_bytes(self) -> float:
        return sum(self.resident.values()) + sum(self.temporaries.values())

    def keeping(self, nbytes: float, flops: float) -> "Estimate":
        """A sketch of the same step when it holds so many more activations, and does so much more arithmetic."""
        scale = 1 + flops / max(self.flops, 1)
        spent = {cause: n * scale if cause in (ARITHMETIC, MEMORY) else n for cause, n in self.time_spent.items()}
        held = self.temporaries | {"activations": self.temporaries.get("activations", 0) + nbytes}
        return self._replace(time_spent=spent, temporaries=held, flops=self.flops + flops)


class LiveValue(NamedTuple):
    """Equal arrays from one line, which a device holds at the peak."""

    arrays: str
    """Such as "12 × float32[16, 1024, 3072]"."""
    source: str
    nbytes: float


class _Bill:
    """The seconds and the bytes received so far."""

    def __init__(self, placed: Placement) -> None:
        self._placed, self.received = placed, 0.0
        self.spent: dict[str, float] = {}

    def spend(self, cause: str, seconds: float) -> None:
        if seconds > 0:
            self.spent[cause] = self.spent.get(cause, 0.0) + float(seconds)

    def collectives(self, kind: str, axes: Axes, count: float, whole_bytes: float, cover: float = 0) -> None:
        """``count`` collectives on ``whole_bytes`` in all. Kernels that take ``cover`` seconds may hide them."""
        mesh, seconds = self._placed.mesh, 0.0
        axes = tuple(axis for axis in axes if mesh.shape[axis] > 1)
        if not axes or not whole_bytes:
            return
        whole = self._placed.links.along(axes)
        stages = [(specs.devices_on(mesh, axes), whole)] if kind == "all-reduce" else self._placed.stages(axes)
        for devices, link in stages:
            received = prices.bytes_received(kind, whole_bytes / (devices if kind == "reduce-scatter" else 1), devices)
            seconds += count * link.start_seconds(kind) + received * link.seconds_per_byte(kind)
            self.received, whole_bytes = self.received + received, whole_bytes / devices
        self.spend(f"collectives over {' × '.join(axes)} ({whole.name})", seconds**2 / (seconds + cover))


class _Step:
    """What follows from a setting and its placement."""

    def __init__(self, setting: Setting, work: Workload, placed: Placement, rows: int) -> None:
        self.setting, self.placed, self.rows = setting, placed, setting.rows_each(rows)
        self._all_rows, self._piece = self.rows * setting.microbatches / rows, self.rows / work.program.gradient.rows
        self.rounds = setting.microbatches // setting.layered
        """How often the weights are gone through."""
        sharded = setting.over if setting.shard_accumulators and setting.microbatches > 1 else ()
        self.early = tuple(axis for axis in setting.mesh.batch_axes if axis in placed.gathered_axes or axis in sharded)
        """The axes over which gradients are reduced in each round. Over the others they wait for the step's end."""
        self.sums, self.whole = placed.sums(self.early), placed.sums(())

    def shares(self, held: bool = False) -> np.ndarray:
        """The factor of each kind, for the work on one micro-batch or for what is ``held``."""
        setting, gathered = self.setting, self.placed.gathered_share
        factors = dict.fromkeys(Kind, 1.0) | {Kind.ROWS: self._all_rows, Kind.PIECE: self._piece}
        factors[Kind.SAVED] = self._piece * (setting.layered if held else 1)
        if held:
            factors[Kind.GATHERED], factors[Kind.EARLY] = gathered, gathered * (setting.layered == 1)
            factors[Kind.SCATTERED] = 0 if self.rounds > 1 and not self.early else 1
            factors[Kind.WEIGHT] = (
                1 - gathered + gathered / specs.devices_on(self.placed.mesh, self.placed.gathered_axes)
            )
            # A layered stage has the sum of its micro-batches' terms beside the next one.
            factors[Kind.GRADIENT] = 2 if setting.layered > 1 else 1
            factors[Kind.SUM] = 0 if self.rounds > 1 else self.sums.own / self.whole.own
        return np.array([factors[kind] for kind in Kind])


class Estimator:
    def __init__(self, job: Job, chip: Chip, compiler: Compiler, reduce_dtype: Any) -> None:
        self._job, self._chip, self._compiler, self._reduce_dtype = job, chip, compiler, reduce_dtype
        update = Update(job.update, compiler)
        self._update = functools.cache(lambda placed: update.costs(placed.update_shares, chip))
        self._kernels = functools.cache(self._new_kernels)

    def estimate(self, setting: Setting, work: Workload, placed: Placement, is_tiled: bool = True) -> Estimate:
        """Without ``is_tiled``, the workload lacks the setting's tiles, and their effect is sketched."""
        step, bill, update = _Step(setting, work, placed, self._job.rows), _Bill(placed), self._update(placed)
        shares, chip = step.shares(), self._chip
        spent, flops = self._kernels(work, tuple(shares), setting.microbatches)
        for cause, seconds in spent.items():
            bill.spend(cause, seconds)
        _weight_collectives(bill, step, work, self._compiler.overlap, self._reduce_dtype)
        for kind, axes, scales, count, nbytes in work.transfers:
            times = 1 if scales is Kind.ROWS else setting.microbatches
            bill.collectives(kind, axes, times * count, times * nbytes * shares[scales])
        for cause, seconds in update.time_spent.items():
            bill.spend(cause, seconds)
        # Adding reads and writes a sum, and so does applying the updates.
        added = 2 * (setting.microbatches - 1) * (step.sums.wide if setting.layered == 1 else step.whole.wide)
        bill.spend(MEMORY, prices.memory_seconds(chip, added + 3 * placed.updated_bytes))
        on_host = placed.large_state_bytes if setting.offload else 0
        bill.spend(HOST, prices.host_seconds(chip, 2 * on_host))

        resident = {
            "parameters": placed.bytes_by_tree[0],
            "optimizer state": placed.state_bytes - on_host,
            "further arguments": sum(placed.bytes_by_tree[1:]),
            "batch": placed.batch_bytes,
        }
        phases = self._in_passes(step, work, None if is_tiled else setting.tile), _in_update(step, update, on_host)
        held = max(phases, key=lambda parts: sum(parts.values()))
        if "value_fn" in self._job.keywords.from_step:  # a line search runs the passes again, beside a trial point
            held = phases[0] | {"the update": sum(phases[1].values()) + placed.updated_bytes}
        spent = dict(sorted(bill.spent.items(), key=lambda item: -item[1]))
        found = Estimate(spent, resident, held, flops + update.flops, bill.received, on_host)
        if is_tiled or setting.tile is None:
            return found
        return found.keeping(0, flops * work.recomputed_by(setting.tile / step.rows))

    def largest_values(self, setting: Setting, work: Workload, placed: Placement) -> list[LiveValue]:
        """The activations at the peak of the passes, largest first."""
        step, memory, found = _Step(setting, work, placed, self._job.rows), work.memory, defaultdict(list)
        held = memory.at_peak(memory.sizes(step.shares(held=True))) * np.isin(memory.kinds, _PARTS["activations"])
        for buffer, nbytes in zip(memory.buffers, held, strict=True):
            if nbytes > held.sum() / 10_000:
                shape = work.block(buffer.value, step.rows)
                found[
                    f"{buffer.value.dtype}{list(shape)}",
                    brief(buffer.op.source.rpartition(":")[0]) if buffer.op else "",
                ].append(nbytes)
        values = (LiveValue(f"{len(x)} × " * (len(x) > 1) + kind, line, sum(x)) for (kind, line), x in found.items())
        return sorted(values, key=lambda value: -value.nbytes)

    def _new_kernels(self, work: Workload, shares: tuple[float, ...], count: int) -> tuple[dict[str, float], float]:
        factors, trips = np.array(shares), work.program.trips * np.where(work.program.repeats, count, 1)
        return work.time.spent(self._chip, self._compiler, factors, trips), work.time.flops(factors, trips)

    def _in_passes(self, step: _Step, work: Workload, tile: int | None) -> dict[str, float]:
        """What is held at the fullest moment of the forward and backward passes."""
        sizes, kinds = work.memory.sizes(step.shares(held=True)), work.memory.kinds
        if tile is not None:  # a large value is one tile at a time, and only a checkpoint keeps it for later
            kept = sizes * work.program.has_checkpoint
            is_large = work.row_bytes * step.rows + work.mask_bytes > tile
            sizes = np.where(is_large, np.where(kinds == Kind.SAVED, kept, tile), sizes)
        held = np.bincount(kinds, work.memory.at_peak(sizes), len(Kind))
        held *= np.where(np.arange(len(Kind)) == Kind.SUM, 1, self._compiler.slack)
        held[Kind.SUM] += step.sums.wide if step.rounds > 1 else 0
        return {name: float(held[list(kinds)].sum()) for name, kinds in _PARTS.items()}


def _weight_collectives(bill: _Bill, step: _Step, work: Workload, overlap: float, dtype: Any) -> None:
    placed, rounds, data_axes = step.placed, step.rounds, step.setting.mesh.batch_axes
    sent = step.whole.own if dtype is None else step.whole.elements * dtype.itemsize
    # A layered stage waits for its weights, so only the usual order hides their collectives.
    cover = overlap * sum(bill.spent.values()) * (step.setting.layered == 1)
    gathered = rounds * placed.gathered_share * work.gathered_bytes
    bill.collectives(
        "all-gather", placed.gathered_axes, rounds * _combined(work.gathers, gathered / rounds), gathered, cover
    )
    bill.collectives("reduce-scatter", step.early, rounds * _combined(work.gathers / 2, sent), rounds * sent, cover)
    sent *= step.sums.own / step.whole.own
    late = tuple(axis for axis in data_axes if axis not in step.early)
    bill.collectives("reduce-scatter", late, _combined(placed.updated_count, sent), sent, cover * (rounds == 1))
    copied = tuple(axis for axis in step.setting.over if axis not in placed.gathered_axes)
    bill.collectives("all-gather", copied, _combined(placed.updated_count, placed.updated_bytes), placed.updated_bytes)


def _combined(count: float, nbytes: float) -> float:
    """How many collectives are left once XLA has merged the small ones."""
    return min(count, 1 + nbytes / _COMBINED_BYTES)


def _in_update(step: _Step, update: UpdateCosts, on_host: float) -> dict[str, float]:
    """First the optimizer works on the gradients' shards, and then the updates are gathered."""
    placed, setting = step.placed, step.setting
    shards = placed.sums((*placed.gathered_axes, *setting.over)).own
    gathered = placed.updated_bytes if shards < 0.99 * placed.sums(placed.gathered_axes).own else 0
    # Offloaded state is fetched, worked on and sent back a stage at a time.
    return {"gradients": shards, "the update": max(update.temporary_bytes + 3 * on_host / STAGES, gathered)}
