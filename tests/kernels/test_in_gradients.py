"""Kernels and ``shard_map``s under ``value_and_grad``: plain JAX's numbers, cut into micro-batches, with no gather."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import assert_close, gradient_traffic, mesh_of
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas.ops.tpu import splash_attention as splash
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jaxlayout as jl
from jaxlayout.graph.analysis.arithmetic import flops, is_heavy
from jaxlayout.graph.jaxpr import trace
from jaxlayout.graph.walk import walk

RNG = np.random.default_rng(0)
X, W = RNG.normal(size=(16, 4, 8)).astype("float32"), 0.3 * RNG.normal(size=(8, 8)).astype("float32")
ROWS, HEADS = P("data"), P("data", None, "model")


def mix(x):
    """Mixes the tokens of each row, and keeps the features apart."""
    return jnp.tanh(x) * x.mean(-2, keepdims=True)


def by_rows(fn, *arrays):
    def body(*refs):
        refs[-1][...] = fn(*(ref[...] for ref in refs[:-1]))

    (rows, tokens, width), shape = arrays[0].shape, jax.ShapeDtypeStruct(arrays[0].shape, "float32")
    block = pl.BlockSpec((None, tokens, 4), lambda i, j: (i, 0, j))
    options = {"grid": (rows, width // 4), "in_specs": [block] * len(arrays), "out_specs": block}
    return pl.pallas_call(body, shape, interpret=True, **options)(*arrays)


@jax.custom_vjp
def pallas_mix(x):
    return by_rows(mix, x)


pallas_mix.defvjp(lambda x: (pallas_mix(x), x), lambda x, g: (by_rows(lambda x, g: jax.vjp(mix, x)[1](g)[0], x, g),))


def layers(x, w):
    return lax.scan(lambda x, _: (jnp.tanh(x @ w), None), x, length=2)[0]


def sorted_across_rows(x, w):
    tokens = x.reshape(-1, 8)
    order = jnp.argsort(tokens[:, 0])
    return jnp.tanh(tokens[order] @ w)[jnp.argsort(order)].reshape(x.shape)


def filtered(x, w):
    return jnp.fft.irfft(jnp.fft.rfft(x) * jnp.fft.rfft(w[:4]))


def models(mesh):
    def manual(fn, *layouts, check=False):
        return jax.shard_map(fn, mesh=mesh, in_specs=layouts[:-1], out_specs=layouts[-1], check_vma=check)

    def megatron(x, w):
        return lax.psum(jnp.tanh(x @ w) @ w.T, "model")

    def scanned(fn):
        return lambda x, w: lax.scan(lambda x, _: (fn(x @ w), None), x, length=2)[0]

    def device_statistics(x, w):
        y = x @ w + lax.axis_index("data")
        return y - y.mean(0) + lax.pmax(lax.stop_gradient(y).max(), "data")

    return {
        "pallas": lambda x, w: pallas_mix(x @ w),
        "declared": lambda x, w: jl.kernel(mix, "b _ d -> b _ d")(x @ w),
        "declared with weights": jl.kernel(sorted_across_rows, "b t _, ... -> b t _"),
        "fft": filtered,
        "solve": lambda x, w: jnp.linalg.solve(jnp.eye(4) + x @ x.mT, x @ w),
        "pallas in shard_map": scanned(manual(pallas_mix, HEADS, HEADS)),
        "layers in shard_map": manual(layers, ROWS, P(), ROWS),
        "typed layers in shard_map": manual(layers, ROWS, P(), ROWS, check=True),
        "tensor parallel": manual(megatron, ROWS, P(None, "model"), ROWS, check=True),
        "device statistics": manual(device_statistics, ROWS, P(), ROWS),
        "ring": manual(lambda x, w: lax.ppermute(x @ w, "model", [(0, 1), (1, 0)]), HEADS, P("model"), HEADS),
    }


def compiled(case, explicit=False, **options):
    """The gradient, checked against plain JAX's on the whole batch."""
    mesh = mesh_of(explicit, data=2, model=2)
    model = models(mesh)[case]

    def loss(w, x):
        return jnp.sin(model(x, w)).mean()

    layout = NamedSharding(mesh, P(None, "model") if case in ("pallas", "declared", "tensor parallel") else P())
    args = jax.device_put(W, layout), jax.device_put(X, NamedSharding(mesh, ROWS))
    fn = jl.value_and_grad(loss, jl.shard_optimizer(optax.sgd(1.0), layout), batch_axes="data", **options)
    with jax.set_mesh(mesh):
        program = jax.jit(fn).lower(*args).compile()
        assert_close(program(*args), jax.jit(jax.value_and_grad(loss))(*args), atol=1e-5)
        return program, trace(fn, *args)[0]


APART = [case for case in models(mesh_of(data=2, model=2)) if case not in ("device statistics", "ring")]
QUICK = ("pallas", "declared with weights", "fft", "pallas in shard_map", "tensor parallel")
slow = functools.partial(pytest.param, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("case", "options"),
    [
        *((case, {"whole_batch": True}) if case in QUICK else slow(case, {"whole_batch": True}) for case in APART),
        *(slow(case, {}) for case in ("pallas in shard_map", "layers in shard_map", "declared with weights")),
        slow("pallas in shard_map", {"whole_batch": True, "remat": True, "microbatches": 3}),
        slow("typed layers in shard_map", {"whole_batch": True, "explicit": True}),
        slow("declared", {"whole_batch": True, "explicit": True}),
    ],
    ids=str,
)
def test_rows_stay_on_their_devices_and_gradients_are_reduced_once(case, options):
    program, graph = compiled(case, **{"microbatches": 4} | options)
    assert sum(c.bytes_received for c in gradient_traffic(program)) <= W.nbytes + 8
    heavy = [around for op, around in walk(graph) if is_heavy(op) and flops(op) > 0]
    assert all(around and around[0].name == "scan" and around[0].trips >= 3 for around in heavy)


@pytest.mark.slow
@pytest.mark.parametrize("check", [False, True])
def test_a_shard_map_in_scanned_layers_on_two_data_axes_with_split_weights(check):
    mesh, rows = mesh_of(data=2, fsdp=4), P(("data", "fsdp"))
    block = jax.shard_map(lambda x, w: mix(x @ w.T), mesh=mesh, in_specs=(rows, P()), out_specs=rows, check_vma=check)

    def loss(ws, x):
        return jnp.sin(lax.scan(lambda x, w: (block(x, w), None), x, ws)[0]).mean()

    layout, ws = NamedSharding(mesh, P(None, "fsdp")), np.stack([W, W.T])
    args = jax.device_put(ws, layout), jax.device_put(np.concatenate([X, -X]), NamedSharding(mesh, rows))
    tx = jl.shard_optimizer(optax.sgd(1.0), layout)
    program = jax.jit(jl.value_and_grad(loss, tx, microbatches=2, whole_batch=True)).lower(*args).compile()
    assert_close(program(*args), jax.jit(jax.value_and_grad(loss))(*args), atol=1e-5)
    assert sum(c.bytes_received for c in gradient_traffic(program)) <= ws.nbytes / 4 + 8


@pytest.mark.parametrize("case", ["pallas", "declared"])
def test_a_kernel_is_split_over_the_model_axis_as_its_operands_are(case):
    _, graph = compiled(case)
    kernels = [op for op, _ in walk(graph) if op.name in ("pallas_call", "declared_kernel")]
    assert {op.inputs[0].shape for op in kernels} == {(8, 4, 4)}


@pytest.mark.filterwarnings("ignore::jaxlayout.LayoutWarning")
@pytest.mark.parametrize("case", ["device statistics", "ring"])
def test_a_shard_map_whose_rows_or_devices_meet_is_exact(case):
    compiled(case, microbatches=4, whole_batch=True)


@pytest.mark.slow
def test_jaxs_own_triton_attention_is_cut_unedited():
    attention = pytest.importorskip("jax.experimental.pallas.ops.gpu.attention")  # newer versions of JAX have none
    mesh, x = mesh_of(data=2), RNG.normal(size=(4, 32, 16)).astype("float32")
    w, layout = 0.3 * RNG.normal(size=(16, 2, 16)).astype("float32"), NamedSharding(mesh, P())

    def loss(w, x, fn=functools.partial(attention.mha, segment_ids=None, causal=True, interpret=True)):  # noqa: B008
        q = jnp.einsum("btd,dnh->btnh", x, w)
        return jnp.sin(fn(q, q, q)).mean()

    fn = jl.value_and_grad(loss, jl.shard_optimizer(optax.sgd(1.0), layout), microbatches=2, whole_batch=True)
    plain = functools.partial(loss, fn=functools.partial(attention.mha_reference, segment_ids=None, causal=True))
    assert_close(jax.jit(fn)(w, x), jax.jit(jax.value_and_grad(plain))(w, x), atol=1e-4)
    assert {op.inputs[0].shape[0] for op, _ in walk(trace(fn, w, x)[0]) if op.name == "pallas_call"} == {1}


def test_splash_attention_is_cut_by_tracing_alone():
    mesh, mask = mesh_of(data=2), splash.MultiHeadMask([splash.CausalMask((256, 256))] * 2)
    attention = jax.vmap(splash.make_splash_mha_single_device(mask))

    def loss(w, x):
        return attention(x @ w, x, x).astype("float32").mean()

    tx = jl.shard_optimizer(optax.sgd(1.0), NamedSharding(mesh, P()))
    w, x = (jax.ShapeDtypeStruct(shape, "bfloat16") for shape in [(128, 128), (12, 2, 256, 128)])
    graph, _ = trace(jl.value_and_grad(loss, tx, microbatches=2, whole_batch=True), w, x)
    kernels = [(op, around) for op, around in walk(graph) if op.name == "pallas_call"]
    assert {op.outputs[-1].shape[0] for op, _ in kernels} == {3}
    assert all([outer.name for outer in around] == ["scan", "shard_map"] for _, around in kernels)
