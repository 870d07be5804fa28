"""Rewriting an update so that each matrix that must be whole is whole on one device only.

``matrix_stretches.py`` finds the stretches and ``matrix_rounds.py`` runs them. This file decides which to share, and in
what layouts.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxlayout.errors import listing, warn
from jaxlayout.graph.analysis.constraints import stated_constraints
from jaxlayout.graph.analysis.dims import NONE, Tags
from jaxlayout.graph.jaxpr import Graph, Op, Value, trace
from jaxlayout.graph.walk import Values, replay
from jaxlayout.layout import specs
from jaxlayout.optim import matrix_stretches
from jaxlayout.optim.levels import marks
from jaxlayout.optim.matrix_rounds import Shared, received_in_round, rounds_of, run_shared
from jaxlayout.optim.matrix_stretches import Origin, Owners, Stretch, matrix_ops
from jaxlayout.optim.parameters import ParamLayouts
from jaxlayout.optim.shardings import TreeShardings
from jaxlayout.optim.staging import shapes_of
from jaxlayout.optim.state import valid_dims
from jaxlayout.trees import leaves_of, like, nbytes

_NOTABLE_BYTES = 2**20


def with_matrices_shared(
    update: Callable[..., Any], layouts: ParamLayouts, shardings: TreeShardings
) -> Callable[..., Any]:
    """``update(grads, state, params)`` with the same results, and its work on whole matrices shared out."""
    is_split = any(specs.used_axes(sharding.spec) for sharding in shardings.of_shards)
    if not is_split or not shardings.inner.may_need_matrices:
        return update

    def shared(*args: Any) -> Any:
        graph, results = trace(lambda *args: update(*args), *shapes_of(args))
        rewrite = _Rewrite(matrix_stretches.follow_origins(graph, _seeds(graph, shardings, *args)), layouts, shardings)
        return like(results, rewrite.run(graph, jax.tree.leaves(args)))

    return shared


def _seeds(graph: Graph, shardings: TreeShardings, grads: Any, state: Any, params: Any) -> dict[Value, Tags]:
    """The origins of the inputs' dimensions. One whose size its parameter lacks, such as GaLore's rank, has none."""

    def of_parameters(tree: Any) -> list[Any]:
        numbers = [shardings.numbers[leaf.path] for leaf in leaves_of(tree)]
        return [(i, shardings.of_shards[i].spec) for i in numbers]

    known = [*of_parameters(grads), *((x.owner, x.dims or ()) for x in shardings.inner.leaves), *of_parameters(params)]
    seeds = {}
    for value, (owner, spec) in zip(graph.inputs, known, strict=True):
        if owner is not None:
            sizes, dims = set(shardings.leaves[owner].value.shape) - {1}, specs.dims_of(spec, len(value.shape))
            pairs = zip(value.shape, dims, strict=False)
            seeds[value] = tuple(frozenset({Origin(owner, axes)}) if size in sizes else NONE for size, axes in pairs)
    return seeds


class _Rewrite:
    def __init__(self, tags: dict[Value, Tags], layouts: ParamLayouts, shardings: TreeShardings) -> None:
        self.tags, self.layouts, self.shardings, self.mesh = tags, layouts, shardings, layouts.state_mesh

    def run(self, graph: Graph, args: Sequence[Any]) -> list[Any]:
        """Replay a graph level by level: what a level's stretches need, then all of them together, then the rest."""
        starts, entered = self._starts(graph)
        mark = marks(graph, lambda op: [starts[op]] if op in starts else [])
        stretches = matrix_stretches.find_stretches(graph, starts, mark)
        values = Values(zip(graph.inputs, args, strict=True))

        def run_ops(ops: list[Op]) -> None:
            for op in ops:
                inputs = values.read(op.inputs)
                values.write(op.outputs, op.rebuild(inputs, self.run) if op in entered else op.apply(*inputs))

        for level in sorted({each.level for each in mark.values()}):
            ops = [op for op in graph.ops if mark[op].level == level]
            run_ops([op for op in ops if mark[op].owner is None])
            done: set[Op] = set()
            for group in self._groups([stretch for key, stretch in stretches.items() if key.level == level]):
                parts = [shared.stretch.graph for shared in group]
                results = self._run_group(group, [values.read(part.inputs) for part in parts])
                for part, outputs in zip(parts, results, strict=True):
                    values.write(part.outputs, outputs)
                    done.update(part.ops)
            run_ops([op for op in ops if mark[op].owner is not None and op not in done])
        return values.read(graph.outputs)

    def _starts(self, graph: Graph) -> tuple[dict[Op, Owners], set[Op]]:
        """The ops that need one parameter's matrices whole, and those that hold such work among other parameters'."""
        starts, entered = {}, set()
        for op in graph.ops:
            needed = {owners for _, owners, _ in matrix_ops(op, self.tags)}
            if not needed or op.name == "shard_map":
                continue
            touched = matrix_stretches.owners_of(op.inputs, self.tags)
            if op.bodies and needed != {touched}:
                entered.add(op)
            else:
                starts[op] = needed.pop()
        return starts, entered

    def _groups(self, stretches: list[Stretch]) -> list[list[Shared]]:
        """The stretches worth sharing, in groups that can go through the same rounds."""
        stretches = [stretch for stretch in stretches if self._can_share(stretch)]
        used = {axis for stretch in stretches for axis in self._axes_of(stretch)}
        groups: dict[Any, list[Shared]] = {}
        for stretch in stretches:
            shared = self._laid_out(stretch, used)
            groups.setdefault((shared.axes, self._idle_branch(stretch)), []).append(shared)
        kept = [[shared for shared in group if not self._is_cheaper_split(shared, group)] for group in groups.values()]
        return [group for group in kept if group]

    def _axes_of(self, stretch: Stretch) -> set[str]:
        """The axes that split a stretch's parameters."""
        axes = {axis for i in stretch.owners for axis in specs.used_axes(self.shardings.of_shards[i].spec)}
        return {axis for axis in axes if self.mesh.shape[axis] > 1}

    def _can_share(self, stretch: Stretch) -> bool:
        is_whole = self._axes_of(stretch) <= specs.used_axes(self._stack_axes(stretch))
        is_empty = any(not x.nbytes for x in stretch.graph.inputs + stretch.graph.outputs)
        if is_whole or is_empty or stated_constraints(stretch.graph):  # the user's own constraints stand
            return False
        obstacle = stretch.obstacle()
        if obstacle and max(x.nbytes for x in stretch.graph.inputs) >= _NOTABLE_BYTES:
            warn(
                f"The optimizer needs {self._names([stretch])} whole, and every device gathers it, because of "
                f"{obstacle.name} at {obstacle.source}. Move that out from between the matrix products."
            )
        return obstacle is None

    def _likely_dims(self, value: Value) -> list[specs.Axes]:
        """The split that the compiler is likely to give a value, by where its dimensions come from."""
        tags: Any = self.tags.get(value, (NONE,) * len(value.shape))
        return [max((origin.axes for origin in origins), default=()) for origins in tags]

    def _stack_axes(self, stretch: Stretch) -> specs.Dims:
        """The axes that split each dimension of the stack. Along these, the matrices are shared out already."""
        first = stretch.graph.outputs[0]
        dims, likely = stretch.stack_dims(first), self._likely_dims(first)
        return valid_dims([likely[d] for d in dims], [first.shape[d] for d in dims], self.mesh)

    def _laid_out(self, stretch: Stretch, used: set[str]) -> Shared:
        stack_axes = self._stack_axes(stretch)
        axes = tuple(axis for axis in self.mesh.axis_names if axis in used - specs.used_axes(stack_axes))
        found = {}
        for value in stretch.graph.inputs + stretch.graph.outputs:
            stacked = {
                stack[value]: own for stack, own in zip(stretch.stacks, stack_axes, strict=True) if value in stack
            }
            likely = [tuple(axis for axis in own if axis in axes) for own in self._likely_dims(value)]
            dims = valid_dims([stacked.get(d, own) for d, own in enumerate(likely)], value.shape, self.mesh)
            # Copies would all be sent, so each device takes a different part of its copy.
            free = [d for d in range(len(dims)) if d not in stacked]
            found[value] = tuple(specs.split_further(dims, value.shape, self.mesh, axes, free)[0])
        return Shared(stretch, found, self.mesh, axes)

    def _is_cheaper_split(self, shared: Shared, group: list[Shared]) -> bool:
        """Whether to leave a long, thin matrix, such as an embedding, to the compiler.

        If only its long side is split, then only products that sum over that side move anything: their small results.
        """
        stretch = shared.stretch
        largest = max(stretch.graph.inputs, key=lambda x: x.nbytes)
        shape = stretch.one_shape(largest)
        long = max(shape)
        if any(axes and size not in (1, long) for size, axes in zip(shape, self._likely_dims(largest), strict=True)):
            return False
        reduced = 0
        for op, _, trips in (found for top in stretch.graph.ops for found in matrix_ops(top, self.tags)):
            result = stretch.one_shape(op.outputs[0])
            if matrix_stretches.is_decomposition(op) or result.count(long) > 1:
                return False
            if long not in result and long in op.inputs[0].shape:
                reduced += 2 * trips * math.prod(result) * op.outputs[0].dtype.itemsize
        # Matrices of about this size would go through a round together, and divide its cost.
        cost = sum(shared.bytes_in_and_out)
        peers = sum(math.prod(other.counts) for other in group if 2 * sum(other.bytes_in_and_out) > cost)
        return reduced * min(peers, specs.devices_on(self.mesh, shared.axes)) < cost

    def _idle_branch(self, stretch: Stretch) -> int | None:
        """If a stretch is one ``cond``, as GaLore's occasional SVD is: a branch that needs no matrix whole."""
        first, *others = stretch.graph.ops
        if others or first.name != "cond":
            return None
        is_busy = [any(any(matrix_ops(op, self.tags)) for op in body.ops) for body in first.bodies]
        return is_busy.index(False) if False in is_busy else None

    def _run_group(self, group: list[Shared], args: list[list[Any]]) -> list[list[Any]]:
        idle = self._idle_branch(group[0].stretch)
        if idle is None:
            self._warn_of_uneven_rounds(group)
            return run_shared(group, args)

        def run_idle(op: Op, inputs: list[Any]) -> list[Any]:
            return replay(op.bodies[idle], inputs[1:])

        parts = [(shared.stretch.graph, xs) for shared, xs in zip(group, args, strict=True)]
        chosen = [Values(zip(part.inputs, xs, strict=True))[part.ops[0].inputs[0]] for part, xs in parts]
        return jax.lax.cond(
            jnp.all(jnp.asarray(chosen) == idle),
            lambda: [replay(part, xs, run_idle) for part, xs in parts],
            lambda: run_shared(group, args),
        )

    def _warn_of_uneven_rounds(self, group: list[Shared]) -> None:
        """Warn if too few or too unequal matrices make a device receive a quarter of the model more than its share."""
        devices, wasted = specs.devices_on(self.mesh, group[0].axes), []
        for members in rounds_of(group):
            even = sum(sum(matrix.shared.bytes_in_and_out) for matrix in members) / devices
            wasted.append((received_in_round(members) - even, members[0].shared.stretch))
        model = 0.0
        for leaf, sharding in zip(self.shardings.leaves, self.shardings.of_params, strict=True):
            model_axes = specs.used_axes(sharding.spec) - set(self.layouts.over) if self.layouts.over else ()
            model += nbytes(leaf.value) / specs.devices_on(sharding.mesh, model_axes)
        waste = sum(count for count, _ in wasted)
        if waste > max(model / 4, _NOTABLE_BYTES):
            worst = [stretch for count, stretch in wasted if count >= waste / len(wasted)]
            warn(
                f"The optimizer needs {self._names(worst)} whole, and there are too few matrices of that size to share "
                f"among {devices} devices. Each receives {waste / model:.0%} of the parameters' bytes more than an "
                "even share. Give the largest matrices an elementwise optimizer with optax.partition, or cut them up."
            )

    def _names(self, stretches: Sequence[Stretch]) -> str:
        return listing([self.shardings.leaves[i].name for i in sorted({i for each in stretches for i in each.owners})])
