"""Which values of a graph the compiler stores, and which it works out inside the kernels that read them.

h = x @ w               stored: a product's result
t = tanh(h)             stored only if two kernels read it, and working it out twice would cost more
g = t * h               stored only for the product below, which takes its operands from memory
y = g @ v
"""

import enum
from collections import defaultdict
from collections.abc import Iterator

from jaxlayout.costs.estimator.compilers import Compiler
from jaxlayout.graph.analysis.arithmetic import is_heavy
from jaxlayout.graph.analysis.live import live_values
from jaxlayout.graph.jaxpr import LOOP, Graph, Op, Value
from jaxlayout.graph.rules import PRODUCTS, is_elementwise, rule
from jaxlayout.graph.walk import SEPARATE, walk

LOOPS = ("scan", "while", LOOP)
SLICES = ("slice", "dynamic_slice", "gather", "split", "unstack")
"""Light ops that read only as much of their first operand as they return."""

_VIEWS = (
    *("copy", "layout_constraint", "mesh_cast", "name", "pvary", "reshape", "reshard", "sharding_constraint"),
    *("squeeze", "stop_gradient", "transpose", "random_wrap", "random_unwrap"),
)
_MOVES = (*SLICES, "broadcast_in_dim", "concatenate", "iota", "pad", "rev", "stack", "tile", "bitcast_convert_type")
_DEAR = (
    *("atan2", "cbrt", "div", "erf", "erf_inv", "erfc", "exp", "exp2", "expm1", "gather", "log", "log1p", "logistic"),
    *("pow", "rem", "rsqrt", "sqrt", "tan", "tanh"),
)
"""The light ops that XLA calls expensive, and so never repeats on a CPU."""
_MOST_TRACKED = 8
"""A value with more readers, or more sources, than this is stored. That keeps the work linear in the graph's size."""


class Role(enum.Enum):
    LIGHT = "may be worked out inside the kernels that read it"
    FUSING = "a kernel of its own, which takes in the light ops before it"
    LIBRARY = "a kernel of its own, which takes its operands from memory"
    BARRIER = "no kernel, but its operands are in memory, and its results wait for all of them"
    LOOP = "runs its bodies"


class Fusion:
    """The ops that run, with calls inlined and views seen through. A ``cond`` counts as its longest branch."""

    def __init__(self, graph: Graph, compiler: Compiler) -> None:
        self.compiler, self.live = compiler, live_values(graph)
        self._origins: dict[Value, Value] = {}
        self.ops: dict[Graph, list[Op]] = {}
        """For the graph and for each loop's bodies."""
        self.roles: dict[Op, Role] = {}
        self.stored: set[Value] = set()
        """The results of light ops that every reader takes from memory."""
        self._add(graph)

    def origin(self, value: Value) -> Value:
        """The value whose memory this one shares."""
        return self._origins.get(value, value)

    def is_fused(self, op: Op, value: Value) -> bool:
        """Whether a result of an op with no bodies takes no memory of its own."""
        return self.roles.get(op, Role.LIGHT) in (Role.LIGHT, Role.BARRIER) and value not in self.stored

    def operands(self, op: Op) -> list[Value]:
        """Those that the op needs, which for a loop or a barrier are the ones that something inside reads."""
        if op.entries and not is_heavy(op):
            return [link.source for link in op.entries if link.target in self.live]
        return [value for value in op.inputs if value in self.live or op.has_effects]

    def _add(self, graph: Graph) -> None:
        self.ops[graph] = ops = list(self._inlined(graph))
        for op in ops:
            for body in op.bodies if self.roles[op] is Role.LOOP else ():
                self._add(body)
        self._decide(ops, [self.origin(value) for value in graph.outputs if value in self.live])

    def _inlined(self, graph: Graph) -> Iterator[Op]:
        for op in graph.ops:
            if not op.has_effects and self.live.isdisjoint(op.outputs):
                continue
            if op.bodies and op.name not in LOOPS and not is_heavy(op):
                yield from self._call(op)
            elif op.name == "device_put" or _is_view(op):
                self._origins.update((y, self.origin(x)) for x, y in zip(op.inputs, op.outputs, strict=False))
            else:
                self.roles[op] = self._role(op)
                yield op

    def _call(self, op: Op) -> Iterator[Op]:
        body = max(op.bodies, key=lambda body: sum(1 for _ in walk(body))) if op.name == "cond" else op.bodies[0]
        if op.params.get("differentiated"):  # a recomputation, which JAX keeps apart from the forward pass
            self.roles[op] = Role.BARRIER
            yield op
        else:
            self._origins.update((link.target, self.origin(link.source)) for link in op.entries)
        yield from self._inlined(body)
        self._origins.update((y, self.origin(x)) for x, y in zip(body.outputs, op.outputs, strict=True))

    def _role(self, op: Op) -> Role:
        if op.name in (*LOOPS, *SEPARATE):
            return Role.LOOP if op.name in LOOPS else Role.BARRIER
        if is_elementwise(op) or op.name in _MOVES:
            return Role.LIGHT
        if op.name in PRODUCTS:
            return Role.FUSING if "products" in self.compiler.fuses_into else Role.LIBRARY
        if op.name.startswith("scatter") or op.name == "dynamic_update_slice":
            return Role.FUSING
        fuses = "reductions" in self.compiler.fuses_into and op.name.startswith(("reduce", "arg")) and rule(op).known
        return Role.FUSING if fuses else Role.LIBRARY

    def _decide(self, ops: list[Op], outputs: list[Value]) -> None:
        """From the last op to the first, so that the kernels which a value would be fused into are known."""
        from_memory = {self.origin(x) for op in ops if self._needs_memory(op) for x in self.operands(op)}
        sources = self._source_bytes(ops, from_memory)
        readers: dict[Value, set[object]] = defaultdict(set, {value: {value} for value in outputs})
        for op in reversed(ops):
            kernels: set[object] = {op}
            if self.roles[op] is Role.LIGHT:
                kernels.clear()
                for value in op.outputs:
                    if self._is_worth_storing(op, value, len(readers[value]), sources[value], value in from_memory):
                        self.stored.add(value)
                    kernels |= {value} if value in self.stored else readers[value]
            for value in map(self.origin, self.operands(op)):
                if len(readers[value]) <= _MOST_TRACKED:
                    readers[value] |= {value} if self._needs_memory(op) else kernels

    def _needs_memory(self, op: Op) -> bool:
        return self.roles[op] not in (Role.LIGHT, Role.FUSING)

    def _source_bytes(self, ops: list[Op], from_memory: set[Value]) -> dict[Value, int]:
        """What a kernel would read in order to work out each light value. It stores those with too many sources."""
        sources: dict[Value, dict[Value, int]] = {}
        total: dict[Value, int] = {}
        for op in (op for op in ops if self.roles[op] is Role.LIGHT):
            found: dict[Value, int] = {}
            for value in map(self.origin, op.inputs):
                found |= sources.get(value, {value: value.nbytes} if value.shape else {})
            for value in op.outputs:
                own = {x: min(n, value.nbytes) for x, n in found.items()} if op.name in SLICES else found
                total[value] = sum(own.values())
                if len(own) > _MOST_TRACKED and total[value] > _MOST_TRACKED * value.nbytes:
                    self.stored.add(value)
                elif self.compiler.is_eager or value not in from_memory:
                    sources[value] = dict(sorted(own.items(), key=lambda x: -x[1])[: 2 * _MOST_TRACKED])
        return total

    def _is_worth_storing(self, op: Op, value: Value, readers: int, source_bytes: int, from_memory: bool) -> bool:
        if self.compiler.is_eager:
            return op.name == "concatenate" or (readers > 1 and op.name in _DEAR)
        return from_memory or (readers - 1) * source_bytes > (readers + 1) * value.nbytes


def _is_view(op: Op) -> bool:
    if op.name in ("broadcast_in_dim", "convert_element_type"):
        source, result = op.inputs[0], op.outputs[0]
        return source.nbytes == result.nbytes and source.dtype == result.dtype
    return op.name in _VIEWS
