"""The rule table against the ops themselves: what a rule says of pieces must hold when the op runs on them."""

import functools
import math

import jax
import jax.extend.core.primitives
import jax.extend.random
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import mesh_of
from jax import lax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from benchmarks import networks
from benchmarks.models import gpt2_model, llama_model
from jaxlayout.graph import rules
from jaxlayout.graph.analysis.arithmetic import graph_flops
from jaxlayout.graph.jaxpr import trace
from jaxlayout.graph.primitives import resized
from jaxlayout.graph.rules import rule
from jaxlayout.graph.walk import replay, walk

ROWS = np.array([[3, 0], [1, 1], [2, 3], [0, 2]])
DISTINCT = np.array([3, 0])
COMBINE = {"sum": jnp.add, "prod": jnp.multiply, "max": jnp.maximum, "min": jnp.minimum}
COMBINE |= {"and": jnp.bitwise_and, "or": jnp.bitwise_or, "xor": jnp.bitwise_xor}


def conv(x, kernel, **options):
    return lax.conv_general_dilated(x, kernel, (2,), "SAME", dimension_numbers=("NWC", "WIO", "NWC"), **options)


def pool(x, start=-jnp.inf, op=lax.max):
    return lax.reduce_window(x, start, op, (1, 2, 1), (1, 2, 1), "VALID")


def keys(x):
    return jax.vmap(jax.vmap(jax.random.key))((100 * x).astype(jnp.int32))


def random(x):
    split = jax.vmap(jax.vmap(lambda key: jax.random.split(jax.random.fold_in(key, 1), 4)))(keys(x))
    return jax.vmap(jax.vmap(jax.vmap(jax.random.bits)))(jax.random.wrap_key_data(jax.random.key_data(split)))


def scatters(x, y):
    return x.at[ROWS].add(y), x.at[ROWS].max(y), x.at[ROWS].min(y), x.at[ROWS].mul(y), x.at[ROWS].subtract(y)


def decompositions(x):
    square = x @ x.mT + jnp.eye(2)
    return (
        lax.linalg.cholesky(square),
        lax.linalg.eigh(square),
        lax.linalg.qr(x),
        lax.linalg.svd(x, full_matrices=False),
    )


def other_decompositions(x):
    linalg = lax.linalg
    return (
        linalg.eig(x, compute_left_eigenvectors=False),
        linalg.schur(x),
        linalg.householder_product(x, x[:, 0]),
        linalg.hessenberg(x),
        linalg.tridiagonal(x),
        linalg.tridiagonal_solve(x[:, 0].at[:, 0].set(0), x[:, 1] + 5, x[:, 2].at[:, 2].set(0), x),
        linalg.lu_pivots_to_permutation(linalg.lu(x)[1], 3),
        linalg.symmetric_product(x, x, symmetrize_output=True),
    )


def ragged(x, w):
    return lax.ragged_dot(x, w, jnp.array([1, 0, 3]))


CASES = {
    "elementwise": (lambda x, y: jnp.where(x > y, x * y - x, -x / (3 + y)).astype(jnp.float16), (4, 6), (4, 1)),
    "broadcast": (lambda x: lax.broadcast_in_dim(x, (2, 4, 6, 2), (1, 2)), (4, 1)),
    "dot": (lambda x, y: lax.dot_general(x, y, (((0, 3), (2, 1)), ((2,), (3,)))), (2, 4, 2, 6), (4, 6, 2, 2)),
    "conv": (conv, (2, 6, 4), (3, 4, 2)),
    "conv by feature groups": (functools.partial(conv, feature_group_count=2), (2, 6, 4), (3, 2, 8)),
    "conv by batch groups": (functools.partial(conv, batch_group_count=2), (4, 6, 2), (3, 2, 8)),
    "reduce": (lambda x: (x.sum((0, 2)), x.prod(1), x.max(0), x.min(2), x.argmax(1), x.argmin(0)), (2, 4, 2)),
    "reduce bits": (lambda x: ((x > 1).any(0), (x > -1).all(1), lax.reduce_xor(x > 0, (0,))), (4, 2)),
    "reduce pairs": (lambda x: lax.reduce((x, -x), (0.0, 1.0), lambda a, b: (a[0] + b[0], a[1] * b[1]), (1,)), (2, 4)),
    "cumulative": (lambda x: [f(x, 1) for f in (lax.cumsum, lax.cumprod, lax.cummax, lax.cumlogsumexp)], (2, 4)),
    "reshape": (lambda x: (x.reshape(4, 6, 2), x.reshape(24, 2), x.reshape(6, 2, 1, 2, 2), x.reshape(-1)), (6, 4, 2)),
    "reshape that transposes": (lambda x: lax.reshape(x, (4, 4), (1, 0)), (4, 4)),
    "move": (lambda x: (x.transpose(2, 0, 3, 1), x.squeeze(1), lax.rev(x, (0,)), jnp.sort(x, 2)), (2, 1, 4, 2)),
    "slice": (lambda x: (lax.slice(x, (0, 1, 0), (2, 3, 4), (1, 1, 2)), lax.split(x, (2, 2), 2)), (2, 4, 4)),
    "join": (
        lambda x, y: (jnp.concatenate([x, y]), jnp.stack([x, y], 1), jnp.unstack(x), jnp.tile(x, 2)),
        *[(2, 4)] * 2,
    ),
    "pad": (lambda x: lax.pad(x, 0.5, ((0, 0, 0), (1, -1, 0), (0, 0, 1))), (2, 4, 2)),
    "dynamic": (
        lambda x, y: (lax.dynamic_slice(x, (1, 1), y.shape), lax.dynamic_update_slice(x, y, (1, 1))),
        (4, 4),
        (2, 4),
    ),
    "top": (lambda x: (lax.top_k(x, 2), lax.top_k(x, 4), lax.approx_max_k(x, 2, 0)), (2, 4)),
    "gather": (lambda x: (x[ROWS], x[:, ROWS], x[ROWS, 1:3], jnp.take_along_axis(x, ROWS, 1)), (4, 4)),
    "gather that fills": (lambda x: x.at[ROWS + 2].get(mode="fill", fill_value=1.0), (4, 2)),
    "gather of windows": (lambda x: jax.vmap(lambda i: lax.dynamic_slice(x, (i, i), (2, 4)))(DISTINCT), (6, 4)),
    "scatter": (scatters, (4, 6), (4, 2, 6)),
    "scatter that sets": (lambda x, y: x.at[DISTINCT].set(y), (4, 6), (2, 6)),
    "batched scatter": (jax.grad(lambda x: (jnp.take_along_axis(x, ROWS, 1) ** 2).sum()), (4, 4)),
    "windows": (
        lambda x: (pool(x), pool(x, jnp.inf, lax.min), pool(x, 0.0, lax.add), pool(x, 1.0, lax.mul)),
        (2, 4, 2),
    ),
    "window derivatives": (lambda x: (jax.grad(lambda x: pool(x).sum())(x), jax.jvp(pool, (x,), (x,))), (2, 4, 2)),
    "bits": (lambda x: lax.bitcast_convert_type(lax.bitcast_convert_type(x, jnp.uint8), jnp.int32), (2, 4)),
    "iota": (lambda x: x + lax.broadcasted_iota(jnp.float32, (2, 4), 1), (2, 4)),
    "barrier": (lambda x, y: lax.optimization_barrier((x, y)), (2, 4), (6,)),
    "fft": (lambda x: jnp.fft.irfft(jnp.fft.rfft(x).conj()), (2, 4)),
    "solve": (lambda x, y: lax.linalg.triangular_solve(x + 5, y, left_side=True), (2, 2, 2), (2, 2, 4)),
    "decompositions": (decompositions, (2, 2, 4)),
    "pivots": (lambda x: (lax.linalg.lu(x), lax.linalg.qr(x, pivoting=True)), (2, 4, 4)),
    "random": (random, (2, 2)),
    "gamma": (lambda x: jax.vmap(jax.random.gamma)(keys(x)[:, 0], 1 + x * x), (2, 2)),
    "tile": (lambda x: jnp.tile(x, (3, 1, 2)), (1, 3, 2)),
    "strided windows": (
        lambda x: lax.reduce_window(x, 0.0, lax.add, (1, 1, 1), (1, 3, 1), [(0, 0)] * 3, (1, 4, 2)),
        (3, 3, 2),
    ),
    "vmapped collectives": (
        jax.vmap(lambda x: (lax.pmean(x, "i"), lax.pmax(x, "i"), lax.pmin(x, "i"), lax.psum((x, -x), "i")), 1, 0, "i"),
        (2, 3),
    ),
    "complex": (lambda x, y: lax.complex(x, y).imag, (3,), (3,)),
    "ragged": (lambda x, w: jax.vjp(ragged, x, w)[1](ragged(x, w)), (4, 2), (3, 2, 3)),
    "solve from the right": (lambda x, y: lax.linalg.triangular_solve(x + 5, y), (2, 2), (3, 2)),
    "other decompositions": (other_decompositions, (2, 3, 3)),
}


def runs_of(x, row, found, factor, runs):
    """Some of the runs that a factor cuts its dimensions into."""
    for d in [d for d, own in enumerate(row) if own == factor]:
        length = x.shape[d] // found.sizes[factor]
        x = x[(slice(None),) * d + ((runs[:, None] * length + np.arange(length)).ravel(),)]
    return x


def in_pieces(op, xs, whole, factor):
    """What the op gives on the odd and on the even runs of a factor, and what the rule says that it should."""
    found, got, want = rule(op), [], []
    for first in (0, 1):
        runs = np.arange(first, found.sizes[factor], 2)
        piece = [runs_of(x, row, found, factor, runs) for x, row in zip(xs, found.inputs, strict=True)]
        if first and op.name.startswith("scatter") and factor in found.reduction_factors:
            piece[0] = jnp.zeros_like(piece[0])  # what is added to counts once
        want.append([runs_of(x, row, found, factor, runs) for x, row in zip(whole, found.outputs, strict=True)])
        got.append(resized(op, piece, [x.shape for x in want[-1]]))
    if factor in found.reduction_factors:
        return list(map(COMBINE[found.combine], *got)), whole
    return got[0] + got[1], want[0] + want[1]


def superposed(op, xs, group):
    """Both sides of f(2a + b) = 2 f(a) + f(b)."""
    other = [jnp.cos(3 * x).astype(x.dtype) if i in group else x for i, x in enumerate(map(jnp.asarray, xs))]
    mixed = [(2 * x + y).astype(y.dtype) if i in group else x for i, (x, y) in enumerate(zip(xs, other, strict=True))]
    return op.apply(*mixed), [2 * a + b for a, b in zip(op.apply(*xs), op.apply(*other), strict=True)]


def plain(x):
    return jax.random.key_data(x) if jnp.issubdtype(x.dtype, jax.dtypes.prng_key) else x


SLOW = ("random", "decompositions", "pivots", "solve", "fft", "windows", "window derivatives", "cumulative", "top")
SLOW += ("gamma", "other decompositions", "solve from the right")


@pytest.mark.parametrize("case", [pytest.param(case, marks=[pytest.mark.slow] * (case in SLOW)) for case in CASES])
def test_pieces_make_the_whole_and_linear_groups_superpose(case):
    fn, *shapes = CASES[case]
    args = [np.random.default_rng(i).normal(size=shape).astype(np.float32) for i, shape in enumerate(shapes)]
    graph, _ = trace(fn, *args)

    @jax.jit
    def claims(*args):
        pairs = {}

        def run(op, xs):
            whole = op.rebuild(xs, lambda body, ys: replay(body, ys, run))
            if not op.bodies:
                found, name = rule(op), f"{len(pairs)}: {op.name}"
                assert found.known, name
                for factor, size in enumerate(found.sizes):
                    if size > 1 and factor not in found.need_replication_factors | found.indexed:
                        pairs[f"{name}, factor {factor} of {found}"] = in_pieces(op, xs, whole, factor)
                for group in found.linear:
                    pairs[f"{name}, linear in {group}"] = superposed(op, xs, group)
            return whole

        replay(graph, args, run)
        return jax.tree.map(plain, pairs)

    pairs = claims.lower(*args).compile({"xla_backend_optimization_level": 0})(*args)
    assert pairs
    for claim, (got, want) in pairs.items():
        for a, b in zip(got, want, strict=True):
            tolerance = 1e-2 if a.dtype == jnp.float16 else 1e-4
            np.testing.assert_allclose(a, b, rtol=tolerance, atol=tolerance, err_msg=claim)


@pytest.mark.parametrize(
    ("fn", "shapes", "name", "splittable"),
    [
        (*CASES["dot"][:1], CASES["dot"][1:], "dot_general", 5),
        (conv, [(2, 6, 4), (3, 4, 2)], "conv_general_dilated", 3),
        (lambda x: x.reshape(8, 2, 4), [(2, 4, 8)], "reshape", 2),
        (lambda x: x[ROWS], [(4, 6)], "gather", 4),
        (lambda x, y: x.at[ROWS].add(y), [(4, 6), (4, 2, 6)], "scatter-add", 4),
        (lambda x: jnp.sort(x, 0), [(2, 4, 6)], "sort", 2),
        (pool, [(2, 4, 2)], "reduce_window_max", 2),
    ],
)
def test_rules_miss_no_factor(fn, shapes, name, splittable):
    graph, _ = trace(fn, *map(np.zeros, shapes))
    (found,) = (rule(op) for op in graph.ops if op.name.replace("_", "-") == name.replace("_", "-"))
    assert len(found.sizes) - len(found.need_replication_factors) == splittable


def test_the_compiler_splits_indexed_factors_without_gathering():
    split = NamedSharding(mesh_of(x=2), P("x"))
    table = jax.ShapeDtypeStruct((64, 2), np.float32, sharding=split)
    for fn in (lambda x: x[ROWS], lambda x: x.at[ROWS].add(1.0)):
        found = rule(trace(fn, np.zeros(table.shape))[0].ops[-1])
        assert found.indexed == {found.inputs[0][0]}
        assert "all-gather" not in jax.jit(fn).lower(table).compile().as_text()


def test_elementwise_names_keep_shapes():
    """JAX's own batching rule for each must map over any dimension without moving it."""
    x = jnp.ones((2, 3))
    checked = 0
    names = {name for name, known in rules._TABLE.items() if known.dims is rules._elementwise}
    for name in names - {"polynomial", "empty"}:  # whose second argument is a list
        for count in (1, 2):
            try:
                graph, _ = trace(jax.vmap(getattr(lax, name), 1, 1), *[x] * count)
            except (AttributeError, TypeError, ValueError):
                continue
            assert all(op.name != "transpose" and op.outputs[0].shape == x.shape for op in graph.ops), name
            checked += 1
    assert checked > 45


def test_an_unknown_primitive_needs_everything_whole():
    (op,) = trace(lambda x: jax.pure_callback(np.sin, x, x), jnp.ones((4, 4)))[0].ops
    found = rule(op)
    assert (found.known, found.inputs, found.outputs) == (False, ((None, None),), ((None, None),))


@pytest.mark.parametrize(
    ("network", "tx"),
    [
        (lambda: networks.language(gpt2_model(vocabulary=64, positions=8, width=16, layers=1, heads=2), 8), optax.sgd),
        (lambda: networks.language(llama_model(256, 128, 256, 1, 4, 2), 8), optax.adafactor),
        (lambda: networks.mlp(8, 16, 1), optax.adamw),
        (lambda: networks.experts(32, 8, 16, 4, 1, 8), optax.sgd),
        (lambda: networks.convolutional(4, (8,), 16), optax.sgd),
    ],
)
def test_every_primitive_of_the_benchmark_steps_has_a_consistent_rule(network, tx):
    network, tx = network(), tx(0.1)

    def step(params, batch):
        return tx.update(jax.grad(network.loss)(params, batch), tx.init(params), params)

    for op, _ in walk(trace(step, network.shapes, network.batch(4))[0]):
        if not op.bodies:
            found = rule(op)
            assert found.known, op.name
            for value, row in zip(op.inputs + op.outputs, found.inputs + found.outputs, strict=True):
                assert all(f is None or n % found.sizes[f] == 0 for n, f in zip(value.shape, row, strict=True))
                assert math.prod(found.sizes[f] for f in row if f is not None) <= math.prod(value.shape)


@pytest.mark.parametrize(
    ("precision", "is_narrow"),
    [
        ("F16_F16_F32", True),
        ("ANY_F8_ANY_F8_F32", True),
        (jax.lax.DotAlgorithm(jnp.float16, jnp.float16, jnp.float32), True),
        (jax.lax.DotAlgorithm(np.dtype("float16"), np.dtype("float16"), np.dtype("float32")), True),
        (jax.lax.DotAlgorithm(jnp.float8_e5m2, jnp.float8_e5m2, jnp.float32), True),
        (jax.lax.DotAlgorithm(jnp.bfloat16, jnp.bfloat16, jnp.float32), False),
        ("BF16_BF16_F32", False),
        ("highest", False),
        (None, False),
    ],
)
def test_a_product_that_casts_to_a_narrow_range_is_not_linear(precision, is_narrow):
    graph, _ = trace(lambda x: jax.lax.dot(x, x, precision=precision), jnp.ones((2, 2)))
    assert rule(graph.ops[0]).linear == (() if is_narrow else ((0,), (1,)))


NO_RULE = {
    "its bodies are read": """
        call closed_call cond custom_jvp_call custom_vjp_call jit remat2 scan while
    """,
    "a pass replaces it by the body that solves": "custom_linear_solve",
    "JAX removes it before a gradient's jaxpr is complete": "custom_lin eval_jaxpr",
    "it mixes devices, and exists only inside shard_map or pmap": """
        all_gather all_to_all axis_index ppermute ragged_all_to_all xla_pmap
    """,
    "it has an effect, so it must run once and whole": "after_all create_token dce_sink get swap",
    "XLA does not say how its draws depend on the shape": "rng_bit_generator rng_uniform",
}


def test_every_public_primitive_has_a_rule_or_a_reason():
    modules = jax.extend.core.primitives, jax.extend.random, jax.random, lax, lax.linalg
    members = [member for module in modules for member in vars(module).values()]
    names = {member.name for member in members if isinstance(member, jax.extend.core.Primitive)}
    excused = set(" ".join(NO_RULE.values()).split())
    assert len(names) > 150
    assert names - set(rules._TABLE) - excused == set()
    assert excused.isdisjoint(rules._TABLE)


def test_a_gamma_draw_from_one_key_cannot_be_cut():
    graph, _ = trace(lambda key: jax.random.gamma(key, jnp.ones(4)), jax.random.key(0))
    for found in [rule(op) for op, _ in walk(graph) if op.name == "random_gamma"]:
        assert found.need_replication_factors == {0}


@pytest.mark.parametrize(
    ("fn", "shapes", "count"),
    [
        (jnp.matmul, [(5, 2, 3), (5, 3, 4)], 2 * 5 * 2 * 3 * 4),
        (conv, [(2, 6, 4), (3, 4, 2)], 2 * (2 * 3 * 2) * 3 * 4),
        (ragged, [(4, 2), (3, 2, 5)], 2 * 4 * 2 * 5),
        (jax.grad(lambda x, w: ragged(x, w).sum(), (0, 1)), [(4, 2), (3, 2, 5)], 3 * 2 * 4 * 2 * 5),
        (lambda x, w: lax.scan(lambda x, w: (jnp.tanh(x @ w), None), x, w), [(2, 3), (7, 3, 3)], 7 * 2 * 2 * 3 * 3),
    ],
)
def test_arithmetic(fn, shapes, count):
    assert graph_flops(trace(fn, *map(np.zeros, shapes))[0], heavy_only=True) == count
