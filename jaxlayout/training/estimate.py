"""The time and memory of a setting, from its workload and the price list."""

from typing import Any, NamedTuple

import numpy as np

from jaxlayout.costs.hlo.timing import ARITHMETIC, HOST, LAUNCHES, MEMORY
from jaxlayout.hardware import prices
from jaxlayout.hardware.chips import Chip
from jaxlayout.layout import specs
from jaxlayout.layout.specs import Axes
from jaxlayout.training.placement import Placement
from jaxlayout.training.settings import Setting
from jaxlayout.training.workload import Kind, Workload


class Compiler(NamedTuple):
    """What differs between XLA's back ends. The figures are fitted to compiled steps."""

    fuses_into_products: bool
    traffic: float
    """The memory traffic of the compiled kernels, as a multiple of the workload's."""
    fast_bytes: float
    """A short-lived value up to this size stays in the chip's fast memory."""
    adding: float
    """The further passes over an accumulator that adding a gradient to it takes."""
    sending: float
    """The same for an array that a collective moves."""
    activations: float
    """The bytes of activations at the peak, as a multiple of the workload's."""
    hides_gathers: float
    """The share of the kernels' time that can hide a weight's gather."""
    hides_reductions: float
    holds_gathers: bool
    """Whether the gathered copies of unrolled layers are all held at once."""


# fmt: off
COMPILERS = {
    #               fuses  traffic  fast   adding  sending  activations  hides       holds
    "tpu": Compiler(True,  0.75,    100e6, 2.0,    0.9,     0.75,        0.8,  0.0,  False),
    "gpu": Compiler(False, 0.8,     0,     2.0,    1.0,     0.75,        0.25, 0.1,  False),
    "cpu": Compiler(False, 1.0,     0,     2.0,    1.0,     1.1,         0.0,  0.0,  True),
}
# fmt: on
_HOST_PASSES = 1.4
"""Offloaded state crosses the host's link twice, and the two directions overlap in part."""
_FETCHED_SHARE = 0.2
"""The most of the offloaded state that is on the device at once."""
_LAYERED_TRAFFIC = 1.25
"""How much more memory traffic the compiled kernels of a layered step have."""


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
    def peak_bytes(self) -> float:
        return sum(self.resident.values()) + sum(self.temporaries.values())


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


def estimate(
    setting: Setting, work: Workload, placed: Placement, chip: Chip, compiler: Compiler, reduce_dtype: Any
) -> Estimate:
    count, bill = setting.microbatches, _Bill(placed)
    share = 1 / (setting.mesh.data * count)  # of the batch's rows, that a device has in one micro-batch
    sharded = setting.over if setting.shard_accumulators and count > 1 else ()
    early = tuple(axis for axis in setting.mesh.data_axes if axis in placed.gathered_axes or axis in sharded)
    sums, whole = placed.sums(early), placed.sums(())

    adds_whole = count > 1 and (setting.layered > 1 or not early)
    if setting.layered > 1:
        compiler = compiler._replace(traffic=_LAYERED_TRAFFIC * compiler.traffic)
    flops = _kernels(bill, work, share, count, adds_whole, chip, compiler)
    _weight_collectives(bill, setting, work, placed, compiler, early, reduce_dtype)
    trips, nbytes, grows, reduces = work.collectives
    for kind, chosen in (("all-reduce", reduces == 1), ("all-gather", reduces == 0)):
        moved = count * (trips * _scaled(nbytes, grows, share))[chosen].sum()
        bill.collectives(kind, tuple(dict(setting.mesh.model_sizes)), count * trips[chosen].sum(), moved)

    # Collectives pass through memory, sharded accumulators grow in each round, and the update rewrites its arrays.
    rounds, state = count // setting.layered, placed.state_bytes
    sent = placed.gathered_share * work.weight_reads[:2].prod(0).sum() + (whole.own if early else 0)
    added = 2 * sums.wide if early and rounds > 1 else 0
    moved = rounds * (compiler.sending * sent + added) + 3 * placed.updated_bytes + 2 * state
    bill.spend(MEMORY, moved / chip.memory_bandwidth)
    on_host = placed.large_state_bytes if setting.offload else 0
    bill.spend(HOST, _HOST_PASSES * on_host / chip.host_bandwidth)

    resident = {
        "parameters": placed.bytes_by_tree[0],
        "optimizer state": state - on_host,
        "further arguments": sum(placed.bytes_by_tree[1:]),
        "batch": placed.batch_bytes,
    }
    temporaries = _temporaries(setting, work, placed, compiler, share, early)
    updating = {"gradients": sums.own, "state fetched from the host": _FETCHED_SHARE * on_host}
    temporaries = max(temporaries, updating, key=lambda parts: sum(parts.values()))
    spent = dict(sorted(bill.spent.items(), key=lambda item: -item[1]))
    return Estimate(spent, resident, temporaries, flops, float(bill.received), on_host)


def _weight_collectives(
    bill: _Bill, setting: Setting, work: Workload, placed: Placement, compiler: Compiler, early: Axes, dtype: Any
) -> None:
    """Gradients are reduced in each round over the ``early`` axes, and at the end of the step over the others."""
    rounds, busy, data_axes = setting.microbatches // setting.layered, sum(bill.spent.values()), setting.mesh.data_axes
    sums, whole = placed.sums(early), placed.sums(())
    sent = whole.own if dtype is None else whole.elements * dtype.itemsize
    trips, gathered, _ = work.weight_reads
    uses, moved = rounds * trips.sum(), rounds * placed.gathered_share * trips @ gathered
    # A layered stage waits for its weights, so only the usual order hides their gathers.
    cover = compiler.hides_gathers * busy if setting.layered == 1 else 0
    bill.collectives("all-gather", placed.gathered_axes, uses, moved, cover)
    bill.collectives("reduce-scatter", early, uses / 2, rounds * sent, compiler.hides_reductions * busy)
    late = tuple(axis for axis in data_axes if axis not in early)
    bill.collectives("reduce-scatter", late, placed.updated_count, sent * sums.own / whole.own)
    copied = tuple(axis for axis in data_axes if axis not in placed.gathered_axes)
    bill.collectives("all-gather", copied, placed.updated_count, placed.updated_bytes)


def _scaled(sizes: np.ndarray, grows: np.ndarray, share: float) -> np.ndarray:
    return sizes * np.where(grows, share, 1)


def _kernels(
    bill: _Bill, work: Workload, share: float, count: int, adds: bool, chip: Chip, compiler: Compiler
) -> float:
    """Each kernel takes the longer of its arithmetic and its memory traffic. Returns the FLOPs of all.

    With ``adds``, the kernel that makes a gradient also adds it into a whole accumulator.
    """
    trips, products, grows, fixed, growing, in_float32, sums = work.kernels
    trips, products, elementwise = count * trips, _scaled(products, grows, share), fixed + share * growing
    rates = np.where(in_float32, chip.flops_for("float32"), chip.flops_for("half"))
    arithmetic = np.maximum(products / rates, elementwise / chip.flops_for("vector"))
    kernel, nbytes, grows, far = work.accesses
    nbytes = _scaled(nbytes, grows, share)
    in_main = np.where(far, 1, nbytes**2 / (nbytes**2 + compiler.fast_bytes**2 + 1))
    moving = np.bincount(kernel.astype(int), nbytes * in_main, len(trips)) * compiler.traffic
    moving = (moving + (compiler.adding * sums if adds else 0)) / chip.memory_bandwidth
    bill.spend(ARITHMETIC, trips @ np.where(arithmetic >= moving, arithmetic, 0))
    bill.spend(MEMORY, trips @ np.where(arithmetic < moving, moving, 0))
    bill.spend(LAUNCHES, trips.sum() * chip.kernel_latency)
    return float(trips @ (products + elementwise))


def _temporaries(
    setting: Setting, work: Workload, placed: Placement, compiler: Compiler, share: float, early: Axes
) -> dict[str, float]:
    """What is held at the fullest moment of the forward and backward passes."""
    first, last, nbytes, grows, kind = work.buffers
    sums, whole = placed.sums(early), placed.sums(())
    accumulates = setting.microbatches > setting.layered
    held_share = 1 - placed.gathered_share * (1 - 1 / specs.devices_on(placed.mesh, placed.gathered_axes))
    factors = {
        Kind.ACTIVATION: compiler.activations,
        Kind.SAVED: setting.layered,
        Kind.WEIGHT: held_share,
        # A gradient is added straight into its accumulator, except by a layered group, which sums its own first.
        Kind.GRADIENT: 0 if accumulates and setting.layered == 1 else sums.own / whole.own,
    }
    nbytes = _scaled(nbytes, grows, share) * np.array([factors[each] for each in Kind])[kind.astype(int)]
    moments = work.kernels.shape[1] + 2
    changes = np.bincount(first.astype(int), nbytes, moments) - np.bincount(last.astype(int) + 1, nbytes, moments)
    fullest = changes.cumsum().argmax()
    held = np.bincount(kind.astype(int), nbytes * ((first <= fullest) & (fullest <= last)), len(Kind))

    _, gathered, looped = work.weight_reads
    copies, largest = held[Kind.WEIGHT] + held_share * work.cast_bytes, gathered.max(initial=0)
    if placed.gathered_share:
        unrolled, one_layer = (gathered[looped == each].sum() / 2 for each in (0, 1))  # each is read in both passes
        copies += one_layer + max(largest, unrolled if compiler.holds_gathers else 0)
    # The largest gradient is whole until it is reduced, and a layered stage sums it in float32.
    unreduced = min(largest * (2 if setting.layered > 1 else 1), whole.wide) if early else 0
    return {
        "gradients": held[Kind.GRADIENT] + (sums.wide if accumulates else 0) + unreduced,
        "activations": held[Kind.ACTIVATION] + held[Kind.SAVED],
        "cast and gathered weights": copies,
    }
