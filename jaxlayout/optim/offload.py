"""Running an update whose state lies in host memory, with a little of it on the device at a time.

Left to itself, the compiler fetches all the state at once. So the traced update is replayed in stages. A stage fetches
a few parameters' state, runs every op that now has its inputs, and sends the finished state back. A barrier makes the
next stage's fetch wait for that. An op that needs all parameters, such as a global norm, runs once the last of them
has come by, so only the order of work changes.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
from jax.sharding import Mesh, NamedSharding

from jaxlayout.errors import LayoutError, listing, warn
from jaxlayout.graph.jaxpr import Graph, Op, Value, trace
from jaxlayout.graph.subgraphs import readers_of, subgraph
from jaxlayout.graph.walk import Values
from jaxlayout.layout.memory_kinds import PINNED_HOST, is_on_host, to_device, to_host
from jaxlayout.layout.specs import MIN_BYTES, AnyMesh, constrain
from jaxlayout.optim.levels import marks
from jaxlayout.optim.slices import is_pointwise, run_in_slices, slicing
from jaxlayout.optim.staging import shapes_of
from jaxlayout.trees import like, nbytes

STAGES = 16
"""A stage takes about this fraction of the state: 1/16."""


class Home(NamedTuple):
    """A state leaf in host memory."""

    name: str
    owner: int | None
    """The number of its parameter."""
    sharding: NamedSharding
    """Its layout, as a sharding in device memory."""


def require_host_memory(mesh: AnyMesh) -> None:
    if not isinstance(mesh, Mesh):
        return  # an abstract mesh has no backend yet
    for device in mesh.local_devices[:1]:
        kinds = [memory.kind for memory in device.addressable_memories()]
        if kinds and PINNED_HOST not in kinds:  # a compile-only GPU lists none
            raise LayoutError(
                f'offload=True needs "{PINNED_HOST}" memory, and {device.device_kind} on {device.platform} has only '
                f"{kinds}. Leave offload out, and split the state further with `over`."
            )


def streamed(
    step: Callable[[list[Any], Any], tuple[list[Any], Any]], homes: Sequence[Home | None], state: list[Any], grads: Any
) -> tuple[list[Any], Any]:
    """``step(state, grads)``, which gives the next state and the updates. Leaves with a home start and end there."""
    graph, results = trace(step, shapes_of(state), shapes_of(grads))
    # A leaf may arrive on the device, as from a checkpoint of plain optax. It then has only the way back to go.
    given = zip(graph.inputs, state, homes, strict=False)
    sources = {value: home for value, x, home in given if home and is_on_host(x)}
    sinks = {i: home for i, home in enumerate(homes) if home}
    total = sum(value.nbytes for value in sources)
    stream = _Stream(graph, sources, sinks, total // STAGES)
    outputs = stream.run([*state, *jax.tree.leaves(grads)])
    held = stream.most_held - sum(map(nbytes, jax.tree.leaves(results[1])))
    if held > max(total // 2, STAGES * MIN_BYTES) and len({home.owner for home in sources.values()}) > 2:
        names = [home.name for value, home in sorted(sources.items(), key=lambda item: -item[0].nbytes)]
        warn(
            f"The update needs most of its offloaded state at once ({listing(names)}), so offloading frees that memory "
            "only between updates. To lower the update's own peak, split the state further with `over`."
        )
    return like(results, outputs)


class _Stream:
    """One graph's replay. ``sources`` are its inputs in host memory, and ``sinks`` the places of such outputs."""

    def __init__(self, graph: Graph, sources: dict[Value, Home], sinks: dict[int, Home], budget: int) -> None:
        self.graph, self.sources, self.sinks, self.budget = graph, sources, sinks, budget
        self.readers = readers_of(graph)
        self.sunk = {graph.outputs[i]: home for i, home in sinks.items()}
        self.returned = {value for i, value in enumerate(graph.outputs) if i not in sinks}
        self.pending = dict.fromkeys(graph.ops)
        self.device, self.host = Values(), Values()
        self.from_state: set[Value] = set()
        """The values on the device that fetched state has gone into."""
        self.most_held = 0
        """The most bytes of those that had to wait for a later stage."""

    def run(self, args: Sequence[Any]) -> list[Any]:
        for value, x in zip(self.graph.inputs, args, strict=True):
            (self.host if value in self.sources else self.device)[value] = x
        # The first stage waits for a gradient, so that it does not add to the backward pass's memory.
        done = [(self.device, value) for value in self.device if math.prod(value.shape) >= MIN_BYTES][-1:]
        for stage in self._stages():
            waiting = [(self.host, value) for value in stage] + done
            passed = jax.lax.optimization_barrier([memory[value] for memory, value in waiting])
            for (memory, value), x in zip(waiting, passed, strict=True):
                memory[value] = x
            done = self._run_stage(stage)
        self._run_stage([])
        return [(self.host if i in self.sinks else self.device)[y] for i, y in enumerate(self.graph.outputs)]

    def _stages(self) -> list[list[Value]]:
        """The sources that are read on the device, in the order of their fetches. A parameter's go together."""
        mark = marks(self.graph, lambda op: [self._owner(x) for x in op.inputs if x in self.sources])
        written = {self.sunk[y]: mark[op].level for op in self.graph.ops for y in op.outputs if y in self.sunk}
        groups: dict[tuple[int, Any], list[Value]] = {}
        for value, home in self.sources.items():
            readers = [op for op in self.readers.get(value, ()) if value not in self._passed_in(op)]
            if readers or value in self.returned:
                level = written.get(home, min((mark[op].level for op in readers), default=0))
                groups.setdefault((level, self._owner(value)), []).append(value)
        stages: list[list[Value]] = []
        for key in sorted(groups, key=lambda key: key[0]):
            if stages and _bytes(stages[-1] + groups[key]) <= self.budget:
                stages[-1] += groups[key]
            else:
                stages.append(groups[key])
        return stages

    def _owner(self, source: Value) -> Any:
        home = self.sources[source]
        return home.name if home.owner is None else home.owner

    def _run_stage(self, stage: list[Value]) -> list[tuple[Values, Value]]:
        """Fetch, compute and store. Returns what the next stage waits for."""
        stored, computed = set(self.host), set(self.from_state)
        self._run_ready()
        sliced = self._run_sliced(stage) if _bytes(stage) > self.budget else []
        for value in stage:
            if value not in sliced:
                self.device[value] = constrain(to_device(self.host[value]), self.sources[value].sharding)
                self.from_state.add(value)
        self._run_ready()
        for value, home in self.sunk.items():
            if value not in self.host and self._is_on_device(value):
                self.host[value] = to_host(constrain(self.device[value], home.sharding))
        held = [value for value in self.device if value in self.from_state and self._is_awaited(value)]
        self.most_held = max(self.most_held, _bytes(held))
        sent = [(self.host, value) for value in self.host if value not in stored]
        return sent + [(self.device, value) for value in held if value not in computed]

    def _is_on_device(self, value: Value) -> bool:
        return value.is_constant or value in self.device

    def _is_awaited(self, value: Value) -> bool:
        return value in self.returned or any(op in self.pending for op in self.readers.get(value, ()))

    def _run_ready(self) -> None:
        for op in list(self.pending):
            passed = self._passed_in(op)
            if all(x in passed or self._is_on_device(x) for x in op.inputs):
                del self.pending[op]
                if passed:
                    self._run_inside(op, passed)
                else:
                    self.device.write(op.outputs, op.apply(*self.device.read(op.inputs)))
                if passed or not self.from_state.isdisjoint(op.inputs):
                    self.from_state.update(op.outputs)

    # A branch or loop round the whole update, as in optax.apply_if_finite, takes the state in host memory.

    def _passed_in(self, op: Op) -> set[Value]:
        """The sources that enter an op's bodies without being fetched."""
        if op.name not in ("cond", "while"):
            return set()
        passed = {x for x in op.inputs if x in self.sources}
        if op.name == "while":  # what is carried must lie in the same memory at both ends, and the test reads none
            carried = zip(op.inputs[len(op.inputs) - len(op.outputs) :], op.outputs, strict=True)
            passed -= {x for x, y in carried if not self._goes_home(y) or op.inputs.count(x) > 1}
            tested = {x for inner in op.bodies[0].ops for x in inner.inputs}
            passed -= {link.source for link in op.entries if link.target in tested}
        return passed

    def _goes_home(self, value: Value) -> bool:
        return value in self.sunk and value not in self.readers and value not in self.returned

    def _run_inside(self, op: Op, passed: set[Value]) -> None:
        sinks = {i: self.sunk[y] for i, y in enumerate(op.outputs) if self._goes_home(y)}
        if op.name == "while":
            sinks = {i: home for i, home in sinks.items() if op.inputs[i - len(op.outputs)] in passed}
        homes = {link.target: self.sources[link.source] for link in op.entries if link.source in passed}

        def run(body: Graph, args: list[Any]) -> list[Any]:
            is_test = op.name == "while" and body is op.bodies[0]
            sources = {x: homes[x] for x in body.inputs if x in homes}
            inner = _Stream(body, sources, {} if is_test else sinks, self.budget)
            outputs = inner.run(args)
            self.most_held = max(self.most_held, inner.most_held)
            return outputs

        results = op.rebuild([(self.host if x in passed else self.device)[x] for x in op.inputs], run)
        for i, (value, x) in enumerate(zip(op.outputs, results, strict=True)):
            (self.host if i in sinks else self.device)[value] = x

    # One parameter's state may be too much for a stage, as when layers are stacked.

    def _run_sliced(self, stage: list[Value]) -> list[Value]:
        """Run the elementwise work on a stage's largest leaves a slice at a time. Returns those leaves, if it could."""
        largest = max(stage, key=lambda value: value.nbytes)
        shape, sharding = largest.shape, self.sources[largest].sharding
        leaves = [x for x in stage if x.shape == shape and self.sources[x].sharding == sharding]
        reached, ops = set(leaves), []
        for op in self.pending:
            if is_pointwise(op, shape) and all(x in reached or self._is_on_device(x) for x in op.inputs):
                ops.append(op)
                reached.update(op.outputs)
        is_read_whole = any(op not in ops for x in leaves for op in self.readers.get(x, ()))
        cut = slicing(sharding.shard_shape(shape), _bytes(leaves) / max(self.budget, 1))
        if is_read_whole or cut is None or not self.returned.isdisjoint(leaves):
            return []
        for op in ops:
            del self.pending[op]

        made = [y for op in ops for y in op.outputs]
        old = {self.sources[x]: x for x in leaves}
        replaced = {y: old[self.sunk[y]] for y in made if self.sunk.get(y) in old}
        replaced = {y: x for y, x in replaced.items() if x.dtype == y.dtype}
        kept = [y for y in made if self._is_awaited(y) or (y in self.sunk and y not in replaced)]
        graph = subgraph(self._recomputed(ops, shape) + ops, [*replaced, *kept], takes_constants=True)
        args = [(self.host if x in leaves else self.device)[x] for x in graph.inputs]
        results = run_in_slices(graph, args, replaced, sharding, cut)
        self.host.write(replaced, results[: len(replaced)])
        self.device.write(kept, results[len(replaced) :])
        self.from_state.update(kept)
        return leaves

    def _recomputed(self, ops: list[Op], shape: tuple[int, ...]) -> list[Op]:
        """The elementwise work on the gradient that leads up to ``ops``. Done outside, each step of it is stored."""
        needed, found = set(itertools.chain.from_iterable(op.inputs for op in ops)), []
        for op in reversed(self.graph.ops):
            is_done = all(y in self.device and y not in self.from_state for y in op.outputs)
            if is_done and not needed.isdisjoint(op.outputs) and is_pointwise(op, shape):
                found.append(op)
                needed.update(op.inputs)
        return found[::-1]


def _bytes(values: Sequence[Value]) -> int:
    return sum(value.nbytes for value in values)
