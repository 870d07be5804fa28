"""Kernels that need their device, compiled for H100s that are not here."""

import jax
import jax.numpy as jnp
import optax
import pytest
from jax.experimental import pallas as pl
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jaxlayout as jl
from jaxlayout.costs.hlo.flops import flops_of
from jaxlayout.costs.hlo.module import Module
from jaxlayout.gradients.passes.custom_calls import open_custom_calls
from jaxlayout.graph.analysis.arithmetic import graph_flops
from jaxlayout.graph.analysis.rows import follow_rows
from jaxlayout.graph.analysis.splits import Place
from jaxlayout.graph.jaxpr import trace
from jaxlayout.graph.kernels import cudnn
from jaxlayout.graph.rules import rule
from jaxlayout.graph.walk import replay, walk

pytestmark = pytest.mark.gpu


def attention(q, k, v, **options):
    return jax.nn.dot_product_attention(q, k, v, implementation="cudnn", **options)


def gradient(fn, **options):
    return jax.value_and_grad(lambda *xs: fn(*xs, **options).astype("float32").sum(), (0, 1, 2))


def heads(tokens, counts=(4, 2, 2), sharding=None):
    return [jax.ShapeDtypeStruct((8, tokens, count, 64), "bfloat16", sharding=sharding) for count in counts]


def products(tokens):
    """Two products of the queries with the keys in the forward pass, and five in the backward pass."""
    return 7 * 2 * 8 * 4 * tokens**2 * 64


@pytest.mark.parametrize(
    ("options", "share"),
    [({}, 1), ({"is_causal": True}, 1 / 2), ({"is_causal": True, "local_window_size": (127, 0)}, 0.117)],
)
def test_attention_counts_only_the_pairs_that_are_not_masked(options, share):
    graph, _ = trace(gradient(attention, **options), *heads(1024))
    assert graph_flops(graph, heavy_only=True) == pytest.approx(share * products(1024), rel=0.01)


@pytest.mark.parametrize(("counts", "free"), [((4, 2, 2), [8, 2]), ((4, 1, 1), [8])])
def test_attention_keeps_rows_and_groups_of_heads_apart(counts, free):
    graph, _ = trace(gradient(attention), *heads(128, counts))
    (found,) = (rule(op) for op, _ in walk(graph) if op.name == cudnn.BACKWARD)
    assert [size for factor, size in enumerate(found.sizes) if factor not in found.indexed] == free
    assert not found.reduction_factors


def test_the_real_custom_call_is_priced_as_its_stand_in_is():
    mesh = jl.make_mesh({"data": 8}, topology="h100:8")
    args = heads(1024, sharding=NamedSharding(mesh, P()))
    graph, _ = trace(gradient(attention, is_causal=True), *args)

    def unpartitioned(op, xs):  # the call itself is otherwise made only while compiling, which needs the GPU
        is_attention = op.name in (cudnn.FORWARD, cudnn.BACKWARD)
        return op._eqn.primitive.impl(*xs, **op.params) if is_attention else op.apply(*xs)

    lowered = jax.jit(lambda *xs: replay(graph, xs, unpartitioned)).lower(*args)
    module = Module(lowered.compiler_ir("hlo").as_hlo_module().to_string())
    calls = [x for each in module.computations.values() for x in each.instructions.values() if "fmha" in x.target]
    assert sum(map(flops_of, calls)) == products(1024) / 2


def test_a_report_splits_and_prices_attention_and_says_that_it_stood_in():
    mesh = jl.make_mesh({"data": 4, "model": 2}, topology="h100:8")
    step = jax.jit(gradient(attention, is_causal=True))
    args = heads(4096, sharding=NamedSharding(mesh, P("data", None, "model")))
    costs = jl.report(step, *args)
    assert costs.flops == pytest.approx(products(4096) / 2 / 8, rel=0.01)
    assert sum(c.bytes_received for c in costs.collectives) < 100
    assert any("stand-ins" in text and "cuDNN attention" in text for text in costs.uncounted)
    assert "stand_in" not in step.lower(*args).as_text()


def test_a_pallas_kernel_is_priced_from_its_body():
    def body(x, y):
        y[...] = x[...] @ x[...]

    x = jax.ShapeDtypeStruct(
        (16, 64, 64), "float32", sharding=NamedSharding(jl.make_mesh({"x": 8}, topology="h100:8"), P())
    )
    block = pl.BlockSpec((None, 64, 64), lambda i: (i, 0, 0))
    squares = pl.pallas_call(body, jax.ShapeDtypeStruct(x.shape, x.dtype), grid=16, in_specs=[block], out_specs=block)
    assert jl.report(squares, x).flops == 16 * 2 * 64**3


def test_a_plan_with_attention_is_verified_and_keeps_the_real_kernel():
    def loss(w, x):
        q = (x @ w.astype("bfloat16")).reshape(*x.shape[:2], 4, 64)
        return jnp.square(attention(q, q, q, is_causal=True).astype("float32")).mean()

    w, x = jax.ShapeDtypeStruct((256, 256), "float32"), jax.ShapeDtypeStruct((16, 2048, 256), "bfloat16")
    p = jl.plan_training(loss, optax.sgd(0.1), w, x, topology="h100:8", mesh={"data": 8}, progress=False)
    assert p.report.flops > products(2048) / 2 / 4
    assert "stand-ins" in str(p)


def test_rows_stay_apart_in_cudnn_attention():
    graph, _ = trace(gradient(attention, is_causal=True), *heads(1024))
    graph = open_custom_calls(graph)
    apart = follow_rows(graph, graph.inputs)
    assert not list(apart.meetings()) and all(apart.form(value) == Place(0) for value in graph.outputs[1:])
