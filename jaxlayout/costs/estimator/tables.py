"""A schedule as arrays, from which its time and its peak follow quickly for many ways of splitting the values.

Each value has a ``Share``. Its kind picks one of the factors that a caller gives later. So with one kind for the
values that hold rows, the same tables price every number of devices and of micro-batches.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, Protocol

import jax.numpy as jnp
import numpy as np

from jaxlayout.costs.estimator.compilers import Compiler
from jaxlayout.costs.estimator.schedule import Buffer, Kernel, Schedule
from jaxlayout.costs.hlo.timing import ARITHMETIC, LAUNCHES, MEMORY
from jaxlayout.graph.analysis import arithmetic
from jaxlayout.graph.jaxpr import Op, Value
from jaxlayout.graph.rules import PRODUCTS, is_elementwise, rule
from jaxlayout.hardware import prices
from jaxlayout.hardware.chips import Chip


class Share(NamedTuple):
    """The part of a value, or of an op's work, that one device has: ``fraction`` times the factor of its kind."""

    kind: int
    fraction: float = 1.0


class Shares(Protocol):
    def of_value(self, value: Value) -> Share: ...

    def of_work(self, op: Op) -> Share: ...


class Scaled:
    """Amounts that each belong to a place, such as a kernel, and scale with the factor of a kind."""

    def __init__(self, entries: Iterable[tuple[int, float, Share]]) -> None:
        rows = [(place, amount * share.fraction, share.kind) for place, amount, share in entries]
        places, self._amounts, kinds = np.array(rows, float).reshape(-1, 3).T
        self.places, self.kinds = places.astype(int), kinds.astype(int)

    def each(self, factors: np.ndarray) -> np.ndarray:
        return self._amounts * factors[self.kinds]

    def by_place(self, factors: np.ndarray, count: int) -> np.ndarray:
        return np.bincount(self.places, self.each(factors), count)


class Time:
    """Each kernel takes its launch, and the longer of its arithmetic and its memory traffic."""

    def __init__(self, schedule: Schedule, shares: Shares) -> None:
        kernels = list(enumerate(schedule.kernels))
        self._count = len(kernels)
        running = [(i, kernel) for i, kernel in kernels if kernel.body is None]
        self._moved = Scaled((i, x.nbytes, shares.of_value(x)) for i, kernel in running for x in _touched(kernel))
        self._vector = Scaled(
            (i, arithmetic.flops(op), shares.of_work(op)) for i, kernel in kernels for op in _vector_ops(kernel)
        )
        self._launches = np.array(
            [kernel.body is None and bool(kernel.reads or kernel.writes) for _, kernel in kernels]
        )
        heavy = [(i, kernel.op) for i, kernel in running if kernel.op and arithmetic.is_heavy(kernel.op)]
        self._heavy = Scaled((i, arithmetic.flops(op), shares.of_work(op)) for i, op in heavy)
        self._results = Scaled((i, 1, shares.of_value(op.outputs[0])._replace(fraction=1)) for i, op in heavy)
        sides = [_sides(op, shares) for _, op in heavy]
        self._sides, self._units = np.array(sides, float).reshape(-1, 3).T, np.array([_unit(op) for _, op in heavy])

    def spent(self, chip: Chip, compiler: Compiler, factors: np.ndarray, trips: np.ndarray) -> dict[str, float]:
        """Seconds by cause, when each kernel runs as often as ``trips`` says."""
        matrix = np.bincount(self._heavy.places, self._heavy_seconds(chip, factors), self._count)
        computing = np.maximum(matrix, prices.vector_seconds(chip, self._vector.by_place(factors, self._count)))
        moving = prices.memory_seconds(chip, compiler.traffic * self._moved.by_place(factors, self._count))
        return {
            ARITHMETIC: float(trips @ np.where(computing >= moving, computing, 0)),
            MEMORY: float(trips @ np.where(computing < moving, moving, 0)),
            LAUNCHES: float(prices.launch_seconds(chip, trips @ self._launches)),
        }

    def flops(self, factors: np.ndarray, trips: np.ndarray) -> float:
        return float(trips @ (self._heavy.by_place(factors, self._count) + self._vector.by_place(factors, self._count)))

    def _heavy_seconds(self, chip: Chip, factors: np.ndarray) -> np.ndarray:
        flops, scale, (batch, m, n) = self._heavy.each(factors), self._results.each(factors), self._sides
        batch, m = np.maximum([np.where(batch > 1, batch * scale, 1), np.where(batch > 1, m, m * scale)], 1)
        k, seconds = np.maximum(flops / (2 * batch * m * n), 1e-9), prices.attention_seconds(chip, flops)
        for unit in set(self._units) - {""}:
            seconds = np.where(self._units == unit, prices.matmul_seconds(chip, unit, m, n, k, batch), seconds)
        is_inner = (self._units != "") & (m * n == 1)  # which the compiler makes a reduction
        return np.where(is_inner, prices.vector_seconds(chip, flops), seconds)


class Memory:
    """The buffers that exist at each moment."""

    def __init__(self, buffers: Sequence[Buffer], share: Callable[[Buffer], Share]) -> None:
        self.buffers = buffers
        self._sizes = Scaled((buffer.first, buffer.value.nbytes, share(buffer)) for buffer in buffers)
        self._last = np.array([buffer.last for buffer in buffers], int)
        self.kinds = self._sizes.kinds

    def sizes(self, factors: np.ndarray) -> np.ndarray:
        return self._sizes.each(factors)

    def at_peak(self, sizes: np.ndarray) -> np.ndarray:
        """The buffers' ``sizes``, with 0 for those that do not exist at the fullest moment."""
        first, moments = self._sizes.places, self._last.max(initial=0) + 2
        changes = np.bincount(first, sizes, moments) - np.bincount(self._last + 1, sizes, moments)
        fullest = changes.cumsum().argmax()
        return sizes * ((first <= fullest) & (fullest <= self._last))


def _touched(kernel: Kernel) -> list[Value]:
    """An update in place moves only its own part."""
    in_place = kernel.op is not None and kernel.overwrites
    written = [kernel.reads[x] for x in kernel.overwrites] if in_place else [buffer.value for buffer in kernel.writes]
    return [*kernel.reads.values(), *kernel.updates.values(), *written]


def _vector_ops(kernel: Kernel) -> list[Op]:
    own = [kernel.op] if kernel.op and kernel.body is None and not arithmetic.is_heavy(kernel.op) else []
    counted = [op for op in kernel.fused if is_elementwise(op)] + own
    return [
        op for op in counted if op.outputs and op.outputs[0].dtype and jnp.issubdtype(op.outputs[0].dtype, jnp.inexact)
    ]


def _sides(op: Op, shares: Shares) -> tuple[float, float, float]:
    """A product's batch, and the sides of its result: first the one that scales with its kind, as rows do."""
    if op.name not in PRODUCTS:
        return 1, 1, 1
    found, share = rule(op), shares.of_value(op.outputs[0])
    dims = [
        (size, f is not None and f in found.inputs[1], f in found.inputs[0])
        for size, f in zip(op.outputs[0].shape, found.outputs[0], strict=True)
    ]
    batch = math.prod(size for size, right, left in dims if right and left)
    n = math.prod(size for size, right, left in dims if right and not left)
    m = math.prod(size for size, right, _ in dims if not right)
    if shares.of_value(op.inputs[0]).kind != share.kind:
        m, n = n, m
    return batch, m, max(n * share.fraction, 1)


def _unit(op: Op) -> str:
    """As for ``Chip.flops_for``; empty for a kernel that is no plain product."""
    if op.name not in PRODUCTS:
        return ""
    dtype = max((value.dtype for value in op.inputs[:2]), key=lambda dtype: dtype.itemsize)
    if dtype.itemsize == 1:
        return "int8" if jnp.issubdtype(dtype, jnp.integer) else "float8"
    return "half" if dtype.itemsize == 2 else "exact" if "HIGHEST" in str(op.params.get("precision")) else "float32"
