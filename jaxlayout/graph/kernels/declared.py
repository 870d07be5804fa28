"""``kernel``: a function of arrays as one op, whose rule the user declares.

The op holds the Python function, and calls it on whatever shapes it is given. So a pass resizes it by applying it to
shorter operands. Its derivative and its ``vmap`` are more such ops, with signatures that follow from its own.
"""

import dataclasses
import functools
import math
import numbers
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir
from jax.sharding import PartitionSpec

from jaxlayout import compat
from jaxlayout.errors import LayoutError, brief
from jaxlayout.graph.analysis.arithmetic import graph_flops
from jaxlayout.graph.factors import Groups, Rule, Shapes, build
from jaxlayout.graph.jaxpr import Op, equations, trace
from jaxlayout.graph.kernels.signatures import Names, Signature
from jaxlayout.graph.rules import register
from jaxlayout.graph.subgraphs import pruned
from jaxlayout.layout.specs import explicit_axes

KERNEL = "declared_kernel"
_BACKWARD_PASS = 3
"""A gradient's arithmetic over the function's: the function again, and two products for each of its own."""


def kernel(
    fn: Callable[..., Any], signature: str, flops: float | Callable[..., float] | None = None
) -> Callable[..., Any]:
    """Declare which dimensions a function of arrays treats apart.

    The result computes what ``fn`` does. Inside jaxlayout's transformations, ``fn`` is called on one device's piece of
    one micro-batch, so the model needs no mesh and no ``shard_map``. The declaration is trusted: a wrong one gives
    wrong numbers. The backward pass keeps only the operands, and runs again what it needs of ``fn``.

    >>> import jax.numpy as jnp, jaxlayout as jl
    >>> sort_rows = jl.kernel(jnp.sort, "rows _ -> rows _")
    >>> sort_rows(jnp.array([[2, 1], [0, 5]])).tolist()
    [[1, 2], [0, 5]]

    Args:
        fn: Takes arrays, or trees of them, and returns the same. Keywords are passed on, and must not be traced.
        signature: One word for each dimension of each operand and result, as in ``"b t _, ... -> b t _"``. A name may
            be split over devices or cut into pieces. ``_`` stays whole, and ``...`` stands for the remaining ones, all
            whole. An operand that lacks a name is shared by all pieces, and a result that lacks it is their sum.
        flops: The arithmetic of one call: a number, or a function of the operands' shapes. By default, that of the
            matmuls and kernels that ``fn`` is seen to run.
    """
    if not callable(fn):
        raise LayoutError(f"fn must be a function of arrays, not {brief(fn)}.")
    if not (flops is None or callable(flops) or (isinstance(flops, numbers.Real) and 0 <= float(flops) < math.inf)):
        raise LayoutError(f"flops must be a number of at least 0, or a function of the shapes, not {brief(flops)}.")
    words, name = Signature.parsed(signature), getattr(fn, "__name__", "kernel")

    @functools.wraps(fn, updated=())
    def declared(*args: Any, **keywords: Any) -> Any:
        leaves, tree = jax.tree.flatten(args)
        for x in leaves:
            if not (hasattr(x, "dtype") or isinstance(x, numbers.Number)):
                raise LayoutError(f"The operands of {name} must be arrays, not {brief(x)}. Pass that by keyword.")
        shapes = [jnp.shape(x) for x in leaves]
        operands = words.names("operand", shapes)
        words.require_one_size_each(operands, shapes)

        def whole(*xs: Any) -> Any:
            return fn(*jax.tree.unflatten(tree, xs), **keywords)

        with jax.sharding.use_abstract_mesh(_untyped_mesh()):
            jaxpr, made = jax.make_jaxpr(whole, return_shape=True)(*map(_untyped, leaves))
        if any(isinstance(x, jax.core.Tracer) for x in jaxpr.consts):
            raise LayoutError(f"{name} closes over a traced array, or has one as a keyword. Pass it as an operand.")
        inside = {primitive.name for primitive, _ in equations(jaxpr)}
        if "shard_map" in inside:
            raise LayoutError(
                f"{name} has a shard_map, but a kernel is given one device's piece. Declare the function inside the "
                "shard_map in its place, or leave out jaxlayout.kernel, since a shard_map is read as it is."
            )
        made_shapes = [x.shape for x in jax.tree.leaves(made)]
        results = words.names("result", made_shapes)
        words.require_one_size_each(operands + results, shapes + made_shapes)

        def on_piece(*xs: Any) -> list[Any]:
            try:
                found = jax.tree.leaves(whole(*xs))
            except (TypeError, ValueError) as error:
                raise LayoutError(
                    f"{name} fails on a piece of its operands, with shapes {[jnp.shape(x) for x in xs]}. Have it read "
                    f'the sizes of named dimensions from its operands, or write "_" for them in "{signature}": {error}'
                ) from error
            words.require_whole(results, made_shapes, [jnp.shape(x) for x in found])
            return found

        count, is_plain = _counter(flops, operands, shapes), "custom_vjp_call" not in inside
        declaration = Declaration(name, on_piece, operands, results, count, has_linear_gradient=is_plain)
        return jax.tree.unflatten(jax.tree.structure(made), _call(declaration, *leaves))

    return declared


@dataclass(frozen=True, eq=False, repr=False)
class Declaration:
    name: str
    fn: Callable[..., Sequence[Any]]
    operands: tuple[Names, ...]
    results: tuple[Names, ...]
    flops: Callable[[Shapes], float] | None
    has_linear_gradient: bool = False
    """Whether its gradient is surely linear in the cotangents. A ``custom_vjp`` may clip them, or add to them."""
    linear: Groups = ()

    def __repr__(self) -> str:
        return f"{self.name}: {self.operands} -> {self.results}"

    @functools.cached_property
    def run(self) -> Callable[..., Sequence[Any]]:
        """``fn``, traced once for each shape. On Explicit axes it sees no layouts, and a result has its names'."""
        jitted = jax.jit(self.fn)

        def run(*xs: Any) -> Sequence[Any]:
            types = [jax.typeof(x).sharding for x in xs]
            axes = max((explicit_axes(sharding.mesh) for sharding in types), key=len, default=())
            if not axes:
                return jitted(*xs)
            splits = _by_name(self.operands, [compat.partitions(sharding.spec) for sharding in types])
            layouts = [PartitionSpec(*map(splits.get, names)) for names in self.results]
            return jax.sharding.auto_axes(jitted, axes=axes, out_sharding=layouts)(*xs)

        return run


def _by_name(operands: Sequence[Names], facts: Sequence[Sequence[Any]]) -> dict[str | None, Any]:
    """For each name, what is known of a dimension that has it."""
    pairs = (pair for names, own in zip(operands, facts, strict=True) for pair in zip(names, own, strict=False))
    return {name: fact for name, fact in pairs if name is not None and fact is not None}


def _untyped_mesh() -> Any:
    mesh = jax.sharding.get_abstract_mesh()
    axes = explicit_axes(mesh)
    return mesh.update_axis_types(dict.fromkeys(axes, jax.sharding.AxisType.Auto)) if axes else mesh


def _untyped(x: Any) -> Any:
    aval = jax.typeof(x)
    is_typed = explicit_axes(aval.sharding.mesh)
    return jax.ShapeDtypeStruct(aval.shape, aval.dtype, weak_type=aval.weak_type) if is_typed else aval


def _counter(flops: Any, operands: Sequence[Names], whole: Shapes) -> Callable[[Shapes], float] | None:
    """The user's ``flops`` for any piece. A number is shared out evenly along every name."""

    def volume(shapes: Shapes) -> int:
        return math.prod(_by_name(operands, shapes).values())

    if flops is None:
        return None
    return lambda shapes: flops(*shapes) if callable(flops) else flops * volume(shapes) / max(1, volume(whole))


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _call(declaration: Declaration, *operands: Any) -> list[Any]:
    """One op for each group of results with the same names: a rule either sums over a factor, or does not."""
    groups: dict[frozenset[str | None], list[int]] = {}
    for i, names in enumerate(declaration.results):
        groups.setdefault(frozenset(names) - {None}, []).append(i)
    found: dict[int, Any] = {}
    for members in groups.values():
        part = declaration if len(groups) == 1 else _part(declaration, members, 1 / len(groups))
        found.update(zip(members, _primitive.bind(*operands, declaration=part), strict=True))
    return [found[i] for i in sorted(found)]


def _part(whole: Declaration, members: Sequence[int], share: float) -> Declaration:
    """Some of the results. The compiler drops what they do not need, and merges what two parts both compute."""

    def fn(*xs: Any) -> list[Any]:
        results = whole.run(*xs)
        return [results[i] for i in members]

    flops = _scaled(whole.flops, share, lambda shapes: shapes)
    return dataclasses.replace(whole, fn=fn, results=tuple(whole.results[i] for i in members), flops=flops)


def _scaled(flops: Any, times: float, original: Callable[[Shapes], Shapes]) -> Callable[[Shapes], float] | None:
    return None if flops is None else lambda shapes: times * flops(original(shapes))


def _backward(forward: Declaration, operands: Sequence[Any], cotangents: Sequence[Any]) -> tuple[Any, ...]:
    """Each gradient has its operand's names, and so is summed over those that the operand lacks."""
    trained = [i for i, x in enumerate(operands) if jnp.issubdtype(jax.typeof(x).dtype, jnp.inexact)]
    seeded = [i for i, x in enumerate(cotangents) if x.dtype != jax.dtypes.float0]
    count = len(operands)
    # Padding is masked in the cotangents, so each must have every name that any has.
    is_linear = forward.has_linear_gradient and len({frozenset(forward.results[i]) - {None} for i in seeded}) == 1

    def gradients(*xs: Any) -> list[Any]:
        def of_trained(given: dict[int, Any]) -> list[Any]:
            results = forward.run(*(given.get(i, x) for i, x in enumerate(xs[:count])))
            return [results[i] for i in seeded]

        (grads,) = jax.vjp(of_trained, {i: xs[i] for i in trained})[1](list(xs[count:]))
        return [grads[i] for i in trained]

    backward = Declaration(
        f"gradient of {forward.name}",
        gradients,
        (*forward.operands, *(forward.results[i] for i in seeded)),
        tuple(forward.operands[i] for i in trained),
        _scaled(forward.flops, _BACKWARD_PASS, lambda shapes: shapes[:count]),
        linear=(tuple(range(count, count + len(seeded))),) if is_linear else (),
    )
    grads = dict(zip(trained, _call(backward, *operands, *(cotangents[i] for i in seeded)), strict=True))
    return tuple(map(grads.get, range(count)))


_call.defvjp(lambda declaration, *operands: (_call(declaration, *operands), operands), _backward)


def _batched(operands: Sequence[Any], dims: Sequence[int | None], declaration: Declaration) -> Any:
    """The mapped dimension goes first, and gets a name of its own."""
    taken = {name for names in declaration.operands for name in names}
    name = next(name for i in range(len(taken) + 1) if (name := f"vmap {i}") not in taken)
    axes = tuple(None if dim is None else 0 for dim in dims)
    flops = declaration.flops

    def count(shapes: Shapes) -> float:
        assert flops is not None
        return shapes[axes.index(0)][0] * flops([s if a is None else s[1:] for s, a in zip(shapes, axes, strict=True)])

    mapped = dataclasses.replace(
        declaration,
        fn=jax.vmap(declaration.run, axes),
        operands=tuple(x if a is None else (name, *x) for x, a in zip(declaration.operands, axes, strict=True)),
        results=tuple((name, *names) for names in declaration.results),
        flops=None if flops is None else count,
    )
    moved = [x if dim is None else jnp.moveaxis(x, dim, 0) for x, dim in zip(operands, dims, strict=True)]
    return _primitive.bind(*moved, declaration=mapped), [0] * len(mapped.results)


def _types(*avals: Any, declaration: Declaration) -> Any:
    jaxpr = jax.make_jaxpr(declaration.run)(*avals)
    return jaxpr.out_avals, jaxpr.effects


def _run(*operands: Any, declaration: Declaration) -> Sequence[Any]:
    return declaration.run(*operands)


_primitive = Primitive(KERNEL)
_primitive.multiple_results = True
_primitive.def_impl(_run)
_primitive.def_effectful_abstract_eval(_types)
mlir.register_lowering(_primitive, mlir.lower_fun(_run, multiple_results=True))
batching.primitive_batchers[_primitive] = _batched


def _dims(op: Op, declaration: Declaration) -> Rule:
    return build(op, declaration.operands, declaration.results)


def _flops(op: Op) -> float:
    declaration = op.params["declaration"]
    if declaration.flops is not None:
        return declaration.flops([value.shape for value in op.inputs])
    with op.settings():
        body, _ = trace(declaration.run, *(value.aval for value in op.inputs))
    return graph_flops(pruned(body, body.outputs), heavy_only=True)


register(KERNEL, _dims, linear=lambda op: op.params["declaration"].linear, flops=_flops, heavy=True, local=True)
