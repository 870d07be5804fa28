"""Finding inputs that nothing uses, and shared parameters whose users disagree about their layout."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding

from jaxlayout import compat
from jaxlayout.checks.uses import Request, Use, uses
from jaxlayout.errors import LayoutError, integer, listing
from jaxlayout.graph.analysis.constraints import stated_constraints
from jaxlayout.graph.analysis.live import dead_forward_results, live_values, phases
from jaxlayout.graph.calls import require_callable, trace_call
from jaxlayout.graph.jaxpr import Graph, Op, Value
from jaxlayout.graph.walk import downstream, walk
from jaxlayout.layout.constraints import Constraint, bytes_between, completed, constraint_of, disagree
from jaxlayout.layout.memory_kinds import host_kind, with_kind
from jaxlayout.layout.specs import AnyMesh, spec_of
from jaxlayout.trees import Leaf, bytes_of, known_sharding


@dataclass(frozen=True)
class Finding:
    """One fault that ``check`` found. It prints as its message."""

    kind: Literal["unused", "conflict"]
    path: str
    """The argument's name and the leaf's path in it, such as ``params/embed/table``."""
    message: str
    lines: tuple[str, ...]
    """The users that disagree, or the dead code that reads an unused input, as ``file:line:column (function)``."""
    nbytes: int
    """What the busiest device receives to convert between the layouts once, or holds of an unused input."""
    sharding: NamedSharding | None
    """The suggested sharding, or None to leave the input as it is."""

    def __str__(self) -> str:
        return self.message


def check(
    fn: Callable[..., Any],
    *args: Any,
    strict: bool = False,
    full_batch: bool = False,
    accumulate: int = 1,
    stages: int = 1,
) -> list[Finding]:
    """The unused inputs of ``fn``, and the shared ones whose users ask for different layouts. Nothing is compiled.

    ``args`` hold arrays or ``ShapeDtypeStruct``s. ``strict`` raises a ``LayoutError`` if there is a conflict.
    With ``full_batch`` (every device is given all the data) or ``accumulate`` above 1, no sharding is suggested for an
    unused input. With more than one pipeline stage in ``stages``, users need only agree on the shape of a slice.

    >>> params = {"used": jax.numpy.ones(8), "forgotten": jax.numpy.ones(8)}
    >>> [(f.kind, f.path) for f in check(lambda params: params["used"].sum(), params)]
    [('unused', 'params/forgotten')]
    """
    require_callable(fn)
    leave_alone = integer(accumulate, "accumulate", 1) > 1 or full_batch
    pipelined = integer(stages, "stages", 1) > 1
    call = trace_call(fn, args, {})
    graph, leaves = call.graph, call.leaves
    stated = stated_constraints(graph)
    stored = {
        value: constraint_of(sharding.mesh, sharding.spec, len(value.shape))
        for value, leaf in zip(graph.inputs, leaves, strict=True)
        if (sharding := known_sharding(leaf.value))
    }
    if [op.name for op in graph.ops] == ["jit"]:
        stored |= {link.source: stated[link.target][1] for link in graph.ops[0].entries if link.target in stated}
    meshes = [constraint.mesh for constraint in (*stored.values(), *(constraint for _, constraint in stated.values()))]
    phase = phases(graph)
    live = live_values(graph, dead_forward_results(phase, live_values(graph)))
    users, placeholders = uses(graph, stored, live, phase), _placeholders(args)
    # An input that merely meets one with contrary constraints is pulled both ways too. Only the cause is reported.
    causes = {x for x, found in users.items() if _at_odds([u for u in found if u.stated], stored.get(x), pipelined)}

    findings = []
    for value, leaf in zip(graph.inputs, leaves, strict=True):
        if value in live:
            own = [use for use in users.get(value, []) if use.stated or causes.isdisjoint(use.partners)]
            if odd := _at_odds(own, stored.get(value), pipelined):
                findings.append(_conflict(leaf, value, odd, stored.get(value), meshes))
        elif value.nbytes and id(leaf.value) not in placeholders:
            default = None if leave_alone else _default(value, stored.get(value), meshes)
            default = default and with_kind(default, host_kind(leaf.value))
            findings.append(_unused(leaf.name, value, _dead_readers(graph, value), stored.get(value), default))
    if strict and (conflicts := [finding.message for finding in findings if finding.kind == "conflict"]):
        raise LayoutError("\n".join(conflicts))
    return findings


def _placeholders(args: Sequence[Any]) -> set[int]:
    """The single numbers in optax states. Optimizers keep some that they never read, as AdaFactor does."""
    states = list(filter(compat.is_optax_state, jax.tree.leaves(args, is_leaf=compat.is_optax_state)))
    return {id(leaf) for leaf in jax.tree.leaves(states) if math.prod(np.shape(leaf)) == 1}


def _dead_readers(graph: Graph, value: Value) -> tuple[str, ...]:
    aliases = downstream(graph, [value], lambda op: False)
    readers = [op for op, _ in walk(graph) if not op.bodies and not aliases.isdisjoint(op.inputs)]
    return tuple(dict.fromkeys(op.source for op in readers))


def _concrete(mesh: AnyMesh, meshes: Sequence[AnyMesh]) -> AnyMesh:
    """A mesh of devices in place of an abstract one, where the program has one of that shape."""
    return next((m for m in (mesh, *meshes) if isinstance(m, Mesh) and m.shape_tuple == mesh.shape_tuple), mesh)


def _default(value: Value, stored: Constraint | None, meshes: Sequence[AnyMesh]) -> NamedSharding | None:
    """The layout of data: dimension 0 split over all devices."""
    known = [stored.mesh] if stored else meshes
    mesh = known[0] if known else Mesh(np.array(jax.devices()), ("data",))
    if not value.shape or value.shape[0] % mesh.size:
        return None
    return NamedSharding(_concrete(mesh, meshes), spec_of([mesh.axis_names]))


def _unused(
    path: str, value: Value, lines: tuple[str, ...], stored: Constraint | None, default: NamedSharding | None
) -> Finding:
    held = bytes_of(stored.slice_shape(value.shape) if stored else value.shape, value.dtype)
    reason = f"it is read only at {listing(lines)}, which no result depends on" if lines else "nothing reads it"
    remedy = f"Remove it, or shard it as {_text(default)}." if default else "Remove it."
    message = f"{path} is unused: {reason}. It takes {held:,} bytes on a device.\n{remedy}"
    return Finding("unused", path, message, lines, held, default)


def _at_odds(
    found: Sequence[Use], stored: Constraint | None, pipelined: bool
) -> list[tuple[Constraint, Op, Op | None]]:
    """The constraints that disagree with another one, each with the op that makes it and the user that it is for."""
    # Users behind one constraint agree on it, but their other operands may still pull different ways.
    groups: dict[Request | None, list[tuple[Request, Op | None]]] = {
        None: [(request, use.user) for use in found if (request := use.stated or use.implied)]
    }
    for use in found:
        if use.stated and use.implied:
            groups.setdefault(use.stated, []).append((use.implied, use.user))
    odd = []
    for group in groups.values():
        pairs = itertools.combinations(dict.fromkeys(request.constraint for request, _ in group), 2)
        constraints = {constraint for a, b in pairs if disagree(a, b, stored, pipelined) for constraint in (a, b)}
        odd += [(request.constraint, request.op, user) for request, user in group if request.constraint in constraints]
    return odd


def _conflict(
    leaf: Leaf,
    value: Value,
    odd: Sequence[tuple[Constraint, Op, Op | None]],
    stored: Constraint | None,
    meshes: Sequence[AnyMesh],
) -> Finding:
    asked: dict[Constraint, list[tuple[Op, Op]]] = {}
    for constraint, op, user in odd:
        layout = completed(constraint._replace(mesh=_concrete(constraint.mesh, meshes)), stored)
        asked.setdefault(layout, []).append((op, user or op))
    best = max(asked, key=lambda x: (x == stored, len(asked[x]), -math.prod(x.slice_shape(value.shape))))
    lines = {layout: _lines(pairs) for layout, pairs in asked.items()}
    # A parameter goes one way and its gradient the other, so the dearer direction counts.
    moved = sum(
        max(bytes_between(a, b, value.shape, value.dtype) for a, b in ((best, layout), (layout, best)))
        for layout in lines
    )
    named = len({layout.mesh for layout in lines}) > 1
    rows = [
        f"  {_text(layout.sharding, named)}, slices of {layout.slice_shape(value.shape)}, at {listing(sources)}"
        for layout, sources in lines.items()
    ]
    message = "\n".join(
        [
            f"{leaf.name} has a conflict: its users ask for different layouts.",
            *rows,
            f"Converting it or its gradient moves {moved:,} bytes to a device at every step. "
            f"Use {_text(best.sharding, named)} for all of them.",
        ]
    )
    sources = tuple(dict.fromkeys(source for group in lines.values() for source in group))
    return Finding("conflict", leaf.name, message, sources, moved, with_kind(best.sharding, host_kind(leaf.value)))


def _lines(pairs: Sequence[tuple[Op, Op]]) -> list[str]:
    """The lines of constraints and of their users. A constraint alone may lie in a helper that every user calls."""
    lines: dict[str, str] = {}
    for line in (op.source for op in itertools.chain(*pairs)):
        lines.setdefault(line.rpartition(":")[0], line)
    return list(lines.values())


def _text(sharding: NamedSharding, with_mesh: bool = False) -> str:
    text, mesh = f"P({', '.join(map(repr, sharding.spec))})", sharding.mesh
    if with_mesh:
        devices = f" of devices {listing([str(i) for i in mesh.device_ids.flat], 8)}" if isinstance(mesh, Mesh) else ""
        text += f" on {dict(mesh.shape)}{devices}"
    return text
