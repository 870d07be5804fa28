"""The one way to flatten a call, whose arguments and results may hold more than arrays.

Arrays, shapes, PRNG keys and refs are traced. Every other leaf is static, and reaches the function as it is: a
string, a flag, an equinox model's activation, a configuration object. Python numbers are static too, unless the
caller asks for them to be traced, so that one compiled program serves every learning rate.
"""

import contextlib
import functools
import inspect
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np

from jaxlayout.errors import LayoutError, listing
from jaxlayout.graph.analysis.changes import handed_through
from jaxlayout.graph.jaxpr import MAX_DEPTH, Graph, Value, trace
from jaxlayout.graph.snapshots import Snapshot
from jaxlayout.interop.nnx import Change, nnx_paths, write_back
from jaxlayout.layout.memory_kinds import host_kind
from jaxlayout.trees import Leaf, Path, is_array, leaves_of, loaded_type, name_of

_T = TypeVar("_T")

Numbers = tuple[type, ...]
"""The types of Python number that are traced."""
FLOATS: Numbers = (float,)
ALL_NUMBERS: Numbers = (bool, int, float, complex)

_CONCRETISATION_ERRORS = (
    jax.errors.ConcretizationTypeError,
    jax.errors.TracerArrayConversionError,
    jax.errors.TracerIntegerConversionError,
)
_MOST_PROGRAMS = 64


@jax.tree_util.register_static
class Static:
    """A tree without its traced leaves. It compares by contents, so it can key a cache or pass through ``jit``."""

    def __init__(self, structure: Any, others: dict[int, Any]) -> None:
        self.structure = structure
        self.others = others
        """The static leaves, by their place among all leaves."""

    @property
    def count(self) -> int:
        """The number of traced leaves."""
        return self.structure.num_leaves - len(self.others)

    def rebuild(self, arrays: Iterable[Any]) -> Any:
        """The tree, with ``arrays`` for its traced leaves."""
        rest = iter(arrays)
        places = range(self.structure.num_leaves)
        return self.structure.unflatten([self.others[i] if i in self.others else next(rest) for i in places])

    def rebuild_traced(self, arrays: Iterable[Any]) -> Any:
        """The same with None for each static leaf, which makes it a tree that ``jit`` takes."""
        return Static(self.structure, dict.fromkeys(self.others)).rebuild(arrays)

    def traced(self, leaves: Iterable[_T]) -> list[_T]:
        """Of one item for each leaf of the tree, those for the traced leaves."""
        return [leaf for i, leaf in enumerate(leaves) if i not in self.others]

    @functools.cached_property
    def snapshot(self) -> Snapshot:
        """The contents, as they were when this was first read."""
        return Snapshot((self.structure, self.others))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Static) and self.snapshot == other.snapshot

    def __hash__(self) -> int:
        return hash(self.snapshot)


def is_traced(leaf: Any) -> bool:
    if isinstance(leaf, np.ndarray | np.generic):
        return leaf.dtype.kind not in "OSUMm"  # objects, text and dates
    return is_array(leaf) and not isinstance(leaf, type)  # np.float32 has a shape and a dtype too


def is_trainable(x: Any) -> bool:
    return is_traced(x) and jax.dtypes.issubdtype(x.dtype, np.inexact)


def flatten(tree: Any, numbers: Numbers = ()) -> tuple[list[Any], Static]:
    """The traced leaves of ``tree``, and the rest. Numbers in an equinox module are settings, and always static."""
    leaves, structure = jax.tree.flatten(tree)
    traced = list(map(is_traced, leaves))
    if any(type(leaf) in numbers for leaf in leaves):
        module, place = loaded_type("equinox", "Module"), 0
        for node in jax.tree.leaves(tree, is_leaf=lambda x: isinstance(x, module)):
            if type(node) in numbers:
                traced[place] = True
            place += len(jax.tree.leaves(node))
    static = Static(structure, {i: leaf for i, leaf in enumerate(leaves) if not traced[i]})
    return static.traced(leaves), static


def with_numbers_traced(attempt: Callable[[Numbers], _T], tree: Any, numbers: Numbers = FLOATS) -> _T:
    """``attempt(numbers)``, or with fewer kinds of number traced if the function needs their values, as ``if`` does."""
    present = {type(leaf) for leaf in jax.tree.leaves(tree)}
    for kinds in dict.fromkeys((numbers, FLOATS)):
        try:
            return attempt(kinds)
        except (TypeError, ValueError, IndexError) as error:
            if present.isdisjoint(kinds) or not _needs_a_value(error):
                raise
    return attempt(())


def _needs_a_value(error: Exception) -> bool:
    """Whether a tracer stood where a number must. For a shape, a slice or a static argument, only the message tells."""
    is_about_a_tracer = re.search(r"Tracer|Traced<|static start/stop/step", str(error))
    return isinstance(error, _CONCRETISATION_ERRORS) or bool(is_about_a_tracer)


def jit_over_arrays(fn: Callable[..., Any]) -> Callable[..., Any]:
    """``jax.jit(fn)`` for any arguments and results. It compiles again whenever a static leaf's contents change."""
    programs: dict[Static, _Program] = {}

    def call(*args: Any, **kwargs: Any) -> Any:
        def attempt(numbers: Numbers) -> Any:
            arrays, static = flatten((args, kwargs), numbers)
            program = programs.pop(static, None) or _Program(fn)
            program.static, program.was_traced = static, False
            outputs, rest = program.jitted(arrays)
            # What fn itself changes while it is traced, such as a count of its calls, is no reason to trace it again.
            programs[Static(static.structure, static.others) if program.was_traced else static] = program
            if len(programs) > _MOST_PROGRAMS:
                del programs[next(iter(programs))]
            return rest.rebuild(outputs)

        return with_numbers_traced(attempt, (args, kwargs))

    return call


class _Program:
    """A function, jitted for one set of static arguments."""

    static: Static
    was_traced: bool

    def __init__(self, fn: Callable[..., Any]) -> None:
        def compiled(arrays: list[Any]) -> tuple[list[Any], Static]:
            self.was_traced = True
            args, kwargs = self.static.rebuild(arrays)
            return flatten(fn(*args, **kwargs))

        self.jitted = jax.jit(compiled)


@dataclass(frozen=True)
class Call:
    """A function, traced on one set of arguments."""

    graph: Graph
    """Its inputs are the traced arguments. Its outputs are the traced results, then what ``changes`` puts in place."""
    leaves: list[Leaf]
    """The graph's inputs as they were given. Each path starts with its argument's name."""
    static: Static
    """The rest of ``(args, kwargs)``."""
    static_results: Static
    changes: list[Change]
    """What the function changed in the nnx objects among its arguments."""
    results: Callable[[Sequence[Any], Any], Any]
    """Rebuilds the function's result from values for the outputs, and makes the changes in ``(args, kwargs)``."""

    @property
    def arrays(self) -> list[Any]:
        return [leaf.value for leaf in self.leaves]

    def require_pure(self, remedy: str) -> None:
        """Refuse a function that changes nnx objects in place and does not return them."""
        if lost := [change.name for change in self.changes if not change.returned]:
            raise LayoutError(f"The function changes {listing(lost)} in place, and that would be lost. {remedy}")


class _Outcome(NamedTuple):
    """What one run of a function left behind. Paths start at the pair ``(args, kwargs)``."""

    results: list[Any]
    static_results: Static
    assigned: dict[Path, Any]
    """The leaves of the arguments that the function replaced or added."""
    returned: set[Path]
    """Those that are among its results too."""
    in_nnx: set[Path]

    @property
    def assigned_arrays(self) -> dict[Path, Any]:
        return {path: x for path, x in self.assigned.items() if is_traced(x)}

    @property
    def outputs(self) -> list[Any]:
        return [*self.results, *self.assigned_arrays.values()]


def require_callable(fn: Any) -> None:
    if not callable(fn):
        raise LayoutError(f"fn must be a function, not {type(fn).__name__}. Pass the function itself, uncalled.")


def trace_call(
    fn: Callable[..., Any],
    args: Sequence[Any],
    kwargs: dict[str, Any],
    numbers: Numbers = (),
    *,
    returned_numbers: Numbers = (),
) -> Call:
    """Trace ``fn`` on its arrays, and on the Python numbers of the types in ``numbers``. Nothing is cached.

    Results of the types in ``returned_numbers`` become arrays.
    """
    arguments = tuple(args), kwargs
    arrays, static = flatten(arguments, numbers)
    outcomes = []

    def observed(*values: Any) -> list[Any]:
        outcomes.append(_run(fn, static.rebuild(values), returned_numbers))
        return outcomes[0].outputs

    try:
        graph, _ = trace(observed, *arrays)
    except RecursionError:  # Python's own limit may come before the walker's
        raise LayoutError(f"Calls nest too far to trace; at most {MAX_DEPTH} deep is followed. Remove some.") from None
    outcome = outcomes.pop()
    count, static_results = len(outcome.results), outcome.static_results
    leaves, names = static.traced(leaves_of(arguments)), argument_names(fn, len(args))

    old = {leaf.path: value for leaf, value in zip(leaves, graph.inputs, strict=True)}
    new = dict(zip(outcome.assigned_arrays, graph.outputs[count:], strict=True))
    unchanged = handed_through(graph, [(old.get(path), value) for path, value in new.items()])
    changed = [path for path, same in zip(new, unchanged, strict=True) if not same]
    graph.outputs[count:] = [new[path] for path in changed]
    settings = {path: x for path, x in outcome.assigned.items() if path not in new}
    changes = [
        Change(path, name_of(_named(path, names)), path in outcome.returned)
        for path in (*changed, *settings)
        if path in outcome.in_nnx
    ]

    def results(values: Sequence[Any], caller: Any) -> Any:
        contents = dict(zip(changed, values[count:], strict=True)) | settings
        write_back(caller, {change: contents[change.path] for change in changes})
        return static_results.rebuild(values[:count])

    named = [leaf._replace(path=_named(leaf.path, names)) for leaf in leaves]
    return Call(graph, named, static, static_results, changes, results)


def host_results(
    fn: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any], numbers: Numbers, outputs: Sequence[Value]
) -> list[str | None]:
    """The kind of host memory that each result belongs in, or None for the device's own.

    ``outputs`` come from a trace with every argument in device memory, so they show only what ``fn`` itself moves to
    the host. JAX also leaves there what is computed from host arrays alone, which takes a second trace to see.
    """
    if any(map(host_kind, flatten((args, kwargs))[0])):
        # JAX refuses to combine arrays from two memories. The caller brings them all to the device.
        with contextlib.suppress(ValueError):
            graph = trace_call(fn, args, kwargs, numbers, returned_numbers=numbers).graph
            if len(graph.outputs) == len(outputs):
                outputs = graph.outputs
    return [host_kind(value.aval) for value in outputs]


def _run(fn: Callable[..., Any], arguments: Any, numbers: Numbers) -> _Outcome:
    before = {leaf.path: leaf.value for leaf in leaves_of(arguments)}
    args, kwargs = arguments
    result = fn(*args, **kwargs)
    assigned = {leaf.path: leaf.value for leaf in leaves_of(arguments) if before.get(leaf.path) is not leaf.value}
    result_ids = set(map(id, jax.tree.leaves(result)))
    returned = {path for path, x in assigned.items() if id(x) in result_ids}
    return _Outcome(*flatten(result, numbers), assigned, returned, nnx_paths(arguments))


def named_leaves(fn: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> list[Leaf]:
    """Every leaf of a call, static ones included. The first entry of each path is its argument's name."""
    names = argument_names(fn, len(args))
    return [leaf._replace(path=_named(leaf.path, names)) for leaf in leaves_of((tuple(args), kwargs))]


def argument_names(fn: Callable[..., Any], count: int) -> list[str]:
    """The names of the first ``count`` positional arguments. The members of ``*args`` are ``args/0`` and so on."""
    try:
        parameters = list(inspect.signature(fn).parameters.values())
    except ValueError:  # some built-in functions have no signature
        parameters = []
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    rest = next((p.name for p in parameters if p.kind == p.VAR_POSITIONAL), "args")
    return [*names, *(f"{rest}/{i}" for i in range(count))][:count]


def _named(path: Path, names: Sequence[str]) -> Path:
    """A path from the pair ``(args, kwargs)``, as one from its argument's name."""
    is_positional = path[0] == "0"
    return (names[int(path[1])], *path[2:]) if is_positional else path[1:]
