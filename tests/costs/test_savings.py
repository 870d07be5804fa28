"""The savings that the advice states for ``layered``, ``remat`` and ``offload``, against steps that have them on."""

import functools
import re

import jax
import jax.numpy as jnp
import optax
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jaxlayout as jl
from jaxlayout.costs.compiling import OutOfMemory
from jaxlayout.layout.sizes import memory_limit

SETTINGS = {"layered", "remat", "offload"}
PLATFORMS = [None, pytest.param("v5e:2x2", marks=pytest.mark.tpu), pytest.param("h100:4", marks=pytest.mark.gpu)]


def layer(x, weights):
    return x + jnp.tanh(x @ weights["up"]) @ weights["down"]


def scanned(params, x):
    return jnp.square(jax.lax.scan(lambda x, weights: (layer(x, weights), None), x, params)[0]).mean()


def unrolled(params, x):
    return jnp.square(functools.reduce(layer, params, x)).mean()


def training(loss, topology=None, layers=8, width=128, rows=4096, fsdp="data", offload=False, **options):
    """A jitted step of 4 micro-batches on 4 devices, and its arguments."""
    mesh, stack = jl.make_mesh({"data": 4}, topology=topology), () if loss is unrolled else (layers,)
    sizes = {"up": (width, 8 * width), "down": (8 * width, width)}
    shapes = {name: jax.ShapeDtypeStruct((*stack, *shape), jnp.float32) for name, shape in sizes.items()}
    shapes = shapes if stack else [shapes] * layers
    shardings = jl.param_shardings(shapes, mesh, P(), fsdp=fsdp)
    params = jax.tree.map(lambda x, sharding: x.update(sharding=sharding), shapes, shardings)
    tx = jl.shard_optimizer(optax.adam(1e-3), shardings, over="data", offload=offload)
    grad_fn = jl.value_and_grad(loss, tx, microbatches=4, **options)

    def step(params, state, batch):
        updates, state = tx.update(grad_fn(params, batch)[1], state, params)
        return optax.apply_updates(params, updates), state

    batch = jax.ShapeDtypeStruct((rows, width), jnp.float32, sharding=NamedSharding(mesh, P("data")))
    return jax.jit(step, donate_argnums=(0, 1)), params, tx.init(params), batch


@functools.cache
def costs(loss, topology=None, memory=1, **options):
    return jl.report(*training(loss, topology, **options), memory=memory)


def savings(report):
    """The bytes that each advised setting would save, or None where no figure is given."""
    found = {x.kind: re.search(r"save \D*([\d.]+ \w?B)", x.message) for x in report.advice if x.kind in SETTINGS}
    return {kind: figure and memory_limit(figure[1]) for kind, figure in found.items()}


@pytest.mark.parametrize("topology", PLATFORMS)
@pytest.mark.parametrize(
    "options", [{}, {"layered": 2}, {"fsdp": None, "shard_accumulators": True}], ids=["fsdp", "groups", "accumulators"]
)
def test_layered(topology, options):
    before = costs(scanned, topology, remat=True, **options)
    after = costs(scanned, topology, remat=True, **options | {"layered": True})
    assert savings(before)["layered"] == pytest.approx(before.bytes_received - after.bytes_received, rel=0.01)
    assert "remat=True" not in str(before.advice)
    assert {"layered", "loop-reduction"}.isdisjoint(x.kind for x in after.advice)


def test_layered_is_advised_with_the_remat_that_it_needs():
    (text,) = (x.message for x in costs(scanned).advice if x.kind == "layered")
    assert "4 times" in text and "remat=True" in text


def test_layered_is_not_advised_for_a_reduction_that_it_would_leave():
    @jax.custom_vjp
    def clipped(w):
        return w

    clipped.defvjp(lambda w: (w, None), lambda _, gradient: (gradient.clip(-1, 1),))
    with pytest.warns(jl.LayoutWarning, match="reduced in every micro-batch"):
        report = costs(lambda params, x: scanned(jax.tree.map(clipped, params), x), fsdp=None, layers=2)
    (text,) = (x.message for x in report.advice if x.kind == "loop-reduction")
    assert "LayoutWarning" in text and "shard_accumulators" not in text and "layered" not in savings(report)


@pytest.mark.parametrize("loss", [scanned, unrolled])
def test_remat(loss):
    before, after = costs(loss), costs(loss, remat=True)
    assert before.peak_bytes - after.peak_bytes == pytest.approx(savings(before)["remat"] * 7 / 8, rel=0.25)
    assert "remat" not in savings(after)


def test_remat_is_not_advised_for_the_output_layer():
    def loss(params, x):
        return jax.nn.logsumexp(x @ params["up"][0], axis=1).mean()

    assert "remat" not in savings(costs(loss, layers=1))


@pytest.mark.parametrize("topology", PLATFORMS[:2])
def test_offload(topology):
    sizes = {"remat": True} | ({"width": 512, "layers": 32, "rows": 256} if topology else {})
    before, after = costs(scanned, topology, **sizes), costs(scanned, topology, **sizes, offload=True)
    assert "offload" not in savings(after)
    assert savings(before)["offload"] == pytest.approx(after.host_bytes, rel=0.01)
    if topology:  # a CPU's two memories are one
        assert 0.7 < (before.peak_bytes - after.peak_bytes) / savings(before)["offload"] < 1.01


@pytest.mark.parametrize(("share", "advised"), [(None, {"layered"}), (0.85, {"layered"}), (0.95, SETTINGS)])
def test_memory_is_traded_for_time_only_when_it_is_short(share, advised):
    assert set(savings(costs(scanned, memory=share and costs(scanned).peak_bytes / share))) == advised


@pytest.mark.tpu
def test_a_step_that_the_compiler_refuses():
    sizes = {"memory": None, "layers": 48, "width": 1024, "rows": 2**17}
    before, after = costs(scanned, "v5e:2x2", **sizes), costs(scanned, "v5e:2x2", **sizes, remat=True)
    assert (before.fits, after.fits) == (False, True) and "offload" in savings(before)
    assert savings(before)["remat"] == pytest.approx(before.peak_bytes - after.peak_bytes, rel=0.25)


@pytest.mark.parametrize("remat", [False, True])
def test_a_refusal_that_leaves_no_program_to_read(remat, monkeypatch):
    monkeypatch.setattr("jaxlayout.costs.report.try_compile", lambda _: OutOfMemory(2**24, 2**23, partial=True))
    found = savings(jl.report(*training(scanned, remat=remat)))
    assert found.pop("offload") and found == ({} if remat else {"remat": None})
