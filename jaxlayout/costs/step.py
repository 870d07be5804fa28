"""A call as the compiler sees it, with the name, place and donation of each array."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
from jax.sharding import Mesh, NamedSharding

from jaxlayout import compat
from jaxlayout.checks.api import Finding, check
from jaxlayout.costs import stand_ins
from jaxlayout.costs.hlo.module import Module
from jaxlayout.display.leaves import Placed, place
from jaxlayout.errors import LayoutError
from jaxlayout.graph import primitives
from jaxlayout.graph.analysis.constraints import stated_constraints
from jaxlayout.graph.calls import flatten, is_traced, named_leaves, require_callable, trace_call
from jaxlayout.graph.jaxpr import Graph
from jaxlayout.graph.refs import is_ref, require_none_closed_over
from jaxlayout.graph.walk import walk
from jaxlayout.hardware.tracing import is_compile_only, traced_for
from jaxlayout.layout.memory_kinds import host_kind
from jaxlayout.trees import Leaf, Path, known_sharding, leaves_of

WITHOUT_REFS = (
    "JAX does not tell where the arrays of such a program lie. Report on a function that takes the ref's array, "
    "calls jax.new_ref on it and returns the final contents, with that argument donated."
)


class Input(NamedTuple):
    placed: Placed
    donated: bool
    given: bool
    """Whether the caller chose its sharding."""
    number: int | None
    """Its place among the compiled program's parameters; None if the program never reads it."""

    @property
    def argument(self) -> str:
        """The name of the argument that holds it. The members of ``*args`` are arguments of their own."""
        return self.placed.path[0]


class ReportedStep:
    """What a report needs to know of a step, besides its compiled program."""

    name: str
    leaves: list[Leaf]
    """The arrays among the arguments."""
    args_info: Any
    results: Sequence[Any]
    """Each has a shape and a dtype."""
    graph: Graph | None = None
    findings: Sequence[Finding] = ()
    own_shardings: Sequence[Any]
    """Each array's sharding as the caller gave it: in ``in_shardings``, on the array, or None."""
    shardings: Sequence[NamedSharding] = ()
    """Every sharding that the caller wrote, the arguments' first."""
    hides_in_shardings = False
    gaps: Sequence[str] = ()
    """What could not be seen."""

    @property
    def changes_memory_space(self) -> bool:
        """Whether it moves an array between the host's memory and the device's."""
        return self.graph is not None and any(primitives.changes_memory_space(op) for op, _ in walk(self.graph))

    def inputs(self, compiled: Any | None) -> list[Input]:
        """The arrays among the arguments, placed as ``compiled`` takes them, or without it as they were given."""
        infos = jax.tree.leaves(self.args_info)
        chosen = [True] * len(infos) if compiled is None else _input_shardings(compiled)
        numbers = {index: number for number, index in enumerate(i for i, s in enumerate(chosen) if s is not None)}
        found, slots = [], iter(enumerate(infos))
        for leaf, own in zip(self.leaves, self.own_shardings, strict=True):
            # jit also takes Python numbers, which are passed over here.
            index, info = next((i, info) for i, info in slots if _stands_for(info, leaf.value))
            array = leaf.value if info.shape != tuple(leaf.value.shape) else info
            taken = chosen[index]
            usable = isinstance(taken, NamedSharding) or getattr(taken, "is_fully_replicated", False)
            sharding = taken if usable and (own is None or host_kind(taken)) else own
            given = own is not None or self.hides_in_shardings
            found.append(Input(place(leaf.path, array, sharding), info.donated, given, numbers.get(index)))
        return found


class CompiledStep(ReportedStep):
    """A step that came compiled. Its arguments have the names that the compiler kept."""

    hides_in_shardings = True

    def __init__(self, compiled: Any, module: Module) -> None:
        self.name, self.args_info = module.name.removeprefix("jit_"), compiled.args_info
        self.results = jax.tree.leaves(compiled.out_info)
        leaves = leaves_of(compiled.args_info)
        names = _argument_names(leaves, _input_shardings(compiled), module)
        self.leaves = [leaf._replace(path=(names[leaf.path[:2]], *leaf.path[2:])) for leaf in leaves]
        self.own_shardings = [None] * len(leaves)


class LoweredStep(ReportedStep):
    """A function and its arguments, traced as they would be on the devices that they are compiled for."""

    def __init__(self, fn: Callable[..., Any], args: Sequence[Any]) -> None:
        require_callable(fn)
        keywords: dict[str, Any] = {}
        while isinstance(fn, functools.partial):  # which would hide a jit's donations and shardings
            args, keywords = (*fn.args, *args), fn.keywords | keywords
            fn = fn.func
        fn = getattr(fn, "_jitted", fn)  # what `Plan.jit` returns only places its arguments for a jit
        self.name = getattr(fn, "__name__", type(fn).__name__)
        self.leaves = [leaf for leaf in named_leaves(fn, args, {}) if is_traced(leaf.value)]
        _check(self.leaves)
        if hasattr(fn, "lower") and not isinstance(fn, compat.JITTED):
            self.gaps = [
                f"{self.name} is not a plain jax.jit, so any donations of its own are not seen. "
                "To count them, return the changed objects from the plain step and pass that to jax.jit."
            ]
        target = _devices([known_sharding(leaf.value) for leaf in self.leaves]) or compat.context_devices()
        with traced_for(target):
            self._trace(fn, args, keywords)
        # The devices may be named only by the function itself, as in out_shardings.
        if not target and (late := _devices(self.shardings)) and is_compile_only(late[0]):
            with traced_for(late):
                self._trace(fn, args, keywords)

    def _trace(self, fn: Any, args: Sequence[Any], keywords: dict[str, Any]) -> None:
        if isinstance(fn, compat.JITTED):
            self.lowered = stand_ins.lower(fn, *args, **keywords)
            call = functools.wraps(fn)(lambda *xs: fn(*xs, **keywords))
        else:
            jitted = _over_arrays(fn, args, keywords)
            self.lowered = stand_ins.lower(jitted, *_arrays(args))
            call = functools.wraps(fn, updated=())(lambda *xs: jitted(*_arrays(xs)))
        try:
            graph = trace_call(call, args, {}).graph
        except ValueError as error:
            if compat.is_nested_ref_error(error):
                raise LayoutError(f"The step closes over a ref. {WITHOUT_REFS}") from error
            if not compat.is_nested_options_error(error):
                raise
            call = functools.wraps(fn)(lambda *xs: fn.__wrapped__(*xs, **keywords))
            graph, self.hides_in_shardings = trace_call(call, args, {}).graph, True
        require_none_closed_over(graph, WITHOUT_REFS)
        self.graph, self.results, self.args_info = graph, graph.outputs, self.lowered.args_info
        self.findings = check(call, *args)
        stated = {value: constraint.sharding for value, (_, constraint) in stated_constraints(graph).items()}
        entries = [link for op in graph.ops if op.name == "jit" for link in op.entries]
        in_shardings = {link.source: stated.get(link.target) for link in entries}
        pairs = zip(graph.inputs, self.leaves, strict=True)
        self.own_shardings = [known_sharding(leaf.value) or in_shardings.get(value) for value, leaf in pairs]
        self.shardings = [sharding for sharding in (*self.own_shardings, *stated.values()) if sharding]


def _stands_for(info: Any, array: Any) -> bool:
    """Whether an ``ArgInfo`` may be an array's. JAX may pass an unreduced one with leading dimensions for its terms."""
    shape, sharding = tuple(array.shape), known_sharding(array)
    leading = len(info.shape) - len(shape) if sharding and sharding.spec.unreduced else 0
    return info.shape[leading:] == shape


def _argument_names(leaves: Sequence[Leaf], shardings: Sequence[Any], module: Module) -> dict[Path, str]:
    """By the start of a leaf's path, which is "0" and a position, or "1" and a keyword."""
    numbered = {x.path[:2]: f"args/{x.path[1]}" if x.path[0] == "0" else x.path[1] for x in leaves}
    names = dict(numbered)
    read = [leaf for leaf, sharding in zip(leaves, shardings, strict=True) if sharding is not None]
    parameters = {int(x.arguments): x for x in module.entry.instructions.values() if x.opcode == "parameter"}
    for number, leaf in enumerate(read if len(read) == len(parameters) else ()):
        names[leaf.path[:2]] = parameters[number].find(r'op_name="(\w+)') or names[leaf.path[:2]]
    return names if len(set(names.values())) == len(names) else numbered


def _input_shardings(compiled: Any) -> list[Any]:
    """One for each leaf of the arguments; None where the program never reads it."""
    structure: Any = jax.tree.structure(compiled.args_info)
    return structure.flatten_up_to(compiled.input_shardings)


def _devices(shardings: Sequence[NamedSharding | None]) -> list[Any]:
    """Those of the first mesh that has any."""
    meshes = (sharding.mesh for sharding in shardings if sharding and isinstance(sharding.mesh, Mesh))
    mesh = next(meshes, None)
    return list(mesh.devices.flat) if mesh else []


def _check(leaves: Sequence[Leaf]) -> None:
    meshes = {}
    for leaf in leaves:
        if isinstance(leaf.value, jax.core.Tracer):
            raise LayoutError(f"{leaf.name} is being traced. Call report outside jit, on arrays or ShapeDtypeStructs.")
        if is_ref(leaf.value):
            raise LayoutError(f"{leaf.name} is a ref. {WITHOUT_REFS}")
        if sharding := known_sharding(leaf.value):
            place(leaf.path, leaf.value, sharding)  # refuses a spec that does not fit
            meshes[leaf.name] = sharding.mesh
    if meshes and jax.sharding.get_abstract_mesh().empty and not any(isinstance(m, Mesh) for m in meshes.values()):
        raise LayoutError(
            f"{next(iter(meshes))} lies on an AbstractMesh, which has no devices to compile for. "
            'Use make_mesh(axes), or make_mesh(axes, topology="v5e:4x4") for hardware that is not here.'
        )


def _arrays(tree: Any) -> list[Any]:
    return flatten(tree)[0]


def _over_arrays(fn: Callable[..., Any], args: Sequence[Any], keywords: dict[str, Any]) -> Any:
    """``fn`` jitted over its arrays alone. Numbers, flags and an equinox model's functions are constants."""
    _, static = flatten(tuple(args))

    def step(*arrays: Any) -> list[Any]:
        traced = static.rebuild(arrays)
        results = _arrays(fn(*traced, **keywords))
        # An nnx step updates its arguments in place. Were those not results, the update would be dropped as dead.
        known = set(map(id, (*arrays, *results)))
        return results + [x for x in _arrays(traced) if id(x) not in known]

    return jax.jit(step)
