"""Traced programs as plain graphs. This is the only file that knows how a jaxpr is built.

A ``Graph`` is a list of ``Op``s over ``Value``s. Plain ``jit`` calls are inlined. Loops, branches, remat, custom
derivatives and ``shard_map`` stay single ops with ``bodies``, which ``Link``s join to the values outside. Every
call site gets values of its own, so an analysis is a dictionary keyed by ``Value``.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import jax
from jax.extend import core, source_info_util
from jax.sharding import NamedSharding

from jaxlayout import compat
from jaxlayout.errors import LayoutError
from jaxlayout.layout.specs import constrain
from jaxlayout.source import first_user_line, in_cell, is_library
from jaxlayout.trees import bytes_of

_T = TypeVar("_T")

MAX_DEPTH = 64
"""The deepest nesting of calls, loops and branches that is followed."""

LOOP = "microbatches"
"""The name of the loop in ``nodes.py``, whose body is a ``Graph`` already."""

_JAX_FOLDER = os.path.dirname(jax.__file__) + os.sep
_PLAIN_CALLS = ("jit", "call", "closed_call", "core_call", "eval_jaxpr")
_CALLS = (*_PLAIN_CALLS, "remat2", "checkpoint", "custom_jvp_call", "custom_vjp_call")
_VARIABLE = object()
_FRAMES = 200


@dataclass(eq=False, slots=True)
class Value:
    """An array in a graph. Constants and literals carry their contents."""

    aval: Any
    contents: Any = _VARIABLE

    @property
    def is_constant(self) -> bool:
        return self.contents is not _VARIABLE

    @property
    def shape(self) -> tuple[int, ...]:
        return getattr(self.aval, "shape", ())

    @property
    def dtype(self) -> Any:
        return getattr(self.aval, "dtype", None)

    @property
    def nbytes(self) -> int:
        return 0 if self.dtype is None else bytes_of(self.shape, self.dtype)


class Link(NamedTuple):
    """``target`` takes its contents from ``source``, across the edge of a body."""

    source: Value
    target: Value
    shift: int = 0
    """Leading dimensions gained: -1 where a scan slices its input, +1 where it stacks its output."""

    def forward(self, dims: tuple[_T, ...], fill: _T) -> tuple[_T, ...]:
        """Facts about each of the source's dimensions, as facts about the target's. A new dimension gets ``fill``."""
        return _shifted(dims, self.shift, fill)

    def backward(self, dims: tuple[_T, ...], fill: _T) -> tuple[_T, ...]:
        """Facts about each of the target's dimensions, as facts about the source's."""
        return _shifted(dims, -self.shift, fill)


def _shifted(dims: tuple[_T, ...], shift: int, fill: _T) -> tuple[_T, ...]:
    return (fill,) * shift + dims if shift >= 0 else dims[-shift:]


@dataclass(eq=False)
class Graph:
    inputs: list[Value]
    ops: list[Op]
    outputs: list[Value]


@dataclass(eq=False, slots=True)
class Op:
    """One primitive, applied once."""

    name: str
    params: dict[str, Any]
    inputs: list[Value]
    outputs: list[Value]
    _eqn: Any
    _origin: Any
    bodies: list[Graph] = field(default_factory=list)
    """A scan's or call's body, a cond's branches, or a while's condition and body."""
    entries: list[Link] = field(default_factory=list)
    """From the inputs into the bodies."""
    carries: list[Link] = field(default_factory=list)
    """From the end of one trip of a loop to the start of the next."""
    exits: list[Link] = field(default_factory=list)
    """From the bodies to the outputs."""
    known_rule: Any = None
    """Kept here by ``rules.rule``, since every analysis asks for it again."""

    @property
    def source(self) -> str:
        """The user's line, as ``file:line:column (function)``. For a library's layer, the line that calls it."""
        innermost = source_info_util.summarize(self._origin)
        if not innermost or not (is_library(innermost) or "-packages" in innermost):
            return in_cell(innermost)
        stack = source_info_util.summarize(self._origin, _FRAMES).splitlines()
        return first_user_line(reversed(stack)) or innermost

    @property
    def innermost_line(self) -> str:
        """The line that made the op, even if it is a library's."""
        return source_info_util.summarize(self._origin)

    @property
    def scope(self) -> str:
        """The name stack within the op's own graph, such as ``transpose(jvp(loss))/attention``."""
        return str(self._origin.name_stack)

    @property
    def trips(self) -> int:
        """How often the bodies run. A while loop, whose count is unknown, counts once."""
        if self.name == LOOP:
            return self.params["loop"].trips
        return self.params["length"] if self.name == "scan" else 1

    @property
    def has_effects(self) -> bool:
        """Whether the op must run even if nothing reads its outputs."""
        if self.name == LOOP:
            return any(op.has_effects for op in self.bodies[0].ops)
        return any(map(compat.is_side_effect, self._eqn.effects))

    @property
    def is_custom(self) -> bool:
        """Whether the op comes with the user's own rules, as those of ``custom_vjp`` and ``custom_jvp`` do."""
        return self.name.startswith("custom_")

    @property
    def can_rebuild(self) -> bool:
        """Whether ``rebuild`` replaces the op's bodies.

        A custom derivative is written for its own body, and ``platform_dependent`` lowers each branch for one platform.
        """
        return bool(self.bodies) and not self.is_custom and not self.params.get("branches_platforms")

    @contextlib.contextmanager
    def context(self, scoped: bool = True) -> Iterator[None]:
        """Whatever is traced inside gets this op's source line and, if ``scoped``, its name scope."""
        stack = source_info_util.current_name_stack() + self._origin.name_stack if scoped else None
        with source_info_util.user_context(self._origin.traceback, name_stack=stack):
            yield

    def settings(self) -> contextlib.AbstractContextManager[Any]:
        """The mesh and the other settings under which the op was traced."""
        return self._eqn.ctx.manager

    def apply(self, *args: Any, **params: Any) -> list[Any]:
        """Run the op as traced, bodies and custom derivatives included. ``params`` override its own."""
        with self.context(), self.settings():
            result = compat.bind(self._eqn.primitive, args, self.params | params)
        return list(result) if self._eqn.primitive.multiple_results else [result]

    def apply_untyped(self, *args: Any, **params: Any) -> list[Any]:
        """Run the op under the present mesh, as inside a ``shard_map``, without the layout that its result had."""
        untyped = {key: None for key in ("sharding", "out_sharding") if key in self.params}
        mesh = jax.sharding.get_abstract_mesh()
        with self.context(), self.settings(), jax.sharding.use_abstract_mesh(mesh):
            result = compat.bind(self._eqn.primitive, args, self.params | untyped | params)
        return list(result) if self._eqn.primitive.multiple_results else [result]

    def rebuild(self, args: Sequence[Any], run: Callable[[Graph, list[Any]], Sequence[Any]]) -> list[Any]:
        """Run the op with ``run(body, inputs)`` in place of each body. Values may change shape on the way."""
        if not self.can_rebuild:
            return self.apply(*args)
        calls = [lambda *xs, body=body: list(run(body, list(xs))) for body in self.bodies]
        with self.context():
            return list(REBUILD[self.name](self, list(args), *calls))


def trace(fn: Callable[..., Any], *args: Any) -> tuple[Graph, Any]:
    """The graph of ``fn`` on the leaves of ``args``, and the tree of its results' shapes."""
    closed, shapes = jax.make_jaxpr(fn, return_shape=True)(*args)
    return _graph(closed, 0, None), shapes


def shape_of(value: Value) -> jax.ShapeDtypeStruct:
    """A value to trace on. On Explicit axes, it has lost the layout in its type."""
    return jax.ShapeDtypeStruct(value.shape, value.dtype, weak_type=value.aval.weak_type)


def retraced(graph: Graph, run: Callable[[list[Any]], Sequence[Any]]) -> Graph:
    """The graph of ``run`` on the inputs of ``graph``."""
    return trace(lambda *args: list(run(list(args))), *map(shape_of, graph.inputs))[0]


def _graph(jaxpr: Any, depth: int, caller: Any) -> Graph:
    inputs = [Value(var.aval) for var in getattr(jaxpr, "jaxpr", jaxpr).invars]
    ops: list[Op] = []
    return Graph(inputs, ops, _read(jaxpr, inputs, ops, depth, caller))


def _read(closed: Any, inputs: list[Value], ops: list[Op], depth: int, caller: Any) -> list[Value]:
    """Append the equations of a jaxpr to ``ops``, and return its outputs."""
    if depth > MAX_DEPTH:
        raise LayoutError(f"Calls, loops and branches nest more than {MAX_DEPTH} deep. Remove some levels of jit.")
    jaxpr = getattr(closed, "jaxpr", closed)
    values = dict(zip(jaxpr.invars, inputs, strict=True))
    values |= {v: Value(v.aval, x) for v, x in zip(jaxpr.constvars, getattr(closed, "consts", ()), strict=True)}
    # JAX caches the traces of its own functions, whose lines are then those of the first caller ever.
    borrowed = caller is not None and _JAX_FOLDER in (jaxpr.debug_info.func_src_info or "")

    def value(atom: Any) -> Value:
        return Value(atom.aval, atom.val) if isinstance(atom, core.Literal) else values[atom]

    for eqn in jaxpr.eqns:
        name, operands, origin = eqn.primitive.name, [value(atom) for atom in eqn.invars], eqn.source_info
        if caller is not None:
            own = borrowed and name == "jit" and _JAX_FOLDER not in _function_line(eqn.params["jaxpr"])
            traceback = caller.traceback if borrowed and not own else origin.traceback
            origin = origin.replace(traceback=traceback, name_stack=caller.name_stack + origin.name_stack)
        if name == "jit" and not any(_shardings(eqn.params, "in") + _shardings(eqn.params, "out")):
            results = _read(eqn.params["jaxpr"], operands, ops, depth + 1, origin)
        else:
            results = [Value(var.aval) for var in eqn.outvars]
            ops.append(op := Op(name, eqn.params, operands, results, eqn, origin))
            inside = origin.replace(name_stack=source_info_util.new_name_stack())
            op.bodies = [op.params["body"]] if name == LOOP else [_graph(x, depth + 1, inside) for x in _bodies(op)]
            if op.bodies:
                _connect(op)
        values.update(zip(eqn.outvars, results, strict=True))
    return [value(atom) for atom in jaxpr.outvars]


def _function_line(closed: Any) -> str:
    return closed.jaxpr.debug_info.func_src_info or ""


def graph_of(jaxpr: Any) -> Graph:
    """The graph of a jaxpr that is a primitive's parameter, such as a kernel's body."""
    return _graph(jaxpr, 0, None)


def equations(holder: Any) -> Iterator[tuple[Any, dict[str, Any]]]:
    """The primitive and parameters of every equation, at any depth, in a jaxpr or a tuple of them. Else nothing."""
    if isinstance(holder, tuple | list):
        for member in holder:
            yield from equations(member)
    for eqn in getattr(getattr(holder, "jaxpr", holder), "eqns", ()):
        yield eqn.primitive, eqn.params
        yield from equations(list(eqn.params.values()))


def _shardings(params: dict[str, Any], side: str) -> list[NamedSharding | None]:
    return [s if isinstance(s, NamedSharding) else None for s in params[f"{side}_shardings"]]


def _bodies(op: Op) -> Sequence[Any]:
    if op.name == "cond":
        return op.params["branches"]
    if op.name == "while":
        return op.params["cond_jaxpr"], op.params["body_jaxpr"]
    if op.name in (*_CALLS, "scan", "shard_map"):
        return [op.params["jaxpr" if "jaxpr" in op.params else "call_jaxpr"]]
    return ()


def scan_groups(op: Op) -> tuple[int, int]:
    """How many of a scan's inputs are constants, and how many are carried. Sliced ones have one more dimension."""
    (body,) = op.bodies
    unsliced = sum(len(a.shape) == len(b.shape) for a, b in zip(op.inputs, body.inputs, strict=True))
    carried = sum(len(a.shape) == len(b.shape) for a, b in zip(op.outputs, body.outputs, strict=True))
    return unsliced - carried, carried


def stacked_outputs(op: Op) -> list[Value]:
    """The results of a scan that have one entry for each trip. Any other op has none."""
    return op.outputs[scan_groups(op)[1] :] if op.name == "scan" else []


def scan_options(op: Op) -> dict[str, Any]:
    """The keywords with which ``jax.lax.scan`` makes the same loop."""
    return {key: op.params[key] for key in ("length", "reverse", "unroll")}


def _links(sources: Sequence[Value], targets: Sequence[Value]) -> list[Link]:
    return [Link(a, b, len(b.shape) - len(a.shape)) for a, b in zip(sources, targets, strict=True)]


def _connect(op: Op) -> None:
    body = op.bodies[-1]
    if op.name == "while":
        test, first, count = op.bodies[0], op.params["cond_nconsts"], len(op.outputs)
        start = op.inputs[len(op.inputs) - count :]
        op.entries = _links(op.inputs[:first] + start, test.inputs) + _links(op.inputs[first:], body.inputs)
        op.carries = [x for graph in op.bodies for x in _links(body.outputs, graph.inputs[len(graph.inputs) - count :])]
        op.exits = _links(test.inputs[first:], op.outputs)
        return
    operands = op.inputs[1:] if op.name == "cond" else op.inputs  # a cond's first operand picks the branch
    for branch in op.bodies:
        op.entries += _links(operands, branch.inputs)
        op.exits += _links(branch.outputs, op.outputs)
    if op.name == "scan":
        constants, carried = scan_groups(op)
        op.carries = _links(body.outputs[:carried], body.inputs[constants : constants + carried])
    elif op.name == LOOP:
        op.carries = _links(op.params["loop"].outputs(body.outputs).state, op.params["loop"].inputs(body.inputs).state)


def _scan(op: Op, args: list[Any], body: Callable[..., list[Any]]) -> list[Any]:
    constants, carried = scan_groups(op)

    def step(carry: list[Any], xs: list[Any]) -> tuple[list[Any], list[Any]]:
        results = body(*args[:constants], *carry, *xs)
        return results[:carried], results[carried:]

    start, sliced = args[constants : constants + carried], args[constants + carried :]
    carry, stacked = jax.lax.scan(step, start, sliced, **scan_options(op))
    return carry + stacked


def _while(op: Op, args: list[Any], test: Callable[..., list[Any]], body: Callable[..., list[Any]]) -> list[Any]:
    first = op.params["cond_nconsts"]
    last = first + op.params["body_nconsts"]

    def goes_on(carry: list[Any]) -> Any:
        return test(*args[:first], *carry)[0]

    def step(carry: list[Any]) -> list[Any]:
        return body(*args[first:last], *carry)

    def step_those_running(carry: list[Any]) -> list[Any]:
        running = goes_on(carry)
        masks = (jax.lax.expand_dims(running, range(running.ndim, x.ndim)) for x in carry)
        return list(map(jax.numpy.where, masks, step(carry), carry))

    if op.bodies[0].outputs[0].shape:  # under vmap, each entry of the leading dimensions has a test of its own
        return jax.lax.while_loop(lambda carry: goes_on(carry).any(), step_those_running, args[last:])
    return jax.lax.while_loop(goes_on, step, args[last:])


def _remat(op: Op, args: list[Any], body: Callable[..., list[Any]]) -> list[Any]:
    guard = op.params["prevent_cse"]
    guards = guard if isinstance(guard, tuple) else (guard,) * len(args)
    if not op.params["differentiated"]:
        return jax.checkpoint(body, prevent_cse=any(guards), policy=op.params["policy"])(*args)
    # This is the recomputation itself. A barrier keeps the compiler from merging it with the forward pass.
    held = iter(jax.lax.optimization_barrier([x for x, g in zip(args, guards, strict=True) if g]))
    return body(*(next(held) if g else x for x, g in zip(args, guards, strict=True)))


def _jit(op: Op, args: list[Any], body: Callable[..., list[Any]]) -> list[Any]:
    def placed(values: list[Any], side: str) -> list[Any]:
        return [x if s is None else constrain(x, s) for x, s in zip(values, _shardings(op.params, side), strict=True)]

    return placed(body(*placed(args, "in")), "out")


def _shard_map(op: Op, args: list[Any], body: Callable[..., list[Any]]) -> Sequence[Any]:
    options = {key: op.params[key] for key in ("mesh", "in_specs", "out_specs", "check_vma")}
    return jax.shard_map(lambda *xs: tuple(body(*xs)), axis_names=compat.manual_axes(op.params), **options)(*args)


REBUILD: dict[str, Callable[..., Sequence[Any]]] = {
    **dict.fromkeys(_CALLS, lambda op, args, body: body(*args)),
    "cond": lambda op, args, *branches: jax.lax.switch(args[0], branches, *args[1:]),
    "jit": _jit,
    "checkpoint": _remat,
    "remat2": _remat,
    "scan": _scan,
    "shard_map": _shard_map,
    "while": _while,
}
"""For each op with bodies, how to make it again from its operands and a function for each body."""
